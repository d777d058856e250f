/*
 * Where things are in windows and boards. Everything here can be written by some client: a kernel
 * bounds each number that it reads before using it as an index.
 *
 * A node numbers ranks by vrank: its own first, then the others, node by node. Node 0 is
 * always this one. A parcel that a node's ranks share takes the place of the first one's.
 *
 *   window      [slot][local reader] parcel, as in a mirror; [slot][remote source] partials
 *   outbox      [slot][remote reader] parcel
 *   board       [slot][source rank] inbox
 *   host board  released[slot], [slot][remote reader] inbox, then [slot][remote source] inbox
 *   inbox       xpd_inbox_t, counts[local experts], routes[token][1 + top_k], two regions of lines
 *   partials    xpd_partials_t, stamps[token], parcel
 *
 * Parcels and routes are rings: a call's row n lies at n modulo what they hold.
 */
#ifndef XPD_PROTO_LAYOUT_H
#define XPD_PROTO_LAYOUT_H

#include "proto/control.h"
#include "proto/handle.h"

/* One rank's view of its group. Like xpd_opaque_view_t, it begins with an address for each role. */
typedef struct {
    uint64_t control, state, host_board, outbox, records, windows, boards, mirrors, areas;
    uint64_t latest; /* If not 0, the kernel takes its view from there. See XPD_LATEST_VIEW. */
    uint64_t generation;
    xpd_shape_t shape;
    uint32_t rank, local_experts, vrank, locals, nodes;
    uint32_t counts_bytes, routes_bytes;
    uint32_t record_bytes, record_count; /* The count is a power of two. */
    uint64_t window_stride, slot_bytes, parcel_bytes, partials_bytes, area_stride;
    uint64_t board_stride, inbox_bytes;
    uint64_t mirror_stride; /* Between the regions of mirrors, one on each local rank's device. */
    struct {
        uint32_t offset; /* Of the regions within an inbox, or 0. See proto/lines.h. */
        uint32_t strips; /* For rows, in each region. No readmit changes this. */
    } lines;
} xpd_view_t;

enum {
    XPD_PARCEL_SHARED = 1,  /* The node's readers share one parcel. */
    XPD_PARCEL_WHOLE = 2,   /* The source collects this operation before it publishes another. */
    XPD_PARCEL_RELAYED = 4, /* Its rows leave the node only after the relay steps. */
    XPD_PARCEL_DROPPED = 8  /* In a combine: some of the reader's rows did not fit the dispatch. */
};

typedef struct {
    alignas(16) uint64_t origin; /* The epoch of the dispatch that made the handle. */
    uint32_t tokens;             /* For this reader. */
    uint32_t last_chunk;         /* For any reader. */
} xpd_contents_t;

typedef struct {
    alignas(16) uint32_t flags;
    /* The rest is for a dispatch. */
    uint32_t dispatched; /* The source's tokens for all ranks. */
    uint32_t choices;    /* For this reader. */
} xpd_details_t;

/* What only a parcel between nodes needs. */
typedef struct {
    alignas(16) uint32_t stride; /* How the rings are cut, for the shipper. */
    uint32_t ring_rows, ring_tokens;
    uint32_t relay; /* In a dispatch: the rank that is to sum the answers of the reader's node. */
} xpd_remote_t;

/* Where a rank wants the rows of a dispatch that its sources push. */
typedef struct {
    alignas(16) uint64_t offset; /* In its area. */
    uint32_t capacity;
} xpd_outlet_t;

/* A parcel's header. It sits beside the flag, so reading it costs no trip to the source. */
typedef struct {
    xpd_signature_t signature;
    xpd_contents_t contents;
    xpd_details_t details;
    union {
        xpd_remote_t remote;
        xpd_outlet_t outlet;
    };
    uint32_t shares[XPD_MAX_COUNTED_RANKS]; /* In a small group's dispatch: its tokens, by rank. */
} xpd_header_t;

/* What a chunk has for a reader. Within a node, only a dispatch's later chunks need one. */
typedef struct {
    alignas(16) xpd_run_t routes;
    xpd_run_t rows;
} xpd_label_t;

