/*
 * An operation is a list of steps, which every rank takes in the same order. Each waits only for
 * earlier ones, so ranks cannot deadlock. tests/model/ checks that.
 *
 *   step    1   2   3     4   5   6     7   8   9     10  11  12  ...
 *           P0  R0  C0    P1  R1  -     P2  R2  C1    P3  R3  C2
 *
 * P publishes a chunk, R relays it under node folding, and C collects it. Chunk 0 has the header,
 * and the rows of each rank whose tokens all fit the ring. So most operations are P0 and C0. Other
 * ranks' tokens go in the later chunks, each a part of the ring.
 *
 * A rank's progress in a slot is one word, its position: the epoch above the last step that it has
 * ended. That is its flag, its acknowledgement, and where a daemon's successor resumes.
 */
#ifndef XPD_PROTO_STEPS_H
#define XPD_PROTO_STEPS_H

#include "proto/shape.h"

/* The chunks that a ring holds. */
#define XPD_RING_CHUNKS 2

#define XPD_STEP_BITS 20
/* Every chunk is collected. A call in place then waits for its neighbours, which is a step. */
#define XPD_STEP_READ 0xffffeU
#define XPD_STEP_DONE 0xfffffU

typedef enum { XPD_COLLECTING, XPD_PUBLISHING, XPD_RELAYING, XPD_RETURNING } xpd_action_t;

XPD_INLINE uint64_t xpd_position(uint64_t epoch, uint32_t step)
{
    return epoch << XPD_STEP_BITS | step;
}

XPD_INLINE uint64_t xpd_epoch_at(uint64_t position)
{
    return position >> XPD_STEP_BITS;
}

XPD_INLINE uint32_t xpd_step_at(uint64_t position)
{
    return (uint32_t)position & XPD_STEP_DONE;
}

/* A promise of an epoch's first rows, ahead of its flag. Only the flag promises all. */
XPD_INLINE uint64_t xpd_promise(uint64_t epoch, uint64_t rows)
{
    return xpd_position(epoch, (uint32_t)xpd_smaller(rows, XPD_STEP_DONE - 1));
}

XPD_INLINE uint32_t xpd_promised_rows(uint64_t promise, uint64_t epoch)
{
    return xpd_epoch_at(promise) == epoch ? xpd_step_at(promise) : 0;
}

XPD_INLINE uint32_t xpd_publish_step(uint32_t chunk)
{
    return 3 * chunk + 1;
}

/* Once a rank is past this, all its readers can have the chunk. */
XPD_INLINE uint32_t xpd_relay_step(uint32_t chunk)
{
    return 3 * chunk + 2;
}

XPD_INLINE uint32_t xpd_collect_step(uint32_t chunk)
{
    return chunk ? 3 * chunk + 6 : 3;
}

XPD_INLINE xpd_action_t xpd_step_action(uint32_t step)
{
    return step >= XPD_STEP_READ ? XPD_RETURNING : (xpd_action_t)(step % 3);
}

XPD_INLINE uint32_t xpd_step_chunk(uint32_t step)
{
    return step % 3 ? step / 3 : step > 6 ? step / 3 - 2 : 0;
}

/* Where a rank stands once it has ended `step`: past the steps after it that are empty. */
XPD_INLINE uint32_t xpd_step_reached(uint32_t step, uint32_t last_chunk, bool relays, bool in_place)
{
    if (step >= xpd_collect_step(last_chunk))
        return in_place && step < XPD_STEP_READ ? XPD_STEP_READ : XPD_STEP_DONE;
    step += xpd_step_action(step) == XPD_PUBLISHING && !relays;
    step += step == xpd_relay_step(1);
    return step % 3 == 0 && step / 3 > last_chunk ? step + 2 : step;
}

typedef enum {
    XPD_FROM_SOURCES,    /* Every rank. Another node's count once their chunks have landed. */
    XPD_FROM_READERS,    /* Every rank. Another node's count once it has acknowledged. */
    XPD_FROM_NEIGHBOURS, /* This node's ranks. */
} xpd_party_t;

/* What a step waits for. A position of 0 is none. */
typedef struct {
    uint64_t position;
    xpd_party_t from;
} xpd_need_t;

XPD_INLINE xpd_need_t xpd_step_need(uint64_t epoch, uint32_t step, uint32_t depth)
{
    uint32_t chunk = xpd_step_chunk(step);
    xpd_action_t action = xpd_step_action(step);
    xpd_need_t need = {0, action == XPD_PUBLISHING   ? XPD_FROM_READERS
                          : action == XPD_COLLECTING ? XPD_FROM_SOURCES
                                                     : XPD_FROM_NEIGHBOURS};
    if (action == XPD_RETURNING)
        need.position = xpd_position(epoch, XPD_STEP_READ);
    else if (action == XPD_RELAYING)
        need.position = xpd_position(epoch, xpd_publish_step(chunk));
    else if (action == XPD_COLLECTING)
        need.position = xpd_position(epoch, xpd_relay_step(chunk));
    else if (chunk >= XPD_RING_CHUNKS)
        need.position = xpd_position(epoch, xpd_collect_step(chunk - XPD_RING_CHUNKS));
    else if (chunk == 0 && epoch > depth)
        need.position = xpd_position(epoch - depth, XPD_STEP_DONE);
    return need;
}

#endif
