/* The operation that sends a combine's weights, as protocol.cuh runs it. */
#pragma once

#include "kernels/cuda/combine_publish.cuh"
#include "kernels/weights.h"

/* All threads. Calls work(i) for the part's share of [0, total). */
template <class Work>
XPD_INLINE void deal_to_threads(uint32_t total, Part part, Work work)
{
#pragma unroll 1
    for (uint32_t i = part.number * XPD_CUDA_THREADS + threadIdx.x; i < total;
         i += part.count * XPD_CUDA_THREADS)
        work(i);
}

XPD_INLINE void publish_weights(const xpd_view_t &view, const xpd_job_t &job, const Turn &turn,
                                uint32_t chunk, Part part)
{
    xpd_run_t tokens = xpd_chunk_tokens(&view.shape, &job, job.tokens, chunk);
    const float *weights = (const float *)job.at[XPD_ARG_WEIGHTS] + tokens.first * job.top_k;
    deal_to_threads((tokens.end - tokens.first) * job.top_k, part, [&](uint32_t i) {
        float weight = __ldcg(weights + i);
#pragma unroll 1
        for (uint32_t node = 0; node < view.nodes; node++)
            xpd_weights_to(&view, &job, turn.slot, node,
                           tokens.first + i / job.top_k)[i % job.top_k] = weight;
    });
    for_threads(part.number == 0 ? view.shape.ranks : 0, [&](uint32_t vrank) {
        xpd_label_weights(&view, &job, turn.slot, turn.handle_origin,
                          own_last_chunk(view, job, turn), chunk, vrank);
    });
}

/* Rows of other nodes may lie in host memory, so a thread reads a vector at a time. */
XPD_INLINE void collect_weights(const xpd_view_t &view, const xpd_job_t &job, Turn &turn,
                                uint32_t chunk, Part part, Runs &runs)
{
    uint32_t ranks = view.shape.ranks, vectors = xpd_ceil_div(job.top_k, 4);
    for_threads(chunk ? 0 : ranks, [&](uint32_t source) {
        check_header(view, job, turn, source, turn.handle_origin);
    });
    find_runs(view, job, chunk, true, runs);
    if (warp_id() == 0)
        runs.add_up(ranks);
    __syncthreads();
    deal_to_threads(turn.spoiled ? 0 : runs.each * vectors, part, [&](uint32_t i) {
        uint32_t number = i / vectors, source = 0;
#pragma unroll 1
        for (uint32_t step = 1U << ceil_log2(ranks) >> 1; step; step /= 2)
            source += source + step < ranks && runs.end[source + step] <= number ? step : 0;
        if (lacks(view, turn, source))
            return;
        uint32_t index = runs.first[source] + number - runs.end[source], first = i % vectors * 4;
        float weights[4];
        widen<Fp32>(
            load_vector<From::WINDOW>(
                (const char *)(xpd_weights_from(&view, &job, turn.slot, source, index) + first)),
            weights);
#pragma unroll
        for (uint32_t k = 0; k < 4; k++)
            if (first + k < job.top_k)
                xpd_places(&job, index)[first + k].weight = weights[k];
    });
}

struct Weights {
    using Shared = Runs;

    XPD_INLINE void prepare(const xpd_view_t &, const xpd_job_t &job, Turn &turn)
    {
        turn.parts = xpd_min(job.tokens * job.top_k / (4 * XPD_CUDA_THREADS) + 1, gridDim.x);
    }
    XPD_INLINE void preload(const xpd_view_t &, const xpd_job_t &, Shared &)
    {
    }
    XPD_INLINE void divide(const xpd_view_t &, const xpd_job_t &, Turn &)
    {
    }
    XPD_INLINE void publish(const xpd_view_t &view, const xpd_job_t &job, Turn &turn, Shared &)
    {
        publish_weights(view, job, turn, 0, {turn.part, turn.parts});
    }
    XPD_INLINE bool is_simple(const xpd_view_t &, const xpd_job_t &, const Turn &)
    {
        return false;
    }
    XPD_INLINE void collect(const xpd_view_t &, const xpd_job_t &, Turn &, Shared &)
    {
    }
    XPD_INLINE void take(const xpd_view_t &view, const xpd_job_t &job, Turn &turn, Shared &runs,
                         uint32_t step, Part part)
    {
        if (xpd_step_action(step) == XPD_PUBLISHING)
            publish_weights(view, job, turn, xpd_step_chunk(step), part);
        else if (xpd_step_action(step) == XPD_COLLECTING)
            collect_weights(view, job, turn, xpd_step_chunk(step), part, runs);
    }
};
