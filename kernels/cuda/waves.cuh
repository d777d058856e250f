/*
 * A large publish goes in waves. After each, it promises its readers or the shipper the rows that
 * it has filled, and they may take those at once. No wave waits for anything, so no wait can be
 * part of a circle.
 */
#pragma once

#include "kernels/cuda/fetch.cuh"
#include "kernels/cuda/lines.cuh"
#include "proto/wire.h"

/* A warp's pieces in a wave, at least. */
constexpr uint32_t WAVE_PIECES = 2;

/* One warp. */
XPD_INLINE void begin_waves(Turn &turn)
{
    for_lanes(sizeof turn.waves / sizeof(uint32_t),
              [&](uint32_t i) { ((uint32_t *)&turn.waves)[i] = 0; });
}

/* For neighbours, of the publish's pieces in so many parts. A lane serves each. */
XPD_INLINE uint32_t count_waves(const xpd_view_t &view, const Turn &turn, uint32_t parts)
{
    uint32_t each = parts * WARPS * WAVE_PIECES, total = turn.publishing.total;
    return reads_early(view) && !xpd_spans_nodes(&view) && view.shape.ranks > 1 &&
                   view.shape.ranks <= 32 && total >= 2 * each
               ? xpd_min(total / each, XPD_MAX_WAVES)
               : 1;
}

/* Every warp of every part, after each wave but the last. True in the warp that comes last. */
XPD_INLINE bool closes_wave(const xpd_view_t &view, Turn &turn, uint32_t wave, uint32_t parts)
{
    bool last = false;
    __syncwarp();
    if (lane_id() == 0) {
        fence_block(); /* With the count, a release pattern for the warp's stores. */
        if (atomicInc(&turn.waves.ended[wave], WARPS - 1) == WARPS - 1) {
            fence_gpu(); /* It acquires the other warps', and releases them with the next count. */
            last = count_in(&state_of(view)->waves[turn.slot][wave], parts) == parts - 1;
        }
    }
    __syncwarp(); /* Causality order, from that count to each lane's fence. */
    return __any_sync(ALL_LANES, last);
}

/* After fence_system(). A store that is overtaken by the next wave's only holds a reader up. */
XPD_INLINE void promise_rows(const xpd_view_t &view, const Turn &turn, uint32_t vrank,
                             uint32_t rows)
{
    store_relaxed(&xpd_inbox_to(&view, turn.slot, vrank)->filled, xpd_promise(turn.epoch, rows));
}

/* As closes_wave(). Lane r brings the `rows` for rank r. */
XPD_COLD void end_wave(const xpd_view_t &view, Turn &turn, uint32_t wave, uint32_t rows)
{
    if (!closes_wave(view, turn, wave, turn.parts))
        return;
    tell_of_chunks(view, turn);
    fence_system();
    if (lane_id() < view.shape.ranks && !pushes_lines(view, turn, lane_id()))
        promise_rows(view, turn, lane_id(), rows);
}

/*
 * Calls work(wave, i) for this warp's share of `each` pieces in every wave. rows(wave) is for
 * end_wave(). The block's slowest warp pays for that, so warps claim their pieces.
 */
template <class Work, class Rows>
XPD_INLINE void fill_waves(const xpd_view_t &view, Turn &turn, uint32_t waves, uint32_t each,
                           Part part, Work work, Rows rows)
{
    uint32_t total = waves * each, pieces = (total + part.count - 1 - part.number) / part.count;
#pragma unroll 1
    for (uint32_t i = first_dealt(part.number, part.count), wave = 0;;) {
#pragma unroll 1
        for (; wave + 1 < waves && i >= (wave + 1) * each; wave++)
            end_wave(view, turn, wave, rows(wave));
        if (i >= total)
            return;
        work(wave, i - wave * each);
        uint32_t next = lane_id() == 0 ? atomicInc(&turn.waves.claimed, pieces - 1) : 0;
        i = part.number + part.count * (WARPS + __shfl_sync(ALL_LANES, next, 0));
    }
}

/* Of a first chunk's `rows`, those in each wave for the shipper. It sends no less than a piece. */
XPD_INLINE uint32_t rows_in_wave(const xpd_view_t &view, const xpd_job_t &job, uint32_t rows)
{
    if (!XPD_WITH_WAVES || !xpd_spans_nodes(&view))
        return rows;
    return xpd_min(
        rows, max(xpd_ceil_div(rows, XPD_MAX_WAVES), xpd_ceil_div(XPD_PIECE_BYTES, job.stride)));
}

