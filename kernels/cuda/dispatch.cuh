/* A dispatch, as protocol.cuh runs it. */
#pragma once

#include "kernels/cuda/dispatch_collect.cuh"
#include "kernels/cuda/dispatch_lines.cuh"
#include "kernels/cuda/dispatch_publish.cuh"

union DispatchShared {
    alignas(16) uint32_t table[ROUTER_WORDS];
    Labels labels;
    Arrivals arrivals;
    LinedDispatch lined;
};

template <class Type>
struct Dispatch {
    using Shared = DispatchShared;

    XPD_INLINE Stage run_lined(const xpd_view_t &view, const xpd_job_t &job, Turn &turn,
                               Shared &shared)
    {
        return dispatch_lines(view, job, turn, shared.lined);
    }
    XPD_INLINE void prepare(const xpd_view_t &view, const xpd_job_t &job, Turn &turn)
    {
        uint32_t tokens = xpd_chunk_tokens(&view.shape, &job, job.tokens, 0).end;
        cut_input(view, job, tokens, turn.publishing);
        prepare_route(view, job, turn);
        /* What one block can do while its first warp routes is not worth a count of parts. */
        uint32_t routers = turn.routing.routers;
        if (turn.publishing.total < WARPS && routers == 1)
            turn.parts = 1;
        else
            turn.parts = routers + parts_for(turn.publishing,
                                             gridDim.x - (routers <= gridDim.x / 4 ? routers : 0));
        if (!xpd_spans_nodes(&view))
            return;
        turn.packing.cut_bytes(rows_in_wave(view, job, tokens), job.stride);
        turn.first_packing = turn.parts;
        turn.parts += parts_for(turn.packing, gridDim.x);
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
    XPD_INLINE void collect(const xpd_view_t &view, const xpd_job_t &job, Turn &turn,
                            Shared &shared)
    {
        if (threadIdx.x == 0)
            shared.arrivals.needed = 0;
        await_flags(view, job, turn);
        if (!xpd_streams(&view.shape) || !turn.last_chunk || job.phases == XPD_PHASE_COUNT)
            collect_chunk<false>(view, job, turn, shared.arrivals, 0, {collector(), gridDim.x});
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
