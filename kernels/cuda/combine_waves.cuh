/*
 * A large combine's publish, in waves. Between its pieces, each warp sums those of its collect
 * whose terms have come. So the links carry rows while the rest are still being copied.
 */
#pragma once

#include "kernels/cuda/combine_collect.cuh"
#include "kernels/cuda/combine_publish.cuh"

/* In waves: how far the sums keep behind the publish, so that they seldom find a term missing. */
constexpr float SUMS_LAG = 1.5F;

/*
 * One warp. Takes the sums as far as the publish has come, as a `share`, but never waits. If it
 * took all that it could, all warps would sum at once and then copy at once, with the links idle.
 */
template <class Type>
XPD_INLINE void keep_up(const xpd_view_t &view, const xpd_job_t &job, Turn &turn, float share,
                        Terms &terms)
{
#pragma unroll 1
    for (uint32_t i; (float)(i = next_to_sum(view, turn)) < share * (float)turn.collecting.total;) {
        Piece piece = turn.collecting[i];
        Needed needed = needed_for(view, job, piece.row);
        if (!has_rows(turn, needed.source, needed.rows) &&
            !(look_at_sources(view, turn) && has_rows(turn, needed.source, needed.rows)))
            return;
        sum_piece<Type, false>(view, job, turn, turn.collecting, piece, terms,
                               list_terms<Type, false>(view, job, turn, piece.row, terms));
        if (lane_id() == 0)
            turn.waves.summed[warp_id()]++;
        __syncwarp();
    }
}

/* All threads, with the `runs` added up. Headers are checked later, which can only spoil `sums`. */
template <class Type>
XPD_INLINE void answer_in_waves(const xpd_view_t &view, const xpd_job_t &job, Turn &turn,
                                const Runs &runs, bool sums, Terms &terms)
{
    uint32_t ranks = view.shape.ranks, each = runs.each << turn.publishing.shift;
    fill_waves(
        view, turn, runs.waves, each, {turn.part, turn.parts},
        [&](uint32_t wave, uint32_t i) {
            Piece piece = turn.publishing[i];
            if (runs.find(ranks, wave, piece.row) != XPD_NONE)
                answer_piece<Type, true>(view, job, turn, turn.publishing, piece, terms);
            if (sums)
                keep_up<Type>(view, job, turn,
                              __fdividef(wave + __fdividef(i, each) - SUMS_LAG, runs.waves), terms);
        },
        [&](uint32_t wave) {
            return (wave + 1) * runs.slice(ranks, xpd_min(lane_id(), ranks - 1));
        });
}
