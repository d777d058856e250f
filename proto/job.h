/* A job: one call of the library, as the kernels take it. */
#ifndef XPD_PROTO_JOB_H
#define XPD_PROTO_JOB_H

#include "proto/formats.h"
#include "proto/steps.h"

#include <stdalign.h>

enum {
    XPD_CAN_COUNT = 1,      /* It has XPD_PHASE_COUNT. */
    XPD_CAN_BE_IN_PLACE = 2 /* It takes XPD_JOB_IN_PLACE. */
};

/*
 * The operations: a kind, its name in reports and in a sentence, its traits, and the function of
 * job.c that checks it and lists its arrays. Kinds count from 1. Those from the barrier on are the
 * collectives, which are always whole and share their kernels; see proto/collective.h.
 */
#define XPD_OPERATIONS(ROW)                                                                        \
    ROW(XPD_KIND_DISPATCH, "dispatch", "a dispatch", XPD_CAN_COUNT | XPD_CAN_BE_IN_PLACE,          \
        check_dispatch)                                                                            \
    ROW(XPD_KIND_COMBINE, "combine", "a combine", XPD_CAN_BE_IN_PLACE, check_combine)              \
    ROW(XPD_KIND_BARRIER, "barrier", "a barrier", 0, check_collective)                             \
    ROW(XPD_KIND_ALL_REDUCE, "all_reduce", "an all-reduce", 0, check_all_reduce)                   \
    ROW(XPD_KIND_EXCHANGE, "exchange", "an exchange", 0, check_exchange)

#define XPD_KIND_OF_ROW(kind, ...) kind,
enum { XPD_KIND_NONE, XPD_OPERATIONS(XPD_KIND_OF_ROW) XPD_KINDS };

enum {
    XPD_PHASE_PUBLISH = 1,
    XPD_PHASE_COLLECT = 2, /* Every step after the first; see proto/steps.h. */
    XPD_PHASE_COUNT = 4    /* A dispatch's collect that writes only counts and consumes nothing. */
};

enum {
    XPD_JOB_IDS_64 = 1,
    XPD_JOB_OUT_IDS_64 = 2,
    XPD_JOB_REPEAT = 4,
    XPD_JOB_UNFOLDED = 8,
    XPD_JOB_COLUMN_MAJOR = 16,
    /* The input outlives the collect, so a rank's rows for itself can skip the window. */
    XPD_JOB_WHOLE = 32,
    XPD_JOB_COUNTED = 64,   /* A collect whose count has done the waiting. */
    XPD_JOB_IN_PLACE = 128, /* A whole call whose received rows are in the area, not in an array. */
    XPD_JOB_LINES = 256,    /* Its dispatch is small enough for lines. */
    XPD_JOB_SWIZZLED = 512, /* Like COLUMN_MAJOR, an order of the output's scales. */
    XPD_JOB_WEIGHTS = 1024  /* A combine that moves only its weights; see kernels/weights.h. */
};

/* A job's arrays. The first three are its handle's. Those from XPD_ARG_OUT_ROWS on are outputs. */
typedef enum {
    XPD_ARG_HANDLE,
    XPD_ARG_SENT,
    XPD_ARG_RECEIVED,
    XPD_ARG_ROWS,
    XPD_ARG_SCALES, /* Of opaque rows, or else a format's global scale. */
    XPD_ARG_EXTRA,
    XPD_ARG_IDS,
    XPD_ARG_WEIGHTS,
    XPD_ARG_IN_RANK,
    XPD_ARG_BIAS_0,
    XPD_ARG_BIAS_1,
    XPD_ARG_MOVES,
    XPD_ARG_OUT_ROWS,
    XPD_ARG_OUT_SCALES,
    XPD_ARG_OUT_EXTRA,
    XPD_ARG_OUT_COUNTS,
    XPD_ARG_OUT_OFFSETS,
    XPD_ARG_OUT_SOURCE_COUNTS, /* A count adds a word: the most tokens that any source has. */
    XPD_ARG_OUT_ALL_COUNTS,
    XPD_ARG_OUT_SOURCES,
    XPD_ARG_OUT_WEIGHTS,
    XPD_ARG_OUT_IDS,
    XPD_ARG_OUT_LACKING,
    XPD_ARG_OUT_RUNS, /* Which rows of a dispatch's output are in use; see proto/parameters.h. */
    XPD_ARG_COUNT
} xpd_arg_t;

/* What all ranks must agree on in a call. xpd_job_check() packs it, and control.c reads it. */
typedef struct {
    alignas(16) uint32_t operation; /* From bit 0: kind:4 format:4 mode:4 dtype:4 top_k:6. */
    uint32_t shape;                 /* hidden:19 experts:13 */
    uint32_t side;                  /* scale_words:16 extra_bytes:16 */
    int32_t tag;
} xpd_signature_t;

XPD_INLINE uint32_t xpd_signed_kind(const xpd_signature_t *signature)
{
    return signature->operation & 15;
}

