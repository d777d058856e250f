/*
 * A combine sums terms, each a place and a weight. A rank's own input, a neighbour's window or
 * area, a mirror and a relay's sum differ only in the place. CPU and CUDA kernels share this.
 */
#ifndef XPD_KERNELS_TERMS_H
#define XPD_KERNELS_TERMS_H

#include "kernels/arrays.h"
#include "kernels/parcels.h"

/* Two biases and a token's choices. */
#define XPD_MAX_TERMS (2 + XPD_MAX_TOP_K)
#define XPD_DROPPED_OFFSET (UINT64_MAX - 1)

/* A rank's terms are summed and rounded first, and under node folding so are a node's sums. */
enum { XPD_ENDS_RANK = 1, XPD_ENDS_NODE = 2 };

typedef struct {
    alignas(16) const char *row; /* NULL if it adds nothing. */
    float weight;
    uint32_t ends;
} xpd_term_t;

/* A combine's side data is summed as its rows are, but always as float32 and never in place. */
XPD_INLINE void xpd_turn_to_side_data(xpd_job_t *job)
{
    job->row_offset = xpd_job_packs(job) ? xpd_packed_bytes(job) : xpd_extra_offset(job);
    job->format = XPD_FORMAT_PLAIN;
    job->row_bytes = job->extra_bytes;
    job->hidden = job->extra_bytes / sizeof(float);
    job->dtype = XPD_FP32;
    job->flags &= ~(uint32_t)XPD_JOB_IN_PLACE;
    job->at[XPD_ARG_ROWS] = job->at[XPD_ARG_EXTRA];
    job->at[XPD_ARG_OUT_ROWS] = job->at[XPD_ARG_OUT_EXTRA];
    job->at[XPD_ARG_BIAS_0] = job->at[XPD_ARG_BIAS_1] = 0;
}

XPD_INLINE const char *xpd_input_rows(const xpd_view_t *view, const xpd_job_t *job)
{
    return xpd_job_is_in_place(job) ? xpd_area(view, view->vrank) + job->area_offset
                                    : (const char *)job->at[XPD_ARG_ROWS];
}

/* A row of the input, or NaNs if the dispatch had no room for it. NULL for XPD_NONE. */
XPD_INLINE const char *xpd_input_row(const xpd_view_t *view, const xpd_job_t *job, uint32_t row)
{
    if (row >= xpd_output_rows(view, job))
        return row == XPD_NONE ? NULL : xpd_nan_row(view);
    return xpd_input_rows(view, job) + (uint64_t)row * job->row_bytes;
}

/* Whether the rank's collect reads this one's input, or the other way round, and not a parcel. */
XPD_INLINE bool xpd_reads_input(const xpd_view_t *view, const xpd_job_t *job, uint32_t rank)
{
    if (xpd_job_is_in_place(job))
        return !xpd_is_remote(view, xpd_vrank(view, rank));
    return rank == view->rank && (job->flags & XPD_JOB_WHOLE);
}

/* `number` counts the reader's choices on the inbox's source, as an unfolded combine's rows do. */
XPD_INLINE xpd_locator_t *xpd_locator(const xpd_view_t *view, const xpd_job_t *job,
                                      xpd_inbox_t *inbox, uint32_t number)
{
    return (xpd_locator_t *)xpd_route(view, inbox, 0, 1, 0) +
           xpd_wrap(view, number, job->ring_tokens * job->top_k);
}

