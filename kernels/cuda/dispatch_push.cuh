/* A dispatch's publish as lines. A warp pushes a strip, and the leader has a thread for each
 * choice. */
#pragma once

#include "kernels/cuda/lined_call.cuh"
#include "kernels/cuda/quantise.cuh"
#include "kernels/cuda/route.cuh"

/* In shared memory. A choice's numbers are the bits that are set before its own. */
struct Chosen {
    uint32_t homes[XPD_MAX_LINED_EXPERTS];
    uint64_t by_expert[XPD_MAX_LINED_EXPERTS], by_rank[XPD_MAX_LINED_RANKS]; /* Tokens. */
    uint32_t choices[WARPS][XPD_MAX_LINED_RANKS];
    uint16_t experts[XPD_CUDA_THREADS];
};

/* The warps from 2 on. */
XPD_INLINE void preload_chosen(const xpd_view_t &view, const xpd_job_t &job, Chosen &chosen)
{
#pragma unroll 1
    for (uint32_t e = threadIdx.x - 64; e < job.experts; e += XPD_CUDA_THREADS - 64) {
        chosen.by_expert[e] = 0;
        chosen.homes[e] = home_word(view, job, e);
    }
}

/* A choice's expert, or a number past them all. */
XPD_INLINE int64_t chosen_expert(const xpd_job_t &job, uint32_t choice)
{
    return job.flags & XPD_JOB_REPEAT ? __ldcg(&xpd_sent(&job, 0)[choice].expert)
                                      : xpd_job_id(&job, choice);
}

XPD_INLINE Choice load_choice(const xpd_job_t &job)
{
    if (threadIdx.x >= job.tokens * job.top_k)
        return {-1, 1};
    const float *weights = (const float *)job.at[XPD_ARG_WEIGHTS];
    const float *weight = job.flags & XPD_JOB_REPEAT ? &xpd_sent(&job, 0)[threadIdx.x].weight
                          : weights                  ? weights + threadIdx.x
                                                     : nullptr;
    return {chosen_expert(job, threadIdx.x), weight ? __ldcg(weight) : 1};
}

/* Of the first `end` choices. Only for a token that has an expert twice, which bits cannot count.
 */
XPD_COLD uint32_t count_same(const Chosen &chosen, uint32_t expert, uint32_t end)
{
    uint32_t count = 0;
#pragma unroll 1
    for (uint32_t i = 0; i < end; i++)
        count += chosen.experts[i] == expert;
    return count;
}

/* Likewise, those for a rank. */
XPD_INLINE uint32_t choices_for(const Chosen &chosen, uint32_t rank, uint32_t end)
{
    uint32_t count = 0;
#pragma unroll 1
    for (uint32_t first = 0; first < end; first += 32)
        count += __popc(chosen.choices[first / 32][rank] << (32 - xpd_min(end - first, 32)));
    return count;
}

XPD_INLINE bool set_bit(uint64_t &bits, uint32_t bit)
{
    return atomicOr((uint32_t *)&bits + bit / 32, 1U << bit % 32) >> bit % 32 & 1;
}

/* All threads of the leader. Routes, counts and headers each have their own warps, if there are
 * few. */
