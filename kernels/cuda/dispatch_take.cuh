/*
 * A dispatch's collect of lines. They lie by their source's token, so a warp asks for a piece and
 * for its routes at once, before it knows whether the token is for this rank.
 */
#pragma once

#include "kernels/cuda/arrival.cuh"
#include "kernels/cuda/rows.cuh"

constexpr int TAKEN_STRIPS = 2;

/* A warp's job: a piece of a token's row, a strip of its side data, or its description. */
struct Taking {
    uint32_t source, token, piece;
    const char *route, *strips;
    uint32_t at; /* The lane's first byte of the row, or its word of the side data. */
    bool has_row, has[TAKEN_STRIPS];
    uint4 line;
    Lined lined[TAKEN_STRIPS];

    XPD_INLINE uint32_t row_pieces(const xpd_job_t &job)
    {
        return xpd_ceil_div(job.lines.row_strips, TAKEN_STRIPS);
    }

    XPD_INLINE uint32_t per_token(const xpd_job_t &job)
    {
        return row_pieces(job) + xpd_ceil_div(job.lines.side_words, 32) + 1;
    }

    __device__ __forceinline__ Taking(const xpd_view_t &view, const xpd_job_t &job,
                                      const Turn &turn, uint32_t i)
        : line{}, lined{}
    {
        uint32_t sent = small_div(i, per_token(job)), sides = job.lines.row_strips;
        piece = i - sent * per_token(job);
        token = small_div(sent, view.shape.ranks);
        source = sent - token * view.shape.ranks;
        has_row = piece < row_pieces(job);
        strips = region_from(view, turn, source) + strip_at(view, token * job.lines.token_strips);
        route = strips + sides * LINED_STRIP + line_at(xpd_min(lane_id(), job.top_k - 1));
        strips += LINED_STRIP * (has_row ? piece * TAKEN_STRIPS : piece - row_pieces(job) + sides);
        at = has_row ? piece * TAKEN_STRIPS * STRIP_BYTES + lane_id() * sizeof(uint4)
                     : (piece - row_pieces(job)) * 32 + lane_id();
#pragma unroll
        for (int s = 0; s < TAKEN_STRIPS; s++)
            has[s] =
                has_row ? at + s * STRIP_BYTES < job.row_bytes : !s && at < job.lines.side_words;
    }

    __device__ __forceinline__ void load()
    {
        line = load_line(route);
#pragma unroll
        for (int s = 0; s < TAKEN_STRIPS; s++)
            if (has[s])
                lined[s].load(strips + s * LINED_STRIP);
    }

    /* The token's choices that are on this rank. */
    __device__ __forceinline__ uint32_t mask(const xpd_view_t &view, const xpd_job_t &job) const
    {
        return __ballot_sync(ALL_LANES, LinedRoute(line).rank() == view.rank) &
               xpd_top_k_mask(&job);
    }

    __device__ __forceinline__ bool is_missing(uint32_t mask, uint32_t tag) const
    {
        bool differs = false;
#pragma unroll
        for (int s = 0; s < TAKEN_STRIPS; s++)
            differs |= has[s] & ((lined[s].half.y != tag) | (has_row & (lined[s].line.w != tag)));
        return __any_sync(ALL_LANES, (line.w != tag) | (mask && differs));
    }

    /* `place(head, choice)` gives an Arrival. Only cold code takes ANY alignment. */
    template <bool ANY, class Place>
    __device__ __forceinline__ void take(const xpd_view_t &view, const xpd_job_t &job, Turn &turn,
                                         Place place)
    {
        uint32_t tag = xpd_line_tag(turn.epoch), here;
        auto sources = [&] { return (uint32_t)is_missing(here = mask(view, job), tag) << source; };
        if (!await_lines<true>(view, turn, sources, [&] { load(); }) || !here)
            return;
        LinedRoute mine(line);
        Arrival arrival =
            place(xpd_received_t{here, token, source, mine.rows(lowest_lane(here))}, mine.choice());
        if (piece + 1 == per_token(job))
            return describe_token(job, arrival);
        if (!has_row)
            return put_side_word(job, arrival, at, lined[0].half.x);
        char *rows = (char *)job.at[XPD_ARG_OUT_ROWS] + at;
        uint4 vectors[TAKEN_STRIPS];
#pragma unroll
        for (int s = 0; s < TAKEN_STRIPS; s++)
            vectors[s] = lined[s].vector();
        for_targets(arrival, arrival.row, [&](uint64_t row) {
#pragma unroll
            for (int s = 0; s < TAKEN_STRIPS; s++)
                if (has[s])
                    store_any<ANY>(rows + row * job.row_bytes + s * STRIP_BYTES, vectors[s]);
        });
    }

