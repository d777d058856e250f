/*
 * Routers number a dispatch's choices, and push routes and counts to the readers' boards. They are
 * the first parts of the publish: one block, or several for a large batch.
 *
 * Each warp takes a run of tokens, a lane for each choice, and keeps its own tallies. A first
 * pass counts; the tallies are summed over warps and routers; a second pass gives the numbers.
 */
#pragma once

#include "kernels/arrays.h"
#include "kernels/cuda/protocol.cuh"

/* The router's table holds each expert's home, then each warp's tallies. */
constexpr uint32_t ROUTER_WORDS = 11264;
static_assert(ROUTER_WORDS >= 2 * XPD_MAX_EXPERTS + 3 * XPD_MAX_RANKS, "one warp must fit");

/* Every block does this while it learns its part, so that the router need not wait for it. */
XPD_INLINE void preload_homes(const xpd_view_t &view, uint32_t *table)
{
#pragma unroll 1
    for (uint32_t e = threadIdx.x - 64; e < view.shape.experts; e += XPD_CUDA_THREADS - 64)
        table[e] = __ldg((const uint32_t *)xpd_tables(&view)->homes + e);
}

XPD_INLINE uint32_t node_column(const xpd_view_t &view)
{
    return view.shape.experts + 2 * view.shape.ranks;
}

XPD_INLINE uint32_t tally_width(const xpd_view_t &view)
{
    return node_column(view) + view.nodes;
}

XPD_INLINE uint32_t token_stride(const xpd_view_t &view, const xpd_job_t &job)
{
    return xpd_token_stride(&view.shape, job.format, job.scale_words);
}

/* A token's row in the parcel that this node's readers share. */
XPD_INLINE uint32_t window_row(const xpd_view_t &view, uint32_t token)
{
    return xpd_has_rounds(&view.shape) ? token % xpd_parcel_tokens(&view.shape) : token;
}

struct Choice {
    int64_t id; /* -1 past the last token. */
    float weight;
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
        uint32_t token = first_token + step_token, index = token * view.shape.top_k + k;
        if (job.flags & XPD_JOB_REPEAT) {
            xpd_sent_t sent = load_record(xpd_sent(&view, &job, token) + k);
            return {sent.expert, sent.weight};
        }
        const float *weights = (const float *)job.at[XPD_ARG_WEIGHTS];
        float weight = weights ? weights[index] : 1;
        return {xpd_job_id(&job, index), weight};
    }

    __device__ xpd_home_t home_of(uint32_t expert) const
    {
        uint32_t word = homes[expert];
        return {(uint16_t)xpd_min(word & 0xffff, view.shape.ranks - 1), (uint16_t)(word >> 16)};
    }

    /* Gives the token's row in the node's parcel. */
    __device__ uint32_t count_for_node(uint32_t node, bool valid, uint32_t *tally) const
    {
        uint32_t first_lane = lane_id() - k;
        uint32_t same = lanes_with(node, view.nodes, __ballot_sync(ALL_LANES, valid));
        bool leads = valid && !(same >> first_lane & lanes_below(k));
        uint32_t leaders = __ballot_sync(ALL_LANES, leads) & same;
        uint32_t row = tally[node] + __popc(leaders & lanes_below(first_lane));
        __syncwarp();
        if (valid && !(same & lanes_below(lane_id())))
            tally[node] += __popc(leaders);
        return row;
    }

    /* `tally` is rows by expert, then tokens by rank, then choices by rank, then tokens by node. */
    __device__ void step(const Choice &choice, uint32_t first_token, uint32_t *tally,
                         bool push) const
    {
        bool valid = (uint64_t)choice.id < view.shape.experts;
        uint32_t expert = valid ? choice.id : 0;
        xpd_home_t home = home_of(expert);
        uint32_t rank = home.rank, first_lane = lane_id() - k, below = lanes_below(lane_id());
        uint32_t same_rank = lanes_with(rank, view.shape.ranks, __ballot_sync(ALL_LANES, valid));
        uint32_t mask = same_rank >> first_lane & xpd_top_k_mask(&view);
        bool leads_token = valid && !(mask & lanes_below(k));
        uint32_t token_leaders = __ballot_sync(ALL_LANES, leads_token) & same_rank;

        xpd_whereabouts_t reader = xpd_whereabouts(&view, rank);
        uint32_t node_row = 0;
        if (xpd_spans_nodes(&view))
            node_row = count_for_node(reader.node, valid, tally + node_column(view));

        uint32_t *tokens = tally + view.shape.experts + rank, *choices = tokens + view.shape.ranks;
        uint32_t number = tally[expert];
        uint32_t folded_row = *tokens + __popc(token_leaders & lanes_below(first_lane));
        uint32_t unfolded_row = *choices + __popc(same_rank & below);
        __syncwarp();
        if (valid)
            atomicAdd(tally + expert, 1);
        if (valid && !(same_rank & below)) {
            *tokens += __popc(token_leaders);
            *choices += __popc(same_rank);
        }
        __syncwarp();
        if (!push)
            return;

        if (__any_sync(ALL_LANES, valid && tally[expert] > number + 1))
            number += __popc(lanes_with(expert, view.shape.experts, same_rank) & below);
        if (!has(first_token))
            return;
        uint32_t token = first_token + step_token;
        xpd_sent(&view, &job, token)[k] = {(int16_t)(valid ? (int32_t)expert : -1),
                                           (uint16_t)node_row,
                                           choice.weight,
                                           (uint16_t)rank,
                                           (uint16_t)folded_row,
                                           unfolded_row};
        if (!valid) {
            if (choice.id != -1)
                report_skipped(view, turn.epoch, XPD_FAULT_BAD_ID, token, k, choice.id);
            return;
        }
        uint32_t last = view.shape.max_tokens - 1; /* The ids could change between the passes. */
        auto *route = (uint4 *)xpd_route(&view, xpd_inbox_to(&view, turn.slot, reader.seat),
                                         min(folded_row, last));
        route[1 + k] = {home.local, number, __float_as_uint(choice.weight), 0};
        if (leads_token)
            route[0] = {token, mask, unfolded_row,
                        reader.node ? node_row : window_row(view, token)};
    }

    __device__ void pass(Choice choice, uint32_t token, uint32_t end, uint32_t *tally,
                         bool push) const
    {
#pragma unroll 1
        for (; token < end; token += tokens_per_step) {
            Choice now = choice;
            if (token + tokens_per_step < end)
                choice = load(token + tokens_per_step);
            step(now, token, tally, push);
        }
    }
};