XPD_INLINE void route_lines(const xpd_view_t &view, const xpd_job_t &job, const Turn &turn,
                            Chosen &chosen, const Choice &choice)
{
    uint32_t ranks = view.shape.ranks, choices = job.tokens * job.top_k;
    uint32_t token = small_div(threadIdx.x, job.top_k), k = threadIdx.x - token * job.top_k;
    uint32_t tag = xpd_line_tag(turn.epoch);
    char *first = region_to(view, turn, 0);
    bool valid = (uint64_t)choice.id < job.experts, twice = false;
    uint32_t expert = valid ? choice.id : 0, home = chosen.homes[expert];
    uint32_t rank = xpd_min(home & 0xffff, ranks - 1);
    chosen.experts[threadIdx.x] = valid ? expert : UINT16_MAX;
    if (valid) {
        twice = set_bit(chosen.by_expert[expert], token);
        set_bit(chosen.by_rank[rank], token);
        atomicOr(&chosen.choices[warp_id()][rank], 1U << lane_id());
    }
    twice = __syncthreads_or(twice);

    if (warp_id() == WARPS - 1 && lane_id() < ranks)
        push_header(view, turn, lane_id(), job.signature,
                    {{origin_of(job, turn), (uint32_t)__popcll(chosen.by_rank[lane_id()]), 0},
                     {0, job.tokens, choices_for(chosen, lane_id(), choices)}});
#pragma unroll 1
    for (uint32_t e = XPD_CUDA_THREADS - 33 - threadIdx.x; e < job.experts;
         e += XPD_CUDA_THREADS - 32) {
        uint32_t count = twice ? count_same(chosen, e, choices) : __popcll(chosen.by_expert[e]);
        uint32_t its = chosen.homes[e];
        if ((its & 0xffff) < ranks && (its >> 16) * sizeof count < view.counts_bytes)
            store_half(first + (its & 0xffff) * view.board_stride + half_at(its >> 16),
                       {count, tag});
    }
    uint32_t share = threadIdx.x - XPD_CUDA_THREADS / 2;
    if (share < xpd_count_shares(&view)) {
        uint32_t reader = small_div(share, ranks), to = share - reader * ranks;
        store_half(first + reader * view.board_stride + LinedHeader::share_at(to),
                   {(uint32_t)__popcll(chosen.by_rank[to]), tag});
    }
    if (share == 0 && xpd_job_makes_handle(&job))
        xpd_handle_head(&job)->origin = turn.epoch;
    if (threadIdx.x >= choices)
        return;
    uint64_t earlier = (1ULL << token) - 1;
    uint32_t number = twice ? count_same(chosen, expert, threadIdx.x)
                            : __popcll(chosen.by_expert[expert] & earlier);
    uint32_t folded = __popcll(chosen.by_rank[rank] & earlier);
    uint32_t unfolded = choices_for(chosen, rank, threadIdx.x);
    LinedRoute route(valid ? rank : LinedRoute::NOWHERE, {home >> 16, number, choice.weight},
                     folded, unfolded, tag);
    char *to =
        first + line_at(k) + strip_at(view, token * job.lines.token_strips + job.lines.row_strips);
#pragma unroll 1
    for (uint32_t reader = 0; reader < ranks; reader++, to += view.board_stride)
        store_line(to, route.line);
    int32_t kept = valid ? expert : choice.id == -1 ? -1 : XPD_BAD_EXPERT;
    store_record(xpd_sent(&job, 0) + threadIdx.x,
                 {(int16_t)kept, (uint16_t)rank, choice.weight, {folded, 0, unfolded}});
    if (kept == XPD_BAD_EXPERT && xpd_job_makes_handle(&job))
        report_skipped(view, turn.epoch, XPD_FAULT_BAD_ID, token, k, choice.id, job.experts);
}

/* Where a token's strips go: at `first`, and from there on, on each rank's board. */
struct Targets {
    char *first;
    uint64_t stride;
    uint32_t ranks, tag;

    template <class Store>
    __device__ __forceinline__ void each(Store store) const
    {
#pragma unroll 1
        for (uint32_t left = ranks; left; left &= left - 1)
            store(first + lowest_lane(left) * stride);
    }
};

XPD_INLINE uint32_t given_scale(const xpd_job_t &job, uint64_t token, uint64_t word)
{
    return __ldcg((const uint32_t *)job.at[XPD_ARG_SCALES] + token * job.scale_token_stride +
                  word * job.scale_word_stride);
}

/* One warp. A token's side words from the `first` on. */
XPD_COLD void push_side_data(const xpd_job_t &job, uint32_t token, uint32_t first, Targets targets)
{
    const char *extra = (const char *)job.at[XPD_ARG_EXTRA] + (uint64_t)token * job.extra_bytes;
    for_lanes(job.lines.side_words - first, [&](uint32_t i) {
        uint32_t w = first + i, at = (w - job.scale_words) * 4;
        uint32_t word = w < job.scale_words ? given_scale(job, token, w) : 0;
#pragma unroll
        for (uint32_t byte = 0; byte < 4; byte++)
            if (w >= job.scale_words && at + byte < job.extra_bytes)
                word |= (uint32_t)(uint8_t)__ldcg(extra + at + byte) << 8 * byte;
        targets.each([&](char *to) {
            store_half(to + job.lines.row_strips * LINED_STRIP + half_at(w), {word, targets.tag});
        });
    });
}