typedef struct {
    alignas(XPD_LINE) uint64_t progress; /* The source's position. Only GPUs read it. */
    union {                              /* One load takes it with `progress`. */
        /* A GPU reader's own: 0, or the first position at which it goes without the source. */
        uint64_t lost_at;
        uint64_t landing; /* In a landed inbox: the shipper's promise, which becomes `filled`. */
    };
    /*
     * An xpd_promise(), so that reading can overlap a publish. A shipper takes it once `progress`
     * says that all but the chunk's rows are written. For a remote source on the CPU, the shipper
     * instead gives the bytes of the first chunk that have landed.
     */
    uint64_t filled;
    /* Only in a rank's first inbox: a neighbour on a GPU has stopped waiting for it to read. */
    uint64_t overtaken;
    xpd_header_t header;
    xpd_label_t labels[XPD_RING_CHUNKS];
    /* Only in the first slot: the source has given up while its rows in place were lent. */
    uint32_t withdrawn;
} xpd_inbox_t;

/* A token's route is one head, then top_k choices of which only those in its mask are written. */
typedef struct {
    alignas(16) uint32_t expert; /* Local to the reader. */
    uint32_t number;             /* Among this source's rows for that expert. */
    float weight;
} xpd_route_choice_t;

/* An in-place combine has these instead of routes: one for each of the reader's choices. */
typedef struct {
    alignas(16) uint64_t offset; /* In the area. Past its end if the choice adds nothing. */
    float weight;
    uint32_t folds; /* 0 if the row is its token's sum on that rank already. */
} xpd_locator_t;

/*
 * Under node folding, a rank's answers to a remote source wait here for that source's relay, at the
 * rows that their tokens had in the dispatch. A stamp tells which of those it has written.
 */
typedef struct {
    alignas(XPD_LINE) xpd_run_t rows[XPD_RING_CHUNKS];
} xpd_partials_t;

typedef struct {
    uint16_t rank, local;
} xpd_home_t;

typedef struct {
    alignas(4) uint16_t vrank;
    uint16_t node;
} xpd_location_t;

/* Where a group's experts and ranks are. */
typedef struct {
    xpd_home_t homes[XPD_MAX_EXPERTS];
    xpd_location_t ranks[XPD_MAX_RANKS];
    uint16_t rank_at[XPD_MAX_RANKS];          /* By vrank: the rank. */
    uint16_t first_vranks[XPD_MAX_RANKS + 1]; /* By node, and then the number of ranks. */
} xpd_tables_t;

/* Counts of one launch's blocks or parts, in any order. Each wraps to 0 with the last. */
typedef struct {
    alignas(XPD_LINE) uint32_t published;
    alignas(XPD_LINE) uint32_t fetching;
    alignas(XPD_LINE) uint32_t finished;
} xpd_counters_t;

/* A part waits for one of its rank's last few steps, so no more than this are under way. */
#define XPD_OPEN_STEPS 8

/* Shares out a collect's steps among the blocks of its launch. */
typedef struct {
    alignas(XPD_LINE) uint32_t claimed;
    alignas(XPD_LINE) uint32_t ended[XPD_OPEN_STEPS]; /* Parts. */
    alignas(XPD_LINE) uint64_t raised; /* The last position that is surely stored everywhere. */
} xpd_claims_t;

#define XPD_MAX_ROUTERS 16
#define XPD_MAX_BLOCKS 1024
#define XPD_MAX_WAVES 8

/* More than a launch's blocks and parts together. */
#define XPD_CLAIM_BITS 16

