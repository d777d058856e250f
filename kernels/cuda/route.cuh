/*
 * One block numbers a dispatch's choices, and pushes routes and counts to the readers' boards.
 *
 * Each warp takes a run of tokens, a lane for each choice, and keeps its own tallies. A first
 * pass counts; the tallies are summed over the warps; a second pass then gives the numbers.
 */
#pragma once

#include "kernels/arrays.h"
#include "kernels/cuda/protocol.cuh"

constexpr uint32_t TALLY_WORDS = 11264;
static_assert(TALLY_WORDS >= XPD_MAX_EXPERTS + 2 * XPD_MAX_RANKS, "one warp's tallies must fit");

struct Choice {
    int32_t expert; /* -1 if empty, out of range, or past the last token. */
    float weight;
    xpd_home_t home;
};

struct Router {
    const xpd_view_t &view;
    const xpd_job_t &job;
    const Turn &turn;
    uint32_t tokens_per_step;
    uint32_t k, step_token; /* This lane's choice, and its token within a step. */

    __device__ bool has(uint32_t first_token) const
    {
        return step_token < tokens_per_step && first_token + step_token < job.tokens;
    }

    __device__ Choice load(uint32_t first_token) const
    {
        Choice choice = {-1, 1, {}};
        if (!has(first_token))
            return choice;
        uint32_t token = first_token + step_token, index = token * view.shape.top_k + k;
        int64_t id;
        if (job.flags & XPD_JOB_REPEAT) {
            xpd_sent_t sent = load_record(xpd_sent(&view, &job, token) + k);
            id = sent.expert;
            choice.weight = sent.weight;
        } else {
            id = xpd_job_id(&job, index);
            if (job.at[XPD_ARG_WEIGHTS])
                choice.weight = ((const float *)job.at[XPD_ARG_WEIGHTS])[index];
        }
        if ((uint64_t)id < view.shape.experts) {
            choice.expert = (int32_t)id;
            choice.home = home_of(choice.expert);
        } else if (id != -1) {
            report_skipped(view, {XPD_ERR_INVALID, XPD_FAULT_BAD_ID, turn.epoch, {token, k, id}});
        }
        return choice;
    }

    __device__ xpd_home_t home_of(uint32_t expert) const
    {
        uint32_t word = __ldg((const uint32_t *)state_of(view)->homes + expert);
        return {(uint16_t)xpd_min(word & 0xffff, view.shape.ranks - 1), (uint16_t)(word >> 16)};
    }

    /* `tally` is rows by expert, then tokens by rank, then choices by rank. */
    __device__ void step(const Choice &choice, uint32_t first_token, uint32_t *tally,
                         bool push) const
    {
        bool valid = choice.expert >= 0;
        uint32_t rank = choice.home.rank, first_lane = lane_id() - k,
                 below = lanes_below(lane_id());
        uint32_t same_expert = __match_any_sync(ALL_LANES, choice.expert);
        uint32_t same_rank = __match_any_sync(ALL_LANES, valid ? rank : XPD_NONE);
        uint32_t mask = same_rank >> first_lane & xpd_top_k_mask(&view);
        bool leads_token = valid && lowest_lane(mask) == k;
        uint32_t token_leaders = __ballot_sync(ALL_LANES, leads_token) & same_rank;

        uint32_t *rows = tally + max(choice.expert, 0);
        uint32_t *tokens = tally + view.shape.experts + rank, *choices = tokens + view.shape.ranks;
        uint32_t number = *rows + __popc(same_expert & below);
        uint32_t folded_row = *tokens + __popc(token_leaders & lanes_below(first_lane));
        uint32_t unfolded_row = *choices + __popc(same_rank & below);
        __syncwarp();
        if (valid && !(same_expert & below))
            *rows += __popc(same_expert);
        if (valid && !(same_rank & below)) {
            *tokens += __popc(token_leaders);
            *choices += __popc(same_rank);
        }
        __syncwarp();

        if (!push || !has(first_token))
            return;
        uint32_t token = first_token + step_token;
        xpd_sent(&view, &job, token)[k] = {choice.expert, choice.weight, (uint16_t)rank,
                                           (uint16_t)folded_row, unfolded_row};
        if (!valid)
            return;
        uint32_t last = view.shape.max_tokens - 1; /* The ids could change between the passes. */
        auto *route = (uint4 *)xpd_route(&view, rank, turn.slot, view.rank, min(folded_row, last));
        route[1 + k] = {choice.home.local, number, __float_as_uint(choice.weight), 0};
        if (leads_token)
            route[0] = {token, mask, unfolded_row, 0};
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

XPD_INLINE void route(const xpd_view_t &view, const xpd_job_t &job, const Turn &turn,
                      uint32_t *tallies)
{
    uint32_t experts = view.shape.experts, ranks = view.shape.ranks, top_k = view.shape.top_k;
    const Router router = {view, job, turn, 32 / top_k, lane_id() % top_k, lane_id() / top_k};
    uint32_t width = experts + 2 * ranks;
    uint32_t steps = max(1U, xpd_ceil_div(job.tokens, router.tokens_per_step));
    uint32_t warps = xpd_min(xpd_min(steps, WARPS), TALLY_WORDS / width);
    uint32_t run = xpd_ceil_div(steps, warps) * router.tokens_per_step;
    uint32_t begin = warp_id() * run, end = xpd_min(begin + run, job.tokens);
    uint32_t *tally = tallies + warp_id() * width;

    Choice first = router.load(begin);
    xpd_home_t home = router.home_of(xpd_min(threadIdx.x, experts - 1));
    for (uint32_t i = threadIdx.x; i < warps * width; i += XPD_CUDA_THREADS)
        tallies[i] = 0;
    __syncthreads();
    for (int push = warps == 1; push < 2; push++) {
        router.pass(first, begin, end, tally, push);
        __syncthreads();
        if (push)
            break;
        for (uint32_t column = threadIdx.x; column < width; column += XPD_CUDA_THREADS) {
            uint32_t sum = 0;
#pragma unroll 8
            for (uint32_t w = 0; w < warps; w++) {
                uint32_t count = tallies[w * width + column];
                tallies[w * width + column] = sum;
                sum += count;
            }
        }
        __syncthreads();
    }

    const uint32_t *totals = tallies + (warps - 1) * width;
    for (uint32_t e = threadIdx.x; e < experts; e += XPD_CUDA_THREADS) {
        if (e != threadIdx.x)
            home = router.home_of(e);
        if (home.local * sizeof(uint32_t) < view.routes_offset)
            xpd_counts(&view, home.rank, turn.slot, view.rank)[home.local] = totals[e];
    }
    for (uint32_t r = threadIdx.x; r < ranks; r += XPD_CUDA_THREADS)
        xpd_flag(&view, r, turn.slot, view.rank)->parcel =
            parcel_of(job, turn, totals[experts + r]);
    if (threadIdx.x == 0 && xpd_job_makes_handle(&job))
        xpd_handle_head(&job)->origin = turn.epoch;
}