/* In place: tells a neighbour where choice k of its token lies. By token, only the first does. */
XPD_INLINE void xpd_push_locator(const xpd_view_t *view, const xpd_job_t *job, uint32_t slot,
                                 const xpd_received_t *received, uint32_t k, xpd_place_t place)
{
    uint32_t vrank = xpd_vrank(view, received->source);
    if (!(received->mask >> k & 1) || xpd_is_remote(view, vrank) || vrank == view->vrank)
        return;
    uint32_t before = (uint32_t)XPD_POPCOUNT(received->mask & ((1U << k) - 1));
    bool folds = !xpd_layout_is(job->layout, XPD_IS_BY_TOKEN);
    xpd_locator_t locator = {UINT64_MAX, folds ? place.weight : 1, folds};
    if ((folds || !before) && place.row < xpd_output_rows(view, job))
        locator.offset = job->area_offset + (uint64_t)place.row * job->row_bytes;
    if (place.row == XPD_DROPPED)
        locator.offset = XPD_DROPPED_OFFSET;
    XPD_STORE(
        xpd_locator(view, job, xpd_inbox_to(view, slot, vrank), received->rows.unfolded + before),
        locator);
}

/* The row, kept within the area and as aligned as an honest one; or NULL. */
XPD_INLINE const char *xpd_located_row(const xpd_view_t *view, const xpd_job_t *job,
                                       uint32_t local_vrank, uint64_t offset)
{
    uint64_t size = view->shape.in_place_bytes;
    if (offset > size || offset + job->row_bytes > size)
        return offset == XPD_DROPPED_OFFSET ? xpd_nan_row(view) : NULL;
    uint64_t alignment = job->row_bytes % 16 ? xpd_dtype_bytes(job->dtype) : 16;
    return xpd_area(view, local_vrank) + (offset & -alignment);
}

XPD_INLINE uint32_t xpd_their_relay(const xpd_view_t *view, const xpd_job_t *job, uint32_t rank)
{
    return xpd_min(*(volatile uint32_t *)&xpd_counterpart(job, rank)->their_relay,
                   view->shape.ranks - 1);
}

/*
 * The term for choice k of one of this rank's tokens. A parcel has one row for all of a folded
 * token's choices on its rank, or on its node, and that goes with the first of them. `folds` tells
 * whether this is one of several terms that have yet to be folded.
 */
XPD_INLINE xpd_term_t xpd_term_of(const xpd_view_t *view, const xpd_job_t *job, uint32_t slot,
                                  uint32_t own_first, const xpd_sent_t *sent, uint32_t k,
                                  bool first_on_rank, bool first_on_node, bool *folds)
{
    uint32_t vrank = xpd_vrank(view, sent->rank);
    bool unfolded = job->flags & XPD_JOB_UNFOLDED;
    xpd_term_t term = {NULL, 1, 0};
    *folds = false;
    if (!xpd_reads_input(view, job, sent->rank)) {
        uint32_t row = unfolded ? sent->rows.unfolded : sent->rows.folded;
        bool has_row = unfolded || first_on_rank;
        if (xpd_folds_nodes(&view->shape) && xpd_is_remote(view, vrank)) {
            vrank = xpd_vrank(view, xpd_their_relay(view, job, sent->rank));
            row = sent->rows.node;
            has_row = first_on_node;
        }
        if (has_row)
            term.row = xpd_ring_row(view, job, xpd_parcel_from(view, slot, vrank), row);
    } else if (sent->rank != view->rank) {
        xpd_locator_t locator =
            XPD_LOAD(xpd_locator_t, xpd_locator(view, job, xpd_inbox_from(view, slot, sent->rank),
                                                sent->rows.unfolded));
        *folds = locator.folds;
        term.row = xpd_located_row(view, job, vrank, locator.offset);
        term.weight = locator.weight;
    } else if (!xpd_layout_is(job->layout, XPD_IS_BY_TOKEN)) {
        xpd_place_t place =
            XPD_LOAD(xpd_place_t, xpd_places(job, own_first + sent->rows.folded) + k);
        *folds = true;
        term.row = xpd_input_row(view, job, place.row);
        term.weight = place.weight;
    } else if (first_on_rank) {
        term.row = xpd_input_row(view, job, own_first + sent->rows.folded);
    }
    return term;
}

