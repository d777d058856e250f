/*
 * Messages between daemons, little-endian. A header only grows, so a reader ignores the
 * bytes that it does not know.
 *
 * A parcel travels as sections, each cut into chunks. Section 0 is the manifest, and section 1 + i
 * holds the bytes for the node's reader i, or for all of them. The manifest has, for each reader:
 *
 *   xpd_wire_reader_t
 *   for each of its tokens: xpd_wire_token_t, then an xpd_wire_choice_t for each bit of the mask
 *   `enclosed` bytes, padded to 8: a small parcel has no other section
 */
#ifndef XPD_PROTO_WIRE_H
#define XPD_PROTO_WIRE_H

#include "expertd.h"

#define XPD_WIRE_VERSION 2
#define XPD_OLDEST_WIRE_VERSION 2

#define XPD_CHUNK_BYTES (255U << 10)
/* Up to here, copying a parcel into its manifest costs less than a second message. */
#define XPD_ENCLOSED_BYTES (32U << 10)
/* So 32 bits hold 275 s. A longer time is sent as that. */
#define XPD_TICK_NS 64

enum {
    XPD_WIRE_CHUNK = 1,
    XPD_WIRE_ACKNOWLEDGEMENTS = 2, /* When no parcel is there to carry them. */
    XPD_WIRE_PING = 3,             /* Of no group; likewise the rest. */
    XPD_WIRE_RECEIPT = 4,
    /* Message `epoch` of the run `key`, to land at `offset`. One word in `section` bytes is set. */
    XPD_WIRE_PROBE = 5,
    XPD_WIRE_ANSWER = 6,   /* To that: its data was right up to `offset`. */
    XPD_WIRE_GPU_PROBE = 7 /* A probe between GPUs. No word is set if `section` is 0. */
};

/* An answer's `offset`, from a rail that cannot land a probe in a GPU. */
#define XPD_WIRE_NO_GPU UINT64_MAX

typedef struct {
    uint16_t version, kind;
    uint32_t rail;   /* The sender's. */
    uint64_t daemon; /* Likewise. */
    /* If nonzero, the bytes sent on this link so far. A receipt brings the number back. */
    uint64_t mark;
    /* The sender's clock, and the least lag of what it has received. See flight.h. */
    uint64_t sent_at, least_lag;
    uint32_t bytes; /* Of data. */

    uint32_t generation;
    uint64_t key;
    uint64_t acknowledged[XPD_MAX_DEPTH]; /* By slot: what all the sender's ranks have collected. */

    uint64_t epoch;
    uint32_t source, section;
    uint64_t offset;
    uint32_t chunk, chunks; /* Counted over the whole parcel. */
    /* In the last chunk, in ticks. See Shipment in report.proto. */
    uint32_t waking, queued, sending, unused;
} xpd_wire_header_t;

typedef struct {
    uint32_t signature, tokens;
    uint64_t origin;
    uint32_t whole; /* See XPD_LABEL_WHOLE. */
    uint32_t enclosed;
    int32_t tag;
    uint32_t dropped;
} xpd_wire_reader_t;

typedef struct {
    uint16_t token, row;
    uint32_t mask;
} xpd_wire_token_t;

typedef struct {
    uint32_t expert;
    float weight;
} xpd_wire_choice_t;

#endif
