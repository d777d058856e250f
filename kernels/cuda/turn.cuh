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
    bool closes;  /* The block has ended a step's last part. */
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
    /* Under the mask policy, a bit for each rank. `lacking` starts as none. */
    uint32_t lacking[XPD_MAX_RANKS / 32], fetched[XPD_MAX_RANKS / 32];
    bool lacks_any;
};

XPD_INLINE bool lacks(const xpd_view_t &view, const Turn &turn, uint32_t source)
{
    return xpd_masks(&view.shape) && xpd_has_bit(turn.lacking, source);
}

/* One thread. */
XPD_INLINE void read_handle(const xpd_view_t &view, const xpd_job_t &job, Turn &turn)
{
    uint4 head = __ldcg((const uint4 *)xpd_handle_head(&job));
    uint2 more = __ldcg((const uint2 *)&xpd_handle_head(&job)->own_tokens);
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

/* epoch % depth, without a 64-bit division by a variable. */
XPD_INLINE uint32_t slot_of(uint64_t epoch, uint32_t depth)
{
    static_assert(XPD_MAX_DEPTH == 8, "every depth divides 840");
    uint32_t rest = epoch % 840;
    return rest - small_div(rest, depth) * depth;
}
