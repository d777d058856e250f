/*
 * A failed collect must not leave an earlier step's values, or half of its own, for a caller who
 * has long gone on. Each block that learns of the failure overwrites the whole output, after its
 * own stores. So blocks need no order among them, and a collect that goes well pays nothing.
 */
#pragma once

#include "kernels/collective.h"
#include "kernels/cuda/fault.cuh"

XPD_INLINE void fill(uint64_t array, uint64_t bytes, uint8_t value, uint32_t threads)
{
#pragma unroll 1
    for (uint64_t i = threadIdx.x; array && i < bytes; i += threads)
        ((uint8_t *)array)[i] = value;
}

/* The block's first `threads`. A dispatch has received nothing. Any other output has every bit set:
 * NaN. */
XPD_COLD void spoil(const xpd_view_t &view, const xpd_job_t &job, uint32_t threads)
{
    uint64_t rows = job.at[XPD_ARG_OUT_ROWS];
    if (job.kind == XPD_KIND_DISPATCH) {
        uint64_t id_bytes = job.flags & XPD_JOB_OUT_IDS_64 ? 8 : 4;
        fill(job.at[XPD_ARG_OUT_COUNTS], job.local_experts * sizeof(uint32_t), 0, threads);
        fill(job.at[XPD_ARG_OUT_SOURCE_COUNTS], view.shape.ranks * sizeof(uint32_t), 0, threads);
        fill(job.at[XPD_ARG_OUT_IDS], id_bytes * job.capacity * job.top_k, 0xff, threads);
    } else if (job.kind == XPD_KIND_COMBINE) {
        fill(rows, (uint64_t)job.tokens * job.row_bytes, 0xff, threads);
        fill(job.at[XPD_ARG_OUT_EXTRA], (uint64_t)job.tokens * job.extra_bytes, 0xff, threads);
    } else if (job.kind == XPD_KIND_ALL_REDUCE) {
        fill(rows, job.out_bytes, 0xff, threads);
    }
#pragma unroll 1
    for (uint32_t i = 0; rows && i < xpd_move_count(&job, XPD_RECEIVES); i++) {
        xpd_move_t move = xpd_move(&view, &job, XPD_RECEIVES, i);
        fill(rows + move.offset, move.bytes, 0xff, threads);
    }
}
