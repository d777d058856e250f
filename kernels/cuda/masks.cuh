/*
 * The mask policy. Masks can come at any moment, and all blocks must go without the same sources.
 * So one block calls the roll, once for each operation, and the others take its word.
 */
#pragma once

#include "kernels/arrays.h"
#include "kernels/cuda/stamps.cuh"
#include "kernels/cuda/turn.cuh"

/* Without a trip to the host. It knows of every rank that an earlier collect has lacked. */
XPD_INLINE bool known_masked(const xpd_view_t &view, uint32_t rank)
{
    return xpd_masks(&view.shape) && __ldcg(&state_of(view)->masked[rank / 32]) >> rank % 32 & 1;
}

/* Waits for a source's flag or its mask, and gives the mask. Clears `arrived` if it gives up. */
XPD_INLINE uint64_t await_answer(const xpd_view_t &view, const Turn &turn, uint32_t source,
                                 bool &arrived)
{
    uint32_t seat = xpd_seat(&view, source);
    const xpd_flag_t *flag = xpd_is_remote(&view, seat) ? xpd_landed_inbox(&view, turn.slot, seat)
                                                        : xpd_inbox_from(&view, turn.slot, source);
    uint64_t from = masked_from(view, source), missed_ns = 0;
#pragma unroll 1
    for (uint32_t polls = 1;
         arrived && !xpd_lacks(from, turn.epoch) && load_acquire(&flag->epoch) < turn.epoch;
         polls++) {
        missed_ns = clock_ns();
        if (polls % POLLS_PER_LOOK)
            continue;
        from = masked_from(view, source);
        arrived = !must_abort(view, turn.epoch, XPD_NONE);
    }
    if (stamps_waits(view) && !xpd_lacks(from, turn.epoch))
        stamp_missed(view, turn.epoch, source, missed_ns);
    if (from && source == view.rank) { /* The others no longer keep their parcels for it. */
        report_failure(view, {XPD_ERR_RANK_LOST, XPD_FAULT_ABORTED, turn.epoch, {}});
        arrived = false;
    }
    return from;
}

/* All threads of one block. Sets turn.lacking, and tells the other blocks and the caller. */
XPD_INLINE void call_roll(const xpd_view_t &view, const xpd_job_t &job, Turn &turn)
{
    xpd_state_t *state = state_of(view);
    xpd_roll_t *roll = &state->rolls[turn.slot];
    bool called = __ldcg(&roll->epoch) == turn.epoch; /* By the count before this collect. */
    bool arrived = true;
    for_threads(XPD_MAX_RANKS, [&](uint32_t source) {
        uint32_t word = source / 32, lacking;
        bool real = source < view.shape.ranks;
        if (called) {
            lacking = __ldcg(&roll->lacking[word]);
        } else {
            uint64_t from = real ? await_answer(view, turn, source, arrived) : 0;
            if (from)
                atomicOr(&state->masked[word], 1U << lane_id());
            lacking = __ballot_sync(ALL_LANES, xpd_lacks(from, turn.epoch));
        }
        if (lane_id() == 0)
            turn.lacking[word] = roll->lacking[word] = lacking;
        if (real)
            xpd_output_word(&job, XPD_ARG_OUT_LACKING, source, lacking >> lane_id() & 1);
    });
    if (!__syncthreads_and(arrived) || threadIdx.x != 0)
        return;
    fence_gpu(); /* Pairs with hear_roll(). */
    store_relaxed(&roll->epoch, turn.epoch);
}

/* One warp. Sets turn.lacking. Returns false if the wait is given up. */
XPD_INLINE bool hear_roll(const xpd_view_t &view, Turn &turn)
{
    static_assert(XPD_MAX_RANKS == 32 * 32, "a word for each lane");
    const xpd_roll_t *roll = &state_of(view)->rolls[turn.slot];
    bool heard = await(view, turn.epoch, &roll->epoch, turn.epoch, XPD_NONE);
    turn.lacking[lane_id()] = __ldcg(&roll->lacking[lane_id()]);
    __syncwarp();
    return heard;
}
