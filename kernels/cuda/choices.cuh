/* xpd_count_choices(). Each count is one block's, so that no output has to start as zeros. */
#pragma once

#include "kernels/cuda/warp.cuh"

/* All threads. Counts the choices in each run of `width` experts or, if `once`, their tokens. */
XPD_INLINE void count_runs(const xpd_choices_job_t &job, uint32_t width, bool once, int32_t *out)
{
    constexpr uint32_t AT_ONCE = 8;
    __shared__ uint32_t counts[XPD_MAX_EXPERTS];
    const xpd_count_choices_t &call = job.call;
    uint32_t runs = small_ceil_div(call.experts, width), per_step = small_div(32, call.top_k);
    uint32_t step_token = small_div(lane_id(), call.top_k), k = lane_id() - step_token * call.top_k;
    for_threads(runs, [&](uint32_t run) { counts[run] = 0; });
    __syncthreads();
#pragma unroll 1
    for (uint32_t first = warp_id() * per_step; first < call.tokens;
         first += AT_ONCE * WARPS * per_step) {
        uint32_t experts[AT_ONCE];
#pragma unroll
        for (uint32_t i = 0; i < AT_ONCE; i++) {
            uint32_t token = first + i * WARPS * per_step + step_token;
            bool has = step_token < per_step && token < call.tokens;
            experts[i] = has ? xpd_chosen(&call, token, k) : XPD_MAX_EXPERTS;
        }
#pragma unroll
        for (uint32_t i = 0; i < AT_ONCE && first + i * WARPS * per_step < call.tokens; i++) {
            bool adds = experts[i] < XPD_MAX_EXPERTS;
            uint32_t run = small_div(experts[i], width);
            uint32_t same = once ? lanes_with(run, runs, __ballot_sync(ALL_LANES, adds)) : 0;
            if (adds && !(same >> (lane_id() - k) & lanes_below(k)))
                atomicAdd(&counts[run], 1);
        }
    }
    __syncthreads();
    for_threads(runs, [&](uint32_t run) { out[run] = counts[run]; });
    __syncthreads();
}

XPD_INLINE void count_choices(const xpd_choices_job_t &job)
{
    const xpd_count_choices_t &call = job.call;
    uint32_t each = small_div(call.experts, job.ranks),
             flags = call.in_rank ? call.tokens * job.ranks : 0;
#pragma unroll 1
    for (uint32_t task = blockIdx.x; task < xpd_choices_tasks(&job); task += gridDim.x) {
        int32_t *out = task == 0 ? call.by_expert : task == 1 ? call.by_rank : call.by_node;
        uint32_t flag = (task - XPD_CHOICES_COUNTS) * XPD_CUDA_THREADS + threadIdx.x;
        if (task < XPD_CHOICES_COUNTS && out)
            count_runs(job, task == 0 ? 1 : task == 1 ? each : each * call.node_ranks, task, out);
        if (task < XPD_CHOICES_COUNTS || flag >= flags)
            continue;
        bool goes = false;
#pragma unroll 8
        for (uint32_t k = 0; k < call.top_k; k++)
            goes |= xpd_chosen(&call, flag / job.ranks, k) - flag % job.ranks * each < each;
        call.in_rank[flag] = goes;
    }
}
