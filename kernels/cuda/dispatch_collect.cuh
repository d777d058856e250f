/* A dispatch's collect. Each block counts the arrivals, then copies its share of rows. */
#pragma once

#include "kernels/cuda/arrivals.cuh"
#include "kernels/cuda/protocol.cuh"
#include "kernels/cuda/rows.cuh"

/* A received token as a warp sees it: lane k has choice k. */
struct Arrival {
    xpd_received_t head;
    uint32_t index, expert, row;
    char *from;
    float weight;
    uint32_t targets; /* The lanes whose `row` gets a copy. */

    /* It is a source's `number`th. */
    __device__ __forceinline__ Arrival(const xpd_view_t &view, const xpd_job_t &job,
                                       const Turn &turn, const Arrivals &arrivals, uint32_t source,
                                       uint32_t number)
    {
        xpd_received_t *route = xpd_route(&view, xpd_inbox_from(&view, turn.slot, source),
                                          job.top_k, job.ring_tokens, number);
        head = load_record(route);
        xpd_route_choice_t mine =
            load_record(xpd_choices(route) + xpd_min(lane_id(), job.top_k - 1));

        index = arrivals.first[source] + number;
        from = xpd_source_row(&view, &job, turn.slot, source, &head);
        head.source = source;
        head.mask &= xpd_top_k_mask(&job);
        expert = xpd_min(mine.expert, xpd_local_experts(&view, &job) - 1);
        weight = mine.weight;
        row = XPD_NONE;
        if (xpd_layout_is(job.layout, XPD_IS_BY_TOKEN)) {
            row = head.mask >> lane_id() & 1 ? xpd_output_row(&job, index, 0, 0, 0) : XPD_NONE;
        } else if (head.mask >> lane_id() & 1) {
            uint32_t earlier = rows_from_lower_ranks(view, job, turn, arrivals, source, expert);
            uint32_t start = xpd_layout_is(job.layout, XPD_IS_PACKED) ? arrivals.starts[expert] : 0;
            row = xpd_output_row(&job, index, expert, start, earlier + mine.number);
        }
        targets = __ballot_sync(ALL_LANES, xpd_is_placed(row));
        targets = xpd_layout_is(job.layout, XPD_IS_BY_TOKEN) ? targets & -targets : targets;
    }
};