    /* Calls work() with each target's `value`. The next is fetched meanwhile. */
    template <class Word, class Work>
    XPD_INLINE void for_targets(const Arrival &arrival, Word value, Work work)
    {
        Word next = __shfl_sync(ALL_LANES, value, lowest_lane(arrival.targets));
#pragma unroll 1
        for (uint32_t left = arrival.targets; left;) {
            Word current = next;
            left &= left - 1;
            next = __shfl_sync(ALL_LANES, value, lowest_lane(left));
            work(current);
        }
    }

    XPD_INLINE void put_side_word(const xpd_job_t &job, const Arrival &arrival, uint32_t w,
                                  uint32_t word)
    {
        uint64_t step = (uint64_t)w * job.scale_step, byte = (w - job.scale_words) * 4;
        for_targets(arrival, (uint64_t)xpd_output_scales(&job, arrival.row, arrival.expert),
                    [&](uint64_t scales) {
                        if (w < job.scale_words)
                            __stcg((uint32_t *)scales + step, word);
                    });
        if (job.extra_bytes)
            for_targets(arrival, arrival.row, [&](uint64_t row) {
                if (w >= job.scale_words && byte < job.extra_bytes)
                    store_bytes((char *)job.at[XPD_ARG_OUT_EXTRA] + row * job.extra_bytes + byte,
                                {word, 0, 0, 0}, xpd_min(job.extra_bytes - byte, 4));
            });
    }
};

XPD_INLINE uint32_t count_taken(const xpd_view_t &view, const xpd_job_t &job, const Turn &turn)
{
    return turn.lines.most_tokens * view.shape.ranks * Taking::per_token(job);
}

/* Waits for a count that has been asked for as `half`. */
XPD_INLINE uint32_t await_count(const xpd_view_t &view, Turn &turn, uint32_t source, const char *at,
                                uint2 half)
{
    uint32_t tag = xpd_line_tag(turn.epoch);
    return await_lines(
               view, turn, [&] { return (uint32_t)(half.y != tag) << source; },
               [&] { half = load_half(at); })
               ? half.x
               : 0;
}

/* All threads. Puts the counts that come as lines where a source of chunks would have. */
XPD_COLD void land_counts(const xpd_view_t &view, const xpd_job_t &job, Turn &turn)
{
    uint32_t experts = xpd_local_experts(&view, &job);
    for_threads(view.shape.ranks * experts, [&](uint32_t i) {
        uint32_t source = small_div(i, experts), expert = i - source * experts;
        if (turn.lines.sources >> source & 1)
            xpd_counts(xpd_inbox_from(&view, turn.slot, source))[expert] = await_count(
                view, turn, source, region_from(view, turn, source) + half_at(expert), {});
    });
    __syncthreads();
}

/* All threads. One part of the lines that have come beside chunks. */
XPD_COLD void take_lines(const xpd_view_t &view, const xpd_job_t &job, Turn &turn,
                         const Arrivals &arrivals, Part part)
{
    deal(count_taken(view, job, turn), part.number, part.count, [&](uint32_t i) {
        Taking taking(view, job, turn, i);
        if (taking.token < turn.lines.intakes[taking.source].dispatched)
            taking.take<true>(view, job, turn, [&](const xpd_received_t &head, const auto &mine) {
                return place_token(view, job, turn, arrivals, head, head.rows.folded, mine);
            });
    });
}
