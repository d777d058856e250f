/*
 * Where things are in windows, boards and handles. Only the daemon and its kernels know this, so
 * it can change without breaking a client; but see XPD_LAYOUT_VERSION. Everything here can be
 * written by some client: a kernel bounds each number that it reads before using it as an index.
 *
 * A node gives each rank a seat: its own ranks first, then the others, node by node. Node 0 is
 * always this one. A parcel that a node's ranks share takes the place of the first one's.
 *
 *   window      [slot][local reader] parcel, as in a mirror; then see folding.h and in_place.h
 *   outbox      [slot][remote reader] parcel
 *   board       acknowledgements[slot][local reader], then [slot][source rank] inbox
 *   host board  released[slot], [slot][remote reader] inbox, then [slot][remote source] inbox
 *   inbox       flag, counts[local experts], routes[token][1 + top_k]
 *   handle      head, sent[max_tokens][top_k], received[ranks * max_tokens], places[...][top_k],
 *               owed[remote source], if calls go on whence[ranks * max_tokens], and dropped[seat]
 */
#ifndef XPD_PROTO_LAYOUT_H
#define XPD_PROTO_LAYOUT_H

#include "proto/control.h"

#define XPD_LINE 128
#define XPD_NONE 0xffffffffU
/* In place of a row that the output had no room for, and of an id that was out of range. */
#define XPD_DROPPED 0xfffffffeU
#define XPD_BAD_EXPERT (-2)

/* One rank's view of its group. Like xpd_opaque_view_t, it begins with an address for each role. */
typedef struct {
    uint64_t control, state, host_board, outbox, records, windows, boards, mirrors;
    uint64_t latest; /* If not 0, the kernel takes its view from there. See XPD_LATEST_VIEW. */
    uint64_t spare;
    xpd_shape_t shape;
    uint32_t rank, local_experts;
    uint32_t seat, locals, nodes, unused;
    uint64_t window_stride, slot_bytes, parcel_bytes;
    uint64_t board_stride, inbox_bytes, routes_offset;
    uint64_t received_offset, places_offset, owed_offset, dropped_offset, handle_bytes;
    uint64_t mirror_stride; /* Between the regions of mirrors, one on each local rank's device. */
    uint32_t record_bytes, record_count; /* The count is a power of two. */
} xpd_view_t;

/* A parcel's header. It sits beside the flag, so reading it costs no trip to the source. */
typedef struct {
    alignas(16) uint32_t signature;
    uint32_t tokens; /* For this reader. */
    uint64_t origin; /* The epoch of the dispatch that made the handle. */
} xpd_parcel_t;

enum {
    XPD_LABEL_SHARED = 1, /* The node's readers share one parcel. */
    XPD_LABEL_WHOLE = 2   /* The source collects this operation before it publishes another. */
};

/* What only a parcel between nodes needs. */
typedef struct {
    alignas(16) uint64_t bytes; /* For the shipper. */
    uint32_t flags;
    uint32_t choices; /* For the reader, from its daemon: how many its routes have. */
} xpd_label_t;

/* The head of an inbox. */
typedef struct {
    alignas(XPD_LINE) uint64_t epoch;
    int32_t tag;
    uint32_t dropped;    /* In a combine: some of the reader's rows did not fit the dispatch. */
    xpd_parcel_t parcel; /* If it has tokens, their routes are shipped too. */
    xpd_label_t label;
    /*
     * For the shipper, the CPU raises `epoch` as soon as all but the rows is written, and then
     * releases here how many of the parcel's bytes are. So shipping overlaps the publish.
     */
    uint64_t filled;
} xpd_flag_t;