/* A warp's strip of a token's input, with its scale words. FP4 fills half a strip of lines. */
struct Pushing {
    uint32_t token, strip, word; /* The lane's scale word, or XPD_NONE. */
    const char *from;            /* NULL past the row's end, where the lane sends zeros. */
    uint32_t offset;             /* Of the token's strips. */
    int64_t expert;
    uint4 vectors[4];
    uint32_t scale;
    float largest = UNKNOWN; /* In the row. */

    /* The base 2 logarithm of the input's strips for each of lines. */
    XPD_INLINE uint32_t halving(const xpd_job_t &job)
    {
        return job.traits / XPD_IS_FP4 % 2;
    }

    XPD_INLINE uint32_t per_token(const xpd_job_t &job)
    {
        return job.lines.row_strips << halving(job);
    }

    /* Whether each block takes whole rows, so that its warps can share a row's one scale. */
    XPD_INLINE bool shares_rows(const xpd_job_t &job)
    {
        return (job.traits & XPD_IS_PER_TOKEN) && job.lines.row_strips >= JOBS_TOGETHER &&
               job.lines.row_strips <= WARPS;
    }

    /* Of the input, for each lane. */
    XPD_INLINE uint32_t vectors_read(const xpd_job_t &job)
    {
        return job.traits & XPD_IS_QUANTISED ? xpd_dtype_bytes(job.dtype) : 1;
    }

    __device__ __forceinline__ Pushing(const xpd_job_t &job, uint32_t i) : vectors{}, scale(0)
    {
        token = small_div(i, per_token(job));
        strip = i - token * per_token(job);
        uint32_t at = strip * STRIP_BYTES + lane_id() * sizeof(uint4),
                 width = job.row_bytes << halving(job);
        word = word_at(at, job.traits);
        word = word < job.scale_words ? word : XPD_NONE;
        from = (const char *)job.at[XPD_ARG_ROWS] + (token * width + at) * vectors_read(job);
        from = at < width ? from : nullptr;
        offset = token * job.lines.token_strips * LINED_STRIP;
        settle(offset);
        settle(from);
        settle(word);
    }

    __device__ __forceinline__ void load(const xpd_job_t &job)
    {
#pragma unroll
        for (int v = 0; v < 4; v++)
            if (from && v < vectors_read(job))
                vectors[v] = load_vector<From::CALLER>(from + v * sizeof(uint4));
        expert = chosen_expert(job, token * job.top_k + xpd_min(lane_id(), job.top_k - 1));
        if (job.at[XPD_ARG_SCALES] && word != XPD_NONE)
            scale = given_scale(job, token, word);
    }

    __device__ __forceinline__ float largest_in_strip(const xpd_job_t &job) const
    {
        float values[LANE_CHANNELS];
        with_type<AnyType>(job.dtype, [&](auto type) { widen_to<decltype(type)>(values); });
        return largest_in_warp(largest_in_block(values, 1, 0));
    }

    template <class Type>
    __device__ __forceinline__ void widen_to(float (&values)[LANE_CHANNELS]) const
    {
#pragma unroll
        for (int v = 0; v < LANE_CHANNELS / PER_VECTOR<Type>; v++)
            widen<Type>(vectors[v], values + v * PER_VECTOR<Type>);
    }

