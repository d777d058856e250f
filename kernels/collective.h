/*
 * What a collective copies, reduces and checks. CPU and CUDA kernels share this, and add only the
 * loops. xpd_job_check() has bounded the job's fields; an exchange's table is bounded here.
 */
#ifndef XPD_KERNELS_COLLECTIVE_H
#define XPD_KERNELS_COLLECTIVE_H

#include "kernels/parcels.h"
#include "proto/collective.h"

typedef struct {
    uint64_t to, from;
    uint32_t bytes;  /* At most a page, and maybe 0. */
    uint32_t source; /* Of a page that is collected. */
} xpd_copy_t;

XPD_INLINE xpd_copy_t xpd_page_of(uint64_t to, uint64_t from, uint32_t bytes, uint32_t page,
                                  uint32_t source)
{
    uint64_t at = (uint64_t)page * XPD_PAGE;
    xpd_copy_t copy = {to + at, from + at, at < bytes ? xpd_min(bytes - (uint32_t)at, XPD_PAGE) : 0,
                       source};
    return copy;
}

XPD_INLINE uint32_t xpd_move_count(const xpd_job_t *job, xpd_side_t side)
{
    return job->kind == XPD_KIND_EXCHANGE ? job->exchange.moves[side] : 0;
}

/* Volatile, so that each field is read once, and on a GPU past L1. */
XPD_INLINE const volatile xpd_move_t *xpd_moves(const xpd_job_t *job, xpd_side_t side)
{
    return (const volatile xpd_move_t *)job->at[XPD_ARG_MOVES] +
           (side == XPD_RECEIVES ? job->exchange.moves[XPD_SENDS] : 0);
}

/* A move, kept within its array and its parcel. */
XPD_INLINE xpd_move_t xpd_move(const xpd_view_t *view, const xpd_job_t *job, xpd_side_t side,
                               uint32_t index)
{
    const volatile xpd_move_t *listed = xpd_moves(job, side) + index;
    xpd_move_t move = {listed->offset, listed->bytes, listed->place, listed->peer,
                       listed->first_page};
    uint64_t array_bytes = side == XPD_SENDS ? job->in_bytes : job->out_bytes;
    move.peer = xpd_min(move.peer, view->shape.ranks - 1);
    move.place = xpd_min(move.place, view->shape.exchange_bytes) & ~15U;
    move.bytes = xpd_min(move.bytes, view->shape.exchange_bytes - move.place);
    if (move.offset > array_bytes || move.bytes > array_bytes - move.offset)
        move.bytes = 0;
    return move;
}

