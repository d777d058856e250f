/*
 * Publish and collect, around any operation's own work.
 *
 * Publishing is cut into parts, which blocks claim. A block starts to wait for flags only when
 * no part is left, so a launch finishes however few of its blocks are resident. Warp 0 does all
 * of a block's waiting: the same line read by every warp of the grid would take microseconds.
 */
#pragma once

#include "kernels/cuda/fetch.cuh"
#include "kernels/cuda/masks.cuh"
#include "kernels/cuda/readmit.cuh"

/* Waits until a reader has acknowledged the slot's last epoch. The last lane to wait names it. */
XPD_INLINE bool await_slot(const xpd_view_t &view, Turn &turn, uint64_t epoch, const uint64_t *word,
                           uint32_t reader)
{
    if (reader < view.locals && known_masked(view, xpd_seated(&view, reader)))
        return true;
    uint64_t missed_ns = 0;
    bool live = await(view, epoch, word, epoch - view.shape.depth, reader, &missed_ns);
    if (missed_ns > load_relaxed(&turn.freed_ns)) {
        store_relaxed(&turn.freed_ns, missed_ns);
        store_relaxed(&turn.held_by, (uint16_t)reader);
    }
    return live;
}

/* Warp 0. The claim, the epoch and every slot's acknowledgements take one round trip together. */
XPD_INLINE void begin_publish(const xpd_view_t &view, Turn &turn)
{
    xpd_state_t *state = state_of(view);
    uint32_t ranks = view.locals, depth = view.shape.depth;
    uint32_t part = lane_id() == 0 ? increment(&state->publishing.claimed) : 0;
    uint64_t last_epoch = __ldcg(&state->epoch);
    uint32_t failed = __ldcg(&state->failed);
    const uint64_t *all = xpd_acknowledgement(&view, view.seat, 0, 0);
    const uint32_t line = XPD_LINE / sizeof *all;
    /* Pairs with finish(): what a reader has acknowledged, it has read. */
    uint64_t seen = lane_id() < ranks * depth ? load_acquire(all + lane_id() * line) : 0;
    bool knows_nodes = xpd_spans_nodes(&view) && lane_id() < depth;
    uint64_t released = knows_nodes ? __ldcg(&state->released[lane_id()]) : 0;

    uint64_t epoch = last_epoch + 1, needed = epoch > depth ? epoch - depth : 0;
    uint32_t slot = slot_of(epoch, depth);
    bool live = !failed;
    turn.freed_ns = 0;
    __syncwarp();
#pragma unroll 1
    for (uint32_t i = lane_id(); live && i < (slot + 1) * ranks; i += 32, seen = 0)
        if (i >= slot * ranks && seen < needed)
            live = await_slot(view, turn, epoch, all + i * line, i - slot * ranks);
    if (live && knows_nodes && lane_id() == slot && released < needed)
        live = await_slot(view, turn, epoch, xpd_released(&view, slot), view.locals);
    live = __all_sync(ALL_LANES, live);
    if (lane_id() == 0) {
        turn.epoch = epoch;
        turn.slot = slot;
        turn.part = part;
        turn.live = live;
    }
}

XPD_INLINE void begin_collect(const xpd_view_t &view, const xpd_job_t &job, Turn &turn)
{
    turn.epoch = __ldcg(&xpd_handle_head(&job)->epochs[job.ticket]);
    turn.live = !__ldcg(&state_of(view)->failed);
    turn.slot = slot_of(turn.epoch, view.shape.depth);
    xpd_record_t *record = xpd_record(&view, turn.epoch);
    if (blockIdx.x == 0 && stamps_waits(view))
        *(job.flags & XPD_JOB_COUNTED ? &record->resumed_ns : &record->collecting_ns) = clock_ns();
}

/* Warp 0, once every part has ended. */
XPD_INLINE void raise_flags(const xpd_view_t &view, const xpd_job_t &job, const Turn &turn)
{
    __syncwarp();
    fence_system(); /* Pairs with every GPU's await() and the shipper, publishing all the parts. */
    for_lanes(view.locals, [&](uint32_t seat) {
        store_relaxed(&xpd_board_inbox(&view, seat, turn.slot, view.rank)->epoch, turn.epoch);
    });
    /* Flags first: if the rank dies here, no reader may await what it counts as published. */
    if (XPD_GENERAL)
        __syncwarp();
    if (lane_id() != 0)
        return;
    store_relaxed(&control_of(view)->published, turn.epoch);
    xpd_record_t *record = xpd_record(&view, turn.epoch);
    if (stamps_waits(view)) {
        store_record(&record->publishing, {turn.freed_ns, clock_ns()});
        store_record(&record->entered,
                     {turn.entered_ns, (uint32_t)turn.epoch, (uint16_t)job.kind, turn.held_by});
    } else if (STAMPS) {
        record->publishing.published_ns = clock_ns();
    }
}

