/*
 * Where things are in windows, boards and handles. Only the daemon and its kernels know this, so
 * it can change without breaking a client. Everything here can be written by some client: a
 * kernel bounds each number that it reads before using it as an index.
 *
 *   window   [slot] a dispatch parcel: rows[max_tokens], then scales[max_tokens]
 *                   or combine parcels: [reader] rows
 *   board    flags[slot][source], acknowledgements[slot][reader], then
 *            inboxes[slot][source]: counts[local experts], routes[token][1 + top_k]
 *   handle   head, sent[max_tokens][top_k], received[ranks * max_tokens], places[...][top_k]
 */
#ifndef XPD_PROTO_LAYOUT_H
#define XPD_PROTO_LAYOUT_H

#include "proto/control.h"

#define XPD_LINE 128
#define XPD_NONE 0xffffffffU

/* One rank's view of its group. Begins like xpd_opaque_view_t. */
typedef struct {
    uint64_t windows, boards, state, control;
    xpd_shape_t shape;
    uint32_t rank, local_experts;
    uint64_t window_stride, slot_bytes, parcel_bytes;
    uint64_t board_stride, inbox_bytes, routes_offset;
    uint64_t received_offset, places_offset, handle_bytes;
} xpd_view_t;

/* A parcel's header. It sits beside the flag, so reading it costs no trip to the source. */
typedef struct {
    alignas(16) uint32_t signature;
    uint32_t tokens; /* For this reader. */
    uint64_t origin; /* The epoch of the dispatch that made the handle. */
} xpd_parcel_t;

typedef struct {
    alignas(XPD_LINE) uint64_t epoch;
    xpd_parcel_t parcel;
} xpd_flag_t;

/* A token's route is one head, then top_k choices of which only those in `mask` are written. */
typedef union {
    struct {
        alignas(16) uint32_t token;
        uint32_t mask;         /* The choices that are on this reader. */
        uint32_t first_choice; /* Choices that earlier tokens have on this reader. */
        uint32_t unused;
    } head;
    struct {
        uint32_t expert; /* Local to the reader. */
        uint32_t number; /* Among this source's rows for that expert. */
        float weight;
        uint32_t unused;
    } choice;
} xpd_route_t;

typedef struct {
    alignas(16) uint64_t origin;
    uint32_t received;              /* Tokens, from all sources. */
    uint32_t own_first;             /* The first of them that came from this rank. */
    uint64_t epochs[XPD_MAX_DEPTH]; /* By ticket. */
} xpd_handle_head_t;

/* One choice of this rank's tokens, and its row in the combine parcel that will answer it. */
typedef struct {
    alignas(16) int32_t expert; /* -1 if empty or skipped. */
    float weight;
    uint16_t rank;
    uint16_t folded_row;
    uint32_t unfolded_row;
} xpd_sent_t;

/* One received token, and its rows in the combine parcel for its source. */
typedef struct {
    alignas(16) uint32_t source;
    uint32_t mask;
    uint32_t folded_row, unfolded_row;
} xpd_received_t;

/* Where one choice of a received token went in the output. */
typedef struct {
    alignas(8) uint32_t row; /* XPD_NONE if it is on another rank or did not fit. */
    float weight;
} xpd_place_t;

typedef struct {
    uint16_t rank, local;
} xpd_home_t;

/* Lets the blocks of one launch share work and find the last to finish, in any order. */
typedef struct {
    alignas(XPD_LINE) uint32_t claimed;
    alignas(XPD_LINE) uint32_t published;
    alignas(XPD_LINE) uint32_t finished;
} xpd_counters_t;

#define XPD_MAX_ROUTERS 16

/* What one block has counted of a large dispatch, for the blocks with later tokens. */
typedef struct {
    alignas(XPD_LINE) uint64_t epoch;
    uint32_t totals[XPD_MAX_EXPERTS + 2 * XPD_MAX_RANKS];
} xpd_router_t;

/* A rank's private state, on its device. CPU kernels use only `homes`. */
typedef struct {
    uint64_t epoch;   /* Of the last publish. */
    uint32_t failed;  /* Set with the control page's failure, which is slow to read. */
    uint32_t posted;  /* The last job put on the ring. */
    uint64_t skipped; /* The last epoch that reported skipped input. */
    xpd_counters_t publishing, collecting[XPD_MAX_DEPTH];
    uint32_t done[XPD_RING_CELLS];
    xpd_home_t homes[XPD_MAX_EXPERTS];
    xpd_router_t routers[XPD_MAX_ROUTERS];
} xpd_state_t;

XPD_INLINE uint32_t xpd_min(uint32_t a, uint32_t b)
{
    return a < b ? a : b;
}

XPD_INLINE uint32_t xpd_top_k_mask(const xpd_view_t *view)
{
    return 0xffffffffU >> (32 - view->shape.top_k);
}

