/*
 * Routers number a dispatch's choices, and push routes and counts to the readers' boards. They are
 * the first parts of the publish: one block, or several for more than a few tokens.
 *
 * Each warp takes a run of tokens, a lane for each choice, and keeps its own tallies. A first
 * pass counts; the tallies are summed over warps and routers; a second pass gives the numbers.
 */
#pragma once

#include "kernels/cuda/protocol.cuh"

/* The router's table holds each expert's home, then each warp's tallies. */
constexpr uint32_t ROUTER_WORDS = 11264;
static_assert(ROUTER_WORDS >= 2 * XPD_MAX_EXPERTS + 3 * XPD_MAX_RANKS, "one warp must fit");

XPD_INLINE uint32_t first_tally(const xpd_job_t &job)
{
    return (job.experts + 3) & ~3U;
}

/* The threads from `first` on. */
XPD_INLINE void clear_tallies(const xpd_job_t &job, uint32_t *table, uint32_t first)
{
#pragma unroll 1
    for (uint32_t i = first_tally(job) / 4 + threadIdx.x - first; i < ROUTER_WORDS / 4;
         i += XPD_CUDA_THREADS - first)
        ((uint4 *)table)[i] = {};
}

XPD_COLD uint32_t home_in_runs(uint32_t experts, uint32_t ranks, uint32_t expert)
{
    xpd_home_t home = xpd_home_in_runs(experts, ranks, expert);
    return home.rank | (uint32_t)home.local << 16;
}

/* An xpd_home_t. The tables are written before any launch, so __ldg() is safe. */
XPD_INLINE uint32_t home_word(const xpd_view_t &view, const xpd_job_t &job, uint32_t expert)
{
    return job.experts == view.shape.experts
               ? __ldg((const uint32_t *)xpd_tables(&view)->homes + expert)
               : home_in_runs(job.experts, view.shape.ranks, expert);
}

/* Every block does this while it learns its part, so that the router need not wait for it. */
XPD_INLINE void preload_router(const xpd_view_t &view, const xpd_job_t &job, uint32_t *table)
{
    clear_tallies(job, table, 64);
#pragma unroll 1
    for (uint32_t e = threadIdx.x - 64; e < job.experts; e += XPD_CUDA_THREADS - 64)
        table[e] = home_word(view, job, e);
}

XPD_INLINE uint32_t node_column(const xpd_view_t &view, const xpd_job_t &job)
{
    return job.experts + 2 * view.shape.ranks;
}

XPD_INLINE uint32_t tally_width(const xpd_view_t &view, const xpd_job_t &job)
{
    return node_column(view, job) + view.nodes;
}

struct Choice {
    int64_t id; /* -1 past the last token. */
    float weight;
};

/* The lanes of one step whose choices have the same rank as this one's, or the same node. */
struct Kin {
    uint32_t same;
    uint32_t leaders; /* Of those, each token's first. */
};

/* A choice beside the others of its step. */
struct Compared {
    Choice choice;
    bool valid;
    uint32_t expert;
    xpd_home_t home;
    xpd_location_t reader;
    uint32_t same_expert;
    Kin rank, node;
};

/* A choice's place among this rank's: for its expert, in either answer, and in a node's parcel. */
struct Numbers {
    uint32_t number, folded_row, unfolded_row, node_row;
};

struct Router {
    const xpd_view_t &view;
    const xpd_job_t &job;
    const Turn &turn;
    const uint32_t *homes;
    uint32_t tokens_per_step;
    uint32_t k, step_token; /* This lane's choice, and its token within a step. */

    __device__ bool has(uint32_t first_token) const
    {
        return step_token < tokens_per_step && first_token + step_token < job.tokens;
    }

    __device__ Choice load(uint32_t first_token) const
    {
        if (!has(first_token))
            return {-1, 1};
        uint32_t token = first_token + step_token, index = token * job.top_k + k;
        if (job.flags & XPD_JOB_REPEAT) {
            xpd_sent_t sent = load_record(xpd_sent(&job, token) + k);
            return {sent.expert, sent.weight};
        }
        const float *weights = (const float *)job.at[XPD_ARG_WEIGHTS];
        float weight = weights ? weights[index] : 1;
        int64_t id = xpd_job_id(&job, index);
        if (job.at[XPD_ARG_IN_RANK] && (uint64_t)id < job.experts &&
            xpd_job_bars(&job, view.shape.ranks, token, home_of(id).rank))
            id = -1;
        return {id, weight};
    }

    __device__ xpd_home_t home_of(uint32_t expert) const
    {
        uint32_t word = homes[expert];
        return {(uint16_t)xpd_min(word & 0xffff, view.shape.ranks - 1), (uint16_t)(word >> 16)};
    }

    __device__ Kin kin_of(uint32_t key, uint32_t limit, bool valid) const
    {
        uint32_t same = lanes_with(key, limit, __ballot_sync(ALL_LANES, valid));
        bool leads = valid && !(same >> (lane_id() - k) & lanes_below(k));
        return {same, __ballot_sync(ALL_LANES, leads) & same};
    }