/* Whether the sums from a rank's node lack its terms, given whether its relay is lacking. */
XPD_INLINE bool xpd_relay_lacks(const xpd_view_t *view, uint32_t slot, uint32_t rank,
                                uint32_t relay, bool lacks_relay)
{
    if (lacks_relay || relay == rank)
        return lacks_relay;
    xpd_location_t there = xpd_location(view, rank);
    uint32_t local =
        xpd_min(there.vrank - xpd_first_vrank(view, there.node), view->shape.ranks - 1);
    return ((volatile uint32_t *)xpd_counts(xpd_inbox_from(view, slot, relay)))[local];
}

/* What a combine answers of a source, kept within the handle. */
XPD_INLINE xpd_intake_t xpd_owed(const xpd_job_t *job, uint32_t source)
{
    xpd_intake_t intake = XPD_LOAD(xpd_intake_t, &xpd_counterpart(job, source)->intake);
    bool lacked = *(volatile uint32_t *)&xpd_counterpart(job, source)->lacked;
    intake.first = xpd_min(intake.first, job->max_received);
    intake.tokens = lacked ? 0 : xpd_min(intake.tokens, job->max_received - intake.first);
    intake.dispatched = xpd_min(intake.dispatched, job->max_tokens);
    return intake;
}

/* Heads the answer to a vrank, as if all of it were in the first chunk. */
XPD_INLINE void xpd_head_combine(const xpd_view_t *view, const xpd_job_t *job, uint32_t slot,
                                 uint64_t origin, uint32_t last_chunk, uint32_t vrank)
{
    uint32_t source = xpd_rank_at(view, vrank), rows = 0;
    const volatile xpd_counterpart_t *other = xpd_counterpart(job, source);
    if (xpd_is_remote(view, vrank) && !xpd_relays(view, job)) {
        xpd_intake_t owed = xpd_owed(job, source);
        rows = (job->flags & XPD_JOB_UNFOLDED) && owed.tokens ? owed.choices : owed.tokens;
    }
    xpd_contents_t contents = {origin, 0, last_chunk};
    xpd_details_t details = {other->dropped ? XPD_PARCEL_DROPPED : 0U, 0, 0};
    xpd_head_parcel(view, job, slot, vrank, contents, details, 0, rows);
    if (xpd_masks(&view->shape) && other->lacked) /* Its node may not know yet. */
        xpd_inbox_to(view, slot, vrank)->header.signature.operation = XPD_OPERATION_MASKED;
}

XPD_INLINE bool xpd_goes_by_relay(const xpd_view_t *view, const xpd_job_t *job, uint32_t vrank)
{
    return xpd_relays(view, job) && xpd_is_remote(view, vrank);
}

/* The rows that answer a received token. */
XPD_INLINE xpd_run_t xpd_answer_rows(const xpd_view_t *view, const xpd_job_t *job, uint32_t vrank,
                                     const xpd_received_t *received)
{
    uint32_t first =
        xpd_goes_by_relay(view, job, vrank) ? received->rows.node : received->rows.folded;
    xpd_run_t rows = {first, first + 1};
    if (job->flags & XPD_JOB_UNFOLDED) {
        rows.first = received->rows.unfolded;
        rows.end = rows.first + (uint32_t)XPD_POPCOUNT(received->mask & xpd_top_k_mask(job));
    }
    return rows;
}

/* The ring that they go in. */
XPD_INLINE char *xpd_answer_parcel(const xpd_view_t *view, const xpd_job_t *job, uint32_t slot,
                                   uint32_t vrank)
{
    return xpd_goes_by_relay(view, job, vrank)
               ? xpd_partials_parcel(view, xpd_partials(view, slot, view->vrank, vrank))
               : xpd_parcel_to(view, slot, vrank);
}

XPD_INLINE void xpd_stamp_partial(const xpd_view_t *view, const xpd_job_t *job, uint64_t epoch,
                                  uint32_t slot, uint32_t vrank, uint32_t row)
{
    if (xpd_goes_by_relay(view, job, vrank))
        *xpd_partials_stamp(view, job, xpd_partials(view, slot, view->vrank, vrank), row) =
            xpd_position(epoch, row);
}