XPD_INLINE uint32_t xpd_signed_top_k(const xpd_signature_t *signature)
{
    return signature->operation >> 16 & 63;
}

XPD_INLINE uint32_t xpd_signed_experts(const xpd_signature_t *signature)
{
    return signature->shape >> 19;
}

enum { XPD_MODE_REPEAT = 1, XPD_MODE_UNFOLDED = 2, XPD_MODE_IN_PLACE = 4, XPD_MODE_WEIGHTS = 8 };
/* In place of a combine's `operation`, for a reader whose tokens the dispatch has lacked. */
#define XPD_OPERATION_MASKED 15

typedef struct {
    uint32_t kind, phases, flags;
    uint32_t ticket;   /* Where in the handle a publish leaves its epoch for the collect. */
    uint32_t sequence; /* Set by the daemon: the ring job that this launch may complete, or 0. */
    uint32_t step;     /* Set by the daemon: the one step of the collect to take. With 0, all. */

    /* The call's shape. */
    uint32_t tokens, max_tokens; /* This rank's, and the most that any may have. */
    uint32_t experts, top_k, hidden, dtype, format, scale_words, extra_bytes;
    int32_t tag;
    uint32_t sms;         /* The most to use, or 0. */
    uint32_t most_tokens; /* What the host knows that no rank exceeds, for its choice of kernel. */

    uint32_t scale_token_stride, scale_word_stride;
    uint32_t layout, capacity, alignment; /* Of a dispatch's output, and so a combine's input. */
    uint32_t local_experts; /* That its arrays were made for. A graph can outlast a readmit. */
    uint32_t max_received;  /* The tokens that the handle has room for. */

    /* xpd_job_check() works these out. */
    uint32_t traits;             /* Of its format. */
    uint32_t scale_step;         /* In the output, from one of a row's scale words to the next. */
    uint32_t row_bytes;          /* As a row arrives. Only a quantised combine's travel shorter. */
    uint32_t stride, row_offset; /* Of a ring's rows with their side data, and within one. */
    uint32_t ring_tokens, ring_rows; /* An unfolded combine has a row for each choice. */
    xpd_signature_t signature;

    /* The launcher works these out, for a GPU. See proto/lines.h. */
    struct {
        uint32_t row_strips, token_strips;
        uint32_t side_words; /* A dispatched token's scale words, and then the caller's bytes. */
        uint32_t too_many;   /* The fewest tokens that do not fit. */
    } lines;

    uint64_t in_bytes, out_bytes; /* Of a collective's ROWS and OUT_ROWS. */
    union {
        struct {
            uint64_t count; /* The whole call's. */
            uint32_t op, pass;
        } reduce;
        struct {
            uint32_t moves[2], pages[2]; /* By side. */
        } exchange;
        uint64_t area_offset; /* Of rows in place. */
    };
    /* Addresses for a kernel; references on the ring; 0 if absent. */
    uint64_t at[XPD_ARG_COUNT];
} xpd_job_t;

/* A reference names a byte of a daemon-owned buffer. Buffers are numbered from 1. */
#define XPD_REFERENCE_SHIFT 48
#define XPD_REFERENCE(buffer, offset) ((uint64_t)(buffer) << XPD_REFERENCE_SHIFT | (offset))

/* The rows that a dispatch's output has room for. */
XPD_INLINE uint64_t xpd_job_rows(const xpd_job_t *job, uint32_t local_experts)
{
    return (uint64_t)job->capacity *
           (xpd_layout_is(job->layout, XPD_IS_PADDED) ? local_experts : 1);
}

/* Swizzled scales lie in tiles of so many rows and one word. */
#define XPD_TILE_ROWS 128

/* The rows that its scales have room for: for each expert, if the layout is padded. */
XPD_INLINE uint64_t xpd_scale_capacity(const xpd_job_t *job)
{
    return job->flags & XPD_JOB_SWIZZLED ? xpd_round_up(job->capacity, XPD_TILE_ROWS)
                                         : job->capacity;
}

XPD_INLINE int64_t xpd_job_id(const xpd_job_t *job, uint32_t index)
{
    if (job->flags & XPD_JOB_IDS_64)
        return ((const int64_t *)job->at[XPD_ARG_IDS])[index];
    return ((const int32_t *)job->at[XPD_ARG_IDS])[index];
}

/* Whether the caller has kept a token from a rank. */
XPD_INLINE bool xpd_job_bars(const xpd_job_t *job, uint32_t ranks, uint32_t token, uint32_t rank)
{
    const uint8_t *in_rank = (const uint8_t *)job->at[XPD_ARG_IN_RANK];
    return in_rank && !in_rank[token * ranks + rank];
}

XPD_INLINE bool xpd_job_is_collective(const xpd_job_t *job)
{
    return job->kind >= XPD_KIND_BARRIER;
}