/* Rows in a window start at multiples of 16 bytes. */
XPD_INLINE uint32_t xpd_row_stride(const xpd_shape_t *shape, uint32_t format)
{
    return (xpd_row_bytes(shape, format) + 15) & ~15U;
}

XPD_INLINE char *xpd_slot(const xpd_view_t *view, uint32_t rank, uint32_t slot)
{
    return (char *)(view->windows + rank * view->window_stride + slot * view->slot_bytes);
}

XPD_INLINE char *xpd_token_row(const xpd_view_t *view, const xpd_job_t *job, uint32_t rank,
                               uint32_t slot, uint32_t token)
{
    return xpd_slot(view, rank, slot) + (uint64_t)token * xpd_row_stride(&view->shape, job->format);
}

XPD_INLINE uint32_t *xpd_token_scales(const xpd_view_t *view, const xpd_job_t *job, uint32_t rank,
                                      uint32_t slot, uint32_t token)
{
    return (uint32_t *)xpd_token_row(view, job, rank, slot, view->shape.max_tokens) +
           (uint64_t)token * job->scale_words;
}

/* The rows that one combine parcel can hold. */
XPD_INLINE uint32_t xpd_parcel_rows(const xpd_shape_t *shape)
{
    return shape->max_tokens * (shape->folded_only ? 1 : shape->top_k);
}

/* The first of `rows` rows in a combine parcel, kept within it. */
XPD_INLINE char *xpd_combine_rows(const xpd_view_t *view, uint32_t writer, uint32_t slot,
                                  uint32_t reader, uint32_t row, uint32_t rows)
{
    uint32_t last_rank = view->shape.ranks - 1;
    return xpd_slot(view, xpd_min(writer, last_rank), slot) +
           xpd_min(reader, last_rank) * view->parcel_bytes +
           (uint64_t)xpd_min(row, xpd_parcel_rows(&view->shape) - rows) *
               xpd_row_stride(&view->shape, XPD_FORMAT_PLAIN);
}

XPD_INLINE xpd_flag_t *xpd_flag(const xpd_view_t *view, uint32_t reader, uint32_t slot,
                                uint32_t source)
{
    return (xpd_flag_t *)(view->boards + reader * view->board_stride) + slot * view->shape.ranks +
           source;
}

XPD_INLINE uint64_t *xpd_acknowledgement(const xpd_view_t *view, uint32_t source, uint32_t slot,
                                         uint32_t reader)
{
    return &xpd_flag(view, source, view->shape.depth + slot, reader)->epoch;
}

XPD_INLINE uint32_t *xpd_counts(const xpd_view_t *view, uint32_t reader, uint32_t slot,
                                uint32_t source)
{
    char *inboxes = (char *)xpd_flag(view, reader, 2 * view->shape.depth, 0);
    return (uint32_t *)(inboxes + (slot * view->shape.ranks + source) * view->inbox_bytes);
}

/* The route of the source's `number`th token for this reader. */
XPD_INLINE xpd_route_t *xpd_route(const xpd_view_t *view, uint32_t reader, uint32_t slot,
                                  uint32_t source, uint32_t number)
{
    char *routes = (char *)xpd_counts(view, reader, slot, source) + view->routes_offset;
    return (xpd_route_t *)routes + number * (view->shape.top_k + 1);
}

XPD_INLINE xpd_handle_head_t *xpd_handle_head(const xpd_job_t *job)
{
    return (xpd_handle_head_t *)job->at[XPD_ARG_HANDLE];
}

XPD_INLINE xpd_sent_t *xpd_sent(const xpd_view_t *view, const xpd_job_t *job, uint32_t token)
{
    return (xpd_sent_t *)(job->at[XPD_ARG_HANDLE] + XPD_LINE) + token * view->shape.top_k;
}

XPD_INLINE xpd_received_t *xpd_received(const xpd_view_t *view, const xpd_job_t *job,
                                        uint32_t index)
{
    return (xpd_received_t *)(job->at[XPD_ARG_HANDLE] + view->received_offset) + index;
}

XPD_INLINE xpd_place_t *xpd_places(const xpd_view_t *view, const xpd_job_t *job, uint32_t index)
{
    return (xpd_place_t *)(job->at[XPD_ARG_HANDLE] + view->places_offset) +
           index * view->shape.top_k;
}

/* The most tokens that a rank can receive. */
XPD_INLINE uint32_t xpd_max_received(const xpd_view_t *view)
{
    return view->shape.ranks * view->shape.max_tokens;
}

#ifndef __CUDACC__
/* Fills in the shape and every size. The strides are the least that will do. */
void xpd_layout_plan(xpd_view_t *view, const xpd_shape_t *shape, const int32_t *placement);
/* Gives each expert's home. Returns the most experts that one rank has. */
uint32_t xpd_layout_homes(const xpd_shape_t *shape, const int32_t *placement, xpd_home_t *homes);
#endif

#endif
