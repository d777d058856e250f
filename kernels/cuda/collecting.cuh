/*
 * What surrounds any collect: the wait for flags, and the acknowledgements. One warp does all of a
 * block's waiting: the same line read by every warp of the grid would take microseconds.
 */
#pragma once

#include "kernels/cuda/fetch.cuh"
#include "kernels/cuda/masks.cuh"
#include "proto/folding.h"

XPD_INLINE void begin_collect(const xpd_view_t &view, const xpd_job_t &job, Turn &turn)
{
    turn.epoch = __ldcg(&xpd_handle_head(&job)->epochs[job.ticket]);
    turn.live = !load_relaxed(&state_of(view)->failed);
    turn.slot = slot_of(turn.epoch, view.shape.depth);
    xpd_record_t *record = xpd_record(&view, turn.epoch);
    if (blockIdx.x == 0 && stamps_waits(view))
        *(job.flags & XPD_JOB_COUNTED ? &record->resumed_ns : &record->collecting_ns) = clock_ns();
}

XPD_INLINE xpd_counters_t *counters_of(const xpd_view_t &view, const xpd_job_t &job,
                                       const Turn &turn)
{
    xpd_state_t *state = state_of(view);
    return job.phases & XPD_PHASE_PUBLISH ? &state->publishing : &state->collecting[turn.slot];
}

XPD_INLINE bool needs_leader(const xpd_view_t &view)
{
    return xpd_spans_nodes(&view) || xpd_masks(&view.shape);
}

/* One warp. Returns false if the wait is given up. */
XPD_INLINE bool watch_flags(const xpd_view_t &view, const Turn &turn, bool stamps, bool reads_own)
{
    bool arrived = true;
#pragma unroll 1
    for (uint32_t source = lane_id(); arrived && source < view.shape.ranks; source += 32) {
        if (source == view.rank && !reads_own)
            continue;
        uint64_t missed_ns = 0;
        arrived = await(view, turn.epoch, &xpd_inbox_from(&view, turn.slot, source)->epoch,
                        turn.epoch, XPD_NONE, &missed_ns);
        if (stamps && stamps_waits(view) && !xpd_is_remote(&view, xpd_seat(&view, source)))
            stamp_missed(view, turn.epoch, source, missed_ns);
    }
    return __all_sync(ALL_LANES, arrived);
}

/*
 * All threads. Returns when every flag is up or the wait is given up, as turn.arrived tells. One
 * block has a thread that `leads`, and does what needs host memory. One block `stamps`. The rank's
 * own flag need be awaited only if it `reads_own` parcel.
 */
XPD_INLINE void await_sources(const xpd_view_t &view, const xpd_job_t &job, Turn &turn, bool leads,
                              bool stamps, bool reads_own)
{
    bool masks = xpd_masks(&view.shape);
    if (needs_leader(view)) {
        if (threadIdx.x == 0)
            turn.most_tokens = 0;
        if (__syncthreads_or(leads && turn.live)) {
            if (masks && warp_id() >= 2)
                call_roll(view, job, turn);
            if (masks && xpd_spans_nodes(&view))
                __syncthreads();
            if (xpd_spans_nodes(&view))
                fetch(view, turn, job.kind == XPD_KIND_DISPATCH && !is_later_round(view, job));
        }
    }
    if (warp_id() == 1) { /* Warp 0 may still be raising the flags. */
        bool arrived = turn.live &&
                       (masks ? hear_roll(view, turn) : watch_flags(view, turn, stamps, reads_own));
        if (lane_id() == 0)
            turn.arrived = arrived;
    }
    __syncthreads();
}

/* The same, where the first block to come leads. */
XPD_INLINE void await_flags(const xpd_view_t &view, const xpd_job_t &job, Turn &turn,
                            bool reads_own = true)
{
    bool leads = needs_leader(view) && threadIdx.x == 32 &&
                 count_in(&counters_of(view, job, turn)->fetching, gridDim.x) == 0;
    await_sources(view, job, turn, leads, blockIdx.x == 0, reads_own);
    /* Not before: the next kernel's blocks could take the SMs of a rank that this one awaits. */
    if (turn.arrived)
        release_next_kernel();
}

