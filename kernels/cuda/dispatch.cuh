/* A dispatch, as protocol.cuh runs it. */
#pragma once

#include "kernels/cuda/dispatch_collect.cuh"
#include "kernels/cuda/dispatch_publish.cuh"

union DispatchShared {
    alignas(16) uint32_t table[ROUTER_WORDS];
    Labels labels;
    Arrivals arrivals;
};

template <class Type>
struct Dispatch {
    static constexpr bool STEPS = XPD_WITH_STEPS;
    using Shared = DispatchShared;

    XPD_INLINE void prepare(const xpd_view_t &view, const xpd_job_t &job, Turn &turn)
    {
        prepare_dispatch(view, job, turn);
    }
    XPD_INLINE void preload(const xpd_view_t &view, const xpd_job_t &job, Shared &shared)
    {
        preload_router(view, job, shared.table);
    }
    XPD_INLINE void divide(const xpd_view_t &, const xpd_job_t &, Turn &)
    {
    }
    XPD_INLINE void publish(const xpd_view_t &view, const xpd_job_t &job, Turn &turn,
                            Shared &shared)
    {
        publish_dispatch<Type>(view, job, turn, shared.table);
    }
    XPD_INLINE bool is_simple(const xpd_view_t &, const xpd_job_t &, const Turn &)
    {
        return true;
    }
    XPD_INLINE bool has_chunks(const xpd_view_t &, const xpd_job_t &, const Turn &)
    {
        return true;
    }
    XPD_INLINE void collect(const xpd_view_t &view, const xpd_job_t &job, Turn &turn,
                            Shared &shared)
    {
        collect_dispatch(view, job, turn, shared.arrivals);
    }
    XPD_INLINE void take(const xpd_view_t &view, const xpd_job_t &job, Turn &turn, Shared &shared,
                         uint32_t step, Part part)
    {
        if (xpd_step_action(step) == XPD_PUBLISHING)
            publish_chunk<Type>(view, job, turn, xpd_step_chunk(step), part, shared.labels);
        else if (xpd_step_action(step) == XPD_COLLECTING)
            collect_chunk<true>(view, job, turn, shared.arrivals, xpd_step_chunk(step), part);
    }
};
