/* What a block knows of its operation, and the headers that must agree with that. */
#pragma once

#include "kernels/cuda/fault.cuh"
#include "kernels/cuda/pieces.cuh"
#include "kernels/terms.h"

/* In shared memory. */
struct Turn {
    uint64_t epoch;
    uint32_t slot;
    uint32_t part, parts;
    uint32_t first_packing; /* The first part that fills parcels for other nodes. */
    uint32_t last_chunk;    /* Of any rank, once the headers have come. */
    uint32_t most_routes;
    bool live;    /* The rank had not failed, and the slot came free. */
    bool arrived; /* And no wait has been given up since. */
    bool spoiled; /* But a source runs another operation, or the flags did not go up. */
    bool closes;  /* The block has ended a step's last part, or the publish's. */
    bool checked; /* It has checked the headers of a combine in steps. */
    bool early;   /* It has had a source's header before its flag. */
    uint16_t held_by;
    uint64_t entered_ns, freed_ns;
    uint64_t ticked;  /* Never read: storing it waits for the atomic that gave it. */
    uint32_t touched; /* Likewise. */
    uint64_t handle_origin;
    uint32_t received, own_first, own_tokens, most_tokens;
    Pieces publishing, packing, collecting;
    struct {
        uint32_t routers, warps, tokens_per_step, run;
    } routing;
    /* A bit for each rank. Under the mask policy, `lacking` starts as none. */
    uint32_t lacking[XPD_MAX_RANKS / 32], fetched[XPD_MAX_RANKS / 32];
    uint32_t landing[XPD_MAX_RANKS / 32]; /* Of those fetched: their rows are not all here. */
    bool lacks_any;
    /* Masks have a bit for each rank. */
    struct {
        uint32_t region;      /* Its offset in an inbox. */
        uint32_t readers;     /* Those that this rank's publish gives lines. */
        uint32_t sources;     /* Those whose lines it collects. */
        uint32_t most_tokens; /* That one of those has dispatched. */
        uint32_t failed;      /* The state's, since the last kernel. */
        uint32_t verdict;     /* Of the wait for headers. */
        xpd_intake_t intakes[XPD_MAX_LINED_RANKS];
    } lines;
    /* All of these start as 0. */
    struct {
        uint32_t claimed, looking;
        uint32_t ended[XPD_MAX_WAVES]; /* The warps that are past each. */
        uint32_t filled[32];           /* By source modulo 32: the rows that may be read. */
        uint32_t summed[WARPS];        /* By warp: the pieces that keep_up() has summed. */
    } waves;
    float largest[WARPS]; /* By warp: in its piece of a row that has one scale. */
    xpd_job_t side;       /* A combine's job for its side data. */
};

XPD_INLINE bool has_side_data(const xpd_job_t &job, const Pieces &pieces, const Piece &piece)
{
    return XPD_WITH_WAVES && job.extra_bytes && pieces.is_chosen(piece);
}

XPD_INLINE Piece side_data_of(const Turn &turn, uint32_t row)
{
    return {row, 0, xpd_ceil_div(turn.side.row_bytes, STRIP_BYTES)};
}

XPD_INLINE uint32_t all_ranks(const xpd_view_t &view)
{
    return ALL_LANES >> (32 - view.shape.ranks) % 32;
}

XPD_INLINE uint32_t lined_readers(const xpd_view_t &view, const Turn &turn)
{
    return xpd_has_lines(&view) ? turn.lines.readers : 0;
}

XPD_INLINE bool pushes_lines(const xpd_view_t &view, const Turn &turn, uint32_t reader)
{
    return lined_readers(view, turn) >> reader % 32 & 1;
}

XPD_INLINE bool lacks(const xpd_view_t &view, const Turn &turn, uint32_t source)
{
    return xpd_masks(&view.shape) && xpd_has_bit(turn.lacking, source);
}

/* One warp. A combine answers in lines those that have dispatched in them, where that fits. */
XPD_INLINE void read_handle(const xpd_view_t &view, const xpd_job_t &job, Turn &turn)
{
    uint4 head = __ldcg((const uint4 *)xpd_handle_head(&job));
    uint4 more = __ldcg((const uint4 *)&xpd_handle_head(&job)->own_tokens);
    if (xpd_has_lines(&view) && job.kind == XPD_KIND_COMBINE) {
        uint32_t source = xpd_min(lane_id(), view.shape.ranks - 1), ranks = all_ranks(view);
        uint32_t tokens = __ldcg(&xpd_counterpart(&job, source)->intake.dispatched);
        turn.lines.readers = __ballot_sync(ALL_LANES, tokens < job.lines.too_many) & more.z & ranks;
    }
    if (lane_id() != 0)
        return;
    turn.handle_origin = head.x | (uint64_t)head.y << 32;
    turn.received = xpd_min(head.z, job.max_received);
    turn.own_first = head.w;
    turn.own_tokens = xpd_min(more.x, turn.received);
    if (XPD_WITH_STEPS)
        turn.most_tokens = xpd_min(more.y, job.max_tokens);
}

/* Of a combine. */
XPD_INLINE uint32_t own_last_chunk(const xpd_view_t &view, const xpd_job_t &job, const Turn &turn)
{
    return xpd_later_chunks(&view.shape, &job, turn.most_tokens);
}

XPD_INLINE uint64_t origin_of(const xpd_job_t &job, const Turn &turn)
{
    return xpd_job_makes_handle(&job) ? turn.epoch : turn.handle_origin;
}

struct Header {
    xpd_contents_t contents;
    xpd_details_t details;
};

/* Gives a source's header. If that is for another operation, it fails the rank and gives none. */
XPD_INLINE Header check_header(const xpd_view_t &view, const xpd_job_t &job, Turn &turn,
                               uint32_t source, uint64_t origin)
{
    if (lacks(view, turn, source))
        return {};
    const xpd_header_t *theirs = &xpd_inbox_from(&view, turn.slot, source)->header;
    xpd_signature_t signature = load_record(&theirs->signature);
    Header header = {load_record(&theirs->contents), load_record(&theirs->details)};
    if (xpd_same_signature(&signature, &job.signature) && header.contents.origin == origin)
        return header;
    turn.spoiled = true;
    report_mismatch(view, job, turn.epoch, turn.slot, source, origin);
    return {};
}

/* Takes the epoch's slot and region, without a 64-bit division by a variable. */
XPD_INLINE uint32_t enter_epoch(const xpd_view_t &view, Turn &turn, uint64_t epoch)
{
    static_assert(XPD_MAX_DEPTH == 8, "twice every depth divides 1680");
    uint32_t rest = epoch % 1680, laps = small_div(rest, view.shape.depth);
    turn.epoch = epoch;
    turn.lines.region = view.lines.offset + laps % 2 * xpd_region_bytes(&view);
    return turn.slot = rest - laps * view.shape.depth;
}
