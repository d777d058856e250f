/* The kernels' entry points. runner.c names them in the launch plan. */
#include "kernels/cuda/choices.cuh"
#include "kernels/cuda/collective.cuh"
#include "kernels/cuda/combine.cuh"
#include "kernels/cuda/dispatch.cuh"
#include "kernels/cuda/ring.cuh"
#include "kernels/cuda/weights.cuh"
#include "proto/parameters.h"

#define KERNEL(name, ...)                                                                          \
    extern "C" __global__ void __launch_bounds__(XPD_CUDA_THREADS, 1)                              \
        name(const __grid_constant__ xpd_view_t view, const __grid_constant__ xpd_job_t job)       \
    {                                                                                              \
        __VA_ARGS__(view, job);                                                                    \
    }

#define KERNELS(name, Operation)                                                                   \
    KERNEL(name##_bfloat16, run<Operation<Bf16>, Operation<AnyType>>)                              \
    KERNEL(name##_float16, run<Operation<Fp16>, Operation<AnyType>>)                               \
    KERNEL(name##_float32, run<Operation<Fp32>, Operation<AnyType>>)

#if XPD_WITH_STEPS
KERNEL(xpd_dispatch_in_steps, run<Dispatch<AnyType>>)
KERNEL(xpd_combine_in_steps, run<Combine<AnyType>>)
KERNEL(xpd_dispatch_in_lines, run_lined<Dispatch<AnyType>>)
KERNEL(xpd_combine_in_lines, run_lined<Combine<AnyTypeApart>>)
KERNEL(xpd_weights, run<Weights>)
#elif XPD_WITH_WAVES
KERNELS(xpd_dispatch_in_waves, Dispatch)
KERNELS(xpd_combine_in_waves, Combine)
#else
KERNELS(xpd_dispatch, Dispatch)
KERNELS(xpd_combine, Combine)
KERNEL(xpd_collective, run<Collective>)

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

extern "C" __global__ void __launch_bounds__(XPD_CUDA_THREADS)
    xpd_choices_kernel(const __grid_constant__ xpd_choices_job_t job)
{
    count_choices(job);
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
#endif
