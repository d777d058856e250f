/*
 * Telling other ranks how far this one has come, and waiting for them.
 *
 * A mask can come at any moment, even just before that rank's last flag, and all blocks must go
 * without the same chunks. So the first that gives up on a rank writes down from which position on,
 * and every wait reads that with the flag. A wait that ends well thus reads no host memory.
 */
#pragma once

#include "kernels/cuda/turn.cuh"

/* One warp, after the boards: if the rank dies, no reader may await what the daemon counts as done.
 */
XPD_INLINE void tell_daemon(const xpd_view_t &view, const Turn &turn, uint32_t step)
{
    __syncwarp();
    if (lane_id() == 0)
        store_position(&control_of(view)->progress[turn.slot], xpd_position(turn.epoch, step));
}

/* One warp. After fence_system(), each store is a release pattern for every wait. */
XPD_INLINE void raise(const xpd_view_t &view, const Turn &turn, uint32_t step)
{
    uint64_t position = xpd_position(turn.epoch, step);
    for_lanes(view.locals, [&](uint32_t vrank) {
        store_position(&xpd_board_inbox(&view, vrank, turn.slot, view.rank)->progress, position);
    });
    tell_daemon(view, turn, step);
}

/*
 * Whether each block adds its share of a rise to the boards. That takes one fence, where a count of
 * the blocks stands between two. The sums on the way must mean nothing: so there are no later
 * steps, no daemon has a part in the work, and the slot's epochs are more than one apart.
 */
XPD_INLINE bool rises_in_parts(const xpd_view_t &view)
{
    return !XPD_WITH_STEPS && !xpd_spans_nodes(&view) && view.shape.depth > 1 &&
           view.shape.executor == XPD_EXECUTOR_INLINE;
}

/* One warp of each part. Likewise a release pattern, and a wait observes them all. */
XPD_INLINE void raise_part(const xpd_view_t &view, const Turn &turn, uint64_t rise, Part part)
{
    uint64_t share = part.number ? 1 : rise - (part.count - 1);
    for_lanes(view.locals, [&](uint32_t vrank) {
        add_relaxed(&xpd_board_inbox(&view, vrank, turn.slot, view.rank)->progress, share);
    });
}

XPD_INLINE uint64_t *progress_of(const xpd_view_t &view, const Turn &turn, uint32_t rank)
{
    return &xpd_inbox_from(&view, turn.slot, rank)->progress;
}

XPD_INLINE uint64_t *lost_at(const xpd_view_t &view, const Turn &turn, uint32_t rank)
{
    return &xpd_inbox_from(&view, turn.slot, rank)->lost_at;
}

XPD_INLINE uint64_t *overtaken(const xpd_view_t &view, uint32_t vrank)
{
    return &xpd_board_inbox(&view, vrank, 0, 0)->overtaken;
}

constexpr uint64_t DECIDING = UINT64_MAX;

/* Reads host memory. What a lost neighbour has not done by now, it never will in time. */
XPD_INLINE bool is_lost(const xpd_view_t &view, uint64_t epoch, uint32_t rank)
{
    uint64_t from = load_acquire(&control_of(view)->masks.from[rank]);
    return xpd_is_remote(&view, xpd_vrank(&view, rank)) ? xpd_lacks(from, epoch) : from;
}

/*
 * A block that has seen the flag up and no decision must not be contradicted. PTX has no rule for
 * accesses of mixed sizes: this rests on the two words changing in one order for all of a GPU.
 */
XPD_COLD void give_up_on(const uint64_t *progress, uint64_t *lost)
{
    if (atomicCAS((unsigned long long *)lost, 0, DECIDING) != 0)
        return;
    __threadfence_system();
    store_relaxed(lost, load_relaxed(progress) + 1);
}

/*
 * Whether a publish can be read before its flags rise. Under the mask policy they decide whether it
 * counts, and no kernel of the daemon's may wait.
 */
XPD_INLINE bool reads_early(const xpd_view_t &view)
{
    return XPD_WITH_WAVES && !xpd_masks(&view.shape) && view.shape.executor == XPD_EXECUTOR_INLINE;
}

/* An acquire pattern for end_wave(), fetch() and follow_landings(). */
XPD_INLINE uint64_t load_filled(const xpd_view_t &view, const Turn &turn, uint32_t rank)
{
    return load_acquire(&xpd_inbox_from(&view, turn.slot, rank)->filled);
}

/* Polls between two looks at that. A small call's wait is over sooner. */
constexpr uint32_t POLLS_PER_FILL = 8;

enum class Heard { ARRIVED, LOST, ABORTED };

/*
 * Waits for a rank to reach a position, as an acquire pattern. `missed_ns` gets the time of the
 * last poll that failed, if any. What ask() loads travels with each poll. A wait for another's
 * first chunk may end with turn.early instead.
 */
