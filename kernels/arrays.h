/* Where things are in the caller's arrays. CPU and CUDA kernels share this. */
#ifndef XPD_KERNELS_ARRAYS_H
#define XPD_KERNELS_ARRAYS_H

#include "proto/in_place.h"

/*
 * The output row of one choice, or XPD_NONE if it does not fit. `index` is its token among those
 * received, `start` its expert's first packed row, and `number` its place within the expert.
 */
XPD_INLINE uint32_t xpd_output_row(const xpd_job_t *job, uint32_t index, uint32_t expert,
                                   uint32_t start, uint32_t number)
{
    if (job->layout == XPD_LAYOUT_BY_EXPERT_PADDED)
        return number < job->capacity ? expert * job->capacity + number : XPD_NONE;
    uint32_t row = job->layout == XPD_LAYOUT_BY_TOKEN ? index : start + number;
    return row < job->capacity ? row : XPD_NONE;
}

/* The first scale word of an output row. The others follow xpd_scale_step() words apart. */
XPD_INLINE uint32_t *xpd_output_scales(const xpd_job_t *job, uint32_t row, uint32_t expert)
{
    uint32_t *scales = (uint32_t *)job->at[XPD_ARG_OUT_SCALES];
    if (!(job->flags & XPD_JOB_COLUMN_MAJOR))
        return scales + (uint64_t)row * job->scale_words;
    uint64_t first = job->layout == XPD_LAYOUT_BY_EXPERT_PADDED ? expert * job->capacity : 0;
    return scales + first * job->scale_words + (row - first);
}

XPD_INLINE uint64_t xpd_scale_step(const xpd_job_t *job)
{
    return job->flags & XPD_JOB_COLUMN_MAJOR ? job->capacity : 1;
}

/* Stores to an optional array of 4-byte elements. */
XPD_INLINE void xpd_output_word(const xpd_job_t *job, xpd_arg_t arg, uint64_t index, uint32_t word)
{
    if (job->at[arg])
        ((uint32_t *)job->at[arg])[index] = word;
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
    if (job->phases == XPD_PHASE_COUNT || job->layout == XPD_LAYOUT_BY_TOKEN) {
        xpd_output_word(job, XPD_ARG_OUT_COUNTS, expert, count);
        return 0;
    }
    bool padded = job->layout == XPD_LAYOUT_BY_EXPERT_PADDED;
    uint32_t taken = padded ? 0 : xpd_min(start, job->capacity);
    xpd_output_word(job, XPD_ARG_OUT_COUNTS, expert, xpd_min(count, job->capacity - taken));
    xpd_output_word(job, XPD_ARG_OUT_OFFSETS, expert, padded ? expert * job->capacity : taken);
    return padded || count == 0 ? count : start + count;
}

/* A row of a combine's input, or NULL if the dispatch had no room for it. */
XPD_INLINE const char *xpd_input_row(const xpd_view_t *view, const xpd_job_t *job, uint32_t row)
{
    if (row >= xpd_job_rows(job, view->local_experts))
        return NULL;
    const char *rows = xpd_job_is_in_place(job) ? xpd_area_of(view, view->seat) + job->area_offset
                                                : (const char *)job->at[XPD_ARG_ROWS];
    return rows + (uint64_t)row * xpd_row_bytes(&view->shape, XPD_FORMAT_PLAIN);
}

#endif