/* One warp, once lane 0 has counted the last block in. */
XPD_INLINE void release_parcels()
{
    __syncwarp();   /* Causality order, from that count to each lane's fence. */
    fence_system(); /* With each later store, a release pattern for every block's loads. */
}

/* One warp, after release_parcels(). */
XPD_INLINE void acknowledge(const xpd_view_t &view, const Turn &turn)
{
    for_lanes(view.locals, [&](uint32_t seat) {
        store_relaxed(xpd_acknowledgement(&view, seat, turn.slot, view.seat), turn.epoch);
    });
    if (STAMPS && turn.arrived && lane_id() == 0)
        store_record(&xpd_record(&view, turn.epoch)->done, {clock_ns(), turn.epoch});
}

/* One warp, after a call's first collect. Tells the sequel and the daemon of its later rounds. */
XPD_INLINE uint32_t count_rounds(const xpd_view_t &view, const xpd_job_t &job, const Turn &turn)
{
    uint32_t most = 0;
    bool live = __all_sync(ALL_LANES, turn.arrived && !load_relaxed(&state_of(view)->failed));
    for_lanes(live ? view.shape.ranks : 0, [&](uint32_t source) {
        uint64_t origin = load_record(&xpd_inbox_from(&view, turn.slot, source)->parcel).origin;
        most = max(most, (uint32_t)(origin >> XPD_ORIGIN_BITS));
    });
    most = xpd_min(__reduce_max_sync(ALL_LANES, most), view.shape.max_tokens);
    uint32_t later =
        xpd_later_rounds(&view.shape, &job, most) + (live && xpd_job_folds_nodes(&view, &job));
    if (lane_id() != 0)
        return later;
    state_of(view)->later_rounds = later;
    if (job.sequence) {
        store_relaxed(&control_of(view)->rounds.last, turn.epoch + later);
        fence_system(); /* A release pattern, since a successor may read the two. */
        store_relaxed(&control_of(view)->rounds.first, turn.epoch);
    }
    return later;
}

/* One warp. In place, the rows are the caller's again once the node's ranks have read them. */
XPD_INLINE void await_return(const xpd_view_t &view, const Turn &turn)
{
    for_lanes(view.locals, [&](uint32_t reader) {
        const uint64_t *word = xpd_acknowledgement(&view, view.seat, turn.slot, reader);
#pragma unroll 1
        for (uint32_t polls = 1; reader != view.seat && load_acquire(word) < turn.epoch; polls++)
            if (polls % POLLS_PER_LOOK == 0 && (load_relaxed(&control_of(view)->lost[reader]) ||
                                                must_abort(view, turn.epoch, XPD_NONE)))
                break;
    });
}

/* Warp 0, when its block is through. The grid's last block closes the operation. */
XPD_INLINE void finish(const xpd_view_t &view, const xpd_job_t &job, const Turn &turn)
{
    bool collects = job.phases & XPD_PHASE_COLLECT;
    if (!collects && !job.sequence)
        return;
    uint32_t finished = 0;
    if (lane_id() == 0) {
        fence_gpu(); /* With the count, a release pattern for the block's loads and stores. */
        finished = count_in(&counters_of(view, job, turn)->finished, gridDim.x);
    }
    if (__shfl_sync(ALL_LANES, finished, 0) != gridDim.x - 1)
        return;

    bool goes_on =
        collects && xpd_job_may_go_on(&view.shape, &job) && count_rounds(view, job, turn);
    bool is_inline = view.shape.executor == XPD_EXECUTOR_INLINE;
    if (collects) {
        release_parcels();
        if (xpd_spans_nodes(&view) && is_inline && lane_id() == 0) /* For the shipper. */
            store_relaxed(&control_of(view)->collected[turn.slot], turn.epoch);
        acknowledge(view, turn);
    }
    if (is_inline) {
        if (xpd_job_is_in_place(&job))
            await_return(view, turn);
        return;
    }
    if (lane_id() != 0)
        return;
    __threadfence_system(); /* A release pattern for the ring kernel and the daemon's poll. */
    if (job.sequence && !goes_on)
        store_relaxed(&state_of(view)->done[job.sequence % XPD_RING_CELLS], job.sequence);
    if (collects)
        store_relaxed(&control_of(view)->collected[turn.slot], turn.epoch);
}