template <class Ask>
XPD_INLINE Heard await_rank(const xpd_view_t &view, Turn &turn, uint32_t rank, uint64_t position,
                            bool for_slot, uint64_t *missed_ns, Ask ask)
{
    const uint64_t *progress = progress_of(view, turn, rank);
#pragma unroll 1
    for (uint32_t polls = 1;; polls++) {
        ask();
        uint64_t lost = 0;
        bool up = (XPD_WITH_MASKS ? load_acquire_two(progress, lost) : load_acquire(progress)) >=
                  position;
        if (lost && position >= lost)
            return Heard::LOST;
        if (up && lost != DECIDING)
            return Heard::ARRIVED;
        *missed_ns = clock_ns();
        if (reads_early(view) && polls % POLLS_PER_FILL == 0 && rank != view.rank &&
            xpd_step_at(position) == xpd_relay_step(0) &&
            xpd_epoch_at(load_filled(view, turn, rank)) == turn.epoch) {
            turn.early = true;
            return Heard::ARRIVED;
        }
        if (polls % POLLS_PER_LOOK)
            continue;
        if (must_abort(view, turn.epoch, polls, for_slot))
            return Heard::ABORTED;
        if (xpd_masks(&view.shape) && rank != view.rank && has_turn(polls) &&
            is_lost(view, turn.epoch, rank))
            give_up_on(progress, lost_at(view, turn, rank));
    }
}

/* After an acquire of the host's word. A late store may lower it, which only costs another. */
XPD_INLINE void note_released(const xpd_view_t &view, uint32_t slot, uint64_t position)
{
    fence_gpu(); /* A release pattern for claim_first() and await_nodes(). */
    store_relaxed(&state_of(view)->released[slot], position);
}

/* After so long, a thread that is asking the host has died with its kernel. */
constexpr uint64_t ASKING_NS = 100000;

/* As in has_turn(), one thread at a time reads the host's words. It clears `asking` afterwards. */
XPD_INLINE bool may_ask(uint64_t *asking)
{
    uint64_t since = load_relaxed(asking), now = global_timer();
    return now - since >= ASKING_NS && atomicCAS((unsigned long long *)asking, since, now) == since;
}

XPD_COLD void ask_released(const xpd_view_t &view, uint32_t slot)
{
    uint64_t *asking = &state_of(view)->asking[slot];
    if (!may_ask(asking))
        return;
    note_released(view, slot, load_acquire(xpd_released(&view, slot)));
    store_relaxed(asking, (uint64_t)0);
}

/* As await_rank(), for the acknowledgements of all other nodes. */
XPD_INLINE bool await_nodes(const xpd_view_t &view, const Turn &turn, uint64_t position,
                            bool for_slot, uint64_t *missed_ns)
{
    const uint64_t *released = &state_of(view)->released[turn.slot];
#pragma unroll 1
    for (uint32_t polls = 1; load_acquire(released) < position; polls++) {
        if (polls > 1) /* The first poll may only have been out of date. */
            *missed_ns = clock_ns();
        if (polls % POLLS_PER_LOOK == 0 && must_abort(view, turn.epoch, polls, for_slot))
            return false;
        ask_released(view, turn.slot);
    }
    return true;
}

/*
 * One warp. Waits for the readers or the neighbours, and notes the vrank that it waited for last.
 * Returns false if the wait is given up.
 */
XPD_INLINE bool await_need(const xpd_view_t &view, Turn &turn, xpd_need_t need, bool for_slot)
{
    bool live = true, nodes = need.from == XPD_FROM_READERS && xpd_spans_nodes(&view);
    __syncwarp();
    for_lanes(need.position ? view.locals + nodes : 0, [&](uint32_t vrank) {
        uint64_t missed_ns = 0;
        if (live && vrank == view.locals) {
            live = await_nodes(view, turn, need.position, for_slot, &missed_ns);
        } else if (live) {
            uint32_t rank = xpd_rank_at(&view, vrank);
            Heard heard = await_rank(view, turn, rank, need.position, for_slot, &missed_ns, [] {});
            live = heard != Heard::ABORTED;
            if (xpd_masks(&view.shape) && heard == Heard::LOST) {
                if (need.from == XPD_FROM_NEIGHBOURS)
                    atomicOr(&turn.lacking[rank / 32], 1U << rank % 32);
                store_relaxed(overtaken(view, vrank), (uint64_t)1);
                fence_system(); /* Before any store to what it may be reading: see finish(). */
            }
        }
        if (for_slot && missed_ns > load_relaxed(&turn.freed_ns)) {
            store_relaxed(&turn.freed_ns, missed_ns);
            store_relaxed(&turn.held_by, (uint16_t)vrank);
        }
    });
    return __all_sync(ALL_LANES, live);
}
