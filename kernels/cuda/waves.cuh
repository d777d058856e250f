/*
 * A large publish goes in waves. After each, it tells its readers how many rows it has filled, and
 * they may take those at once. No wave waits for anything, so no wait can be part of a circle.
 */
#pragma once

#include "kernels/cuda/lines.cuh"
#include "kernels/cuda/progress.cuh"

/* A warp's pieces in a wave, at least. */
constexpr uint32_t WAVE_PIECES = 2;

XPD_COLD void begin_waves(Turn &turn, uint32_t parts)
{
    turn.waves = {xpd_min(turn.publishing.total / (parts * WARPS * WAVE_PIECES), XPD_MAX_WAVES)};
}

/* One thread, once the publish is cut into pieces for so many parts. */
XPD_INLINE void plan_waves(const xpd_view_t &view, Turn &turn, uint32_t parts)
{
    turn.waves.count = 1;
    if (reads_early(view) && view.shape.ranks > 1 &&
        turn.publishing.total >= 2 * parts * WARPS * WAVE_PIECES)
        begin_waves(turn, parts);
}

/* Every warp of every part, after each wave but the last. Lane r brings the `rows` for rank r. */
XPD_COLD void end_wave(const xpd_view_t &view, Turn &turn, uint32_t wave, uint32_t rows)
{
    bool last = false;
    __syncwarp();
    if (lane_id() == 0) {
        fence_block(); /* With the count, a release pattern for the warp's stores. */
        if (atomicInc(&turn.waves.ended[wave], WARPS - 1) == WARPS - 1) {
            fence_gpu(); /* It acquires the other warps', and releases them with the next count. */
            last = count_in(&state_of(view)->waves[wave], turn.parts) == turn.parts - 1;
        }
    }
    if (!__any_sync(ALL_LANES, last))
        return;
    __syncwarp(); /* Causality order, from that count to each lane's fence. */
    tell_of_chunks(view, turn);
    fence_system();
    /* A store that is overtaken by the next wave's only holds a reader up. */
    if (lane_id() < view.shape.ranks && !pushes_lines(view, turn, lane_id()))
        store_relaxed(&xpd_inbox_to(&view, turn.slot, lane_id())->filled,
                      xpd_position(turn.epoch, rows));
}

/* One warp. If not, it has every source's flag, as an acquire pattern for await_rows(). */
XPD_INLINE bool is_early(const xpd_view_t &view, const Turn &turn)
{
    return reads_early(view) && __any_sync(ALL_LANES, load_acquire_shared(&turn.early));
}

XPD_INLINE bool has_flag(const xpd_view_t &view, const Turn &turn, uint32_t source)
{
    return source >= view.shape.ranks || load_acquire(progress_of(view, turn, source)) >=
                                             xpd_position(turn.epoch, xpd_relay_step(0));
}

/* Past the last rank, a source is none. */
XPD_INLINE bool has_rows(const xpd_view_t &view, const Turn &turn, uint32_t source, uint32_t rows)
{
    return (source < view.shape.ranks && has_filled(view, turn, source, rows)) ||
           has_flag(view, turn, source);
}

/* More than any wave fills. */
constexpr uint32_t ALL_ROWS = XPD_STEP_DONE;

/* One warp that is_early(). Waits until it has_rows() for every lane, or the rank has failed. */
XPD_COLD void await_rows(const xpd_view_t &view, Turn &turn, uint32_t source, uint32_t rows)
{
    bool has_flags = __all_sync(ALL_LANES, has_flag(view, turn, lane_id()));
#pragma unroll 1
    for (uint32_t polls = 1; !has_flags && !has_rows(view, turn, source, rows); polls++) {
        if (polls % POLLS_PER_LOOK == 0 && must_abort(view, turn.epoch)) {
            turn.spoiled = true;
            break;
        }
    }
    __syncwarp(); /* Causality order, from each lane's acquire to the others' loads. */
    if (has_flags) {
        fence_block(); /* A release pattern for is_early(). */
        store_relaxed(&turn.early, 0U);
    }
}