/* Copies a token's scales to the `to` of each lane in `targets`. */
XPD_INLINE void copy_scales(const xpd_job_t &job, char *from, uint32_t targets, uint32_t *to)
{
    auto *scales = (const uint32_t *)(from + xpd_scales_offset(&job));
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

/* All of a token but its row: the side data, the handle and the optional outputs. */
XPD_INLINE void describe_token(const xpd_job_t &job, const Arrival &arrival)
{
    copy_scales(job, arrival.from, arrival.targets,
                xpd_output_scales(&job, arrival.row, arrival.expert));
#pragma unroll 1
    for (uint32_t left = job.extra_bytes ? arrival.targets : 0; left; left &= left - 1) {
        uint64_t row = __shfl_sync(ALL_LANES, arrival.row, lowest_lane(left));
        copy_extra((char *)job.at[XPD_ARG_OUT_EXTRA] + row * job.extra_bytes,
                   arrival.from + xpd_extra_offset(&job), job.extra_bytes);
    }
    uint32_t k = lane_id(), index = arrival.index;
    if (k >= job.top_k)
        return;
    if (k == 0)
        store_record(xpd_received(&job, index), arrival.head);
    bool placed = xpd_is_placed(arrival.row), by_token = xpd_layout_is(job.layout, XPD_IS_BY_TOKEN);
    xpd_places(&job, index)[k] = {arrival.row, arrival.weight};
    if (arrival.row == XPD_DROPPED)
        xpd_counterpart(&job, arrival.head.source)->dropped = true;
    if (by_token && index < job.capacity)
        xpd_output_choice(&job, (uint64_t)index * job.top_k + k,
                          placed ? (int32_t)arrival.expert : -1, placed ? arrival.weight : 0);
    if (!(arrival.targets >> k & 1))
        return;
    xpd_output_word(&job, XPD_ARG_OUT_SOURCES, arrival.row,
                    arrival.head.source * job.max_tokens + arrival.head.token);
    if (!by_token)
        xpd_output_word(&job, XPD_ARG_OUT_WEIGHTS, arrival.row, __float_as_uint(arrival.weight));
}

/* All threads. A source may be lost before its later chunks have come. */
XPD_INLINE void void_promised(const xpd_view_t &view, const xpd_job_t &job, const Turn &turn,
                              const Arrivals &arrivals, Part part)
{
    uint32_t experts = xpd_local_experts(&view, &job), ranks = view.shape.ranks;
    deal(ranks * experts, part.number, part.count, [&](uint32_t i) {
        uint32_t source = i / experts, expert = i % experts, first = arrivals.first[source];
        uint32_t tokens =
            (source + 1 < ranks ? arrivals.first[source + 1] : arrivals.tokens) - first;
        if (xpd_chunk_routes(&view, turn.slot, source, 0, tokens).end == tokens)
            return;
        bool by_token = xpd_layout_is(job.layout, XPD_IS_BY_TOKEN);
#pragma unroll 1
        for (uint32_t number = expert * 32 + lane_id(); number < tokens; number += experts * 32) {
            xpd_received(&job, first + number)->mask = 0;
            if (by_token)
                xpd_output_void(&job, xpd_output_row(&job, first + number, 0, 0, 0));
        }
        if (by_token)
            return;
        uint32_t count = __ldcg(xpd_counts(xpd_inbox_from(&view, turn.slot, source)) + expert);
        uint32_t earlier = rows_from_lower_ranks(view, job, turn, arrivals, source, expert);
        for_lanes(xpd_min(count, job.capacity), [&](uint32_t number) {
            xpd_output_void(
                &job, xpd_output_row(&job, 0, expert, arrivals.starts[expert], earlier + number));
        });
    });
}

/* All threads. Does one part. Without STEPS, the first chunk has all the tokens. */
template <bool STEPS>
XPD_INLINE void collect_chunk(const xpd_view_t &view, const xpd_job_t &job, Turn &turn,
                              Arrivals &arrivals, uint32_t chunk, Part part)
{
    bool keeps = part.number == part.count - 1, reports = keeps && !chunk;
    bool packs = xpd_layout_is(job.layout, XPD_IS_PACKED);
    if (warp_id() == WARPS - 1)
        count_tokens<STEPS>(view, job, turn, arrivals, chunk, keeps);
    if (reports || !xpd_layout_is(job.layout, XPD_IS_BY_TOKEN))
        count_rows(view, job, turn, arrivals, chunk, reports);
    if (keeps)
        report_lacking(view, job, turn);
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
    uint32_t tokens = STEPS ? arrivals.routes.total : arrivals.tokens;
    deal(tokens + turn.collecting.total, part.number, part.count, [&](uint32_t i) {
        Piece piece = i < tokens ? Piece{i, 0, 0} : turn.collecting[i - tokens];
        uint32_t source = STEPS ? arrivals.routes.find(view.shape.ranks, piece.row)
                                : source_of(arrivals.first, view.shape.ranks, piece.row);
        Arrival arrival(view, job, turn, arrivals, source,
                        piece.row - (STEPS ? 0 : arrivals.first[source]));
        uint64_t output = job.at[XPD_ARG_OUT_ROWS];
        if (i < tokens)
            describe_token(job, arrival);
        else
            fan_out<From::WINDOW>(arrival.from, Range(piece, job.row_bytes, output),
                                  arrival.targets,
                                  (char *)output + (uint64_t)arrival.row * job.row_bytes);
    });
    if (STEPS && xpd_masks(&view.shape) && !chunk)
        void_promised(view, job, turn, arrivals, part);

    if (!xpd_layout_is(job.layout, XPD_IS_BY_TOKEN) || chunk)
        return;
    uint64_t top_k = job.top_k, threads = part.count * XPD_CUDA_THREADS;
#pragma unroll 1
    for (uint64_t i = arrivals.tokens * top_k + part.number * XPD_CUDA_THREADS + threadIdx.x;
         i < job.capacity * top_k; i += threads)
        xpd_output_choice(&job, i, -1, 0);
}
