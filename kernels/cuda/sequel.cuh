/*
 * A call's later rounds. Inline, one launch runs them all, since only the GPU knows their number.
 * The daemon launches each phase of each round on its own.
 *
 * Every rank takes the same steps: it publishes as far ahead as its slots and trays allow, and then
 * collects and publishes by turns. A step has a part for each block of the grid, and blocks claim
 * parts in that order. A part waits only for earlier ones, so the launch needs just one block
 * resident.
 */
#pragma once

#include "kernels/cuda/protocol.cuh"

struct Step {
    uint32_t round, phase; /* No phase, past the last. */
};

XPD_INLINE Step step_at(uint32_t index, uint32_t rounds, uint32_t depth)
{
    uint32_t ahead = xpd_min(depth, rounds), pairs = rounds - ahead, rest = index - ahead;
    if (index < ahead)
        return {index + 1, XPD_PHASE_PUBLISH};
    if (rest >= 2 * pairs)
        return {rest - pairs + 1, index < 2 * rounds ? (uint32_t)XPD_PHASE_COLLECT : 0};
    if (rest % 2)
        return {rest / 2 + 1 + ahead, XPD_PHASE_PUBLISH};
    return {rest / 2 + 1, XPD_PHASE_COLLECT};
}

/* Warp 0. Claims a part, makes `job` that step's, and waits for the slot of a publish. */
XPD_INLINE void begin_step(const xpd_view_t &view, const xpd_job_t &given, uint32_t rounds,
                           xpd_job_t &job, Turn &turn)
{
    xpd_state_t *state = state_of(view);
    uint32_t claim = lane_id() == 0 ? increment(&state->sequel.claimed) : 0;
    claim = __shfl_sync(ALL_LANES, claim, 0);
    uint32_t index = claim / gridDim.x, depth = view.shape.depth;
    uint32_t ahead = xpd_job_folds_nodes(&view, &given) ? 1 : depth;
    Step step =
        given.round ? Step{given.round, index ? 0 : given.phases} : step_at(index, rounds, ahead);
    uint64_t epoch = __ldcg(&xpd_handle_head(&given)->epochs[given.ticket]) + step.round;
    uint32_t slot = slot_of(epoch, depth);
    bool live = step.phase && !load_relaxed(&state->failed);
    if (lane_id() == 0) {
        job.round = step.round;
        job.phases = step.phase;
        turn.epoch = epoch;
        turn.slot = slot;
        turn.part = claim - index * gridDim.x;
        turn.entered_ns = clock_ns();
        turn.freed_ns = 0;
        turn.arrived = true;
    }
    live = __all_sync(ALL_LANES, live);
    if (live && step.phase == XPD_PHASE_PUBLISH)
        live = await_readers(view, turn, epoch, slot);
    if (lane_id() == 0)
        turn.live = live;
}

/* Warp 0. Flags go up in the order of their epochs, which the daemon relies on. */
XPD_INLINE void close_publish(const xpd_view_t &view, const xpd_job_t &job, const Turn &turn)
{
    uint64_t *clock = &state_of(view)->clock, before = (turn.epoch - 1) << XPD_CLAIM_BITS;
    if (!__all_sync(ALL_LANES, await(view, turn.epoch, clock, before, XPD_NONE)))
        return;
    raise_flags(view, job, turn);
    if (lane_id() != 0)
        return;
    fence_system(); /* A release pattern for the await() above, in the next round. */
    store_relaxed(clock, turn.epoch << XPD_CLAIM_BITS);
}

/*
 * Warp 0. Each word has a release pattern, so a successor of the daemon never finds a later one
 * without the earlier.
 */
XPD_INLINE void close_collect(const xpd_view_t &view, const xpd_job_t &job, const Turn &turn)
{
    release_parcels();
    acknowledge(view, turn);
    __syncwarp();
    if (lane_id() != 0)
        return;
    fence_system();
    store_relaxed(&control_of(view)->collected[turn.slot], turn.epoch);
    if (!job.sequence)
        return;
    fence_system();
    store_relaxed(&state_of(view)->done[job.sequence % XPD_RING_CELLS], job.sequence);
}

/* Warp 0, after a part. The block that ends a step's last part closes the step. */
XPD_INLINE void end_step(const xpd_view_t &view, const xpd_job_t &job, const Turn &turn)
{
    xpd_sequel_t *sequel = &state_of(view)->sequel;
    bool publishes = job.phases == XPD_PHASE_PUBLISH, last = false;
    if (lane_id() == 0) {
        fence_gpu(); /* With the count, a release pattern for the block's loads and stores. */
        uint32_t *ended = (publishes ? sequel->published : sequel->collected) + turn.slot;
        last = count_in(ended, gridDim.x) == gridDim.x - 1;
    }
    if (!__any_sync(ALL_LANES, last))
        return;
    if (publishes)
        close_publish(view, job, turn);
    else
        close_collect(view, job, turn);
}

/* All threads of a collect's part. Returns whether the round's parcels can be read. */
XPD_INLINE bool await_round(const xpd_view_t &view, const xpd_job_t &job, Turn &turn)
{
    await_sources(view, job, turn, turn.part == 0, turn.part == 0, true);
    if (turn.arrived && turn.part == 0 && warp_id() == 0)
        check_parcels(view, job, turn);
    return turn.arrived;
}

/* An Operation's publish() and collect() each do one part. collect() calls await_round(). */
template <class Operation>
XPD_INLINE void run_sequel(const xpd_view_t &view, const xpd_job_t &given)
{
    __shared__ Turn turn;
    __shared__ xpd_job_t job;
    __shared__ typename Operation::Shared shared;
    await_last_kernel();
    xpd_state_t *state = state_of(view);
    uint32_t rounds = __ldcg(&state->later_rounds);
    if (!given.round && !rounds)
        return;
    if (threadIdx.x == 0) {
        job = given;
        job.flags &= ~(XPD_JOB_WHOLE | XPD_JOB_COUNTED);
        read_handle(view, given, turn);
    }
    for (;;) {
        __syncthreads();
        if (warp_id() == 0)
            begin_step(view, given, rounds, job, turn);
        __syncthreads();
        if (!turn.live)
            break;
        if (job.phases == XPD_PHASE_PUBLISH)
            Operation::publish(view, job, turn, shared);
        else
            Operation::collect(view, job, turn, shared);
        __syncthreads();
        if (!turn.arrived)
            break;
        if (warp_id() == 0)
            end_step(view, job, turn);
    }
    if (__syncthreads_or(load_relaxed(&state->failed)))
        spoil(view, given);
    if (threadIdx.x != 0)
        return;
    fence_gpu(); /* With the count, a release pattern for this block's claims. */
    if (count_in(&state->sequel.finished, gridDim.x) == gridDim.x - 1)
        state->sequel.claimed = 0;
}
