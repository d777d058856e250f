/* What a publish tells its readers: headers and routes. CPU and CUDA kernels share this. */
#ifndef XPD_KERNELS_PARCELS_H
#define XPD_KERNELS_PARCELS_H

#include "proto/layout.h"

/* In another node's parcel, the first chunk has these rows and routes. */
XPD_INLINE void xpd_head_parcel(const xpd_view_t *view, const xpd_job_t *job, uint32_t slot,
                                uint32_t vrank, xpd_contents_t contents, xpd_details_t details,
                                uint32_t routes, uint32_t rows)
{
    xpd_inbox_t *inbox = xpd_inbox_to(view, slot, vrank);
    details.flags |= (job->flags & XPD_JOB_WHOLE ? XPD_PARCEL_WHOLE : 0) |
                     (xpd_relays(view, job) ? XPD_PARCEL_RELAYED : 0);
    XPD_STORE(&inbox->header.signature, job->signature);
    XPD_STORE(&inbox->header.contents, contents);
    XPD_STORE(&inbox->header.details, details);
    if (!xpd_is_remote(view, vrank))
        return;
    inbox->header.remote.stride = job->stride;
    inbox->header.remote.ring_rows = job->ring_rows;
    inbox->header.remote.ring_tokens = job->ring_tokens;
    xpd_label_t label = {{0, routes}, {0, rows}};
    inbox->labels[0] = label;
}

/*
 * Whether a dispatch's sources write its rows to their places, and only side data to their windows.
 * A masked rank could write there at any later time. Rows that are quantised, or packed for other
 * nodes, need the window anyway. And a row's place follows from the shares in the headers.
 */
XPD_INLINE bool xpd_pushes_rows(const xpd_view_t *view, const xpd_job_t *job)
{
    return XPD_WITH_WAVES && xpd_job_is_in_place(job) && job->kind == XPD_KIND_DISPATCH &&
           !xpd_masks(&view->shape) && !(job->traits & XPD_IS_QUANTISED) &&
           !xpd_spans_nodes(view) && xpd_count_shares(view);
}

/* Whether other ranks get what the step reads of the caller's input. */
XPD_INLINE bool xpd_step_sends(const xpd_view_t *view, const xpd_job_t *job, uint32_t step)
{
    return xpd_step_action(step) == XPD_PUBLISHING || xpd_pushes_rows(view, job);
}

/* Tells a neighbour where to push its rows, and the daemon that it needs this rank's collect. */
XPD_INLINE void xpd_offer_outlet(const xpd_view_t *view, const xpd_job_t *job, uint64_t epoch,
                                 uint32_t slot, uint32_t rank)
{
    xpd_outlet_t outlet = {job->area_offset, job->capacity};
    XPD_STORE(&xpd_inbox_to(view, slot, rank)->header.outlet, outlet);
    if (rank == view->rank)
        *(volatile uint64_t *)&((xpd_control_t *)view->control)->pushing_epoch = epoch;
}

/* This rank's rows in a neighbour's output. */
typedef struct {
    char *first;
    uint32_t room;
} xpd_portion_t;

/* Kept within the area, and aligned. */
XPD_INLINE xpd_portion_t xpd_portion_of(const xpd_view_t *view, const xpd_job_t *job, uint32_t slot,
                                        uint32_t rank)
{
    xpd_outlet_t outlet = XPD_LOAD(xpd_outlet_t, &xpd_inbox_from(view, slot, rank)->header.outlet);
    uint64_t size = view->shape.in_place_bytes, offset = xpd_smaller(outlet.offset & -16ULL, size);
    uint64_t rows = xpd_smaller(outlet.capacity, (size - offset) / job->row_bytes), before = 0;
    for (uint32_t source = 0; source < view->rank; source++)
        before += *(volatile uint32_t *)&xpd_inbox_from(view, slot, source)->header.shares[rank];
    before = xpd_smaller(before, rows);
    xpd_portion_t portion = {xpd_area(view, rank) + offset + before * job->row_bytes,
                             (uint32_t)(rows - before)};
    return portion;
}

/* The source has those tokens and choices for that rank, and so many tokens for its node. */
XPD_INLINE void xpd_head_dispatch(const xpd_view_t *view, const xpd_job_t *job, uint32_t slot,
                                  uint64_t origin, uint32_t rank, uint32_t tokens, uint32_t choices,
                                  uint32_t node_tokens)
{
    uint32_t last = xpd_later_chunks(&view->shape, job, job->tokens);
    xpd_contents_t contents = {origin, tokens, last};
    xpd_details_t details = {XPD_PARCEL_SHARED, job->tokens, choices};
    xpd_head_parcel(view, job, slot, xpd_vrank(view, rank), contents, details, last ? 0 : tokens,
                    last ? 0 : node_tokens);
    xpd_counterpart(job, rank)->dropped = false;
}

