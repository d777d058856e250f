/*
 * Node folding. Each source has a relay on every other node: a rank that sums that node's answers
 * to it. A combine's round j leaves the answers to run j of the tokens in the ranks' trays. In
 * round j + 1 the relays publish their sums, with the rows in the order of the dispatch's parcel,
 * and the node's own sources get theirs as usual. So it takes one more round than the dispatch.
 *
 * A rank publishes a round only after it has collected the one before. Then every local tray of
 * that one is filled, and those of the one before it have been read. So trays need no flags, and
 * two sets are enough.
 *
 *   window    after the slots: [set][remote source] tray
 *   tray      xpd_tray_t, present[parcel tokens], rows[parcel tokens]
 */
#ifndef XPD_PROTO_FOLDING_H
#define XPD_PROTO_FOLDING_H

#include "proto/layout.h"

typedef struct {
    uint32_t rows; /* Past these, `present` is stale. */
    uint8_t present[];
} xpd_tray_t;

/* Where every node has one rank, there is nothing to sum. */
XPD_INLINE bool xpd_job_folds_nodes(const xpd_view_t *view, const xpd_job_t *job)
{
    return xpd_folds_nodes(&view->shape) && job->kind == XPD_KIND_COMBINE && view->nodes > 1 &&
           view->nodes < view->shape.ranks;
}

/* The seat of a source's relay on a node. Like nodes pair their ranks, and so rails, in order. */
XPD_INLINE uint32_t xpd_relay(const xpd_view_t *view, uint32_t source_seat, uint32_t node)
{
    uint32_t home = xpd_first_seat(view, xpd_whereabouts(view, xpd_seated(view, source_seat)).node);
    uint32_t turn = xpd_seated(view, home) + source_seat - home, first = xpd_first_seat(view, node);
    uint32_t seats = xpd_tables(view)->first_seats[node + 1] - first;
    return xpd_min(first + turn % seats, view->shape.ranks - 1);
}

XPD_INLINE uint64_t xpd_tray_head_bytes(const xpd_shape_t *shape)
{
    return xpd_round_up(sizeof(xpd_tray_t) + xpd_parcel_tokens(shape), XPD_LINE);
}

XPD_INLINE uint64_t xpd_tray_bytes(const xpd_shape_t *shape)
{
    uint64_t rows = (uint64_t)xpd_parcel_rows(shape) * xpd_row_stride(shape, XPD_FORMAT_PLAIN);
    return xpd_tray_head_bytes(shape) + xpd_round_up(rows, XPD_LINE);
}

/* A node's only rank has nothing to sum, and needs no tray. */
XPD_INLINE uint32_t xpd_tray_sets(const xpd_view_t *view)
{
    if (!xpd_folds_nodes(&view->shape) || view->locals == 1)
        return 0;
    return xpd_has_rounds(&view->shape) ? 2 : 1;
}

XPD_INLINE xpd_tray_t *xpd_tray(const xpd_view_t *view, uint32_t local_seat, uint32_t round,
                                uint32_t remote_seat)
{
    uint64_t set = xpd_has_rounds(&view->shape) ? round % 2 : 0;
    uint64_t index = set * xpd_remotes(view) + remote_seat - view->locals;
    uint64_t window = view->windows + local_seat * view->window_stride;
    return (xpd_tray_t *)(window + view->shape.depth * view->slot_bytes +
                          index * xpd_tray_bytes(&view->shape));
}

XPD_INLINE char *xpd_tray_row(const xpd_view_t *view, xpd_tray_t *tray, uint32_t row)
{
    return xpd_combine_rows(view, (char *)tray + xpd_tray_head_bytes(&view->shape), row, 1);
}

#endif
