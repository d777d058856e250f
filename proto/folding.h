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
static inline bool xpd_job_folds_nodes(const xpd_view_t *view, const xpd_job_t *job)
{
    return xpd_folds_nodes(&view->shape) && job->kind == XPD_KIND_COMBINE && view->nodes > 1 &&
           view->nodes < view->shape.ranks;
}

/* Whether the job's first collect says how many rounds follow. */
static inline bool xpd_job_goes_on(const xpd_view_t *view, const xpd_job_t *job)
{
    return xpd_job_has_rounds(&view->shape, job) || xpd_job_folds_nodes(view, job);
}

/* The seat of a source's relay on a node. Like nodes pair their ranks in order, and so their rails.
 */
static inline uint32_t xpd_relay(const xpd_view_t *view, uint32_t source_seat, uint32_t node)
{
    const xpd_tables_t *tables = xpd_tables(view);
    uint32_t first = tables->first_seats[tables->ranks[tables->seated[source_seat]].node];
    uint32_t turn = tables->seated[first] + source_seat - first;
    return tables->first_seats[node] +
           turn % (uint32_t)(tables->first_seats[node + 1] - tables->first_seats[node]);
}

static inline uint64_t xpd_tray_head_bytes(const xpd_shape_t *shape)
{
    return xpd_round_up(sizeof(xpd_tray_t) + xpd_parcel_tokens(shape), XPD_LINE);
}

static inline uint64_t xpd_tray_bytes(const xpd_shape_t *shape)
{
    uint64_t rows = (uint64_t)xpd_parcel_rows(shape) * xpd_row_stride(shape, XPD_FORMAT_PLAIN);
    return xpd_tray_head_bytes(shape) + xpd_round_up(rows, XPD_LINE);
}

/* A relay reads its own answers from its input, so a node's only rank needs no tray. */
static inline uint32_t xpd_tray_sets(const xpd_view_t *view)
{
    if (!xpd_folds_nodes(&view->shape) || view->locals == 1)
        return 0;
    return xpd_has_rounds(&view->shape) ? 2 : 1;
}

static inline xpd_tray_t *xpd_tray(const xpd_view_t *view, uint32_t local_seat, uint32_t round,
                                   uint32_t remote_seat)
{
    uint64_t set = xpd_has_rounds(&view->shape) ? round % 2 : 0;
    uint64_t index = set * xpd_remotes(view) + remote_seat - view->locals;
    uint64_t window = view->windows + local_seat * view->window_stride;
    return (xpd_tray_t *)(window + view->shape.depth * view->slot_bytes +
                          index * xpd_tray_bytes(&view->shape));
}

static inline char *xpd_tray_row(const xpd_view_t *view, xpd_tray_t *tray, uint32_t row)
{
    return xpd_combine_rows(view, (char *)tray + xpd_tray_head_bytes(&view->shape), row, 1);
}

#endif
