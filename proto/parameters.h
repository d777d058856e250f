/* What CUDA kernels are launched with, beside a job. */
#ifndef XPD_PROTO_PARAMETERS_H
#define XPD_PROTO_PARAMETERS_H

#include "proto/job.h"

/* This leaves each thread 80 registers. With 1,024 threads and 64, the sums spill. */
#define XPD_CUDA_THREADS 768

/*
 * A note carries host words to GPU memory as a kernel's parameter. Unlike a copy's source, a
 * parameter is taken at the launch or capture, so nothing has to outlive the call.
 */
#define XPD_NOTE_WORDS 256

typedef struct {
    uint64_t to, count;
    uint64_t words[XPD_NOTE_WORDS];
} xpd_note_t;

typedef struct {
    xpd_count_choices_t call;
    uint32_t ranks;
} xpd_choices_job_t;

/* A choice's expert, or XPD_MAX_EXPERTS. */
XPD_INLINE uint32_t xpd_chosen(const xpd_count_choices_t *call, uint32_t token, uint32_t k)
{
    uint32_t index = token * (uint32_t)call->top_k + k;
    int64_t id = call->id_type == XPD_INT64 ? ((const int64_t *)call->ids)[index]
                                            : ((const int32_t *)call->ids)[index];
    return (uint64_t)id < (uint64_t)call->experts ? (uint32_t)id : XPD_MAX_EXPERTS;
}

/* A block's task is one of the three counts, or else one flag for each of its threads. */
#define XPD_CHOICES_COUNTS 3

XPD_INLINE uint32_t xpd_choices_tasks(const xpd_choices_job_t *job)
{
    uint32_t flags = job->call.in_rank ? (uint32_t)job->call.tokens * job->ranks : 0;
    return XPD_CHOICES_COUNTS + xpd_ceil_div(flags, XPD_CUDA_THREADS);
}

/*
 * An array that is shaped like a dispatch's output may be mostly padding. So a dispatch can list
 * the runs of rows that its counts cover, and staging copies only those.
 */
/* One for each local expert; by token, one in all. */
typedef struct {
    uint32_t first, count;
} xpd_covered_t;

typedef struct {
    uint64_t to, from, runs;
    uint32_t run_count, rows, row_bytes;
} xpd_runs_copy_t;

typedef struct {
    uint64_t offset, bytes;
} xpd_byte_run_t;

/* Kept within the arrays, since a failed dispatch leaves an earlier one's list. */
XPD_INLINE xpd_byte_run_t xpd_copied_run(const xpd_runs_copy_t *copy, uint32_t index)
{
    xpd_covered_t run = ((const xpd_covered_t *)copy->runs)[index];
    uint64_t first = xpd_smaller(run.first, copy->rows);
    xpd_byte_run_t found = {first * copy->row_bytes,
                            xpd_smaller(run.count, copy->rows - first) * copy->row_bytes};
    return found;
}

#endif