/* Warp 0, after a part. Claims the next; the block that ends the last part raises the flags. */
XPD_INLINE void end_part(const xpd_view_t &view, const xpd_job_t &job, Turn &turn)
{
    xpd_counters_t *counters = &state_of(view)->publishing;
    uint32_t next = 1, ended = 1;
    if (lane_id() == 0) {
        if (turn.parts > 1) {
            next = increment(&counters->claimed);
            fence_gpu(); /* Orders the block's stores, through its barrier, before the count. */
            ended = increment(&counters->published) + 1;
        }
        turn.part = next;
    }
    if (__shfl_sync(ALL_LANES, ended, 0) == turn.parts)
        raise_flags(view, job, turn);
}

XPD_INLINE xpd_counters_t *counters_of(const xpd_view_t &view, const xpd_job_t &job,
                                       const Turn &turn)
{
    xpd_state_t *state = state_of(view);
    return job.phases & XPD_PHASE_PUBLISH ? &state->publishing : &state->collecting[turn.slot];
}

/* All threads. Returns when the parts before `first` have ended, and their writes can be read. */
XPD_INLINE void await_parts(const xpd_view_t &view, const Turn &turn, uint32_t first)
{
    /* They were claimed earlier, so their blocks are resident. Pairs with end_part(). */
    if (threadIdx.x == 0)
        await(view, turn.epoch, &state_of(view)->publishing.published, first, XPD_NONE);
    __syncthreads();
}

XPD_INLINE bool needs_leader(const xpd_view_t &view)
{
    return xpd_spans_nodes(&view) || xpd_masks(&view.shape);
}

/*
 * All threads. Returns when every flag is up or the wait is given up, as turn.arrived tells. One
 * block has a thread that `leads`, and does what needs host memory. One block `stamps`.
 */
XPD_INLINE void await_sources(const xpd_view_t &view, const xpd_job_t &job, Turn &turn, bool leads,
                              bool stamps)
{
    if (needs_leader(view)) {
        if (threadIdx.x == 0)
            turn.most_tokens = 0;
        if (__syncthreads_or(leads && turn.live)) {
            if (xpd_masks(&view.shape))
                call_roll(view, job, turn);
            if (xpd_spans_nodes(&view))
                fetch(view, turn, job.kind == XPD_KIND_DISPATCH && !is_later_round(view, job));
        }
    }
    if (warp_id() == 0) {
        bool arrived = turn.live && (!xpd_masks(&view.shape) || hear_roll(view, turn));
#pragma unroll 1
        for (uint32_t source = lane_id(); arrived && source < view.shape.ranks; source += 32) {
            if (lacks(view, turn, source))
                continue;
            uint64_t missed_ns = 0;
            arrived = await(view, turn.epoch, &xpd_inbox_from(&view, turn.slot, source)->epoch,
                            turn.epoch, XPD_NONE, &missed_ns);
            if (stamps && stamps_waits(view) && !xpd_is_remote(&view, xpd_seat(&view, source)))
                stamp_missed(view, turn.epoch, source, missed_ns);
        }
        arrived = __all_sync(ALL_LANES, arrived);
        if (lane_id() == 0)
            turn.arrived = arrived;
    }
    __syncthreads();
}