/* A rank's private state, on its device. CPU kernels use only `tables` and `nans`. */
typedef struct {
    /* The epoch of the last publish, above the claims on the parts of the next. */
    uint64_t clock;
    /* Set with the control page's failure, which is slow to read. */
    alignas(XPD_LINE) uint32_t failed;
    uint32_t left;    /* A ring kernel has seen that failure, and has let its stream go on. */
    uint32_t posted;  /* The last job put on the ring. */
    uint64_t skipped; /* The last epoch that reported skipped input. */
    xpd_counters_t publishing, collecting[XPD_MAX_DEPTH];
    xpd_claims_t claims[XPD_MAX_DEPTH];
    /* By slot and wave: the parts of a step that are past it. */
    alignas(XPD_LINE) uint32_t waves[XPD_MAX_DEPTH][XPD_MAX_WAVES];
    uint64_t pushed[XPD_MAX_BLOCKS]; /* By block: the last epoch whose lines it has seen to. */
    uint32_t done[XPD_RING_CELLS];
    uint64_t released[XPD_MAX_DEPTH];          /* As last seen on the host board. */
    uint64_t asking[XPD_MAX_DEPTH];            /* Since when a thread is reading that, or 0. */
    uint64_t following[XPD_MAX_DEPTH];         /* Likewise, for the rows that are landing. */
    uint64_t missed[XPD_MAX_RANKS];            /* As last stored in a record. */
    uint32_t marks, spans[1 + XPD_MAX_LABELS]; /* Counts; the second by label. */
    xpd_tables_t tables;
    /* A row with every bit set, which stands in for one that is missing. */
    alignas(XPD_LINE) char nans[XPD_MAX_HIDDEN * sizeof(float)];
    /* What each router of a dispatch has counted, for those with later tokens. */
    uint64_t router_totals[XPD_MAX_ROUTERS][XPD_MAX_EXPERTS + 3 * XPD_MAX_RANKS];
} xpd_state_t;

XPD_INLINE bool xpd_spans_nodes(const xpd_view_t *view)
{
#ifdef XPD_SPANS_NODES
    /* An image is built for one answer. A view that run() has copied may have the other. */
    if (!XPD_WITH_MASKS || __isGridConstant(view))
        return XPD_SPANS_NODES;
#endif
    return view->nodes > 1;
}

XPD_INLINE uint32_t xpd_remotes(const xpd_view_t *view)
{
    return xpd_spans_nodes(view) ? view->shape.ranks - view->locals : 0;
}

XPD_INLINE bool xpd_is_remote(const xpd_view_t *view, uint32_t vrank)
{
    return xpd_spans_nodes(view) && vrank >= view->locals;
}

/* Whether the job has relay steps. A node's only rank has nothing to sum. */
XPD_INLINE bool xpd_relays(const xpd_view_t *view, const xpd_job_t *job)
{
    return xpd_folds_nodes(&view->shape) && job->kind == XPD_KIND_COMBINE &&
           xpd_spans_nodes(view) && view->locals > 1 && !xpd_job_sends_weights(job);
}

XPD_INLINE const xpd_tables_t *xpd_tables(const xpd_view_t *view)
{
    return &((const xpd_state_t *)view->state)->tables;
}

XPD_INLINE const char *xpd_nan_row(const xpd_view_t *view)
{
    return ((const xpd_state_t *)view->state)->nans;
}

/* A readmit may have changed the group's since a graph captured the job. */
XPD_INLINE uint32_t xpd_local_experts(const xpd_view_t *view, const xpd_job_t *job)
{
    return job->experts == view->shape.experts ? view->local_experts : job->local_experts;
}

/* An expert's home if experts lie in runs, as in a call that has fewer than its group. */
XPD_INLINE xpd_home_t xpd_home_in_runs(uint32_t experts, uint32_t ranks, uint32_t expert)
{
    uint32_t run = experts / ranks, longer = experts % ranks;
    uint32_t rank = expert < longer * (run + 1) ? expert / (run + 1) : (expert - longer) / run;
    xpd_home_t home = {(uint16_t)rank, (uint16_t)(expert - rank * run - xpd_min(rank, longer))};
    return home;
}

/* The elements of a dispatch's all_counts. */
XPD_INLINE uint32_t xpd_count_shares(const xpd_view_t *view)
{
    return view->shape.ranks <= XPD_MAX_COUNTED_RANKS ? view->shape.ranks * view->shape.ranks : 0;
}

XPD_INLINE xpd_location_t xpd_location(const xpd_view_t *view, uint32_t rank)
{
    uint32_t last = view->shape.ranks - 1;
    xpd_location_t found = {(uint16_t)xpd_min(rank, last), 0};
    if (xpd_spans_nodes(view)) {
        found = xpd_tables(view)->ranks[found.vrank];
        found.vrank = (uint16_t)xpd_min(found.vrank, last);
        found.node = (uint16_t)xpd_min(found.node, view->nodes - 1);
    }
    return found;
}

