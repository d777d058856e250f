/* A readmit changes the view, while captured graphs keep the one that they were given. */
#pragma once

#include "kernels/cuda/fault.cuh"

/* The view that a readmit has left, which a captured one may predate. */
XPD_INLINE const xpd_view_t &latest_view(const xpd_view_t &given)
{
    return XPD_WITH_MASKS && given.latest ? *(const xpd_view_t *)given.latest : given;
}

XPD_INLINE bool is_latest(const xpd_view_t &given)
{
    return !given.latest || ((const xpd_view_t *)given.latest)->generation == given.generation;
}

/* All threads. The latest view, kept in shared memory. */
XPD_INLINE const xpd_view_t &fetch_view(const xpd_view_t &given)
{
    if constexpr (!XPD_WITH_MASKS) {
        return given;
    } else {
        __shared__ xpd_view_t view;
        for_threads(sizeof view / sizeof(uint64_t), [&](uint32_t i) {
            ((uint64_t *)&view)[i] = ((const uint64_t *)&latest_view(given))[i];
        });
        __syncthreads();
        return view;
    }
}

/* Fails the rank if a readmit has given it more experts than a captured job's arrays hold. */
XPD_INLINE bool is_outgrown(const xpd_view_t &view, const xpd_job_t &job)
{
    bool by_expert = xpd_layout_is(job.layout, XPD_IS_PADDED) || job.at[XPD_ARG_OUT_COUNTS] ||
                     job.at[XPD_ARG_OUT_OFFSETS] ||
                     (job.at[XPD_ARG_OUT_RUNS] && !xpd_layout_is(job.layout, XPD_IS_BY_TOKEN));
    if (!xpd_masks(&view.shape) || !by_expert ||
        xpd_local_experts(&view, &job) <= job.local_experts)
        return false;
    await_last_kernel();
    if (threadIdx.x == 0)
        report_failure(
            view,
            {XPD_ERR_MISMATCH, XPD_FAULT_OUTGROWN, 0, {job.local_experts, view.local_experts}});
    return true;
}