/* One thread. */
XPD_INLINE void prepare_route(const xpd_view_t &view, const xpd_job_t &job, Turn &turn)
{
    uint32_t experts = view.shape.experts, per_step = small_div(32, view.shape.top_k);
    uint32_t steps = max(1U, small_ceil_div(job.tokens, per_step));
    uint32_t room = small_div(ROUTER_WORDS - experts, tally_width(view));
    uint32_t warps = xpd_min(xpd_min(steps, WARPS), room);
    uint32_t run = small_ceil_div(steps, warps), routers = 1;
    if (run > 2) {
        routers = xpd_min(run / 2, xpd_min(gridDim.x, XPD_MAX_ROUTERS));
        run = small_ceil_div(run, routers);
    }
    turn.routing = {routers, warps, per_step, run * per_step};
}

/* Turns each warp's counts into the sum of the lower warps', and gives the block's totals. */
template <class Take>
XPD_INLINE void sum_warps(uint32_t *tallies, uint32_t warps, uint32_t width, Take take_total)
{
    for_threads(width, [&](uint32_t column) {
        uint32_t sum = 0;
#pragma unroll 4
        for (uint32_t w = 0; w < warps; w++) {
            uint32_t count = tallies[w * width + column];
            tallies[w * width + column] = sum;
            sum += count;
        }
        take_total(column, sum);
    });
    __syncthreads();
}

/* Lower routers were claimed first, so they are resident, and this wait needs no other block. */
XPD_COLD void add_lower_routers(const xpd_view_t &view, const Turn &turn, uint32_t *tallies,
                                uint32_t width)
{
    xpd_state_t *state = state_of(view);
    if (threadIdx.x == 0) {
        fence_gpu(); /* Pairs with the await() below, publishing the block's totals. */
        store_relaxed(&state->routers[turn.part].epoch, turn.epoch);
    }
    __syncwarp();
    if (threadIdx.x < turn.part)
        await(view, turn.epoch, &state->routers[threadIdx.x].epoch, turn.epoch, XPD_NONE);
    __syncthreads();
    for_threads(width, [&](uint32_t column) {
        uint32_t sum = 0;
#pragma unroll 4
        for (uint32_t router = 0; router < turn.part; router++)
            sum += __ldcg(&state->routers[router].totals[column]);
#pragma unroll 4
        for (uint32_t w = 0; w < turn.routing.warps; w++)
            tallies[w * width + column] += sum;
    });
    __syncthreads();
}

XPD_INLINE void route(const xpd_view_t &view, const xpd_job_t &job, const Turn &turn,
                      uint32_t *table)
{
    uint32_t experts = view.shape.experts, ranks = view.shape.ranks, top_k = view.shape.top_k;
    uint32_t width = tally_width(view), warps = turn.routing.warps;
    uint32_t routers = turn.routing.routers;
    uint32_t *tallies = table + experts, *tally = tallies + warp_id() * width;
    Router router = {view, job, turn, table, turn.routing.tokens_per_step};
    uint32_t begin = 0, end = 0;
    Choice first = {};
    if (warp_id() < warps) {
        router.step_token = small_div(lane_id(), top_k);
        router.k = lane_id() - router.step_token * top_k;
        begin = (turn.part * warps + warp_id()) * turn.routing.run;
        end = xpd_min(begin + turn.routing.run, job.tokens);
        first = router.load(begin);
        for_lanes(width, [&](uint32_t i) { tally[i] = 0; });
        __syncwarp();
    }
#pragma unroll 1
    for (int push = warps * routers == 1; push < 2; push++) {
        router.pass(first, begin, end, tally, push);
        __syncthreads();
        if (push)
            break;
        sum_warps(tallies, warps, width, [&](uint32_t column, uint32_t total) {
            if (turn.part + 1 < routers)
                state_of(view)->routers[turn.part].totals[column] = total;
        });
        if (routers > 1)
            add_lower_routers(view, turn, tallies, width);
    }
    if (turn.part + 1 < routers)
        return;

    const uint32_t *totals = tallies + (warps - 1) * width;
    for_threads(experts + ranks, [&](uint32_t i) {
        if (i >= experts) {
            xpd_whereabouts_t reader = xpd_whereabouts(&view, i - experts);
            uint64_t rows = totals[node_column(view) + reader.node];
            xpd_head_parcel(&view, &job, turn.slot, reader.seat,
                            parcel_of(view, job, turn, totals[i]), rows * token_stride(view, job),
                            true);
            return;
        }
        xpd_home_t home = router.home_of(i);
        if (home.local * sizeof(uint32_t) < view.routes_offset)
            xpd_counts(xpd_inbox_to(&view, turn.slot, xpd_seat(&view, home.rank)))[home.local] =
                totals[i];
    });
    if (threadIdx.x == XPD_CUDA_THREADS - 1 && xpd_job_makes_handle(&job))
        xpd_handle_head(&job)->origin = turn.epoch;
}
