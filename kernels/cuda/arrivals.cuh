/* Each block of a dispatch's collect sums the sources' counts, to learn where every row goes. */
#pragma once

#include "kernels/cuda/lines.cuh"
#include "proto/record.h"

/* Only a lopsided placement, or nearly the most experts, has more sources * local experts. */
constexpr uint32_t EARLIER_WORDS = XPD_MAX_EXPERTS;

struct Arrivals {
    uint32_t first[XPD_MAX_RANKS];    /* By source: the tokens from lower ranks. */
    uint32_t starts[XPD_MAX_EXPERTS]; /* By local expert: its rows, and later its first row. */
    uint32_t earlier[EARLIER_WORDS];  /* [source][local expert]: the rows from lower ranks. */
    uint32_t tokens;
    uint32_t needed; /* The capacity, if that is more than the output has. */
    Runs routes;     /* Those of the chunk. Only kernels with waves have them. */
};

/* Whether the source's rows have places. They keep those of the first chunk, whoever is lost. */
XPD_INLINE bool is_counted(const xpd_view_t &view, const xpd_job_t &job, const Turn &turn,
                           uint32_t chunk, uint32_t source)
{
    return !lacks(view, turn, source) ||
           (chunk && __ldcg(&xpd_counterpart(&job, source)->intake.tokens));
}

XPD_INLINE xpd_intake_t take_in(const xpd_view_t &view, const xpd_job_t &job, Turn &turn,
                                uint32_t source)
{
    Header header = check_header(view, job, turn, source, origin_of(job, turn));
    xpd_intake_t intake = xpd_take_in(&view, &job, header.contents, header.details);
    if (!xpd_has_too_many(&job, &intake))
        return intake;
    turn.spoiled = true;
    report_tokens(view, turn.epoch, source, intake.dispatched, job.max_tokens);
    return {};
}

/* Readers that took their sources in turn would all share one's link, so waves are short. */
XPD_INLINE uint32_t count_collect_waves(const xpd_view_t &view, uint32_t tokens)
{
    uint32_t each = 8 * max(gridDim.x, view.shape.ranks);
    return tokens < 4 * each || view.shape.ranks == 1 ? 1
                                                      : xpd_min(tokens / each, Runs::MOST_WAVES);
}

/* One warp. The one that `keeps` them also notes the intakes in the handle. */
template <bool STEPS>
XPD_INLINE void count_tokens(const xpd_view_t &view, const xpd_job_t &job, Turn &turn,
                             Arrivals &arrivals, uint32_t chunk, bool keeps)
{
    uint32_t total = 0, most = 0, in_chunk = 0;
#pragma unroll 1
    for (uint32_t source = lane_id(); source - lane_id() < view.shape.ranks; source += 32) {
        bool real = source < view.shape.ranks && turn.arrived;
        xpd_counterpart_t *other = xpd_counterpart(&job, source);
        xpd_intake_t intake = {};
        if (real)
            intake = chunk ? load_record(&other->intake) : take_in(view, job, turn, source);
        intake.tokens = chunk ? xpd_min(intake.tokens, job.max_tokens) : intake.tokens;
        intake.first = arrivals.first[source] = scan(intake.tokens, total);
        most = max(most, intake.dispatched);
        xpd_run_t run = {0, intake.tokens};
        if (STEPS && real)
            run = lacks(view, turn, source)
                      ? xpd_run_t{}
                      : xpd_chunk_routes(&view, turn.slot, source, chunk, intake.tokens);
        if (XPD_WITH_WAVES) {
            arrivals.routes.first[source] = run.first;
            arrivals.routes.end[source] = run.end;
        }
        in_chunk += run.end - run.first;
        if (real && keeps && xpd_masks(&view.shape))
            other->lacked = lacks(view, turn, source);
        if (!real || !keeps || chunk)
            continue;
        xpd_output_word(&job, XPD_ARG_OUT_SOURCE_COUNTS, source, intake.tokens);
        store_record(&other->intake, intake);
        other->dropped = false;
        if (xpd_folds_nodes(&view.shape))
            other->our_relay =
                __ldcg(&xpd_inbox_from(&view, turn.slot, source)->header.remote.relay);
    }
    if (view.shape.memory_budget && keeps && !chunk)
        xpd_output_most(&job, view.shape.ranks, __reduce_max_sync(ALL_LANES, most));
    in_chunk = STEPS ? __reduce_add_sync(ALL_LANES, in_chunk) : total;
    if (XPD_WITH_WAVES)
        arrivals.routes.add_up(view.shape.ranks, count_collect_waves(view, in_chunk));
    if (lane_id() != 0)
        return;
    arrivals.tokens = total;
    turn.collecting.cut_bytes(in_chunk, job.row_bytes);
}

/* `Sums` is Arrivals, or has the fields of it that are used. Likewise below. */
template <class Sums>
XPD_INLINE void report_expert(const xpd_view_t &view, const xpd_job_t &job, const Turn &turn,
                              Sums &arrivals, uint32_t expert, uint32_t start, uint32_t count)
{
    uint32_t needed = xpd_output_expert(&job, expert, start, count);
    if (needed > job.capacity)
        atomicMax(&arrivals.needed, needed);
    if (STAMPS)
        xpd_expert_rows(&view, xpd_record(&view, turn.epoch))[expert] = count;
}

