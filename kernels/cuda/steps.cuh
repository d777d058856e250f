/*
 * A collect that has several steps: see proto/steps.h. Inline, one launch takes them all. The
 * daemon launches each on its own, once it need not wait.
 *
 * Blocks claim the steps' parts in order. A part waits only for earlier steps, so the launch needs
 * just one block resident. A chunk's step has parts for half of the blocks, so that the others
 * collect one chunk while these publish the next, and each pays for half as many steps' waits.
 */
#pragma once

#include "kernels/cuda/collecting.cuh"
#include "kernels/cuda/waves.cuh"

/* All threads. Waits for what the step needs, and returns false if that is given up. */
XPD_INLINE bool await_step(const xpd_view_t &view, const xpd_job_t &job, Turn &turn, uint32_t step,
                           uint32_t part)
{
    uint32_t chunk = xpd_step_chunk(step);
    bool collects = xpd_step_action(step) == XPD_COLLECTING;
    if (collects && !chunk) /* Every block has awaited the headers. */
        return true;
    if (warp_id() == 0) {
        /* Where ranks can be lost or flags are fetched, each chunk must find the last one ended. */
        bool follows = xpd_masks(&view.shape) || xpd_spans_nodes(&view);
        bool arrived =
            collects
                ? await(view, turn.epoch, progress_of(view, turn, view.rank),
                        xpd_position(turn.epoch, xpd_collect_step(follows ? chunk - 1 : 0)))
                : await_need(view, turn, xpd_step_need(turn.epoch, step, view.shape.depth), false);
        turn.live = __all_sync(ALL_LANES, arrived);
    }
    __syncthreads();
    if (collects) /* The parts of a step that has its own launch are not claimed in order. */
        await_chunk(view, job, turn, chunk, job.step ? comes_first(view, job, turn) : part == 0,
                    part == 0, true);
    return turn.live && turn.arrived;
}

/*
 * All threads. A masked neighbour's rows in place are its own again, so they may have changed while
 * they were read. Returns whether there is such a rank, which the step then lacks.
 */
XPD_INLINE bool lose_lenders(const xpd_view_t &view, const xpd_job_t &job, Turn &turn,
                             uint32_t chunk)
{
    if (!xpd_masks(&view.shape) || !xpd_job_lends(&job))
        return false;
    bool any = false;
    for_threads(view.locals, [&](uint32_t vrank) {
        uint32_t rank = xpd_rank_at(&view, vrank);
        if (rank == view.rank || lacks(view, turn, rank) ||
            !(xpd_lacks(load_acquire(&control_of(view)->masks.from[rank]), turn.epoch) ||
              has_withdrawn(view, rank)))
            return;
        store_relaxed(lost_at(view, turn, rank), xpd_position(turn.epoch, xpd_relay_step(chunk)));
        atomicOr(&turn.lacking[rank / 32], 1U << rank % 32);
        any = true;
    });
    return __syncthreads_or(any);
}

/*
 * One thread, after its block has raised the rank to `step`. Only then may another raise it
 * further: the rank's own board can show a position while the other stores are yet to be made.
 */
XPD_INLINE void hand_on(const xpd_view_t &view, const Turn &turn, uint32_t step)
{
    fence_gpu(); /* A release pattern for close_step(). */
    store_relaxed(&state_of(view)->claims[turn.slot].raised, xpd_position(turn.epoch, step));
}

/* Warp 0. Steps close in order, so that the rank's position only rises. */
XPD_INLINE void close_step(const xpd_view_t &view, const xpd_job_t &job, const Turn &turn,
                           uint32_t step, uint32_t reached)
{
    if (step == xpd_collect_step(0))
        xpd_handle_head(&job)->last_chunk = turn.last_chunk;
    if (!__all_sync(ALL_LANES, await(view, turn.epoch, &state_of(view)->claims[turn.slot].raised,
                                     xpd_position(turn.epoch, step - 1))))
        return;
    __syncwarp(); /* Causality order, from the count of the parts to each lane's fence. */
    bool misread = xpd_step_sends(&view, &job, step) && may_have_misread(view);
    fence_system();
    if (__any_sync(ALL_LANES, misread))
        return;
    raise(view, turn, reached);
    if (lane_id() == 0)
        hand_on(view, turn, reached);
}

