/*
 * What surrounds an operation's first step: its epoch, its slot, its parts and its flags.
 *
 * Blocks claim the parts. A block starts to wait for flags only when no part is left, so a launch
 * finishes however few of its blocks are resident.
 */
#pragma once

#include "kernels/cuda/lines.cuh"
#include "kernels/cuda/progress.cuh"
#include "kernels/cuda/stamps.cuh"

constexpr uint64_t ONE_EPOCH = 1ULL << XPD_CLAIM_BITS;

/*
 * Warp 0. The claim and a look at every slot's acknowledgements take one round trip together. This
 * may run before the stream's last kernel has ended: see count_claim(). Returns whether the slot
 * is yet to be awaited.
 */
XPD_INLINE bool claim_first(const xpd_view_t &view, Turn &turn)
{
    xpd_state_t *state = state_of(view);
    uint32_t ranks = view.locals, depth = view.shape.depth;
    uint64_t clock = lane_id() == 0 ? fetch_add(&state->clock, 1) : 0;
    bool failed = load_relaxed(&state->failed);
    /*
     * Acquire patterns for raise() and fetch(), so readers' loads come before the stores that
     * follow the block's barrier.
     */
    uint64_t seen = 0;
    if (lane_id() < ranks * depth) { /* With one node, the inboxes are in the lanes' order. */
        uint32_t row = xpd_spans_nodes(&view) ? small_div(lane_id(), ranks) : 0;
        seen = load_acquire(
            &xpd_inbox_from(&view, row, xpd_rank_at(&view, lane_id() - row * ranks))->progress);
    }
    bool knows_nodes = xpd_spans_nodes(&view) && lane_id() < depth;
    uint64_t released = knows_nodes ? load_acquire(&state->released[lane_id()]) : 0;

    clock = __shfl_sync(ALL_LANES, clock, 0);
    uint64_t epoch = clock / ONE_EPOCH + 1;
    uint32_t slot = enter_epoch(view, turn, epoch);
    uint64_t freed = xpd_position(epoch - depth, XPD_STEP_DONE);
    bool busy = (lane_id() - slot * ranks < ranks && seen < freed) ||
                (knows_nodes && lane_id() == slot && released < freed);
    bool free = epoch <= depth || (!__any_sync(ALL_LANES, busy) && (slot + 1) * ranks <= 32);
    if (lane_id() == 0) {
        turn.part = clock % ONE_EPOCH;
        turn.freed_ns = 0;
        turn.live = !failed;
    }
    return !failed && !free;
}

/* Warp 0, if the slot is `held`. */
XPD_INLINE void await_slot(const xpd_view_t &view, Turn &turn)
{
    if (!await_need(view, turn, xpd_step_need(turn.epoch, xpd_publish_step(0), view.shape.depth),
                    true))
        turn.live = false;
}

/*
 * One thread, after a claim. Each block claims once, and again after each of several parts. So the
 * last claim is known, and it moves the clock on. That is done before its block releases the next
 * kernel, whose blocks can therefore claim at once. PTX has no rule for that release: this rests on
 * an atomic having been performed once it has given its value.
 */
XPD_INLINE void count_claim(const xpd_view_t &view, const xpd_job_t &job, Turn &turn,
                            uint32_t parts)
{
    uint32_t claims = gridDim.x + (parts > 1 ? parts : 0);
    if (turn.part + 1 != claims)
        return;
    xpd_handle_head(&job)->epochs[job.ticket] = turn.epoch;
    store_relaxed(&turn.ticked, fetch_add(&state_of(view)->clock, ONE_EPOCH - claims));
}

/* The last kernel may have failed since the claim. A mismatch in this one is for all to see. */
XPD_INLINE bool has_failed_before(const Turn &turn, uint32_t failed)
{
    return failed && failed != failure_in(turn.epoch);
}

