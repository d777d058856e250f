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
    return xpd_masks(&view.shape) &&
           load_relaxed(&state_of(view)->masked[rank / 32]) >> rank % 32 & 1;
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

XPD_INLINE uint64_t *roll_entry(const xpd_view_t &view, const Turn &turn, uint32_t word)
{
    return &state_of(view)->rolls[turn.slot].entries[word];
}

/* Never 0, as a new rank's entries are. */
XPD_INLINE uint64_t roll_tag(const Turn &turn)
{
    return (uint32_t)turn.epoch << 1 | 1;
}

XPD_INLINE bool is_current(uint64_t entry, const Turn &turn)
{
    return entry >> 32 == roll_tag(turn);
}

/* One block's warps from 2 on. Sets turn.lacking, and tells every block and the caller. */
XPD_INLINE void call_roll(const xpd_view_t &view, const xpd_job_t &job, Turn &turn)
{
#pragma unroll 1
    for (uint32_t word = warp_id() - 2; word * 32 < view.shape.ranks; word += WARPS - 2) {
        uint32_t source = word * 32 + lane_id();
        bool real = source < view.shape.ranks, arrived = true;
        uint64_t entry = load_relaxed(roll_entry(view, turn, word));
        if (!is_current(entry, turn)) { /* Or else the count before this collect has called it. */
            uint64_t from = real ? await_answer(view, turn, source, arrived) : 0;
            entry = roll_tag(turn) << 32 | __ballot_sync(ALL_LANES, xpd_lacks(from, turn.epoch));
            if (__all_sync(ALL_LANES, arrived) && lane_id() == 0)
                store_relaxed(roll_entry(view, turn, word), entry);
            if (from)
                atomicOr(&state_of(view)->masked[word], 1U << lane_id());
        }
        turn.lacking[word] = (uint32_t)entry;
        if (real)
            xpd_output_word(&job, XPD_ARG_OUT_LACKING, source, entry >> lane_id() & 1);
    }
}

/*
 * One warp. Waits for the roll, and meanwhile for the flags of the sources that it does not lack.
 * Sets turn.lacking. Returns false if the wait is given up.
 */
XPD_INLINE bool hear_roll(const xpd_view_t &view, Turn &turn)
{
    uint32_t any = 0;
#pragma unroll 1
    for (uint32_t word = 0; word * 32 < view.shape.ranks; word++) {
        uint32_t source = xpd_min(word * 32 + lane_id(), view.shape.ranks - 1);
        const uint64_t *said = roll_entry(view, turn, word);
        const uint64_t *flag = &xpd_inbox_from(&view, turn.slot, source)->epoch;
        uint64_t entry;
        bool heard;
        uint32_t polls = 0;
        do {
            entry = load_relaxed(said);
            bool up = load_acquire(flag) >= turn.epoch;
            heard = is_current(entry, turn) && (up || entry >> source % 32 & 1);
        } while (!heard && (++polls % POLLS_PER_LOOK || !must_abort(view, turn.epoch, XPD_NONE)));
        if (!__all_sync(ALL_LANES, heard))
            return false;
        any |= turn.lacking[word] = (uint32_t)entry;
    }
    turn.lacks_any = any;
    return true;
}
