/* What a block knows of its operation, and the headers that must agree with that. */
#pragma once

#include "kernels/cuda/fault.cuh"
#include "kernels/cuda/pieces.cuh"
#include "kernels/rounds.h"

/* In shared memory. */
struct Turn {
    uint64_t epoch;
    uint32_t slot;
    uint32_t part, parts;
    uint32_t first_packing; /* The first part that fills parcels for other nodes. */
    uint32_t most_tokens;
    bool live;    /* The rank had not failed, and the slot came free. */
    bool arrived; /* And then every flag came up. */
    bool spoiled; /* But a source runs another operation. */
    uint16_t held_by;
    uint64_t entered_ns, freed_ns;
    uint64_t ticked; /* Never read: storing it waits for the atomic that gave it. */
    uint64_t handle_origin;
    uint32_t received, own_first, own_tokens;
    Pieces publishing, packing, collecting;
    struct {
        uint32_t routers, warps, tokens_per_step, run;
    } routing;
    /* Under the mask policy, once it has arrived. `lacking` starts as none. */
    uint32_t lacking[XPD_MAX_RANKS / 32];
    bool lacks_any;
};

XPD_INLINE bool lacks(const xpd_view_t &view, const Turn &turn, uint32_t source)
{
    return xpd_masks(&view.shape) && turn.lacking[source % XPD_MAX_RANKS / 32] >> source % 32 & 1;
}

XPD_INLINE bool is_later_round(const xpd_view_t &view, const xpd_job_t &job)
{
    return xpd_has_rounds(&view.shape) && job.round;
}

/* This rank's tokens in a call's first round. */
XPD_INLINE uint32_t first_tokens(const xpd_view_t &view, const xpd_job_t &job)
{
    return xpd_has_rounds(&view.shape) ? xpd_round_sent(&view, &job, 0).end : job.tokens;
}

/* One thread. */
XPD_INLINE void read_handle(const xpd_view_t &view, const xpd_job_t &job, Turn &turn)
{
    uint4 head = __ldcg((const uint4 *)xpd_handle_head(&job));
    uint32_t own_tokens = __ldcg(&xpd_handle_head(&job)->own_tokens);
    turn.handle_origin = head.x | (uint64_t)head.y << 32;
    turn.received = xpd_min(head.z, xpd_max_received(&view));
    turn.own_first = head.w;
    turn.own_tokens = xpd_min(own_tokens, turn.received);
}

XPD_INLINE uint64_t origin_of(const xpd_view_t &view, const xpd_job_t &job, const Turn &turn)
{
    return xpd_job_makes_handle(&job) && !is_later_round(view, job) ? turn.epoch
                                                                    : turn.handle_origin;
}

XPD_INLINE xpd_parcel_t parcel_of(const xpd_view_t &view, const xpd_job_t &job, const Turn &turn,
                                  uint32_t tokens)
{
    uint64_t own_tokens = xpd_has_rounds(&view.shape) ? job.tokens : 0;
    return {xpd_signature(&job), tokens,
            origin_of(view, job, turn) | own_tokens << XPD_ORIGIN_BITS};
}

/* Fails the rank unless a source's header, which is `theirs` and its tag, agrees with `ours`. */
XPD_INLINE bool agrees(const xpd_view_t &view, const xpd_job_t &job, Turn &turn, uint32_t source,
                       const xpd_parcel_t &theirs, int32_t tag, const xpd_parcel_t &ours)
{
    if (theirs.signature == ours.signature && theirs.origin == ours.origin && tag == job.tag)
        return true;
    turn.spoiled = true;
    report_mismatch(view, turn.epoch, source, theirs.signature, theirs.origin, ours.signature,
                    ours.origin, xpd_both_tags(tag, job.tag));
    return false;
}

/* Gives the tokens in a source's parcel, or fails the rank if it is for another operation. */
XPD_INLINE uint32_t check_parcel(const xpd_view_t &view, const xpd_job_t &job, Turn &turn,
                                 uint32_t source)
{
    if (lacks(view, turn, source))
        return 0;
    const xpd_flag_t *inbox = xpd_inbox_from(&view, turn.slot, source);
    xpd_parcel_t theirs = load_record(&inbox->parcel);
    int32_t tag = __ldcg(&inbox->tag);
    xpd_parcel_t ours = {xpd_signature(&job), 0, origin_of(view, job, turn)};
    if (xpd_has_rounds(&view.shape) && theirs.signature == ours.signature)
        theirs.origin &= XPD_ORIGIN_MASK;
    return agrees(view, job, turn, source, theirs, tag, ours)
               ? xpd_min(theirs.tokens, view.shape.max_tokens)
               : 0;
}

/* One warp. The rank's own header agrees with it, and may not be written yet. */
XPD_INLINE void check_parcels(const xpd_view_t &view, const xpd_job_t &job, Turn &turn)
{
    for_lanes(view.shape.ranks, [&](uint32_t source) {
        bool own = source == view.rank, dropped = false;
        if (job.kind == XPD_KIND_COMBINE && !job.round && !lacks(view, turn, source))
            dropped = own ? __ldcg(xpd_dropped(&view, &job, view.seat))
                          : __ldcg(&xpd_inbox_from(&view, turn.slot, source)->dropped);
        if (!own)
            check_parcel(view, job, turn, source);
        if (dropped)
            report_skipped(view, turn.epoch, XPD_FAULT_DROPPED, source, 0, 0);
    });
}

/* epoch % depth, without a 64-bit division by a variable. */
XPD_INLINE uint32_t slot_of(uint64_t epoch, uint32_t depth)
{
    static_assert(XPD_MAX_DEPTH == 8, "every depth divides 840");
    uint32_t rest = epoch % 840;
    return rest - small_div(rest, depth) * depth;
}