/* How many of a side's moves have a peer, or else a first page, below `limit`. */
XPD_INLINE uint32_t xpd_moves_below(const xpd_job_t *job, xpd_side_t side, bool by_peer,
                                    uint32_t limit)
{
    uint32_t low = 0, high = job->exchange.moves[side];
    while (low < high) {
        uint32_t middle = low + (high - low) / 2;
        const volatile xpd_move_t *move = xpd_moves(job, side) + middle;
        if (*(by_peer ? &move->peer : &move->first_page) < limit)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

XPD_INLINE uint64_t xpd_move_in_parcel(const xpd_view_t *view, uint32_t slot, xpd_side_t side,
                                       const xpd_move_t *move)
{
    uint32_t vrank = xpd_vrank(view, move->peer);
    return move->place + (uint64_t)(side == XPD_SENDS ? xpd_parcel_to(view, slot, vrank)
                                                      : xpd_parcel_from(view, slot, vrank));
}

XPD_INLINE xpd_copy_t xpd_exchange_page(const xpd_view_t *view, const xpd_job_t *job, uint32_t slot,
                                        xpd_side_t side, uint32_t page)
{
    /* Empty moves share their first page with the next, so the last of those is the one. */
    uint32_t started = xpd_moves_below(job, side, false, page + 1);
    if (started == 0)
        return xpd_page_of(0, 0, 0, 0, 0);
    xpd_move_t move = xpd_move(view, job, side, started - 1);
    uint64_t parcel = xpd_move_in_parcel(view, slot, side, &move);
    page -= move.first_page;
    if (side == XPD_SENDS)
        return xpd_page_of(parcel, job->at[XPD_ARG_ROWS] + move.offset, move.bytes, page,
                           view->rank);
    return xpd_page_of(job->at[XPD_ARG_OUT_ROWS] + move.offset, parcel, move.bytes, page,
                       move.peer);
}

/*
 * The origin of a parcel to or from a peer, and the bytes that it has. That is an all-reduce's
 * whole length, or the number of an exchange's moves above the size of the first.
 */
XPD_INLINE uint64_t xpd_collective_origin(const xpd_view_t *view, const xpd_job_t *job,
                                          xpd_side_t side, uint32_t peer, uint32_t *bytes)
{
    *bytes = 0;
    if (job->kind == XPD_KIND_ALL_REDUCE) {
        *bytes = (uint32_t)job->in_bytes;
        if (job->reduce.pass == XPD_PASS_SCATTER)
            *bytes = xpd_slice(*bytes, view->shape.ranks, peer).bytes;
        return job->reduce.count;
    }
    uint32_t first = job->kind == XPD_KIND_EXCHANGE ? xpd_moves_below(job, side, true, peer) : 0;
    uint32_t end = job->kind == XPD_KIND_EXCHANGE ? xpd_moves_below(job, side, true, peer + 1) : 0;
    if (first >= end)
        return 0;
    xpd_move_t last = xpd_move(view, job, side, end - 1);
    *bytes = last.place + last.bytes;
    return (uint64_t)(end - first) << 32 | xpd_move(view, job, side, first).bytes;
}

/* The origin that a source's parcel must have. */
XPD_INLINE uint64_t xpd_expected_origin(const xpd_view_t *view, const xpd_job_t *job,
                                        uint32_t source)
{
    uint32_t unused;
    return xpd_collective_origin(view, job, XPD_RECEIVES, source, &unused);
}

XPD_INLINE bool xpd_shares_parcel(const xpd_job_t *job)
{
    return job->kind == XPD_KIND_ALL_REDUCE && job->reduce.pass != XPD_PASS_SCATTER;
}

XPD_INLINE void xpd_head_collective(const xpd_view_t *view, const xpd_job_t *job, uint32_t slot,
                                    uint32_t vrank)
{
    uint32_t bytes;
    xpd_contents_t contents = {
        xpd_collective_origin(view, job, XPD_SENDS, xpd_rank_at(view, vrank), &bytes), 0, 0};
    xpd_details_t details = {xpd_shares_parcel(job) ? XPD_PARCEL_SHARED : 0U, 0, 0};
    xpd_head_parcel(view, job, slot, vrank, contents, details, 0, bytes);
}

XPD_INLINE void xpd_write_size(const xpd_view_t *view, const xpd_job_t *job, uint32_t slot,
                               uint32_t send)
{
    xpd_move_t move = xpd_move(view, job, XPD_SENDS, send);
    if (move.place)
        ((uint32_t *)xpd_move_in_parcel(view, slot, XPD_SENDS, &move))[-1] = move.bytes;
}

/* The size that a receive's send had. It means nothing after an earlier one that differs. */
XPD_INLINE uint32_t xpd_sent_size(const xpd_view_t *view, uint32_t slot, const xpd_move_t *receive)
{
    if (receive->place == 0) /* Checked with the header. */
        return receive->bytes;
    return ((const volatile uint32_t *)xpd_move_in_parcel(view, slot, XPD_RECEIVES, receive))[-1];
}

XPD_INLINE bool xpd_size_matches(const xpd_view_t *view, const xpd_job_t *job, uint32_t slot,
                                 uint32_t receive)
{
    xpd_move_t move = xpd_move(view, job, XPD_RECEIVES, receive);
    return xpd_sent_size(view, slot, &move) == move.bytes;
}

XPD_INLINE xpd_fault_t xpd_size_fault(const xpd_view_t *view, const xpd_job_t *job, uint32_t slot,
                                      uint64_t epoch, uint32_t receive)
{
    xpd_move_t move = xpd_move(view, job, XPD_RECEIVES, receive);
    uint32_t number = receive - xpd_moves_below(job, XPD_RECEIVES, true, move.peer);
    xpd_fault_t fault = {XPD_ERR_MISMATCH,
                         XPD_FAULT_SEND_SIZE,
                         epoch,
                         {move.peer, number, xpd_sent_size(view, slot, &move), move.bytes}};
    return fault;
}

/* The pages of all slices, as if each were the longest. They are numbered across the ranks. */
XPD_INLINE uint32_t xpd_slice_pages(const xpd_view_t *view, uint64_t piece_bytes)
{
    uint32_t ranks = view->shape.ranks;
    return ranks * xpd_ceil_div(xpd_slice((uint32_t)piece_bytes, ranks, 0).bytes, XPD_PAGE);
}

XPD_INLINE uint32_t xpd_publish_pages(const xpd_view_t *view, const xpd_job_t *job)
{
    if (xpd_shares_parcel(job))
        return view->nodes * xpd_ceil_div((uint32_t)job->in_bytes, XPD_PAGE);
    if (job->kind == XPD_KIND_ALL_REDUCE)
        return xpd_slice_pages(view, job->in_bytes);
    return job->kind == XPD_KIND_EXCHANGE ? job->exchange.pages[XPD_SENDS] : 0;
}

XPD_INLINE xpd_copy_t xpd_publish_page(const xpd_view_t *view, const xpd_job_t *job, uint32_t slot,
                                       uint32_t page)
{
    if (job->kind == XPD_KIND_EXCHANGE)
        return xpd_exchange_page(view, job, slot, XPD_SENDS, page);
    bool shared = xpd_shares_parcel(job);
    uint32_t targets = shared ? view->nodes : view->shape.ranks, target = page % targets;
    xpd_slice_t slice = {0, (uint32_t)job->in_bytes};
    if (!shared)
        slice = xpd_slice(slice.bytes, targets, target);
    uint32_t vrank = shared ? xpd_first_vrank(view, target) : xpd_vrank(view, target);
    return xpd_page_of((uint64_t)xpd_parcel_to(view, slot, vrank),
                       job->at[XPD_ARG_ROWS] + slice.start, slice.bytes, page / targets,
                       view->rank);
}

/* Whether the collect reduces the sources' terms into its output. If not, it copies pages. */
XPD_INLINE bool xpd_reduces(const xpd_job_t *job)
{
    return job->kind == XPD_KIND_ALL_REDUCE && job->reduce.pass != XPD_PASS_GATHER;
}

XPD_INLINE const char *xpd_vector_from(const xpd_view_t *view, const xpd_job_t *job, uint32_t slot,
                                       uint32_t source)
{
    uint32_t vrank = xpd_vrank(view, source);
    return xpd_shares_parcel(job) ? xpd_shared_parcel(view, slot, vrank)
                                  : xpd_parcel_from(view, slot, vrank);
}

XPD_INLINE uint32_t xpd_collect_pages(const xpd_view_t *view, const xpd_job_t *job)
{
    if (job->kind == XPD_KIND_ALL_REDUCE)
        return xpd_reduces(job) ? 0 : xpd_slice_pages(view, job->out_bytes);
    return job->kind == XPD_KIND_EXCHANGE ? job->exchange.pages[XPD_RECEIVES] : 0;
}

XPD_INLINE xpd_copy_t xpd_collect_page(const xpd_view_t *view, const xpd_job_t *job, uint32_t slot,
                                       uint32_t page)
{
    if (job->kind == XPD_KIND_EXCHANGE)
        return xpd_exchange_page(view, job, slot, XPD_RECEIVES, page);
    uint32_t ranks = view->shape.ranks, source = page % ranks;
    xpd_slice_t slice = xpd_slice((uint32_t)job->out_bytes, ranks, source);
    return xpd_page_of(job->at[XPD_ARG_OUT_ROWS] + slice.start,
                       (uint64_t)xpd_vector_from(view, job, slot, source), slice.bytes,
                       page / ranks, source);
}

/* Flips a negative float's magnitude, so that floats order as integers do. Its own inverse. */
XPD_INLINE int32_t xpd_flip_negative(int32_t bits)
{
    return bits < 0 ? bits ^ INT32_MAX : bits;
}

/* A float's rank in a max: -0 is below +0, and every NaN becomes the one that is above all. */
XPD_INLINE int32_t xpd_max_key(int32_t bits, int32_t infinity)
{
    return (bits & INT32_MAX) > infinity ? INT32_MAX : xpd_flip_negative(bits);
}

#endif