XPD_INLINE void claim_part(const xpd_view_t &view, const xpd_job_t &job, Turn &turn)
{
    if (threadIdx.x == 32)
        turn.part = job.step ? blockIdx.x : increment(&state_of(view)->claims[turn.slot].claimed);
}

/* All threads, after a barrier. Returns whether the block has ended the step's last part. */
XPD_INLINE bool end_step(const xpd_view_t &view, const xpd_job_t &job, Turn &turn, uint32_t step,
                         uint32_t parts)
{
    claim_part(view, job, turn);
    if (threadIdx.x == 0) {
        fence_gpu(); /* With the count, a release pattern for the block's loads and stores. */
        uint32_t *ended = &state_of(view)->claims[turn.slot].ended[step % XPD_OPEN_STEPS];
        turn.closes = !turn.spoiled && count_in(ended, parts) == parts - 1;
    }
    __syncthreads();
    return turn.closes;
}

/*
 * All threads. An Operation's take() does one part of any step. Returns whether the last step was
 * among those taken, which finish() is then to close.
 */
template <class Operation>
XPD_INLINE bool take_steps(const xpd_view_t &view, const xpd_job_t &job, Turn &turn,
                           typename Operation::Shared &shared, bool has_headers)
{
    bool relays = xpd_relays(&view, &job);
    uint32_t step = job.step ? job.step : relays ? xpd_relay_step(0) : xpd_collect_step(0);
    bool overlaps = !job.step && (has_headers || own_last_chunk(view, job, turn));
    uint32_t parts = xpd_ceil_div(gridDim.x, overlaps ? 2 : 1);
    __syncthreads();
    claim_part(view, job, turn);
    if (threadIdx.x == 32 && (job.phases & XPD_PHASE_PUBLISH ? turn.closes : turn.part == 0))
        hand_on(view, turn, step - 1);
    if (threadIdx.x == 32 && job.step > xpd_collect_step(0))
        turn.last_chunk = xpd_min(__ldcg(&xpd_handle_head(&job)->last_chunk), XPD_MAX_CALL_TOKENS);
    for (uint32_t taken = 0;;) {
        __syncthreads();
        uint32_t wanted = turn.part / parts, part = turn.part % parts;
        for (; turn.live && turn.arrived; taken++) {
            if (step == xpd_collect_step(0) && !has_headers)
                await_flags(view, job, turn);
            has_headers |= step == xpd_collect_step(0);
            if (taken == wanted || step >= XPD_STEP_READ)
                break;
            step = xpd_step_reached(step, turn.last_chunk, relays, false) + 1;
        }
        if (step >= XPD_STEP_READ || !turn.live || !turn.arrived || turn.spoiled)
            return true;
        __syncthreads(); /* All have read those. */
        if (!await_step(view, job, turn, step, part))
            return true;
        /* If a lender is lost, the block that closes the step takes all its parts again. */
        bool closes = false;
        for (Part taking = {part, parts};;) {
            Operation::take(view, job, turn, shared, step, taking);
            if (step == xpd_collect_step(0) && xpd_spans_nodes(&view))
                await_promised(view, turn); /* Or its acknowledgement could pass a piece. */
            __syncthreads();
            if (closes && ++taking.number < parts)
                continue;
            closes = closes || end_step(view, job, turn, step, parts);
            if (!closes || xpd_step_action(step) != XPD_COLLECTING ||
                !lose_lenders(view, job, turn, xpd_step_chunk(step)))
                break;
            taking.number = 0;
        }
        uint32_t reached = xpd_step_reached(step, turn.last_chunk, relays, false);
        if (closes && warp_id() == 0 && reached < XPD_STEP_READ)
            close_step(view, job, turn, step, reached);
        if (job.step)
            return reached >= XPD_STEP_READ || !turn.arrived || turn.spoiled;
    }
}
