/* A dispatch's collect. Each block counts the arrivals, then copies its share of rows. */
#pragma once

#include "kernels/cuda/arrivals.cuh"
#include "kernels/cuda/protocol.cuh"
#include "kernels/cuda/rows.cuh"
#include "kernels/cuda/runs.cuh"

XPD_INLINE char *source_row(const xpd_view_t &view, const xpd_job_t &job, const Turn &turn,
                            uint32_t source, uint32_t row)
{
    return xpd_token_row(&view, &job, xpd_shared_parcel(&view, turn.slot, xpd_seat(&view, source)),
                         row);
}

/* The lanes whose choice gets a copy of the token. */
XPD_INLINE uint32_t targets_of(const xpd_job_t &job, bool placed)
{
    uint32_t targets = __ballot_sync(ALL_LANES, placed);
    return job.layout == XPD_LAYOUT_BY_TOKEN ? targets & -targets : targets;
}

/* A received token as a warp sees it: lane k has choice k. */
struct Arrival {
    uint32_t source, number, token, mask, first_choice;
    uint32_t expert, row, parcel_row;
    char *from;
    float weight;
    uint32_t targets; /* The lanes whose `row` gets a copy. */

    __device__ __forceinline__ Arrival(const xpd_view_t &view, const xpd_job_t &job,
                                       const Turn &turn, const Arrivals &arrivals, uint32_t index)
    {
        source = source_of(arrivals.first, view.shape.ranks, index);
        number = index - arrivals.first[source];
        const xpd_route_t *route =
            xpd_route(&view, xpd_inbox_from(&view, turn.slot, source), number);
        xpd_route_t head = load_record(route);
        xpd_route_t mine = load_record(route + 1 + xpd_min(lane_id(), view.shape.top_k - 1));

        token = xpd_min(head.head.token, view.shape.max_tokens - 1);
        parcel_row = head.head.row;
        from = source_row(view, job, turn, source, parcel_row);
        mask = head.head.mask & xpd_top_k_mask(&view);
        first_choice = head.head.first_choice;
        expert = xpd_min(mine.choice.expert, view.local_experts - 1);
        weight = mine.choice.weight;
        row = XPD_NONE;
        if (job.layout == XPD_LAYOUT_BY_TOKEN) {
            row = mask >> lane_id() & 1 ? xpd_output_row(&job, index, 0, 0, 0) : XPD_NONE;
        } else if (mask >> lane_id() & 1) {
            uint32_t earlier = rows_from_lower_ranks(view, turn, arrivals, source, expert);
            uint32_t start = job.layout == XPD_LAYOUT_BY_EXPERT ? arrivals.starts[expert] : 0;
            row = xpd_output_row(&job, index, expert, start, earlier + mine.choice.number);
        }
        targets = targets_of(job, xpd_is_placed(row));
    }

    __device__ bool is_in_first_round(const xpd_view_t &view) const
    {
        return !xpd_has_rounds(&view.shape) || token < xpd_parcel_tokens(&view.shape);
    }
};

/* Copies a token's scales to the `to` of each lane in `targets`. */
XPD_INLINE void copy_scales(const xpd_view_t &view, const xpd_job_t &job, char *from,
                            uint32_t targets, uint32_t *to)
{
    const uint32_t *scales = xpd_token_scales(&view, &job, from);
    uint64_t step = xpd_scale_step(&job);
#pragma unroll 1
    for (uint32_t base = 0; base < job.scale_words; base += 64) {
        uint32_t low = base + lane_id(), high = low + 32;
        uint32_t low_word = low < job.scale_words ? __ldcg(scales + low) : 0;
        uint32_t high_word = high < job.scale_words ? __ldcg(scales + high) : 0;
#pragma unroll 1
        for (uint32_t left = targets; left; left &= left - 1) {
            auto *target = (uint32_t *)__shfl_sync(ALL_LANES, (uint64_t)to, lowest_lane(left));
            if (low < job.scale_words)
                target[low * step] = low_word;
            if (high < job.scale_words)
                target[high * step] = high_word;
        }
    }
}