    __device__ Compared compare(const Choice &choice) const
    {
        Compared it = {choice, (uint64_t)choice.id < job.experts};
        it.expert = it.valid ? choice.id : 0;
        it.home = home_of(it.expert);
        it.reader = xpd_location(&view, it.home.rank);
        it.rank = kin_of(it.home.rank, view.shape.ranks, it.valid);
        it.same_expert = lanes_with(it.expert, job.experts, it.rank.same);
        if (xpd_spans_nodes(&view))
            it.node = kin_of(it.reader.node, view.nodes, it.valid);
        return it;
    }

    /* `tally` is rows by expert, then tokens by rank, then choices by rank, then tokens by node. */
    __device__ Numbers count(const Compared &it, uint32_t *tally) const
    {
        uint32_t *rows = tally + it.expert, *tokens = tally + job.experts + it.home.rank;
        uint32_t *choices = tokens + view.shape.ranks;
        uint32_t *node_rows = tally + node_column(view, job) + it.reader.node;
        Numbers before = {*rows, *tokens, *choices, xpd_spans_nodes(&view) ? *node_rows : 0};
        __syncwarp();
        if (it.valid) { /* Kin store the same value. */
            *rows = before.number + __popc(it.same_expert);
            *tokens = before.folded_row + __popc(it.rank.leaders);
            *choices = before.unfolded_row + __popc(it.rank.same);
            if (xpd_spans_nodes(&view))
                *node_rows = before.node_row + __popc(it.node.leaders);
        }
        __syncwarp();
        uint32_t below = lanes_below(lane_id()), earlier_tokens = lanes_below(lane_id() - k);
        return {before.number + __popc(it.same_expert & below),
                before.folded_row + __popc(it.rank.leaders & earlier_tokens),
                before.unfolded_row + __popc(it.rank.same & below),
                before.node_row + __popc(it.node.leaders & earlier_tokens)};
    }

    __device__ void push(const Compared &it, const Numbers &at, uint32_t token) const
    {
        int32_t none = it.choice.id == -1 ? -1 : XPD_BAD_EXPERT;
        xpd_rows_t rows = {at.folded_row, at.node_row, at.unfolded_row};
        store_record(xpd_sent(&job, token) + k, {(int16_t)(it.valid ? (int32_t)it.expert : none),
                                                 it.home.rank, it.choice.weight, rows});
        if (!it.valid) {
            if (none == XPD_BAD_EXPERT && xpd_job_makes_handle(&job))
                report_skipped(view, turn.epoch, XPD_FAULT_BAD_ID, token, k, it.choice.id,
                               job.experts);
        } else if (xpd_later_chunks(&view.shape, &job, job.tokens)) {
            xpd_numbers(&job, token)[k] = at.number;
        } else {
            xpd_push_route(&view, &job, turn.slot, it.reader.vrank, token, k,
                           it.rank.same >> (lane_id() - k) & xpd_top_k_mask(&job), rows,
                           {it.home.local, at.number, it.choice.weight});
        }
    }

    /* With `known`, the run is one step, and `it` is left from the first pass. */
    __device__ void pass(Compared &it, bool known, uint32_t token, uint32_t end, uint32_t *tally,
                         bool pushes) const
    {
#pragma unroll 1
        for (; token < end; token += tokens_per_step) {
            if (!known)
                it = compare(load(token));
            Numbers numbers = count(it, tally);
            if (pushes && has(token))
                push(it, numbers, token + step_token);
        }
    }
};

/* Past this many warps, a router is slower than two that pass their totals on. */
constexpr uint32_t ROUTER_WARPS = 8;

/* One thread. */
XPD_INLINE void prepare_route(const xpd_view_t &view, const xpd_job_t &job, Turn &turn)
{
    uint32_t per_step = small_div(32, job.top_k);
    uint32_t steps = max(1U, small_ceil_div(job.tokens, per_step));
    uint32_t routers =
        xpd_min(xpd_ceil_div(steps, ROUTER_WARPS), xpd_min(gridDim.x, XPD_MAX_ROUTERS));
    uint32_t share = small_ceil_div(steps, routers);
    uint32_t room = small_div(ROUTER_WORDS - first_tally(job), tally_width(view, job));
    uint32_t warps = xpd_min(xpd_min(share, WARPS), room);
    turn.routing = {routers, warps, per_step, small_ceil_div(share, warps) * per_step};
}

/* A router's total comes with its epoch in one word, and a relaxed access of that is atomic. */
constexpr uint32_t TOTAL_BITS = 24;
static_assert(XPD_MAX_CALL_TOKENS * XPD_MAX_TOP_K < 1 << TOTAL_BITS, "every choice must fit");