/* All threads. With `reports`, tells the caller of experts that need no packing. */
XPD_INLINE void count_rows(const xpd_view_t &view, const xpd_job_t &job, const Turn &turn,
                           Arrivals &arrivals, uint32_t chunk, bool reports)
{
    uint32_t experts = xpd_local_experts(&view, &job), ranks = view.shape.ranks;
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
                loaded[i] = base + i < ranks && is_counted(view, job, turn, chunk, base + i)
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
        if (reports && !xpd_layout_is(job.layout, XPD_IS_PACKED))
            report_expert(view, job, turn, arrivals, expert, 0, sum);
    }
}

XPD_INLINE uint32_t rows_from(const xpd_view_t &view, const xpd_job_t &, const Turn &turn,
                              const Arrivals &, uint32_t source, uint32_t expert)
{
    return __ldcg(xpd_counts(xpd_inbox_from(&view, turn.slot, source)) + expert);
}

XPD_INLINE uint32_t rows_from_lower_ranks(const xpd_view_t &view, const xpd_job_t &job,
                                          const Turn &turn, const Arrivals &arrivals,
                                          uint32_t source, uint32_t expert)
{
    uint32_t at = source * xpd_local_experts(&view, &job) + expert, sum = 0;
    if (at < EARLIER_WORDS)
        return arrivals.earlier[at];
#pragma unroll 1
    while (source--)
        if (arrivals.first[source + 1] > arrivals.first[source])
            sum += rows_from(view, job, turn, arrivals, source, expert);
    return sum;
}

/* One warp. Returns the rows that the experts take. */
template <class Sums>
XPD_INLINE uint32_t pack_experts(const xpd_view_t &view, const xpd_job_t &job, const Turn &turn,
                                 Sums &arrivals, bool reports)
{
    uint32_t total = 0;
#pragma unroll 1
    for (uint32_t base = 0; base < xpd_local_experts(&view, &job); base += 32) {
        uint32_t expert = base + lane_id();
        bool real = expert < xpd_local_experts(&view, &job);
        uint32_t count = real ? arrivals.starts[expert] : 0;
        uint32_t start = scan(xpd_ceil_div(count, job.alignment) * job.alignment, total);
        arrivals.starts[expert] = start;
        if (real && reports)
            report_expert(view, job, turn, arrivals, expert, start, count);
    }
    return total;
}

/* One warp, if the output is too small. Says so, and notes whose rows it has no room for. */
template <class Sums>
XPD_COLD void report_drops(const xpd_view_t &view, const xpd_job_t &job, const Turn &turn,
                           const Sums &arrivals, uint32_t needed)
{
    bool by_token = xpd_layout_is(job.layout, XPD_IS_BY_TOKEN);
    for_lanes(view.shape.ranks, [&](uint32_t source) {
        uint32_t end = source + 1 < view.shape.ranks ? arrivals.first[source + 1] : arrivals.tokens;
        if (end == arrivals.first[source])
            return;
        bool dropped = by_token && end > job.capacity;
#pragma unroll 1
        for (uint32_t e = 0; !by_token && e < xpd_local_experts(&view, &job); e++) {
            uint32_t rows = rows_from(view, job, turn, arrivals, source, e);
            uint32_t last = rows_from_lower_ranks(view, job, turn, arrivals, source, e) + rows - 1;
            dropped |= rows && !xpd_is_placed(xpd_output_row(&job, 0, e, arrivals.starts[e], last));
        }
        xpd_counterpart(&job, source)->dropped = dropped;
    });
    if (lane_id() == 0)
        report_skipped(view, turn.epoch, XPD_FAULT_CAPACITY, needed, job.capacity, job.layout);
}

/* One warp, after every report_expert(). */
template <class Sums>
XPD_INLINE void close_report(const xpd_view_t &view, const xpd_job_t &job, const Turn &turn,
                             const Sums &arrivals, uint32_t packed_rows)
{
    /* A captured job's arrays may have room for experts that a readmit has moved away. */
    for_lanes(xpd_masks(&view.shape) ? job.local_experts : 0, [&](uint32_t expert) {
        if (expert >= xpd_local_experts(&view, &job))
            xpd_output_expert(&job, expert, packed_rows, 0);
    });
    __syncwarp();
    uint32_t needed =
        xpd_layout_is(job.layout, XPD_IS_BY_TOKEN) ? arrivals.tokens : arrivals.needed;
    if (needed > job.capacity)
        report_drops(view, job, turn, arrivals, needed);
    if (lane_id() != 0)
        return;
    if (STAMPS)
        *xpd_recorded_experts(&view, xpd_record(&view, turn.epoch)) = job.experts;
    xpd_handle_head_t *head = xpd_handle_head(&job);
    uint32_t next = view.rank + 1, own_first = arrivals.first[view.rank];
    head->received = arrivals.tokens;
    head->own_first = own_first;
    head->lined = turn.lines.sources | (xpd_masks(&view.shape) ? turn.lacking[0] : 0);
    head->own_tokens =
        (next < view.shape.ranks ? arrivals.first[next] : arrivals.tokens) - own_first;
    if (xpd_layout_is(job.layout, XPD_IS_BY_TOKEN))
        xpd_output_run(&job, 0, 0, arrivals.tokens);
}