/* The same, where the first block to come leads. */
XPD_INLINE void await_flags(const xpd_view_t &view, const xpd_job_t &job, Turn &turn)
{
    bool leads = needs_leader(view) && threadIdx.x == 0 &&
                 increment(&counters_of(view, job, turn)->fetching) == 0;
    await_sources(view, job, turn, leads, blockIdx.x == 0);
#if __CUDA_ARCH__ >= 900
    /* Not before: the next kernel's blocks could take the SMs of a rank that this one awaits. */
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/*
 * One warp. An acknowledgement only says that loads are over. They are: each block stored what it
 * had loaded before its barrier. So no fence is needed, and the stores may still be under way.
 */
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
    for_lanes(turn.arrived && !load_relaxed(&state_of(view)->failed) ? view.shape.ranks : 0,
              [&](uint32_t source) {
                  uint64_t origin =
                      load_record(&xpd_inbox_from(&view, turn.slot, source)->parcel).origin;
                  most = max(most, (uint32_t)(origin >> XPD_ORIGIN_BITS));
              });
    most = xpd_min(__reduce_max_sync(ALL_LANES, most), view.shape.max_tokens);
    uint32_t later = xpd_later_rounds(&view.shape, &job, most);
    if (lane_id() != 0)
        return later;
    state_of(view)->later_rounds = later;
    if (job.sequence) {
        store_relaxed(&control_of(view)->rounds.last, turn.epoch + later);
        fence_system(); /* A successor may read the two. */
        store_relaxed(&control_of(view)->rounds.first, turn.epoch);
    }
    return later;
}

/* Warp 0, when its block is through. The grid's last block closes the operation. */
XPD_INLINE void finish(const xpd_view_t &view, const xpd_job_t &job, const Turn &turn)
{
    xpd_state_t *state = state_of(view);
    bool publishes = job.phases & XPD_PHASE_PUBLISH, collects = job.phases & XPD_PHASE_COLLECT;
    xpd_counters_t *counters = counters_of(view, job, turn);
    uint32_t finished = 0;
    if (lane_id() == 0) {
        if (job.sequence)
            fence_gpu(); /* The client's stream goes on before this kernel has ended. */
        finished = increment(&counters->finished) + 1;
    }
    if (__shfl_sync(ALL_LANES, finished, 0) != gridDim.x)
        return;

    bool goes_on =
        collects && xpd_job_has_rounds(&view.shape, &job) && count_rounds(view, job, turn);
    if (XPD_GENERAL)
        __syncwarp();
    if (collects && xpd_spans_nodes(&view) && !job.sequence && lane_id() == 0)
        store_relaxed(&control_of(view)->collected[turn.slot], turn.epoch); /* For the shipper. */
    if (collects)
        acknowledge(view, turn);
    if (lane_id() != 0)
        return;
    counters->claimed = counters->published = counters->fetching = counters->finished = 0;
    if (publishes) /* Only now has every block read the old epoch. */
        state->epoch = xpd_handle_head(&job)->epochs[job.ticket] = turn.epoch;
    if (job.sequence) {
        __threadfence_system(); /* Pairs with the ring kernel, and with the daemon's poll. */
        if (!goes_on)
            store_relaxed(&state->done[job.sequence % XPD_RING_CELLS], job.sequence);
        if (collects)
            store_relaxed(&control_of(view)->collected[turn.slot], turn.epoch);
    }
}

/*
 * An Operation has four functions. While warp 0 begins, prepare() runs on one thread and sets
 * turn.parts, and preload() runs on the warps from 2 on. publish() does one part. collect() calls
 * await_flags() and does the block's share.
 */
template <class Operation>
XPD_INLINE void run(const xpd_view_t &given, const xpd_job_t &job)
{
    const xpd_view_t &view = fetch_view(given);
    __shared__ Turn turn;
    __shared__ typename Operation::Shared shared;
    bool publishes = job.phases & XPD_PHASE_PUBLISH;
    await_last_kernel();
    if (is_outgrown(view, job))
        return;
    if (warp_id() == 0 && publishes) {
        begin_publish(view, turn);
    } else if (threadIdx.x == 0) {
        begin_collect(view, job, turn);
    } else if (threadIdx.x == 32) {
        turn.entered_ns = clock_ns();
        if (!xpd_job_makes_handle(&job))
            read_handle(view, job, turn);
        Operation::prepare(view, job, turn);
    } else if (warp_id() >= 2 && publishes) {
        Operation::preload(view, shared);
    }
    __syncthreads();

    while (publishes && turn.live && turn.part < turn.parts) {
        Operation::publish(view, job, turn, shared);
        __syncthreads();
        if (warp_id() == 0)
            end_part(view, job, turn);
        __syncthreads();
    }
    if (job.phases != XPD_PHASE_PUBLISH) {
        Operation::collect(view, job, turn, shared);
        __syncthreads();
    }
    if (warp_id() == 0)
        finish(view, job, turn);
}