/* Lower routers were claimed first, so they are resident, and this wait needs no other block. */
XPD_INLINE uint32_t sum_lower_routers(const xpd_view_t &view, const Turn &turn, uint32_t column)
{
#pragma unroll 1
    for (uint32_t polls = 1;; polls++) {
        uint64_t stale = 0, sum = 0;
#pragma unroll 4
        for (uint32_t router = 0; router < turn.part; router++) {
            uint64_t word = load_relaxed(&state_of(view)->router_totals[router][column]);
            word ^= turn.epoch << TOTAL_BITS;
            stale |= word;
            sum += word;
        }
        if (!(stale >> TOTAL_BITS) ||
            (polls % POLLS_PER_LOOK == 0 && must_abort(view, turn.epoch, polls)))
            return sum;
    }
}

/* Turns each warp's count into the sum of those of lower warps and routers. */
XPD_INLINE void sum_column(const xpd_view_t &view, const xpd_job_t &job, const Turn &turn,
                           uint32_t *tallies, uint32_t column)
{
    uint32_t warps = turn.routing.warps, width = tally_width(view, job), sum = 0;
    if (turn.part + 1 < turn.routing.routers) {
#pragma unroll 4
        for (uint32_t w = 0; w < warps; w++)
            sum += tallies[w * width + column];
        store_relaxed(&state_of(view)->router_totals[turn.part][column],
                      turn.epoch << TOTAL_BITS | sum);
    }
    sum = turn.part ? sum_lower_routers(view, turn, column) : 0;
#pragma unroll 1
    for (uint32_t first = 0; first < warps; first += 4) {
        uint32_t *at = tallies + first * width + column, counts[4];
#pragma unroll
        for (uint32_t w = 0; w < 4; w++) /* No store may come between these. */
            counts[w] = first + w < warps ? at[w * width] : 0;
#pragma unroll
        for (uint32_t w = 0; w < 4; sum += counts[w++])
            if (first + w < warps)
                at[w * width] = sum;
    }
}

XPD_INLINE void route(const xpd_view_t &view, const xpd_job_t &job, const Turn &turn,
                      uint32_t *table)
{
    uint32_t experts = job.experts, ranks = view.shape.ranks, top_k = job.top_k;
    uint32_t width = tally_width(view, job), warps = turn.routing.warps;
    uint32_t routers = turn.routing.routers;
    uint32_t *tallies = table + first_tally(job), *tally = tallies + warp_id() * width;
    Router router = {view, job, turn, table, turn.routing.tokens_per_step};
    uint32_t begin = 0, end = 0;
    if (warp_id() < warps) {
        router.step_token = small_div(lane_id(), top_k);
        router.k = lane_id() - router.step_token * top_k;
        begin = (turn.part * warps + warp_id()) * turn.routing.run;
        end = xpd_min(begin + turn.routing.run, job.tokens);
    }
    Compared compared = {};
#pragma unroll 1
    for (bool pushes = warps * routers == 1, known = false;; pushes = true) {
        router.pass(compared, known, begin, end, tally, pushes);
        __syncthreads();
        if (pushes)
            break;
        known = turn.routing.run == router.tokens_per_step;
        for_threads(width, [&](uint32_t column) { sum_column(view, job, turn, tallies, column); });
        __syncthreads();
    }
    if (turn.part + 1 < routers) {
        clear_tallies(job, table, 0); /* The block may claim another router's part. */
        return;
    }

    const uint32_t *totals = tallies + (warps - 1) * width;
    for_threads(experts + ranks, [&](uint32_t i) {
        if (i >= experts) {
            uint32_t node = xpd_location(&view, i - experts).node;
            xpd_head_dispatch(&view, &job, turn.slot, origin_of(job, turn), i - experts, totals[i],
                              totals[i + ranks], totals[node_column(view, job) + node]);
            if (xpd_pushes_rows(&view, &job))
                xpd_offer_outlet(&view, &job, turn.epoch, turn.slot, i - experts);
            return;
        }
        xpd_home_t home = router.home_of(i);
        if (home.local * sizeof(uint32_t) < view.counts_bytes)
            xpd_counts(xpd_inbox_to(&view, turn.slot, xpd_vrank(&view, home.rank)))[home.local] =
                totals[i];
    });
    uint32_t share = XPD_CUDA_THREADS - 33 - threadIdx.x; /* For warps that have been idle. */
    if (share < xpd_count_shares(&view)) {
        uint32_t vrank = small_div(share, ranks), rank = share - vrank * ranks;
        xpd_inbox_to(&view, turn.slot, vrank)->header.shares[rank] = totals[experts + rank];
    }
    for_threads(xpd_folds_nodes(&view.shape) ? view.nodes - 1 : 0,
                [&](uint32_t other) { xpd_name_relay(&view, &job, turn.slot, 1 + other); });
    if (threadIdx.x == XPD_CUDA_THREADS - 1 && xpd_job_makes_handle(&job))
        xpd_handle_head(&job)->origin = turn.epoch;
}