/* A token's route is one head, then top_k choices of which only those in `mask` are written. */
typedef union {
    struct {
        alignas(16) uint32_t token;
        uint32_t mask;         /* The choices that are on this reader. */
        uint32_t first_choice; /* Choices that earlier tokens have on this reader. */
        uint32_t row;          /* In the parcel. */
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
    uint32_t own_tokens;            /* Only on a GPU: how many did. */
    uint32_t dropped_by; /* Only on the CPU: 0, or 1 + a rank that dropped this one's rows. */
} xpd_handle_head_t;

/* One choice of this rank's tokens, and its row in the combine parcel that will answer it. */
typedef struct {
    alignas(16) int16_t expert; /* -1 if empty, or XPD_BAD_EXPERT. */
    uint16_t node_row;          /* In the dispatch parcel, if that is for another node. */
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
    alignas(8) uint32_t row; /* XPD_NONE if it is on another rank, or XPD_DROPPED. */
    float weight;
} xpd_place_t;

/* The rows that a combine owes a remote source. */
typedef struct {
    alignas(8) uint32_t folded;
    uint32_t unfolded;
} xpd_owed_t;

/* Where a received token is: it decides the round, and has that row in the round's parcel. */
typedef struct {
    alignas(4) uint16_t token;
    uint16_t row;
} xpd_whence_t;

typedef struct {
    uint16_t rank, local;
} xpd_home_t;

typedef struct {
    alignas(4) uint16_t seat;
    uint16_t node;
} xpd_whereabouts_t;

/* Where a group's experts and ranks are. */
typedef struct {
    xpd_home_t homes[XPD_MAX_EXPERTS];
    xpd_whereabouts_t ranks[XPD_MAX_RANKS];
    uint16_t seated[XPD_MAX_RANKS];          /* By seat: the rank. */
    uint16_t first_seats[XPD_MAX_RANKS + 1]; /* By node, and then the number of ranks. */
} xpd_tables_t;

/* Counts of one launch's blocks or parts, in any order. Each wraps to 0 with the last. */
typedef struct {
    alignas(XPD_LINE) uint32_t published;
    alignas(XPD_LINE) uint32_t fetching;
    alignas(XPD_LINE) uint32_t finished;
} xpd_counters_t;

/* Shares out the later rounds of a call among the blocks of one launch. */
typedef struct {
    alignas(XPD_LINE) uint32_t claimed;
    alignas(XPD_LINE) uint32_t finished;
    alignas(XPD_LINE) uint32_t published[XPD_MAX_DEPTH]; /* Parts, by slot. Likewise the next. */
    uint32_t collected[XPD_MAX_DEPTH];
} xpd_sequel_t;

/*
 * The sources that an operation goes without. An entry has a bit for each of 32, under a tag made
 * from the epoch, so it needs neither a fence nor a flag.
 */
typedef struct {
    alignas(XPD_LINE) uint64_t entries[XPD_MAX_RANKS / 32];
} xpd_roll_t;

#define XPD_MAX_ROUTERS 16

/* More than a launch's blocks and parts together. */
#define XPD_CLAIM_BITS 16

/* A rank's private state, on its device. CPU kernels use only `tables` and `nans`. */
typedef struct {
    /* The epoch of the last publish, above the claims on the parts of the next. */
    uint64_t clock;
    alignas(
        XPD_LINE) uint32_t failed; /* Set with the control page's failure, which is slow to read. */
    uint32_t posted;               /* The last job put on the ring. */
    uint64_t skipped;              /* The last epoch that reported skipped input. */
    uint32_t later_rounds;         /* Of the newest call. */
    xpd_counters_t publishing, collecting[XPD_MAX_DEPTH];
    xpd_sequel_t sequel;
    xpd_roll_t rolls[XPD_MAX_DEPTH];
    uint32_t done[XPD_RING_CELLS];
    uint64_t released[XPD_MAX_DEPTH];          /* As last seen on the host board. */
    uint32_t masked[XPD_MAX_RANKS / 32];       /* As last seen in the control page. */
    uint32_t marks, spans[1 + XPD_MAX_LABELS]; /* Counts; the second by label. */
    xpd_tables_t tables;
    /* A row with every bit set, which stands in for one that is missing. */
    alignas(XPD_LINE) char nans[XPD_MAX_HIDDEN * sizeof(float)];
    /* What each router of a dispatch has counted, for those with later tokens. */
    uint64_t router_totals[XPD_MAX_ROUTERS][XPD_MAX_EXPERTS + 3 * XPD_MAX_RANKS];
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

/* In a dispatch parcel, a token's scales follow its row. Rows of whole lines stay on lines. */
XPD_INLINE uint32_t xpd_token_stride(const xpd_shape_t *shape, uint32_t format, uint32_t words)
{
    uint32_t row = xpd_row_stride(shape, format), mask = row % XPD_LINE ? 15 : XPD_LINE - 1;
    return (row + 4 * words + mask) & ~mask;
}

XPD_INLINE bool xpd_spans_nodes(const xpd_view_t *view)
{
#ifdef XPD_SPANS_NODES
    return XPD_SPANS_NODES;
#else
    return view->nodes > 1;
#endif
}

XPD_INLINE uint32_t xpd_remotes(const xpd_view_t *view)
{
    return xpd_spans_nodes(view) ? view->shape.ranks - view->locals : 0;
}

XPD_INLINE bool xpd_is_remote(const xpd_view_t *view, uint32_t seat)
{
    return xpd_spans_nodes(view) && seat >= view->locals;
}

XPD_INLINE const xpd_tables_t *xpd_tables(const xpd_view_t *view)
{
    return &((const xpd_state_t *)view->state)->tables;
}

XPD_INLINE const char *xpd_nan_row(const xpd_view_t *view)
{
    return ((const xpd_state_t *)view->state)->nans;
}

XPD_INLINE xpd_whereabouts_t xpd_whereabouts(const xpd_view_t *view, uint32_t rank)
{
    uint32_t last = view->shape.ranks - 1;
    xpd_whereabouts_t found = {(uint16_t)xpd_min(rank, last), 0};
    if (xpd_spans_nodes(view)) {
        found = xpd_tables(view)->ranks[found.seat];
        found.seat = (uint16_t)xpd_min(found.seat, last);
        found.node = (uint16_t)xpd_min(found.node, view->nodes - 1);
    }
    return found;
}

XPD_INLINE uint32_t xpd_seat(const xpd_view_t *view, uint32_t rank)
{
    return xpd_whereabouts(view, rank).seat;
}

XPD_INLINE uint32_t xpd_seated(const xpd_view_t *view, uint32_t seat)
{
    return xpd_spans_nodes(view) ? xpd_min(xpd_tables(view)->seated[seat], view->shape.ranks - 1)
                                 : seat;
}

/* The seat under which a node's shared parcel is written. */
XPD_INLINE uint32_t xpd_first_seat(const xpd_view_t *view, uint32_t node)
{
    return node ? xpd_min(xpd_tables(view)->first_seats[node], view->shape.ranks - 1) : 0;
}

/* A seat's window or mirror, and so the parcel that this node's readers share. */
XPD_INLINE char *xpd_shared_parcel(const xpd_view_t *view, uint32_t slot, uint32_t source_seat)
{
    if (!xpd_is_remote(view, source_seat))
        return (char *)(view->windows + source_seat * view->window_stride +
                        slot * view->slot_bytes);
    uint32_t remote = source_seat - view->locals;
    return (char *)(view->mirrors + remote % view->locals * view->mirror_stride +
                    (remote / view->locals * view->shape.depth + slot) * view->slot_bytes);
}

/* The parcel that a source has for this rank alone. */
XPD_INLINE char *xpd_parcel_from(const xpd_view_t *view, uint32_t slot, uint32_t source_seat)
{
    return xpd_shared_parcel(view, slot, source_seat) + view->seat * view->parcel_bytes;
}

/* Where this rank writes a reader's parcel, of up to parcel_bytes. */
XPD_INLINE char *xpd_parcel_to(const xpd_view_t *view, uint32_t slot, uint32_t reader_seat)
{
    if (xpd_is_remote(view, reader_seat))
        return (char *)view->outbox +
               (slot * xpd_remotes(view) + reader_seat - view->locals) * view->parcel_bytes;
    return (char *)(view->windows + view->seat * view->window_stride + slot * view->slot_bytes +
                    reader_seat * view->parcel_bytes);
}

/* The rows that one dispatch parcel can hold. */
XPD_INLINE uint32_t xpd_parcel_tokens(const xpd_shape_t *shape)
{
    return xpd_has_rounds(shape) ? xpd_min(shape->round_rows, shape->max_tokens)
                                 : shape->max_tokens;
}

/* A row of a dispatch parcel, kept within it. */
XPD_INLINE char *xpd_token_row(const xpd_view_t *view, const xpd_job_t *job, char *parcel,
                               uint32_t row)
{
    return parcel + (uint64_t)xpd_min(row, xpd_parcel_tokens(&view->shape) - 1) *
                        xpd_token_stride(&view->shape, job->format, job->scale_words);
}

XPD_INLINE uint32_t *xpd_token_scales(const xpd_view_t *view, const xpd_job_t *job, char *row)
{
    return (uint32_t *)(row + xpd_row_stride(&view->shape, job->format));
}

/* The rows that one combine parcel can hold. */
XPD_INLINE uint32_t xpd_parcel_rows(const xpd_shape_t *shape)
{
    if (xpd_has_rounds(shape))
        return shape->round_rows;
    return shape->max_tokens * (shape->folded_only ? 1 : shape->top_k);
}

/* The first of `rows` rows in a combine parcel, kept within it. */
XPD_INLINE char *xpd_combine_rows(const xpd_view_t *view, char *parcel, uint32_t row, uint32_t rows)
{
    return parcel + (uint64_t)xpd_min(row, xpd_parcel_rows(&view->shape) - rows) *
                        xpd_row_stride(&view->shape, XPD_FORMAT_PLAIN);
}

XPD_INLINE uint64_t *xpd_acknowledgement(const xpd_view_t *view, uint32_t source_seat,
                                         uint32_t slot, uint32_t reader_seat)
{
    return (uint64_t *)(view->boards + source_seat * view->board_stride +
                        (uint64_t)(slot * view->locals + reader_seat) * XPD_LINE);
}

/* The last epoch of a slot that every other node has acknowledged. The daemon raises it. */
XPD_INLINE uint64_t *xpd_released(const xpd_view_t *view, uint32_t slot)
{
    return (uint64_t *)view->host_board + slot;
}

XPD_INLINE xpd_flag_t *xpd_board_inbox(const xpd_view_t *view, uint32_t reader_seat, uint32_t slot,
                                       uint32_t source)
{
    char *inboxes = (char *)xpd_acknowledgement(view, reader_seat, view->shape.depth, 0);
    return (xpd_flag_t *)(inboxes + (slot * view->shape.ranks + source) * view->inbox_bytes);
}

XPD_INLINE xpd_flag_t *xpd_host_inbox(const xpd_view_t *view, uint32_t row, uint32_t remote_seat)
{
    return (xpd_flag_t *)(view->host_board + XPD_LINE +
                          (row * xpd_remotes(view) + remote_seat - view->locals) *
                              view->inbox_bytes);
}

/* Where this rank's collect reads what a source rank has told it. */
XPD_INLINE xpd_flag_t *xpd_inbox_from(const xpd_view_t *view, uint32_t slot, uint32_t source)
{
    return xpd_board_inbox(view, view->seat, slot, source);
}

/* Where this rank's publish tells a reader, or the shipper on its behalf. */
XPD_INLINE xpd_flag_t *xpd_inbox_to(const xpd_view_t *view, uint32_t slot, uint32_t reader_seat)
{
    return xpd_is_remote(view, reader_seat) ? xpd_host_inbox(view, slot, reader_seat)
                                            : xpd_board_inbox(view, reader_seat, slot, view->rank);
}

/* Where the daemon leaves a remote source's inbox for a GPU, whose collect then fetches it. */
XPD_INLINE xpd_flag_t *xpd_landed_inbox(const xpd_view_t *view, uint32_t slot, uint32_t source_seat)
{
    return xpd_host_inbox(view, view->shape.depth + slot, source_seat);
}

/* Whether the handle's latest dispatch dropped any of a source's rows. Its publish clears this. */
XPD_INLINE uint8_t *xpd_dropped(const xpd_view_t *view, const xpd_job_t *job, uint32_t seat)
{
    return (uint8_t *)(job->at[XPD_ARG_HANDLE] + view->dropped_offset) + seat;
}

/* Heads the parcel for a reader. `bytes` of it are shipped if that reader is on another node. */
XPD_INLINE void xpd_head_parcel(const xpd_view_t *view, const xpd_job_t *job, uint32_t slot,
                                uint32_t reader_seat, xpd_parcel_t parcel, uint64_t bytes,
                                bool shared)
{
    xpd_flag_t *inbox = xpd_inbox_to(view, slot, reader_seat);
    inbox->parcel = parcel;
    inbox->tag = job->tag;
    inbox->dropped = job->kind == XPD_KIND_COMBINE && *xpd_dropped(view, job, reader_seat);
    if (job->kind == XPD_KIND_DISPATCH && !job->round)
        *xpd_dropped(view, job, reader_seat) = false;
    uint32_t flags =
        (shared ? XPD_LABEL_SHARED : 0) | (job->flags & XPD_JOB_WHOLE ? XPD_LABEL_WHOLE : 0);
    xpd_label_t label = {bytes, flags, 0};
    if (xpd_is_remote(view, reader_seat))
        inbox->label = label;
}

XPD_INLINE uint32_t *xpd_counts(xpd_flag_t *inbox)
{
    return (uint32_t *)(inbox + 1);
}

/* The route of the source's `number`th token for the reader. */
XPD_INLINE xpd_route_t *xpd_route(const xpd_view_t *view, xpd_flag_t *inbox, uint32_t number)
{
    return (xpd_route_t *)((char *)xpd_counts(inbox) + view->routes_offset) +
           number * (view->shape.top_k + 1);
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

XPD_INLINE xpd_owed_t *xpd_owed(const xpd_view_t *view, const xpd_job_t *job, uint32_t remote_seat)
{
    return (xpd_owed_t *)(job->at[XPD_ARG_HANDLE] + view->owed_offset) + remote_seat - view->locals;
}

XPD_INLINE xpd_whence_t *xpd_whence(const xpd_view_t *view, const xpd_job_t *job, uint32_t index)
{
    return (xpd_whence_t *)xpd_owed(view, job, view->locals + xpd_remotes(view)) + index;
}

/* The bytes of a combine's parcel, if its reader is on another node. */
XPD_INLINE uint64_t xpd_owed_bytes(const xpd_view_t *view, const xpd_job_t *job, uint32_t seat)
{
    if (!xpd_is_remote(view, seat))
        return 0;
    const xpd_owed_t *owed = xpd_owed(view, job, seat);
    return (uint64_t)(job->flags & XPD_JOB_UNFOLDED ? owed->unfolded : owed->folded) *
           xpd_row_stride(&view->shape, XPD_FORMAT_PLAIN);
}

/* The most tokens that a rank can receive. */
XPD_INLINE uint32_t xpd_max_received(const xpd_view_t *view)
{
    return view->shape.ranks * view->shape.max_tokens;
}

#ifndef __CUDACC__
/*
 * Fills in the shape and every size, for a node that has `locals` of the ranks. The strides are the
 * least that will do. Parcels and inboxes have one size on every node.
 */
void xpd_layout_plan(xpd_view_t *view, const xpd_shape_t *shape, const int32_t *placement,
                     uint32_t locals, uint32_t nodes);
uint64_t xpd_outbox_bytes(const xpd_view_t *view);
uint64_t xpd_host_board_bytes(const xpd_view_t *view);
/* Gives each expert's home. Returns the most experts that one rank has. */
uint32_t xpd_layout_homes(const xpd_shape_t *shape, const int32_t *placement, xpd_home_t *homes);
#endif

#endif