XPD_INLINE uint32_t xpd_vrank(const xpd_view_t *view, uint32_t rank)
{
    return xpd_location(view, rank).vrank;
}

XPD_INLINE uint32_t xpd_rank_at(const xpd_view_t *view, uint32_t vrank)
{
    return xpd_spans_nodes(view) ? xpd_min(xpd_tables(view)->rank_at[vrank], view->shape.ranks - 1)
                                 : vrank;
}

/* The vrank under which a node's shared parcel is written. */
XPD_INLINE uint32_t xpd_first_vrank(const xpd_view_t *view, uint32_t node)
{
    return node ? xpd_min(xpd_tables(view)->first_vranks[node], view->shape.ranks - 1) : 0;
}

XPD_INLINE char *xpd_window(const xpd_view_t *view, uint32_t local_vrank)
{
    return (char *)(view->windows + local_vrank * view->window_stride);
}

/* Where a rank has its rows for a call in place. */
XPD_INLINE char *xpd_area(const xpd_view_t *view, uint32_t local_vrank)
{
    return (char *)(view->areas + local_vrank * view->area_stride);
}

/* A vrank's window or mirror, and so the parcel that this node's readers share. */
XPD_INLINE char *xpd_shared_parcel(const xpd_view_t *view, uint32_t slot, uint32_t source_vrank)
{
    if (!xpd_is_remote(view, source_vrank))
        return xpd_window(view, source_vrank) + slot * view->slot_bytes;
    uint32_t remote = source_vrank - view->locals;
    return (char *)(view->mirrors + remote % view->locals * view->mirror_stride +
                    (remote / view->locals * view->shape.depth + slot) * view->slot_bytes);
}

/* The parcel that a source has for this rank alone. */
XPD_INLINE char *xpd_parcel_from(const xpd_view_t *view, uint32_t slot, uint32_t source_vrank)
{
    return xpd_shared_parcel(view, slot, source_vrank) + view->vrank * view->parcel_bytes;
}

/* Where this rank writes a reader's parcel, of up to parcel_bytes. */
XPD_INLINE char *xpd_parcel_to(const xpd_view_t *view, uint32_t slot, uint32_t reader_vrank)
{
    if (xpd_is_remote(view, reader_vrank))
        return (char *)view->outbox +
               (slot * xpd_remotes(view) + reader_vrank - view->locals) * view->parcel_bytes;
    return xpd_window(view, view->vrank) + slot * view->slot_bytes +
           reader_vrank * view->parcel_bytes;
}

/* Where a ring of `size` has entry n. */
XPD_INLINE uint32_t xpd_wrap(const xpd_view_t *view, uint32_t n, uint32_t size)
{
    /* NOLINTNEXTLINE(clang-analyzer-core.DivideZero): xpd_job_check() refuses an empty ring. */
    return xpd_streams(&view->shape) && n >= size ? n % size : xpd_min(n, size - 1);
}

XPD_INLINE char *xpd_ring_row(const xpd_view_t *view, const xpd_job_t *job, char *parcel,
                              uint32_t row)
{
    return parcel + (uint64_t)xpd_wrap(view, row, job->ring_rows) * job->stride + job->row_offset;
}

XPD_INLINE xpd_partials_t *xpd_partials(const xpd_view_t *view, uint32_t slot, uint32_t local_vrank,
                                        uint32_t remote_vrank)
{
    uint64_t index = slot * xpd_remotes(view) + remote_vrank - view->locals;
    return (xpd_partials_t *)(xpd_window(view, local_vrank) + view->shape.depth * view->slot_bytes +
                              index * view->partials_bytes);
}

/* It is the position with that row for a step, if the partials have that row. */
XPD_INLINE uint64_t *xpd_partials_stamp(const xpd_view_t *view, const xpd_job_t *job,
                                        xpd_partials_t *partials, uint32_t row)
{
    return (uint64_t *)(partials + 1) + xpd_wrap(view, row, job->ring_tokens);
}

