/* A job: one call of the library, as the kernels take it. */
#ifndef XPD_PROTO_JOB_H
#define XPD_PROTO_JOB_H

#include "proto/shape.h"

enum {
    XPD_KIND_DISPATCH = 1,
    XPD_KIND_COMBINE = 2,
    /* The collectives, which are always whole. See proto/collective.h. */
    XPD_KIND_BARRIER = 3,
    XPD_KIND_ALL_REDUCE = 4,
    XPD_KIND_EXCHANGE = 5
};

enum {
    XPD_PHASE_PUBLISH = 1,
    XPD_PHASE_COLLECT = 2,
    XPD_PHASE_COUNT = 4, /* A dispatch's collect that writes only counts and consumes nothing. */
    XPD_PHASE_END = 8    /* Added by the daemon: an in-place combine's readers have acknowledged. */
};

enum {
    XPD_JOB_IDS_64 = 1,
    XPD_JOB_OUT_IDS_64 = 2,
    XPD_JOB_REPEAT = 4,
    XPD_JOB_UNFOLDED = 8,
    XPD_JOB_COLUMN_MAJOR = 16,
    /* The input outlives the collect, so a rank's rows for itself can skip the window. */
    XPD_JOB_WHOLE = 32,
    XPD_JOB_COUNTED = 64,  /* A collect whose count has done the waiting. */
    XPD_JOB_IN_PLACE = 128 /* A whole combine, without ROWS: see proto/in_place.h. */
};

/* A job's arrays. Those from XPD_ARG_OUT_ROWS on are outputs. */
typedef enum {
    XPD_ARG_HANDLE,
    XPD_ARG_ROWS,
    XPD_ARG_SCALES,
    XPD_ARG_IDS,
    XPD_ARG_WEIGHTS,
    XPD_ARG_BIAS_0,
    XPD_ARG_BIAS_1,
    XPD_ARG_MOVES,
    XPD_ARG_OUT_ROWS,
    XPD_ARG_OUT_SCALES,
    XPD_ARG_OUT_COUNTS,
    XPD_ARG_OUT_OFFSETS,
    XPD_ARG_OUT_SOURCE_COUNTS,
    XPD_ARG_OUT_SOURCES,
    XPD_ARG_OUT_WEIGHTS,
    XPD_ARG_OUT_IDS,
    XPD_ARG_OUT_LACKING,
    XPD_ARG_OUT_RUNS, /* Which rows of a dispatch's output are in use; see proto/runs.h. */
    XPD_ARG_COUNT
} xpd_arg_t;

typedef struct {
    uint32_t kind, phases, flags;
    uint32_t ticket;   /* Where in the handle a publish leaves its epoch for the collect. */
    uint32_t sequence; /* Set by the daemon: the ring job that this launch completes, or 0. */
    uint32_t tokens, format, scale_words, scale_token_stride, scale_word_stride;
    uint32_t layout, capacity, alignment; /* Of a dispatch's output, and so a combine's input. */
    uint32_t round;                       /* Set by the daemon. From 0. */
    uint32_t local_experts; /* That its arrays were made for. A graph can outlast a readmit. */
    int32_t tag;
    uint64_t in_bytes, out_bytes; /* Of a collective's ROWS and OUT_ROWS. */
    union {
        struct {
            uint64_t count; /* The whole call's. */
            uint32_t dtype, op, step;
        } reduce;
        struct {
            uint32_t moves[2], pages[2]; /* By side. */
        } exchange;
        uint64_t area_offset; /* Of an in-place combine's rows. */
    };
    /* Addresses for a kernel; references on the ring; 0 if absent. */
    uint64_t at[19];
} xpd_job_t;

/* A reference names a byte of a daemon-owned buffer. Buffers are numbered from 1. */
#define XPD_REFERENCE_SHIFT 48
#define XPD_REFERENCE(buffer, offset) ((uint64_t)(buffer) << XPD_REFERENCE_SHIFT | (offset))

/* The rows that a dispatch's output has room for. */
XPD_INLINE uint64_t xpd_job_rows(const xpd_job_t *job, uint32_t local_experts)
{
    return (uint64_t)job->capacity *
           (job->layout == XPD_LAYOUT_BY_EXPERT_PADDED ? local_experts : 1);
}

XPD_INLINE int64_t xpd_job_id(const xpd_job_t *job, uint32_t index)
{
    if (job->flags & XPD_JOB_IDS_64)
        return ((const int64_t *)job->at[XPD_ARG_IDS])[index];
    return ((const int32_t *)job->at[XPD_ARG_IDS])[index];
}

XPD_INLINE bool xpd_job_is_collective(const xpd_job_t *job)
{
    return job->kind >= XPD_KIND_BARRIER;
}

XPD_INLINE bool xpd_job_is_in_place(const xpd_job_t *job)
{
    return job->flags & XPD_JOB_IN_PLACE;
}

XPD_INLINE bool xpd_job_has_rounds(const xpd_shape_t *shape, const xpd_job_t *job)
{
    return xpd_has_rounds(shape) && !xpd_job_is_collective(job);
}

/* Whether the job's call may go on after its first operation, on some placement of the ranks. */
XPD_INLINE bool xpd_job_may_go_on(const xpd_shape_t *shape, const xpd_job_t *job)
{
    return xpd_job_has_rounds(shape, job) ||
           (xpd_folds_nodes(shape) && job->kind == XPD_KIND_COMBINE);
}

/* Whether the job routes anew, and so is its handle's origin. */
XPD_INLINE bool xpd_job_makes_handle(const xpd_job_t *job)
{
    return job->kind == XPD_KIND_DISPATCH && !(job->flags & XPD_JOB_REPEAT);
}

#ifndef __CUDACC__
/* What a job's arrays depend on, beside the job. */
typedef struct {
    xpd_shape_t shape;
    uint32_t local_experts;
    uint64_t handle_bytes;
} xpd_extents_t;

/*
 * Checks every field, and that each array that is needed is there and aligned. Gives each array's
 * size, and clears the addresses of those that the job does not use. The library runs this for
 * its messages, and the daemon because it trusts no client.
 */
xpd_status_t xpd_job_check(const xpd_extents_t *extents, xpd_job_t *job,
                           uint64_t bytes[XPD_ARG_COUNT]);
#endif

#endif