/* Tells another node who is to sum its answers. Like nodes pair their ranks, and so their rails. */
XPD_INLINE void xpd_name_relay(const xpd_view_t *view, const xpd_job_t *job, uint32_t slot,
                               uint32_t node)
{
    const xpd_masks_t *masks = &((const xpd_control_t *)view->control)->masks;
    uint32_t first = xpd_first_vrank(view, node), turn = xpd_rank_at(view, 0) + view->vrank,
             relay = 0;
    uint32_t vranks = xpd_min(xpd_tables(view)->first_vranks[node + 1], view->shape.ranks) - first;
    for (uint32_t i = 0; i < vranks; i++) {
        relay = xpd_rank_at(view, first + (turn + i) % vranks);
        if (!xpd_masks(&view->shape) || !*(const volatile uint64_t *)&masks->from[relay])
            break;
    }
    for (uint32_t vrank = first; vrank < first + vranks; vrank++) {
        xpd_inbox_to(view, slot, vrank)->header.remote.relay = relay;
        xpd_counterpart(job, xpd_rank_at(view, vrank))->their_relay = relay;
    }
}

/* Pushes choice k of a token. `mask` has its choices on that rank; the first brings the head. */
XPD_INLINE void xpd_push_route(const xpd_view_t *view, const xpd_job_t *job, uint32_t slot,
                               uint32_t vrank, uint32_t token, uint32_t k, uint32_t mask,
                               xpd_rows_t rows, xpd_route_choice_t choice)
{
    xpd_received_t *route =
        xpd_route(view, xpd_inbox_to(view, slot, vrank), job->top_k, job->ring_tokens, rows.folded);
    XPD_STORE(xpd_choices(route) + k, choice);
    xpd_received_t head = {mask, token, view->rank, rows};
    if (!(mask & ((1U << k) - 1)))
        XPD_STORE(route, head);
}

XPD_INLINE bool xpd_same_signature(const xpd_signature_t *one, const xpd_signature_t *other)
{
    return !((one->operation ^ other->operation) | (one->shape ^ other->shape) |
             (one->side ^ other->side) | (uint32_t)(one->tag ^ other->tag));
}

/* What a dispatch keeps of a source's header. A count comes before max_tokens is settled. */
XPD_INLINE xpd_intake_t xpd_take_in(const xpd_view_t *view, const xpd_job_t *job,
                                    xpd_contents_t contents, xpd_details_t details)
{
    uint32_t most = job->phases == XPD_PHASE_COUNT ? XPD_MAX_CALL_TOKENS : job->max_tokens;
    xpd_intake_t intake = {0, xpd_local_experts(view, job) ? xpd_min(contents.tokens, most) : 0,
                           details.choices, details.dispatched};
    return intake;
}

XPD_INLINE bool xpd_has_too_many(const xpd_job_t *job, const xpd_intake_t *intake)
{
    return intake->dispatched > job->max_tokens && job->phases != XPD_PHASE_COUNT;
}

/* Which of a source's `tokens` routes a chunk has. */
XPD_INLINE xpd_run_t xpd_chunk_routes(const xpd_view_t *view, uint32_t slot, uint32_t source,
                                      uint32_t chunk, uint32_t tokens)
{
    xpd_inbox_t *inbox = xpd_inbox_from(view, slot, source);
    uint32_t last = xpd_streams(&view->shape)
                        ? XPD_LOAD(xpd_contents_t, &inbox->header.contents).last_chunk
                        : 0;
    xpd_run_t run = {0, last || chunk ? 0 : tokens};
    if (chunk && chunk <= last) {
        run = XPD_LOAD(xpd_label_t, xpd_label(inbox, chunk)).routes;
        run.end = xpd_min(run.end, tokens);
        run.first = xpd_min(run.first, run.end);
    }
    return run;
}

/* Which of a source's rows is a token's. Its window has every token, and a mirror only ours. */
XPD_INLINE uint32_t xpd_source_number(const xpd_view_t *view, uint32_t source,
                                      const xpd_received_t *head)
{
    return xpd_is_remote(view, xpd_vrank(view, source)) ? (uint32_t)head->rows.node : head->token;
}

XPD_INLINE char *xpd_source_row(const xpd_view_t *view, const xpd_job_t *job, uint32_t slot,
                                uint32_t source, const xpd_received_t *head)
{
    return xpd_ring_row(view, job, xpd_shared_parcel(view, slot, xpd_vrank(view, source)),
                        xpd_source_number(view, source, head));
}

#endif
