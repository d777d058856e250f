/*
 * How the library cuts a barrier, an all-reduce or an exchange into jobs. These three are the
 * collectives.
 */
#ifndef XPD_PROTO_COLLECTIVE_H
#define XPD_PROTO_COLLECTIVE_H

#include "proto/job.h"

/* A collective has no routing, so its handle is only where the publish leaves its epoch. */
#define XPD_BARE_HANDLE_BYTES 128
/* Kernels share out their copying in pages of this many bytes. */
#define XPD_PAGE 4096

/* A piece of an all-reduce takes a DIRECT pass, or a SCATTER and then a GATHER. */
enum {
    XPD_PASS_DIRECT,  /* Every rank reduces the whole piece. */
    XPD_PASS_SCATTER, /* Every rank reduces its slice, which is the job's output. */
    XPD_PASS_GATHER   /* The job's input is that slice, and its output is every rank's. */
};

typedef struct {
    uint32_t start, bytes;
} xpd_slice_t;

/* A rank's slice of a piece. Rank 0's is the longest, and the last ranks' may be empty. */
XPD_INLINE xpd_slice_t xpd_slice(uint32_t piece_bytes, uint32_t ranks, uint32_t rank)
{
    uint32_t stride = (xpd_ceil_div(piece_bytes, ranks) + 15) & ~15U;
    uint32_t start = rank * stride < piece_bytes ? rank * stride : piece_bytes;
    xpd_slice_t slice = {start, piece_bytes - start < stride ? piece_bytes - start : stride};
    return slice;
}

typedef enum { XPD_SENDS, XPD_RECEIVES } xpd_side_t;

/*
 * One send or receive. An exchange's table lists the sends and then the receives, each sorted by
 * peer. In a parcel, the first starts at 0, and its size travels in the header. Each later one
 * starts at xpd_next_place(), right after a word that holds its size.
 */
typedef struct {
    uint64_t offset; /* In the job's input or output. */
    uint32_t bytes;
    uint32_t place; /* In the parcel. */
    uint32_t peer;
    uint32_t first_page; /* The pages of the earlier moves on its side. */
} xpd_move_t;

XPD_INLINE uint64_t xpd_next_place(uint64_t end)
{
    return xpd_round_up(end + sizeof(uint32_t), 16);
}

#endif
