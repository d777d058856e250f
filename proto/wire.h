/*
 * Messages between daemons, little-endian.
 *
 * A chunk travels as sections, each cut into pieces. Section 0 is the manifest, and section 1 + i
 * holds the rows for the node's reader i, or for all of them. The manifest has, for each reader:
 *
 *   xpd_wire_reader_t
 *   the parcel's xpd_header_t, unless an earlier message had it
 *   `counts` words
 *   for each of its routes: the head, then an xpd_wire_choice_t for each bit of the mask
 *   `enclosed` bytes: a small chunk has no other section
 *
 * On RDMA, a source that has a grant puts each piece of rows straight into its mirror, and then the
 * header's `put` into its flag. The message follows at once, without data. Nothing can refuse a
 * put, so a piece that may have been sent before is never put.
 */
#ifndef XPD_PROTO_WIRE_H
#define XPD_PROTO_WIRE_H

#include "proto/layout.h"

#include <stdint.h>

#define XPD_PIECE_BYTES (255U << 10)
/* Up to here, copying a parcel into its manifest costs less than a second message. */
#define XPD_ENCLOSED_BYTES (32U << 10)
/* So 32 bits hold 275 s. A longer time is sent as that. */
#define XPD_TICK_NS 64

enum {
    XPD_WIRE_PIECE = 1,
    XPD_WIRE_ACKNOWLEDGEMENTS = 2, /* When no parcel is there to carry them. */
    XPD_WIRE_PING = 3,             /* Of no group; likewise the rest. */
    XPD_WIRE_RECEIPT = 4,
    /* Message `epoch` of the run `key`, to land at `offset`. One word in `section` bytes is set. */
    XPD_WIRE_PROBE = 5,
    XPD_WIRE_ANSWER = 6,    /* To that: its data was right up to `offset`. */
    XPD_WIRE_GPU_PROBE = 7, /* A probe between GPUs. No word is set if `section` is 0. */
    /* Of a group: for the rank `section`, whose puts count from `epoch`. No data takes it back. */
    XPD_WIRE_GRANT = 8,
    /* Of a pool: the piece at `offset` of a payload of `epoch` bytes. Its pieces come in order. */
    XPD_WIRE_POOL = 9
};

/* A request's payload is xpd_pool_choice_t[tokens][top_k], then its rows. An answer's is rows. */
enum {
    XPD_ENVELOPE_REQUEST = 1,
    XPD_ENVELOPE_ANSWER = 2,
    XPD_ENVELOPE_BUSY = 3,   /* The server has no room for it now. */
    XPD_ENVELOPE_GONE = 4,   /* The server has ended, and had not taken it. */
    XPD_ENVELOPE_CRASHED = 5 /* The server has ended while it held it. */
};

typedef struct {
    uint64_t request, server; /* Their ids. */
    uint16_t kind, shard;
    int32_t tag;
    uint32_t tokens, level;
    uint32_t repeats; /* The most times that one of its tokens names one expert. */
    uint32_t alone;   /* It is to be, or was, the only request of its batch. */
    uint64_t backlog; /* In a reply: the tokens that the server has yet to answer. */
} xpd_envelope_t;

typedef struct {
    uint32_t expert; /* Local to the shard, or XPD_NONE. */
    float weight;
} xpd_pool_choice_t;

/* An answer's `offset`, from a rail that cannot land a probe in a GPU. */
#define XPD_WIRE_NO_GPU UINT64_MAX

typedef struct {
    uint16_t version, kind;
    uint32_t rail;   /* The sender's. */
    uint64_t daemon; /* Likewise. */
    /* If nonzero, the bytes sent on this link so far. A receipt brings the number back. */
    uint64_t mark;
    /* The sender's clock, and the least lag of what it has received. See pacing.h. */
    uint64_t sent_at, least_lag;
    uint32_t bytes; /* Of data. */

    uint32_t source;
    uint64_t key;
    union {
        uint64_t acknowledged[XPD_MAX_DEPTH]; /* By slot: a position of all the sender's ranks. */
        xpd_envelope_t envelope;
    };

    uint64_t epoch;
    uint32_t after, step; /* The source's step as of its last message, or 0; and as of this one. */
    uint64_t offset;
    uint64_t put; /* 0, or a number that rises with each put to a flag. */
    uint32_t section;
    uint32_t piece, pieces; /* Counted over the whole chunk. */
    /* In a parcel's last piece, in ticks. See Shipment in report.proto. */
    uint32_t waking, queued, sending;
    uint32_t connection; /* Of the sender's endpoint. A later one has a higher number. */
} xpd_wire_header_t;

/* Memory that a peer may put to. */
typedef struct {
    uint64_t address;
    char key[248];
} xpd_wire_place_t;

typedef struct {
    xpd_wire_place_t mirror, flag;
    uint64_t slot_bytes;
} xpd_wire_grant_t;

typedef struct {
    xpd_run_t routes;
    uint32_t top_k, ring_tokens;
    uint32_t counts, enclosed;
    uint64_t offset; /* Of the enclosed bytes, in the parcel. */
} xpd_wire_reader_t;

typedef struct {
    uint32_t expert, number;
    float weight;
} xpd_wire_choice_t;

/* The limits that network.proto states for a probe. */
#define XPD_PROBE_MOST_MESSAGES 100000
#define XPD_PROBE_MOST_TIMEOUT_MS 30000
#define XPD_PROBE_SECONDS 120 /* No run starts after this. */
/* The last run may wait for its link and its first answer, send, and wait again. */
#define XPD_PROBE_REPLY_SECONDS (XPD_PROBE_SECONDS + 5 * XPD_PROBE_MOST_TIMEOUT_MS / 1000.0)

/* The nearest that a request can ask for. */
static inline uint32_t xpd_probe_timeout_ms(double seconds)
{
    double ms = seconds * 1000 + 0.5;
    return ms < XPD_PROBE_MOST_TIMEOUT_MS ? (uint32_t)ms : XPD_PROBE_MOST_TIMEOUT_MS;
}

#endif
