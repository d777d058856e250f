/*
 * Under a memory budget, a dispatch or a combine takes as many rounds as the rank with the most
 * tokens needs. Each round is an operation, and moves the rows of one run of every rank's tokens.
 * The first also carries all of a dispatch's routes, so every row's place is known from the start.
 * CPU and CUDA kernels share this.
 */
#ifndef XPD_KERNELS_ROUNDS_H
#define XPD_KERNELS_ROUNDS_H

#include "proto/layout.h"

/* In a group with rounds, a parcel's origin holds its source's tokens from this bit up. */
#define XPD_ORIGIN_BITS 47
#define XPD_ORIGIN_MASK ((1ULL << XPD_ORIGIN_BITS) - 1)

typedef struct {
    uint32_t first, end;
} xpd_run_t;

XPD_INLINE uint32_t xpd_round_tokens(const xpd_shape_t *shape, const xpd_job_t *job)
{
    return job->kind == XPD_KIND_COMBINE && (job->flags & XPD_JOB_UNFOLDED)
               ? xpd_parcel_rows(shape) / shape->top_k
               : xpd_parcel_tokens(shape);
}

/* The rounds after the first, if no rank has more than `most_tokens`. */
XPD_INLINE uint32_t xpd_later_rounds(const xpd_shape_t *shape, const xpd_job_t *job,
                                     uint32_t most_tokens)
{
    return most_tokens ? (most_tokens - 1) / xpd_round_tokens(shape, job) : 0;
}

XPD_INLINE uint32_t xpd_tokens_before(const xpd_view_t *view, const xpd_job_t *job, uint64_t round,
                                      uint32_t most)
{
    return (uint32_t)xpd_smaller(round * xpd_round_tokens(&view->shape, job), most);
}

/* Which of this rank's tokens a round moves. */
XPD_INLINE xpd_run_t xpd_round_sent(const xpd_view_t *view, const xpd_job_t *job, uint64_t round)
{
    xpd_run_t run = {xpd_tokens_before(view, job, round, job->tokens),
                     xpd_tokens_before(view, job, round + 1, job->tokens)};
    return run;
}

/* Where a source's tokens of that round begin in the handle. They ascend by source, then token. */
XPD_INLINE uint32_t xpd_received_before(const xpd_view_t *view, const xpd_job_t *job,
                                        uint32_t source, uint64_t round)
{
    uint32_t token = xpd_tokens_before(view, job, round, view->shape.max_tokens), low = 0;
    uint32_t high =
        xpd_min(*(volatile uint32_t *)&xpd_handle_head(job)->received, xpd_max_received(view));
    while (low < high) {
        uint32_t middle = low + (high - low) / 2, from = xpd_received(view, job, middle)->source;
        uint32_t theirs = xpd_whence(view, job, middle)->token;
        if (from < source || (from == source && theirs < token))
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

/* Which of the handle's received tokens the job's round moves, of one source's. */
XPD_INLINE xpd_run_t xpd_round_received(const xpd_view_t *view, const xpd_job_t *job,
                                        uint32_t source)
{
    xpd_run_t run = {xpd_received_before(view, job, source, job->round),
                     xpd_received_before(view, job, source, job->round + 1ULL)};
    return run;
}

/* A received token's rows in the combine parcel for its source, if there were no rounds. */
XPD_INLINE xpd_run_t xpd_answer_rows(const xpd_view_t *view, const xpd_job_t *job, uint32_t index,
                                     uint32_t *mask)
{
    const volatile xpd_received_t *received = xpd_received(view, job, index);
    *mask = received->mask & xpd_top_k_mask(view);
    bool unfolded = job->flags & XPD_JOB_UNFOLDED;
    uint32_t first = unfolded ? received->unfolded_row : received->folded_row;
    xpd_run_t rows = {first, first + (unfolded ? (uint32_t)XPD_POPCOUNT(*mask) : 1)};
    return rows;
}

/* Likewise for a run of one source's. */
XPD_INLINE xpd_run_t xpd_answer_run(const xpd_view_t *view, const xpd_job_t *job, xpd_run_t run)
{
    uint32_t unused;
    xpd_run_t rows = {0, 0};
    if (run.first < run.end) {
        rows.first = xpd_answer_rows(view, job, run.first, &unused).first;
        rows.end = xpd_answer_rows(view, job, run.end - 1, &unused).end;
    }
    return rows;
}

/* The bytes of a combine's parcel in the job's round, if its reader is on another node. */
XPD_INLINE uint64_t xpd_answer_bytes(const xpd_view_t *view, const xpd_job_t *job, uint32_t seat)
{
    if (!xpd_has_rounds(&view->shape) || !xpd_is_remote(view, seat))
        return xpd_owed_bytes(view, job, seat);
    xpd_run_t rows =
        xpd_answer_run(view, job, xpd_round_received(view, job, xpd_seated(view, seat)));
    return (uint64_t)(rows.end - rows.first) * xpd_row_stride(&view->shape, XPD_FORMAT_PLAIN);
}

#endif