/*
 * Calls work(piece) for this warp's share of `rows`, of which `pieces` cuts those of one wave. The
 * wire sets the pace, so the waves keep their order even if that leaves warps idle. After each, one
 * warp calls promise(the rows so far). All else of the chunk must be written before the first ends.
 */
template <class Work, class Promise>
XPD_INLINE void deal_in_waves(const xpd_view_t &view, Turn &turn, uint32_t rows,
                              const Pieces &pieces, Part part, Work work, Promise promise)
{
    uint32_t each = pieces.total >> pieces.shift;
#pragma unroll 1
    for (uint32_t wave = 0, first = 0;; wave++) {
        deal(xpd_min(each, rows - first) << pieces.shift, part.number, part.count, [&](uint32_t i) {
            Piece piece = pieces[i];
            piece.row += first;
            work(piece);
        });
        if (!XPD_WITH_WAVES || !each || (first += each) >= rows)
            return;
        if (!closes_wave(view, turn, wave, part.count))
            continue;
        fence_system(); /* A release pattern for the shipper's can_begin() and is_written(). */
        promise(first);
        for_lanes(view.nodes - 1, [&](uint32_t other) {
            store_relaxed(
                &xpd_inbox_to(&view, turn.slot, xpd_first_vrank(&view, 1 + other))->progress,
                xpd_position(turn.epoch, xpd_relay_step(0)));
        });
    }
}

/* Whether the block has yet to await the rows that it reads. */
XPD_INLINE bool is_early(const xpd_view_t &view, const Turn &turn)
{
    return reads_early(view) && turn.early;
}

/* More than any wave fills. */
constexpr uint32_t ALL_ROWS = XPD_STEP_DONE;

/* One warp. Learns what every source has filled. Returns false if another warp is doing that. */
XPD_COLD bool look_at_sources(const xpd_view_t &view, Turn &turn)
{
    if (__any_sync(ALL_LANES, lane_id() == 0 && atomicExch(&turn.waves.looking, 1U)))
        return false;
    if (xpd_spans_nodes(&view))
        follow_landings(view, turn);
    uint32_t rows = ALL_ROWS;
    for_lanes(view.shape.ranks, [&](uint32_t source) {
        if (load_acquire(progress_of(view, turn, source)) <
            xpd_position(turn.epoch, xpd_relay_step(0)))
            rows = xpd_min(rows, xpd_promised_rows(load_filled(view, turn, source), turn.epoch));
    });
    fence_block(); /* A release pattern for has_rows(). */
    atomicMax(&turn.waves.filled[lane_id()], rows);
    __syncwarp();
    store_relaxed(&turn.waves.looking, 0U);
    return true;
}

/* One warp. Whether it may read so many rows of each lane's source, as far as the block knows. */
XPD_INLINE bool has_rows(const Turn &turn, uint32_t source, uint32_t rows)
{
    bool has = load_acquire_shared(&turn.waves.filled[source % 32]) >= xpd_min(rows, ALL_ROWS);
    __syncwarp(); /* Causality order, from each lane's acquire to the others' loads. */
    return __all_sync(ALL_LANES, has);
}

XPD_COLD void watch_sources(const xpd_view_t &view, Turn &turn, uint32_t source, uint32_t rows)
{
#pragma unroll 1
    for (uint32_t polls = 0;
         !has_rows(turn, source, rows) && !__any_sync(ALL_LANES, load_relaxed(&turn.spoiled));) {
        if (!look_at_sources(view, turn))
            doze();
        else if (++polls % POLLS_PER_LOOK == 0 && lane_id() == 0 &&
                 must_abort(view, turn.epoch, polls))
            store_relaxed(&turn.spoiled, true);
    }
}

/* One warp. Returns once it has_rows(), or the rank has failed. */
XPD_INLINE void await_rows(const xpd_view_t &view, Turn &turn, uint32_t source, uint32_t rows)
{
    if (!has_rows(turn, source, rows))
        watch_sources(view, turn, source, rows);
}

/* Warp 0, before its block says that it has read the first chunk: a source can still fail. */
XPD_INLINE void await_promised(const xpd_view_t &view, Turn &turn)
{
    if (warp_id() == 0 && is_early(view, turn))
        await_rows(view, turn, lane_id(), ALL_ROWS);
}
