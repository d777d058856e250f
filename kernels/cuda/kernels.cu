/* The kernels' entry points. runner.c names them in the launch plan. */
#include "kernels/cuda/collective.cuh"
#include "kernels/cuda/combine_rounds.cuh"
#include "kernels/cuda/dispatch_rounds.cuh"
#include "kernels/cuda/ring.cuh"
#include "proto/note.h"

template <class Type>
struct Dispatch {
    union Shared {
        alignas(16) uint32_t table[ROUTER_WORDS];
        SentRows rows;
        Arrivals arrivals;
    };

    XPD_INLINE void prepare(const xpd_view_t &view, const xpd_job_t &job, Turn &turn)
    {
        prepare_dispatch(view, job, turn);
    }
    XPD_INLINE void preload(const xpd_view_t &view, Shared &shared)
    {
        preload_router(view, shared.table);
    }
    XPD_INLINE void divide(const xpd_view_t &, const xpd_job_t &, Turn &)
    {
    }
    XPD_INLINE void publish(const xpd_view_t &view, const xpd_job_t &job, Turn &turn,
                            Shared &shared)
    {
        publish_dispatch<Type>(view, job, turn, shared.table, shared.rows);
    }
    XPD_INLINE void collect(const xpd_view_t &view, const xpd_job_t &job, Turn &turn,
                            Shared &shared)
    {
        collect_dispatch(view, job, turn, shared.arrivals);
    }
};

template <class Type>
struct Combine {
    using Shared = CombineShared;

    XPD_INLINE void prepare(const xpd_view_t &view, const xpd_job_t &job, Turn &turn)
    {
        prepare_combine(view, job, turn);
    }
    XPD_INLINE void preload(const xpd_view_t &, Shared &)
    {
    }
    XPD_INLINE void divide(const xpd_view_t &view, const xpd_job_t &job, Turn &turn)
    {
        divide_combine(view, job, turn);
    }
    XPD_INLINE void publish(const xpd_view_t &view, const xpd_job_t &job, Turn &turn,
                            Shared &shared)
    {
        if (xpd_job_folds_nodes(&view, &job))
            publish_by_node<Type, false>(view, job, turn, shared.runs, shared.terms[warp_id()]);
        else
            publish_combine<Type>(view, job, turn, shared.terms[warp_id()]);
    }
    XPD_INLINE void collect(const xpd_view_t &view, const xpd_job_t &job, Turn &turn,
                            Shared &shared)
    {
        collect_combine<Type>(view, job, turn, shared.terms[warp_id()]);
    }
};

struct Collective {
    using Shared = Sources;

    XPD_INLINE void prepare(const xpd_view_t &, const xpd_job_t &, Turn &)
    {
    }
    XPD_INLINE void preload(const xpd_view_t &, Shared &)
    {
    }
    XPD_INLINE void divide(const xpd_view_t &view, const xpd_job_t &job, Turn &turn)
    {
        turn.publishing.total = xpd_publish_pages(&view, &job);
        turn.parts = parts_for(turn.publishing, gridDim.x);
    }
    XPD_INLINE void publish(const xpd_view_t &view, const xpd_job_t &job, Turn &turn, Shared &)
    {
        publish_collective(view, job, turn);
    }
    XPD_INLINE void collect(const xpd_view_t &view, const xpd_job_t &job, Turn &turn,
                            Shared &shared)
    {
        collect_collective(view, job, turn, shared);
    }
};

#define KERNEL(name, body)                                                                         \
    extern "C" __global__ void __launch_bounds__(XPD_CUDA_THREADS, 1)                              \
        name(const __grid_constant__ xpd_view_t view, const __grid_constant__ xpd_job_t job)       \
    {                                                                                              \
        body(view, job);                                                                           \
    }

KERNEL(xpd_dispatch_bfloat16, run<Dispatch<Bf16>>)
KERNEL(xpd_dispatch_float16, run<Dispatch<Fp16>>)
KERNEL(xpd_dispatch_float32, run<Dispatch<Fp32>>)
KERNEL(xpd_combine_bfloat16, run<Combine<Bf16>>)
KERNEL(xpd_combine_float16, run<Combine<Fp16>>)
KERNEL(xpd_combine_float32, run<Combine<Fp32>>)
KERNEL(xpd_collective, run<Collective>)
#if XPD_WITH_SEQUELS
KERNEL(xpd_dispatch_rounds_bfloat16, run_sequel<DispatchRounds<Bf16>>)
KERNEL(xpd_dispatch_rounds_float16, run_sequel<DispatchRounds<Fp16>>)
KERNEL(xpd_dispatch_rounds_float32, run_sequel<DispatchRounds<Fp32>>)
KERNEL(xpd_combine_rounds_bfloat16, run_sequel<CombineRounds<Bf16>>)
KERNEL(xpd_combine_rounds_float16, run_sequel<CombineRounds<Fp16>>)
KERNEL(xpd_combine_rounds_float32, run_sequel<CombineRounds<Fp32>>)
#endif

extern "C" __global__ void xpd_ring(const __grid_constant__ xpd_view_t view,
                                    const __grid_constant__ xpd_job_t job,
                                    const __grid_constant__ xpd_job_t own)
{
    ring(view, job, own);
}

extern "C" __global__ void __launch_bounds__(XPD_CUDA_THREADS)
    xpd_copy_runs(const __grid_constant__ xpd_runs_copy_t copy)
{
    if ((copy.to | copy.from | copy.row_bytes) % sizeof(uint4))
        copy_runs<uint8_t>(copy);
    else
        copy_runs<uint4>(copy);
}

extern "C" __global__ void xpd_note(const __grid_constant__ xpd_note_t note)
{
    if (threadIdx.x < note.count)
        ((uint64_t *)note.to)[threadIdx.x] = note.words[threadIdx.x];
}

extern "C" __global__ void xpd_stamp(const __grid_constant__ xpd_view_t view, uint32_t label)
{
    mark(latest_view(view), label);
}
