/*
 * Under a memory budget, a dispatch or a combine takes as many rounds as the rank with the most
 * tokens needs. Each round is an operation, and moves the rows of one run of every rank's tokens.
 * The first also carries all of a dispatch's routes, so every row's place is known from the start.
 */
#ifndef XPD_KERNELS_CPU_ROUNDS_H
#define XPD_KERNELS_CPU_ROUNDS_H

#include "proto/layout.h"

/* In a group with rounds, a parcel's origin holds its source's tokens from this bit up. */
#define XPD_ORIGIN_BITS 47

typedef struct {
    uint32_t first, end;
} xpd_run_t;

static inline uint32_t xpd_round_tokens(const xpd_shape_t *shape, const xpd_job_t *job)
{
    return job->kind == XPD_KIND_COMBINE && (job->flags & XPD_JOB_UNFOLDED)
               ? xpd_parcel_rows(shape) / shape->top_k
               : xpd_parcel_tokens(shape);
}

/* Which of this rank's tokens the job's round moves. */
xpd_run_t xpd_round_sent(const xpd_view_t *view, const xpd_job_t *job);

/* Which of the handle's received tokens it moves, of one source's. Only if there are rounds. */
xpd_run_t xpd_round_received(const xpd_view_t *view, const xpd_job_t *job, uint32_t source);

#endif
