/*
 * A handle: the routing of one dispatch. Its client can write it, so a kernel bounds each number
 * that it reads. It has three arrays, since the last two grow with the call.
 *
 *   HANDLE      xpd_handle_head_t, xpd_counterpart_t[ranks]
 *   SENT        xpd_sent_t[tokens][top_k], then numbers[tokens][top_k]
 *   RECEIVED    [max_received] xpd_received_t, each with xpd_place_t[top_k]; by source, then token
 */
#ifndef XPD_PROTO_HANDLE_H
#define XPD_PROTO_HANDLE_H

#include "proto/job.h"

#define XPD_LINE 128
#define XPD_NONE 0xffffffffU
/* In place of a row that the output had no room for, and of an id that was out of range. */
#define XPD_DROPPED 0xfffffffeU
#define XPD_BAD_EXPERT (-2)

/* A record that another process can write is read once. A GPU moves it as one vector, past L1. */
#ifdef __CUDACC__
#define XPD_LOAD(type, from) load_record<type>(from)
#define XPD_STORE(to, record) store_record(to, record)
template <class Record>
XPD_INLINE Record load_record(const Record *from);
template <class Record>
XPD_INLINE void store_record(Record *to, const Record &record);
#else
#define XPD_STORE(to, record) (*(to) = (record))
#define XPD_LOAD(type, from) (*(const volatile type *)(from))
#endif

typedef struct {
    alignas(16) uint64_t origin; /* The epoch of its dispatch. */
    uint32_t received;           /* Tokens, from all sources. */
    uint32_t own_first;          /* The first of them that came from this rank. */
    uint32_t own_tokens;
    uint32_t most_tokens; /* That any source dispatched. */
    uint32_t lined;       /* On a GPU: a bit for each source that sent no chunks. */
    /* Of the operation that is being collected. */
    uint32_t last_chunk;
    uint32_t dropped_by;            /* Only on the CPU: 0, or 1 + a rank that dropped rows. */
    uint64_t epochs[XPD_MAX_DEPTH]; /* By ticket. */
} xpd_handle_head_t;

/* What came from one source. */
typedef struct {
    alignas(16) uint32_t first; /* Among the received tokens. */
    uint32_t tokens, choices;
    uint32_t dispatched; /* Its tokens for all ranks. */
} xpd_intake_t;

typedef struct {
    xpd_intake_t intake;
    /* Under node folding: the ranks that sum this node's answers to it, and its node's to us. */
    uint32_t our_relay, their_relay;
    uint32_t dropped; /* The output had no room for some of its rows. */
    uint32_t lacked;  /* It was lost before all its tokens had come. */
} xpd_counterpart_t;

/* A choice's row in each parcel that it has a part in, counted through the whole call. */
typedef struct {
    uint64_t folded : 20;   /* Its token, among those that the source has for the expert's rank. */
    uint64_t node : 20;     /* Likewise, for that rank's node. */
    uint64_t unfolded : 24; /* The choice, among those for that rank. */
} xpd_rows_t;

/* One choice of this rank's tokens. */
typedef struct {
    alignas(16) int16_t expert; /* -1 if empty, or XPD_BAD_EXPERT. */
    uint16_t rank;
    float weight;
    xpd_rows_t rows;
} xpd_sent_t;

/* One received token. `rows` are those of its first choice here. */
typedef struct {
    alignas(16) uint32_t mask; /* The choices that are on this rank. 0 if the token never came. */
    uint32_t token : 22, source : 10;
    xpd_rows_t rows;
} xpd_received_t;

/* Where one choice of a received token went in the output. */
typedef struct {
    alignas(8) uint32_t row; /* XPD_NONE if it is on another rank, or XPD_DROPPED. */
    float weight;
} xpd_place_t;

XPD_INLINE uint64_t xpd_handle_bytes(uint32_t ranks)
{
    return XPD_LINE + xpd_round_up(ranks * sizeof(xpd_counterpart_t), XPD_LINE);
}

XPD_INLINE uint64_t xpd_sent_bytes(uint64_t tokens, uint32_t top_k)
{
    return xpd_round_up(tokens * top_k * (sizeof(xpd_sent_t) + sizeof(uint32_t)), XPD_LINE);
}

XPD_INLINE uint64_t xpd_received_bytes(uint64_t tokens, uint32_t top_k)
{
    return tokens * (sizeof(xpd_received_t) * (1 + (top_k + 1) / 2));
}

XPD_INLINE uint32_t xpd_top_k_mask(const xpd_job_t *job)
{
    return 0xffffffffU >> (32 - job->top_k) % 32;
}

XPD_INLINE xpd_handle_head_t *xpd_handle_head(const xpd_job_t *job)
{
    return (xpd_handle_head_t *)job->at[XPD_ARG_HANDLE];
}

XPD_INLINE xpd_counterpart_t *xpd_counterpart(const xpd_job_t *job, uint32_t rank)
{
    return (xpd_counterpart_t *)(job->at[XPD_ARG_HANDLE] + XPD_LINE) + rank;
}

XPD_INLINE xpd_sent_t *xpd_sent(const xpd_job_t *job, uint32_t token)
{
    return (xpd_sent_t *)job->at[XPD_ARG_SENT] + token * job->top_k;
}

/* Each choice's number among this rank's rows for its expert. Only later chunks need them. */
XPD_INLINE uint32_t *xpd_numbers(const xpd_job_t *job, uint32_t token)
{
    return (uint32_t *)xpd_sent(job, job->tokens) + token * job->top_k;
}

XPD_INLINE xpd_received_t *xpd_received(const xpd_job_t *job, uint32_t index)
{
    return (
        xpd_received_t *)(job->at[XPD_ARG_RECEIVED] +
                          xpd_received_bytes(xpd_min(index, job->max_received - 1), job->top_k));
}

XPD_INLINE xpd_place_t *xpd_places(const xpd_job_t *job, uint32_t index)
{
    return (xpd_place_t *)(xpd_received(job, index) + 1);
}

#endif