/* One warp, once the flags are up. */
XPD_INLINE void close_publish(const xpd_view_t &view, const xpd_job_t &job, Turn &turn)
{
    if (lane_id() != 0)
        return;
    turn.closes = true;
    xpd_record_t *record = xpd_record(&view, turn.epoch);
    if (stamps_waits(view)) {
        store_record(&record->publishing, {turn.freed_ns, clock_ns()});
        store_record(&record->entered,
                     {turn.entered_ns, (uint32_t)turn.epoch, (uint16_t)job.kind, turn.held_by});
    } else if (STAMPS) {
        record->publishing.published_ns = clock_ns();
    }
}

/* One warp, after whatever fence its flags need. */
XPD_INLINE void announce(const xpd_view_t &view, const xpd_job_t &job, Turn &turn)
{
    raise(view, turn, xpd_relays(&view, &job) ? xpd_publish_step(0) : xpd_relay_step(0));
    close_publish(view, job, turn);
}

/* Warp 0, once every part has ended. */
XPD_INLINE void raise_flags(const xpd_view_t &view, const xpd_job_t &job, Turn &turn)
{
    __syncwarp(); /* Causality order, from lane 0's count of the parts to each lane's fence. */
    uint32_t failed = load_relaxed(&state_of(view)->failed);
    bool misread = may_have_misread(view);
    tell_of_chunks(view, turn);
    fence_system();
    /* A mismatch in this epoch makes the rows moot, and others need the header to name it. */
    misread = misread && load_relaxed(&state_of(view)->failed) != failure_in(turn.epoch);
    if (__any_sync(ALL_LANES, misread || has_failed_before(turn, failed)))
        turn.spoiled = true;
    else
        announce(view, job, turn);
}

/* All threads, after a part and a barrier. Claims the next. */
XPD_INLINE void leave_part(const xpd_view_t &view, Turn &turn)
{
    if (threadIdx.x == 32)
        turn.part = turn.parts > 1 ? fetch_add(&state_of(view)->clock, 1) % ONE_EPOCH : XPD_NONE;
    else if (threadIdx.x == 0 && turn.parts > 1 && !rises_in_parts(view))
        fence_gpu(); /* With end_part()'s count, a release pattern for the block's stores. */
}

/* Warp 0, after a part. Returns false if the rank has failed. */
XPD_INLINE bool add_to_flags(const xpd_view_t &view, Turn &turn, Part part)
{
    uint32_t failed = load_relaxed(&state_of(view)->failed), depth = view.shape.depth;
    if (part.number == part.count - 1)
        tell_of_chunks(view, turn);
    uint64_t from = turn.epoch > depth ? xpd_position(turn.epoch - depth, XPD_STEP_DONE) : 0;
    fence_system();
    if (has_failed_before(turn, failed)) {
        turn.spoiled = true;
        return false;
    }
    raise_part(view, turn, xpd_position(turn.epoch, xpd_relay_step(0)) - from, part);
    __syncwarp();
    return true;
}

/* Warp 0. The block that ends the last part raises the flags, unless all have done so together. */
XPD_INLINE void end_part(const xpd_view_t &view, const xpd_job_t &job, Turn &turn, uint32_t part)
{
    if (rises_in_parts(view) && !add_to_flags(view, turn, {part, turn.parts}))
        return;
    uint32_t *ended = &state_of(view)->publishing.published;
    uint32_t before = turn.parts > 1 && lane_id() == 0 ? count_in(ended, turn.parts) : 0;
    if (__shfl_sync(ALL_LANES, before, 0) + 1 != turn.parts)
        return;
    if (!rises_in_parts(view))
        return raise_flags(view, job, turn);
    tell_daemon(view, turn, xpd_relay_step(0));
    close_publish(view, job, turn);
}

/* All threads. Returns when the parts before `first` have ended, and their writes can be read. */
XPD_INLINE void await_parts(const xpd_view_t &view, const Turn &turn, uint32_t first)
{
    /* Claimed earlier, so their blocks are resident. An acquire pattern for end_part(). */
    if (threadIdx.x == 0)
        await(view, turn.epoch, &state_of(view)->publishing.published, first);
    __syncthreads();
}