/* Tells the shipper, or the relay, which rows answer a chunk's run of a remote source's tokens. */
XPD_INLINE void xpd_label_answers(const xpd_view_t *view, const xpd_job_t *job, uint32_t slot,
                                  uint32_t chunk, uint32_t vrank, xpd_run_t run)
{
    xpd_label_t label = {{0, 0}, {0, 0}};
    if (run.first < run.end) {
        xpd_received_t first = XPD_LOAD(xpd_received_t, xpd_received(job, run.first));
        xpd_received_t last = XPD_LOAD(xpd_received_t, xpd_received(job, run.end - 1));
        label.rows.first = xpd_answer_rows(view, job, vrank, &first).first;
        label.rows.end = xpd_answer_rows(view, job, vrank, &last).end;
    }
    if (xpd_goes_by_relay(view, job, vrank))
        xpd_partials(view, slot, view->vrank, vrank)->rows[chunk % XPD_RING_CHUNKS] = label.rows;
    else
        *xpd_label(xpd_inbox_to(view, slot, vrank), chunk) = label;
}

XPD_INLINE bool xpd_has_bit(const uint32_t *bits, uint32_t index)
{
    return bits[index % XPD_MAX_RANKS / 32] >> index % 32 & 1;
}

/*
 * The rows that this rank sums for a remote source in a chunk: none, unless it is its relay.
 * `lacking` has a bit for each rank. If it `labels`, it also tells the shipper and the source.
 */
XPD_INLINE xpd_run_t xpd_relayed_rows(const xpd_view_t *view, const xpd_job_t *job, uint32_t slot,
                                      uint32_t chunk, uint32_t vrank, const uint32_t *lacking,
                                      bool labels)
{
    const volatile xpd_counterpart_t *other = xpd_counterpart(job, xpd_rank_at(view, vrank));
    xpd_inbox_t *inbox = xpd_inbox_to(view, slot, vrank);
    bool relays = other->our_relay == view->rank && !other->lacked;
    xpd_label_t label = {{0, 0}, {XPD_NONE, 0}};
    for (uint32_t local = 0; relays && local < view->locals; local++) {
        bool lacks = xpd_masks(&view->shape) && xpd_has_bit(lacking, xpd_rank_at(view, local));
        const volatile xpd_run_t *held =
            &xpd_partials(view, slot, local, vrank)->rows[chunk % XPD_RING_CHUNKS];
        uint32_t first = held->first, end = held->end;
        if (labels && xpd_masks(&view->shape))
            xpd_counts(inbox)[local] = lacks;
        if (lacks || first >= end)
            continue;
        label.rows.first = xpd_min(label.rows.first, first);
        label.rows.end = (uint32_t)xpd_larger(label.rows.end, end);
    }
    label.rows.first = xpd_min(label.rows.first, label.rows.end);
    label.rows.end = label.rows.first + xpd_min(label.rows.end - label.rows.first, job->ring_rows);
    if (labels)
        *xpd_label(inbox, chunk) = label;
    return label.rows;
}

/* A neighbour's term in one of those rows, or NULL. */
XPD_INLINE const char *xpd_partials_row(const xpd_view_t *view, const xpd_job_t *job,
                                        uint64_t epoch, uint32_t slot, uint32_t local,
                                        uint32_t vrank, uint32_t row, const uint32_t *lacking)
{
    xpd_partials_t *partials = xpd_partials(view, slot, local, vrank);
    if ((xpd_masks(&view->shape) && xpd_has_bit(lacking, xpd_rank_at(view, local))) ||
        *(volatile uint64_t *)xpd_partials_stamp(view, job, partials, row) !=
            xpd_position(epoch, row))
        return NULL;
    return xpd_ring_row(view, job, xpd_partials_parcel(view, partials), row);
}

#endif