XPD_INLINE bool xpd_job_is_in_place(const xpd_job_t *job)
{
    return job->flags & XPD_JOB_IN_PLACE;
}

/* Whether neighbours read the caller's own rows. */
XPD_INLINE bool xpd_job_lends(const xpd_job_t *job)
{
    return xpd_job_is_in_place(job) && job->kind == XPD_KIND_COMBINE;
}

XPD_INLINE bool xpd_job_sends_weights(const xpd_job_t *job)
{
    return XPD_WITH_STEPS && job->kind == XPD_KIND_COMBINE && (job->flags & XPD_JOB_WEIGHTS);
}

/* Whether a combine's rings hold rows in XPD_COMBINE_FORMAT, each with its exponents after it. */
XPD_INLINE bool xpd_job_packs(const xpd_job_t *job)
{
    return XPD_WITH_STEPS && job->kind == XPD_KIND_COMBINE && job->format;
}

XPD_INLINE uint32_t xpd_exponents_offset(const xpd_job_t *job)
{
    return (uint32_t)xpd_round_up(job->hidden, 16);
}

/* With those. Side data is summed in vectors, so it must be aligned too. */
XPD_INLINE uint32_t xpd_packed_bytes(const xpd_job_t *job)
{
    return xpd_exponents_offset(job) + (uint32_t)xpd_round_up(4ULL * job->scale_words, 16);
}

/* The chunks after the first that a rank with so many tokens takes. */
XPD_INLINE uint32_t xpd_later_chunks(const xpd_shape_t *shape, const xpd_job_t *job,
                                     uint32_t tokens)
{
    if (!xpd_streams(shape) || tokens <= job->ring_tokens)
        return 0;
    return xpd_ceil_div(tokens, job->ring_tokens / XPD_RING_CHUNKS);
}

typedef struct {
    uint32_t first, end;
} xpd_run_t;

/* Which of those tokens a chunk moves. */
XPD_INLINE xpd_run_t xpd_chunk_tokens(const xpd_shape_t *shape, const xpd_job_t *job,
                                      uint32_t tokens, uint32_t chunk)
{
    xpd_run_t run = {0, 0};
    uint64_t each = job->ring_tokens / XPD_RING_CHUNKS;
    if (!xpd_streams(shape) || tokens <= job->ring_tokens) {
        run.end = chunk ? 0 : tokens;
    } else if (chunk) {
        run.first = (uint32_t)xpd_smaller((chunk - 1) * each, tokens);
        run.end = (uint32_t)xpd_smaller(chunk * each, tokens);
    }
    return run;
}

/* Side data follows a row at a multiple of 16 bytes: its scale words, and then the caller's. */
XPD_INLINE uint32_t xpd_scales_offset(const xpd_job_t *job)
{
    return (job->row_bytes + 15) & ~15U;
}

XPD_INLINE uint32_t xpd_extra_offset(const xpd_job_t *job)
{
    return xpd_scales_offset(job) + 4 * job->scale_words;
}

/* Whether the job routes anew, and so is its handle's origin. */
XPD_INLINE bool xpd_job_makes_handle(const xpd_job_t *job)
{
    return job->kind == XPD_KIND_DISPATCH && !(job->flags & XPD_JOB_REPEAT);
}

#ifndef __CUDACC__
/* What a job depends on in its group. */
typedef struct {
    xpd_shape_t shape;
    uint32_t local_experts;
    uint32_t routes_bytes; /* Of an inbox's ring of routes. */
    uint64_t parcel_bytes;
} xpd_extents_t;

/* After the check: gives a dispatch in place its rows, from where its kernels have the area. */
static inline void xpd_job_locate_output(xpd_job_t *job, uint64_t area)
{
    if (xpd_job_is_in_place(job) && job->kind == XPD_KIND_DISPATCH)
        job->at[XPD_ARG_OUT_ROWS] = area + job->area_offset;
}

/* Empty for XPD_KIND_NONE. */
extern const char *const xpd_kind_names[XPD_KINDS], *const xpd_kind_phrases[XPD_KINDS];

/* The bytes between a ring's rows, with that much side data. Rows of whole lines stay on lines. */
uint32_t xpd_row_stride(uint32_t row_bytes, uint32_t side_bytes);

/* Works out row_bytes, stride and row_offset, from the kind, the shape and the traits. */
void xpd_job_size_rows(xpd_job_t *job);

/* The experts that a rank has in a call with so many. Any but the group's lie in runs. */
uint32_t xpd_experts_here(const xpd_extents_t *extents, uint32_t rank, uint32_t experts);

/*
 * Checks every field, and that each array that is needed is there and aligned. Works out the
 * rest, gives each array's size, and clears the addresses of those that the job does not use. The
 * library runs this for its messages, and the daemon because it trusts no client.
 */
xpd_status_t xpd_job_check(const xpd_extents_t *extents, uint32_t rank, xpd_job_t *job,
                           uint64_t bytes[XPD_ARG_COUNT]);
#endif

#endif