/* All of a token but its row: the scales, the handle and the optional outputs. */
XPD_INLINE void describe_token(const xpd_view_t &view, const xpd_job_t &job, const Arrival &arrival,
                               uint32_t index)
{
    if (arrival.is_in_first_round(view))
        copy_scales(view, job, arrival.from, arrival.targets,
                    xpd_output_scales(&job, arrival.row, arrival.expert));
    uint32_t k = lane_id(), top_k = view.shape.top_k;
    if (k >= top_k)
        return;
    if (k == 0)
        *xpd_received(&view, &job, index) = {arrival.source, arrival.mask, arrival.number,
                                             arrival.first_choice};
    if (k == 0 && xpd_calls_go_on(&view.shape))
        *xpd_whence(&view, &job, index) = {(uint16_t)arrival.token, (uint16_t)arrival.parcel_row};
    bool placed = xpd_is_placed(arrival.row), by_token = job.layout == XPD_LAYOUT_BY_TOKEN;
    xpd_places(&view, &job, index)[k] = {arrival.row, arrival.weight};
    if (arrival.row == XPD_DROPPED)
        *xpd_dropped(&view, &job, xpd_seat(&view, arrival.source)) = true;
    if (by_token && index < job.capacity)
        xpd_output_choice(&job, (uint64_t)index * top_k + k, placed ? (int32_t)arrival.expert : -1,
                          placed ? arrival.weight : 0);
    if (!(arrival.targets >> k & 1))
        return;
    xpd_output_word(&job, XPD_ARG_OUT_SOURCES, arrival.row,
                    arrival.source * view.shape.max_tokens + arrival.token);
    if (!by_token)
        xpd_output_word(&job, XPD_ARG_OUT_WEIGHTS, arrival.row, __float_as_uint(arrival.weight));
}

XPD_INLINE void collect_dispatch(const xpd_view_t &view, const xpd_job_t &job, Turn &turn,
                                 Arrivals &arrivals)
{
    bool reports = collector() == gridDim.x - 1;
    bool packs = job.layout == XPD_LAYOUT_BY_EXPERT;
    if (threadIdx.x == 0)
        arrivals.needed = 0;
    await_flags(view, job, turn);
    if (warp_id() == WARPS - 1)
        count_tokens(view, job, turn, arrivals);
    if (reports || job.layout != XPD_LAYOUT_BY_TOKEN)
        count_rows(view, job, turn, arrivals, reports);
    __syncthreads();
    if (warp_id() == 0) {
        uint32_t packed_rows = packs ? pack_experts(view, job, turn, arrivals, reports) : 0;
        if (reports && job.phases != XPD_PHASE_COUNT)
            close_report(view, job, turn, arrivals, packed_rows);
    }
    if (job.phases == XPD_PHASE_COUNT)
        return;
    if (packs)
        __syncthreads();

    /* Each token is described by one warp, while others copy its pieces. */
    uint32_t tokens = arrivals.tokens, bytes = xpd_row_bytes(&view.shape, job.format);
    deal(tokens + turn.collecting.total, collector(), gridDim.x, [&](uint32_t i) {
        Piece piece = i < tokens ? Piece{i, 0, 0} : turn.collecting[i - tokens];
        Arrival arrival(view, job, turn, arrivals, piece.row);
        uint64_t output = job.at[XPD_ARG_OUT_ROWS];
        if (i < tokens)
            describe_token(view, job, arrival, piece.row);
        else if (arrival.is_in_first_round(view))
            fan_out<From::WINDOW>(arrival.from, Span(piece, bytes, output), arrival.targets,
                                  (char *)output + (uint64_t)arrival.row * bytes);
    });

    if (job.layout != XPD_LAYOUT_BY_TOKEN)
        return;
    uint64_t top_k = view.shape.top_k, threads = gridDim.x * XPD_CUDA_THREADS;
#pragma unroll 1
    for (uint64_t i = tokens * top_k + blockIdx.x * XPD_CUDA_THREADS + threadIdx.x;
         i < job.capacity * top_k; i += threads)
        xpd_output_choice(&job, i, -1, 0);
}
