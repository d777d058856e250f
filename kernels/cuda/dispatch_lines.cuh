/* A dispatch that has only lines. */
#pragma once

#include "kernels/cuda/dispatch_push.cuh"
#include "kernels/cuda/dispatch_take.cuh"

/* As Arrivals, but each warp sums what it needs. */
struct Counted {
    uint32_t counts[XPD_MAX_EXPERTS]; /* [source][local expert] */
    uint32_t starts[XPD_MAX_LINED_EXPERTS], first[XPD_MAX_LINED_RANKS];
    uint32_t tokens, needed;
};

struct LinedDispatch {
    Chosen chosen;
    Counted counted;
};

/* The warps from 1 on. Counts travel with the headers, but only those say which will come. */
XPD_INLINE void gather_counts(const xpd_view_t &view, const xpd_job_t &job, Turn &turn,
                              Counted &counted)
{
    uint32_t experts = job.local_experts, tag = xpd_line_tag(turn.epoch);
#pragma unroll 1
    for (uint32_t i = threadIdx.x - 32; i < view.shape.ranks * experts;
         i += XPD_CUDA_THREADS - 32) {
        uint32_t source = small_div(i, experts), verdict = UNHEARD;
        const char *at = region_from(view, turn, source) + half_at(i - source * experts);
        uint2 half = {};
#pragma unroll 1
        for (uint32_t polls = 0; half.y != tag && verdict == UNHEARD; polls += polls < PATIENCE) {
            if (polls < PATIENCE)
                half = load_half(at);
            verdict = load_relaxed(&turn.lines.verdict);
        }
        if (half.y != tag && verdict == ONLY_LINES &&
            load_relaxed(&turn.lines.sources) >> source & 1)
            half.x = await_count(view, turn, source, at, half);
        counted.counts[i] = half.x;
    }
}

XPD_INLINE uint32_t rows_from(const xpd_view_t &view, const xpd_job_t &job, const Turn &turn,
                              const Counted &counted, uint32_t source, uint32_t expert)
{
    return lacks(view, turn, source) ? 0 : counted.counts[source * job.local_experts + expert];
}

XPD_INLINE uint32_t rows_from_lower_ranks(const xpd_view_t &view, const xpd_job_t &job,
                                          const Turn &turn, const Counted &counted, uint32_t source,
                                          uint32_t expert)
{
    uint32_t sum = 0;
#pragma unroll 1
    while (source--)
        sum += rows_from(view, job, turn, counted, source, expert);
    return sum;
}

/* One warp. The tokens from the sources before `end`. */
XPD_INLINE uint32_t sum_tokens(const Turn &turn, uint32_t end)
{
    return __reduce_add_sync(ALL_LANES, lane_id() < end ? turn.lines.intakes[lane_id()].tokens : 0);
}

/* One warp of the leader. */
XPD_INLINE void keep_intakes(const xpd_view_t &view, const xpd_job_t &job, const Turn &turn,
                             Counted &counted)
{
    uint32_t source = lane_id(), total = 0;
    xpd_intake_t intake = turn.lines.intakes[source];
    intake.first = counted.first[source] = scan(intake.tokens, total);
    counted.tokens = total;
    if (source >= view.shape.ranks)
        return;
    xpd_counterpart_t *other = xpd_counterpart(&job, source);
    store_record(&other->intake, intake);
    other->dropped = false;
    other->lacked = lacks(view, turn, source);
    xpd_output_word(&job, XPD_ARG_OUT_SOURCE_COUNTS, source, intake.tokens);
    xpd_handle_head(&job)->most_tokens = turn.lines.most_tokens;
}

/* All threads of the leader, or of any block if the experts are packed. */
XPD_INLINE void sum_experts(const xpd_view_t &view, const xpd_job_t &job, const Turn &turn,
                            Counted &counted)
{
    bool packs = xpd_layout_is(job.layout, XPD_IS_PACKED), reports = leads(turn);
    if (reports && warp_id() == WARPS - 1)
        keep_intakes(view, job, turn, counted);
    for_threads(job.local_experts, [&](uint32_t expert) {
        uint32_t count = rows_from_lower_ranks(view, job, turn, counted, view.shape.ranks, expert);
        counted.starts[expert] = count;
        if (!packs)
            report_expert(view, job, turn, counted, expert, 0, count);
    });
    __syncthreads();
    if (warp_id() == 0) {
        uint32_t rows = packs ? pack_experts(view, job, turn, counted, reports) : 0;
        if (reports)
            close_report(view, job, turn, counted, rows);
    }
    if (packs)
        __syncthreads();
}

XPD_INLINE Stage dispatch_lines(const xpd_view_t &view, const xpd_job_t &job, Turn &turn,
                                LinedDispatch &shared)
{
    if ((job.phases & XPD_PHASE_PUBLISH) && job.at[XPD_ARG_ROWS] % sizeof(uint4))
        return Stage::NEW;
    Counted &counted = shared.counted;
    bool held = begin_lined(view, job, turn);
    counted.needed = 0;
    if (job.phases & XPD_PHASE_PUBLISH)
        push_dispatch(view, job, turn, shared.chosen, held);
    else
        enter_collect(view, job, turn);
    if (!(job.phases & XPD_PHASE_COLLECT))
        return Stage::ENDED;
    if (!turn.live || job.at[XPD_ARG_OUT_ROWS] % sizeof(uint4) || job.at[XPD_ARG_OUT_ALL_COUNTS] ||
        view.shape.ranks * job.local_experts > XPD_MAX_EXPERTS)
        return Stage::PUBLISHED;

    uint32_t i = first_job(warp_from_top()), tag = xpd_line_tag(turn.epoch);
    Taking taking(view, job, turn, i);
    if (warp_id() == 0) {
        watch_lines(view, job, turn, true);
    } else {
        gather_counts(view, job, turn, counted);
        /* Other ranks likely have as many tokens as this one. */
#pragma unroll 1
        for (uint32_t polls = 0; taking.token < job.tokens && polls < PATIENCE; polls++) {
            taking.load();
            if (!taking.is_missing(taking.mask(view, job), tag) ||
                __any_sync(ALL_LANES, load_relaxed(&turn.lines.verdict) != UNHEARD))
                break;
        }
    }
    __syncthreads();
    if (!has_only_lines(view, job, turn))
        return Stage::PUBLISHED;

    uint32_t jobs = count_taken(view, job, turn);
    bool by_token = xpd_layout_is(job.layout, XPD_IS_BY_TOKEN);
    if (leads(turn) || (xpd_layout_is(job.layout, XPD_IS_PACKED) && first_job(0) < jobs))
        sum_experts(view, job, turn, counted);
    auto place = [&](const xpd_received_t &head, const xpd_route_choice_t &mine) {
        uint32_t index = sum_tokens(turn, head.source) + head.rows.folded;
        return Arrival(view, job, head, index, mine, [&](uint32_t expert) {
            return uint2{counted.starts[expert],
                         rows_from_lower_ranks(view, job, turn, counted, head.source, expert)};
        });
    };
#pragma unroll 1
    while (i < jobs) {
        if (taking.token < turn.lines.intakes[taking.source].dispatched)
            taking.take<false>(view, job, turn, place);
        if ((i += workers() * WARPS) < jobs)
            taking = {view, job, turn, i};
    }
    if (by_token)
        clear_spare_ids(job, sum_tokens(turn, view.shape.ranks), {collector(), gridDim.x});
    return end_lined(view, job, turn);
}
