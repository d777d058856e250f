/* Where one received token goes, whether it has come in a chunk or as lines. */
#pragma once

#include "kernels/cuda/arrivals.cuh"

/* As a warp sees it: lane k has choice k. */
struct Arrival {
    xpd_received_t head;
    uint32_t index, expert, row;
    float weight;
    uint32_t targets; /* The lanes whose `row` gets a copy. */

    /* `rows_before(expert)` gives its first row, and then the rows that it has from lower ranks. */
    template <class RowsBefore>
    __device__ __forceinline__ Arrival(const xpd_view_t &view, const xpd_job_t &job,
                                       const xpd_received_t &head, uint32_t index,
                                       const xpd_route_choice_t &mine, RowsBefore rows_before)
        : head(head), index(index), weight(mine.weight)
    {
        expert = xpd_min(mine.expert, xpd_local_experts(&view, &job) - 1);
        row = XPD_NONE;
        if (xpd_layout_is(job.layout, XPD_IS_BY_TOKEN)) {
            row = head.mask >> lane_id() & 1 ? xpd_output_row(&job, index, 0, 0, 0) : XPD_NONE;
        } else if (head.mask >> lane_id() & 1) {
            uint2 before = rows_before(expert);
            row = xpd_output_row(&job, index, expert, before.x, before.y + mine.number);
        }
        targets = __ballot_sync(ALL_LANES, xpd_is_placed(row));
        targets = xpd_layout_is(job.layout, XPD_IS_BY_TOKEN) ? targets & -targets : targets;
    }
};

/* It is a source's `number`th token. */
XPD_INLINE Arrival place_token(const xpd_view_t &view, const xpd_job_t &job, const Turn &turn,
                               const Arrivals &arrivals, const xpd_received_t &head,
                               uint32_t number, const xpd_route_choice_t &mine)
{
    return {view, job, head, arrivals.first[head.source] + number, mine, [&](uint32_t expert) {
                return uint2{xpd_layout_is(job.layout, XPD_IS_PACKED) ? arrivals.starts[expert] : 0,
                             rows_from_lower_ranks(view, job, turn, arrivals, head.source, expert)};
            }};
}

/* Writes a token into the handle and the optional outputs. */
XPD_INLINE void describe_token(const xpd_job_t &job, const Arrival &arrival)
{
    uint32_t k = lane_id(), index = arrival.index;
    if (k >= job.top_k)
        return;
    if (k == 0)
        store_record(xpd_received(&job, index), arrival.head);
    bool placed = xpd_is_placed(arrival.row), by_token = xpd_layout_is(job.layout, XPD_IS_BY_TOKEN);
    xpd_places(&job, index)[k] = {arrival.row, arrival.weight};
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

/* All threads of each part. By token, the ids past those received are -1. */
XPD_INLINE void clear_spare_ids(const xpd_job_t &job, uint64_t tokens, Part part)
{
    uint64_t top_k = job.top_k, threads = part.count * XPD_CUDA_THREADS;
#pragma unroll 1
    for (uint64_t i = tokens * top_k + part.number * XPD_CUDA_THREADS + threadIdx.x;
         i < job.capacity * top_k; i += threads)
        xpd_output_choice(&job, i, -1, 0);
}