    template <bool ANY>
    __device__ __forceinline__ void quantise(const xpd_job_t &job)
    {
        float values[LANE_CHANNELS];
        Coding coding = {job.traits & XPD_USUAL_TRAITS, 0, 0};
        with_type<AnyType>(job.dtype, [&](auto type) {
            using Type = decltype(type);
            if (ANY) /* Strides of 0 have made the first lane's word the global scale. */
                coding =
                    any_coding<Type>(job, unquantised_row(job, token),
                                     __uint_as_float(__shfl_sync(ALL_LANES, scale, 0)), largest);
            widen_to<Type>(values);
        });
        Quantised made = quantise_lane(values, from, coding);
        scale = made.word;
        vectors[0] = made.vector;
        if (!(coding.traits & XPD_IS_FP4))
            return;
        uint32_t even = lane_id() & ~1U; /* Both lanes of a pair send its vector. */
        vectors[0] = {__shfl_sync(ALL_LANES, made.vector.x, even),
                      __shfl_sync(ALL_LANES, made.vector.y, even),
                      __shfl_sync(ALL_LANES, made.vector.x, even + 1),
                      __shfl_sync(ALL_LANES, made.vector.y, even + 1)};
    }

    __device__ __forceinline__ void push(const xpd_view_t &view, const xpd_job_t &job,
                                         const Turn &turn, const Chosen &chosen)
    {
        uint32_t bit = (uint64_t)expert < job.experts ? 1U << chosen.homes[expert] % 32 : 0;
        Targets targets = {region_to(view, turn, 0) + strip_at(view, 0) + offset, view.board_stride,
                           __reduce_or_sync(ALL_LANES, bit) & all_ranks(view),
                           xpd_line_tag(turn.epoch)};
        bool quantises = job.traits & XPD_IS_QUANTISED;
        if (quantises && __builtin_expect(job.traits & ~XPD_USUAL_TRAITS, 0))
            quantise<true>(job);
        else if (quantises)
            quantise<false>(job);
        uint32_t place = (strip * 32 + lane_id()) >> halving(job);
        targets.each([&](char *to) {
            push_vector(to + place / 32 * LINED_STRIP, vectors[0], targets.tag, place % 32);
            if (word != XPD_NONE)
                store_half(to + job.lines.row_strips * LINED_STRIP + half_at(word),
                           {scale, targets.tag});
        });
        uint32_t taken =
            quantises ? job.scale_words : xpd_min(job.scale_words, 4 * job.lines.row_strips);
        if (strip == 0 && taken < job.lines.side_words)
            push_side_data(job, token, taken, targets);
    }
};

/* All threads. A warp's first loads go out before the block knows its epoch. */
XPD_INLINE void push_dispatch(const xpd_view_t &view, const xpd_job_t &job, Turn &turn,
                              Chosen &chosen, bool held)
{
    chosen.choices[warp_id()][lane_id()] = 0;
    if (warp_id() == 1)
        chosen.by_rank[lane_id()] = 0;
    if (warp_id() >= 2)
        preload_chosen(view, job, chosen);
    uint32_t jobs = job.tokens * Pushing::per_token(job);
    bool entered = false, does_all = false, shares = Pushing::shares_rows(job);
    uint32_t i = first_job(warp_from_top()), each = shares ? job.lines.row_strips : WARPS;
    if (shares && worker() < workers())
        i = warp_from_top() < each ? worker() * each + warp_from_top() : jobs;
#pragma unroll 1
    for (;;) {
        Pushing pushing(job, i);
        __syncwarp();
        if (!entered)
            await_last_kernel();
        if (i < jobs)
            pushing.load(job);
        if (!entered) {
            Choice choice = load_choice(job);
            if (__builtin_expect(shares, 0))
                turn.largest[warp_id()] = pushing.largest_in_strip(job);
            bool live = enter_publish(view, job, turn, held);
            if (__builtin_expect(shares, 0))
                pushing.largest = largest_of_warps(turn, 0, WARPS);
            if (live && leads(turn))
                route_lines(view, job, turn, chosen, choice);
            begin_pushing(view, job, turn);
            if (!live)
                return;
            entered = true;
        }
        if (i < jobs)
            pushing.push(view, job, turn, chosen);
        i += does_all ? WARPS : workers() * each;
        if (i < jobs)
            continue;
        if (!(does_all = end_pushing(view, job, turn, jobs, does_all)))
            return;
        i = warp_id();
    }
}
