/* Where things are in the caller's arrays. CPU and CUDA kernels share this. */
#ifndef XPD_KERNELS_ARRAYS_H
#define XPD_KERNELS_ARRAYS_H

#include "proto/layout.h"
#include "proto/parameters.h"

/*
 * The output row of one choice, or XPD_DROPPED if it does not fit. `index` is its token among those
 * received, `start` its expert's first packed row, and `number` its place within the expert.
 */
XPD_INLINE uint32_t xpd_output_row(const xpd_job_t *job, uint32_t index, uint32_t expert,
                                   uint32_t start, uint32_t number)
{
    if (xpd_layout_is(job->layout, XPD_IS_PADDED))
        return number < job->capacity ? expert * job->capacity + number : XPD_DROPPED;
    uint32_t row = xpd_layout_is(job->layout, XPD_IS_BY_TOKEN) ? index : start + number;
    return row < job->capacity ? row : XPD_DROPPED;
}

XPD_INLINE bool xpd_is_placed(uint32_t row)
{
    return row < XPD_DROPPED;
}

/* The first scale word of an output row. The others follow the job's `scale_step` apart. */
XPD_INLINE uint32_t *xpd_output_scales(const xpd_job_t *job, uint32_t row, uint32_t expert)
{
    uint32_t *scales = (uint32_t *)job->at[XPD_ARG_OUT_SCALES];
    if (!(job->flags & (XPD_JOB_COLUMN_MAJOR | XPD_JOB_SWIZZLED)))
        return scales + (uint64_t)row * job->scale_words;
    uint32_t part = xpd_layout_is(job->layout, XPD_IS_PADDED) ? expert : 0;
    uint64_t first = part * xpd_scale_capacity(job);
    uint32_t within = row - part * job->capacity;
    if (job->flags & XPD_JOB_SWIZZLED) {
        first += within - within % XPD_TILE_ROWS;
        within = within % 32 * 4 + within / 32 % 4;
    }
    return scales + first * job->scale_words + within;
}

/* Stores to an optional array of 4-byte elements. */
XPD_INLINE void xpd_output_word(const xpd_job_t *job, xpd_arg_t arg, uint64_t index, uint32_t word)
{
    if (job->at[arg])
        ((uint32_t *)job->at[arg])[index] = word;
}

/* The most tokens that any source has dispatched. A count gives it to the host, too. */
XPD_INLINE void xpd_output_most(const xpd_job_t *job, uint32_t ranks, uint32_t most)
{
    xpd_handle_head(job)->most_tokens = most;
    if (job->phases == XPD_PHASE_COUNT)
        xpd_output_word(job, XPD_ARG_OUT_SOURCE_COUNTS, ranks, most);
}

XPD_INLINE void xpd_output_run(const xpd_job_t *job, uint32_t index, uint32_t first, uint32_t count)
{
    xpd_covered_t run = {first, count};
    if (job->at[XPD_ARG_OUT_RUNS])
        ((xpd_covered_t *)job->at[XPD_ARG_OUT_RUNS])[index] = run;
}

/* One entry of BY_TOKEN's ids and weights. */
XPD_INLINE void xpd_output_choice(const xpd_job_t *job, uint64_t index, int32_t id, float weight)
{
    if (!(job->flags & XPD_JOB_OUT_IDS_64))
        xpd_output_word(job, XPD_ARG_OUT_IDS, index, (uint32_t)id);
    else if (job->at[XPD_ARG_OUT_IDS])
        ((int64_t *)job->at[XPD_ARG_OUT_IDS])[index] = id;
    if (job->at[XPD_ARG_OUT_WEIGHTS])
        ((float *)job->at[XPD_ARG_OUT_WEIGHTS])[index] = weight;
}

/* Writes an expert's count and offset, cut to what fits. Returns the capacity that it needs. */
XPD_INLINE uint32_t xpd_output_expert(const xpd_job_t *job, uint32_t expert, uint32_t start,
                                      uint32_t count)
{
    if (job->phases == XPD_PHASE_COUNT || xpd_layout_is(job->layout, XPD_IS_BY_TOKEN)) {
        xpd_output_word(job, XPD_ARG_OUT_COUNTS, expert, count);
        return 0;
    }
    bool padded = xpd_layout_is(job->layout, XPD_IS_PADDED);
    uint32_t taken = padded ? 0 : xpd_min(start, job->capacity);
    uint32_t fits = xpd_min(count, job->capacity - taken);
    uint32_t first = padded ? expert * job->capacity : taken;
    xpd_output_word(job, XPD_ARG_OUT_COUNTS, expert, fits);
    xpd_output_word(job, XPD_ARG_OUT_OFFSETS, expert, first);
    xpd_output_run(job, expert, first, fits);
    return padded || count == 0 ? count : start + count;
}

/* Marks an output row as one that a source has promised, and that has not come. */
XPD_INLINE void xpd_output_void(const xpd_job_t *job, uint32_t row)
{
    if (!xpd_is_placed(row))
        return;
    xpd_output_word(job, XPD_ARG_OUT_SOURCES, row, XPD_NONE);
    if (!xpd_layout_is(job->layout, XPD_IS_BY_TOKEN))
        xpd_output_word(job, XPD_ARG_OUT_WEIGHTS, row, 0);
    for (uint32_t k = 0; xpd_layout_is(job->layout, XPD_IS_BY_TOKEN) && k < job->top_k; k++)
        xpd_output_choice(job, (uint64_t)row * job->top_k + k, -1, 0);
}

XPD_INLINE uint64_t xpd_output_rows(const xpd_view_t *view, const xpd_job_t *job)
{
    return xpd_job_rows(job, xpd_local_experts(view, job));
}

#endif