XPD_INLINE char *xpd_partials_parcel(const xpd_view_t *view, xpd_partials_t *partials)
{
    return (char *)partials + view->partials_bytes - view->parcel_bytes;
}

/* The position in a slot that every other node has acknowledged. The daemon raises it. */
XPD_INLINE uint64_t *xpd_released(const xpd_view_t *view, uint32_t slot)
{
    return (uint64_t *)view->host_board + slot;
}

XPD_INLINE xpd_inbox_t *xpd_board_inbox(const xpd_view_t *view, uint32_t reader_vrank,
                                        uint32_t slot, uint32_t source)
{
    return (xpd_inbox_t *)(view->boards + reader_vrank * view->board_stride +
                           (slot * view->shape.ranks + source) * view->inbox_bytes);
}

XPD_INLINE xpd_inbox_t *xpd_host_inbox(const xpd_view_t *view, uint32_t row, uint32_t remote_vrank)
{
    return (xpd_inbox_t *)(view->host_board + XPD_LINE +
                           (row * xpd_remotes(view) + remote_vrank - view->locals) *
                               view->inbox_bytes);
}

/* Where this rank's collect reads what a source rank has told it. */
XPD_INLINE xpd_inbox_t *xpd_inbox_from(const xpd_view_t *view, uint32_t slot, uint32_t source)
{
    return xpd_board_inbox(view, view->vrank, slot, source);
}

/* Where this rank's publish tells a reader, or the shipper on its behalf. */
XPD_INLINE xpd_inbox_t *xpd_inbox_to(const xpd_view_t *view, uint32_t slot, uint32_t reader_vrank)
{
    return xpd_is_remote(view, reader_vrank)
               ? xpd_host_inbox(view, slot, reader_vrank)
               : xpd_board_inbox(view, reader_vrank, slot, view->rank);
}

/* Where the daemon leaves a remote source's inbox for a GPU, whose collect then fetches it. */
XPD_INLINE xpd_inbox_t *xpd_landed_inbox(const xpd_view_t *view, uint32_t slot,
                                         uint32_t source_vrank)
{
    return xpd_host_inbox(view, view->shape.depth + slot, source_vrank);
}

XPD_INLINE xpd_label_t *xpd_label(xpd_inbox_t *inbox, uint32_t chunk)
{
    return &inbox->labels[chunk % XPD_RING_CHUNKS];
}

/* In a relay's combine, a word for each rank of its node instead: whether the sums lack it. */
XPD_INLINE uint32_t *xpd_counts(xpd_inbox_t *inbox)
{
    return (uint32_t *)(inbox + 1);
}

/* The head of the route of the source's `number`th token for the reader. */
XPD_INLINE xpd_received_t *xpd_route(const xpd_view_t *view, xpd_inbox_t *inbox, uint32_t top_k,
                                     uint32_t ring_tokens, uint32_t number)
{
    return (xpd_received_t *)((char *)xpd_counts(inbox) + view->counts_bytes) +
           xpd_wrap(view, number, ring_tokens) * (top_k + 1);
}

XPD_INLINE xpd_route_choice_t *xpd_choices(xpd_received_t *route)
{
    return (xpd_route_choice_t *)(route + 1);
}

#ifndef __CUDACC__
/*
 * Fills in the shape and every size, for a node that has `locals` of the ranks. The strides are the
 * least that will do. Parcels and inboxes have one size on every node.
 */
void xpd_layout_plan(xpd_view_t *view, const xpd_shape_t *shape, const int32_t *placement,
                     uint32_t locals, uint32_t nodes);
/* Adds the regions of lines to a planned view, if a group like that can have them. */
void xpd_layout_add_lines(xpd_view_t *view);
xpd_extents_t xpd_view_extents(const xpd_view_t *view);
/* The rows of the group's own shape that a parcel holds if no budget cuts it down. */
uint32_t xpd_whole_parcel_rows(const xpd_shape_t *shape);
/* Gives each expert's home. Returns the most experts that one rank has. */
uint32_t xpd_layout_homes(const xpd_shape_t *shape, const int32_t *placement, xpd_home_t *homes);
#endif

#endif
