/* Each block of a dispatch's collect sums the sources' counts, to learn where every row goes. */
#pragma once

#include "kernels/arrays.h"
#include "kernels/cuda/turn.cuh"
#include "proto/record.h"

/* Enough for experts in runs. Only a lopsided placement has more sources * local experts. */
constexpr uint32_t EARLIER_WORDS = XPD_MAX_EXPERTS + XPD_MAX_RANKS;

struct Arrivals {
    uint32_t first[XPD_MAX_RANKS];    /* By source: the tokens from lower ranks. */
    uint32_t starts[XPD_MAX_EXPERTS]; /* By local expert: its rows, and later its first row. */
    uint32_t earlier[EARLIER_WORDS];  /* [source][local expert]: the rows from lower ranks. */
    uint32_t tokens;
    uint32_t needed; /* The capacity, if that is more than the output has. */
};

/* One warp. */
XPD_INLINE void count_tokens(const xpd_view_t &view, const xpd_job_t &job, Turn &turn,
                             Arrivals &arrivals)
{
    uint32_t total = 0;
#pragma unroll 1
    for (uint32_t base = 0; base < view.shape.ranks; base += 32) {
        uint32_t source = base + lane_id();
        bool real = source < view.shape.ranks;
        uint32_t tokens = real && turn.arrived ? check_parcel(view, job, turn, source) : 0;
        tokens = view.local_experts ? tokens : 0;
        arrivals.first[source] = scan(tokens, total);
        if (real && blockIdx.x == 0)
            xpd_output_word(&job, XPD_ARG_OUT_SOURCE_COUNTS, source, tokens);
        uint32_t seat = xpd_seat(&view, source);
        if (real && blockIdx.x == 0 && xpd_is_remote(&view, seat))
            *xpd_owed(&view, &job, seat) = {
                tokens, lacks(view, turn, source)
                            ? 0
                            : __ldcg(&xpd_inbox_from(&view, turn.slot, source)->label.choices)};
    }
    if (lane_id() != 0)
        return;
    arrivals.tokens = total;
    turn.collecting.cut_bytes(total, xpd_row_bytes(&view.shape, job.format));
}

XPD_INLINE void report_expert(const xpd_view_t &view, const xpd_job_t &job, const Turn &turn,
                              Arrivals &arrivals, uint32_t expert, uint32_t start, uint32_t count)
{
    uint32_t needed = xpd_output_expert(&job, expert, start, count);
    if (needed > job.capacity)
        atomicMax(&arrivals.needed, needed);
    if (STAMPS)
        xpd_expert_rows(&view, xpd_record(&view, turn.epoch))[expert] = count;
}

/* All threads. With `reports`, tells the caller of experts that need no packing. */
XPD_INLINE void count_rows(const xpd_view_t &view, const xpd_job_t &job, const Turn &turn,
                           Arrivals &arrivals, bool reports)
{
    uint32_t experts = view.local_experts, ranks = view.shape.ranks;
#pragma unroll 1
    for (uint32_t expert = threadIdx.x; expert < experts; expert += XPD_CUDA_THREADS) {
        const uint32_t *counts = xpd_counts(xpd_inbox_from(&view, turn.slot, 0)) + expert;
        uint64_t step = view.inbox_bytes / sizeof *counts;
        uint32_t sum = 0;
#pragma unroll 1
        for (uint32_t base = 0; turn.arrived && base < ranks; base += 8) {
            uint32_t loaded[8];
#pragma unroll
            for (int i = 0; i < 8; i++)
                loaded[i] = base + i < ranks && !lacks(view, turn, base + i)
                                ? __ldcg(counts + (base + i) * step)
                                : 0;
#pragma unroll
            for (int i = 0; i < 8; i++) {
                uint32_t at = (base + i) * experts + expert;
                if (at < EARLIER_WORDS)
                    arrivals.earlier[at] = sum;
                sum += loaded[i];
            }
        }
        arrivals.starts[expert] = sum;
        if (reports && job.layout != XPD_LAYOUT_BY_EXPERT)
            report_expert(view, job, turn, arrivals, expert, 0, sum);
    }
}

XPD_INLINE uint32_t rows_from_lower_ranks(const xpd_view_t &view, const Turn &turn,
                                          const Arrivals &arrivals, uint32_t source,
                                          uint32_t expert)
{
    uint32_t at = source * view.local_experts + expert, sum = 0;
    if (at < EARLIER_WORDS)
        return arrivals.earlier[at];
#pragma unroll 1
    while (source--)
        if (!lacks(view, turn, source))
            sum += __ldcg(xpd_counts(xpd_inbox_from(&view, turn.slot, source)) + expert);
    return sum;
}

/* One warp. Returns the rows that the experts take. */
XPD_INLINE uint32_t pack_experts(const xpd_view_t &view, const xpd_job_t &job, const Turn &turn,
                                 Arrivals &arrivals, bool reports)
{
    uint32_t total = 0;
#pragma unroll 1
    for (uint32_t base = 0; base < view.local_experts; base += 32) {
        uint32_t expert = base + lane_id();
        bool real = expert < view.local_experts;
        uint32_t count = real ? arrivals.starts[expert] : 0;
        uint32_t start = scan(xpd_ceil_div(count, job.alignment) * job.alignment, total);
        arrivals.starts[expert] = start;
        if (real && reports)
            report_expert(view, job, turn, arrivals, expert, start, count);
    }
    return total;
}

/* One warp, after every report_expert(). */
XPD_INLINE void close_report(const xpd_view_t &view, const xpd_job_t &job, const Turn &turn,
                             const Arrivals &arrivals, uint32_t packed_rows)
{
    /* A captured job's arrays may have room for experts that a readmit has moved away. */
    for_lanes(xpd_masks(&view.shape) ? job.local_experts : 0, [&](uint32_t expert) {
        if (expert >= view.local_experts)
            xpd_output_expert(&job, expert, packed_rows, 0);
    });
    __syncwarp();
    if (lane_id() != 0)
        return;
    xpd_handle_head_t *head = xpd_handle_head(&job);
    uint32_t next = view.rank + 1, own_first = arrivals.first[view.rank];
    head->received = arrivals.tokens;
    head->own_first = own_first;
    head->own_tokens =
        (next < view.shape.ranks ? arrivals.first[next] : arrivals.tokens) - own_first;
    if (job.layout == XPD_LAYOUT_BY_TOKEN)
        xpd_output_run(&job, 0, 0, arrivals.tokens);
    uint32_t needed = job.layout == XPD_LAYOUT_BY_TOKEN ? arrivals.tokens : arrivals.needed;
    if (needed > job.capacity)
        report_skipped(view, turn.epoch, XPD_FAULT_CAPACITY, needed, job.capacity, job.layout);
}
