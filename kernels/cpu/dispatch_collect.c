/* A dispatch's collect: place the experts, then copy each token of the chunk to its rows. */
#include "kernels/cpu/runner.h"
#include "kernels/scale.h"

#include <string.h>

/* Notes in the handle what each source has for this rank. Returns false if it has failed it. */
static bool take_in(xpd_cpu_runner_t *runner, const xpd_job_t *job)
{
    const xpd_view_t *view = &runner->view;
    xpd_handle_head_t *head = xpd_handle_head(job);
    uint32_t tokens = 0, most = 0;
    for (uint32_t source = 0; source < view->shape.ranks; source++) {
        xpd_header_t header =
            XPD_LOAD(xpd_header_t, &xpd_inbox_from(view, runner->slot, source)->header);
        xpd_intake_t intake = {0};
        if (!xpd_cpu_lacks(runner, source))
            intake = xpd_take_in(view, job, header.contents, header.details);
        if (xpd_has_too_many(job, &intake))
            return xpd_cpu_fail(runner,
                                (xpd_fault_t){XPD_ERR_MISMATCH,
                                              XPD_FAULT_TOKENS,
                                              runner->epoch,
                                              {source, intake.dispatched, job->max_tokens}});
        intake.first = tokens;
        xpd_counterpart(job, source)->intake = runner->intakes[source] = intake;
        xpd_counterpart(job, source)->our_relay = header.remote.relay;
        xpd_output_word(job, XPD_ARG_OUT_SOURCE_COUNTS, source, intake.tokens);
        for (uint32_t rank = 0; xpd_count_shares(view) && rank < view->shape.ranks; rank++)
            xpd_output_word(job, XPD_ARG_OUT_ALL_COUNTS, source * view->shape.ranks + rank,
                            xpd_cpu_lacks(runner, source) ? 0 : header.shares[rank]);
        tokens += intake.tokens;
        most = (uint32_t)xpd_larger(most, intake.dispatched);
    }
    head->received = tokens;
    head->own_first = runner->intakes[view->rank].first;
    xpd_output_most(job, view->shape.ranks, most);
    return true;
}

static const uint32_t *counts_from(const xpd_cpu_runner_t *runner, uint32_t source)
{
    return xpd_counts(xpd_inbox_from(&runner->view, runner->slot, source));
}

static void add_counts(const xpd_cpu_runner_t *runner, uint32_t experts, uint32_t source,
                       uint32_t *sums)
{
    const uint32_t *counts = counts_from(runner, source);
    for (uint32_t expert = 0; runner->intakes[source].tokens && expert < experts; expert++)
        sums[expert] += counts[expert];
}

/* By expert, the rows from lower sources. */
static const uint32_t *count_earlier(xpd_cpu_worker_t *worker, uint32_t experts, uint32_t source)
{
    if (worker->counted > source) {
        memset(worker->earlier, 0, experts * sizeof *worker->earlier);
        worker->counted = 0;
    }
    while (worker->counted < source)
        add_counts(worker->runner, experts, worker->counted++, worker->earlier);
    return worker->earlier;
}

/* Writes the counts and offsets, and returns the capacity that the output needs. */
static uint32_t place_experts(xpd_cpu_runner_t *runner, const xpd_job_t *job, uint32_t experts)
{
    uint32_t tokens = 0, start = 0, needed = 0;
    memset(runner->by_expert, 0, experts * sizeof *runner->by_expert);
    for (uint32_t source = 0; source < runner->view.shape.ranks; source++) {
        add_counts(runner, experts, source, runner->by_expert);
        tokens += runner->intakes[source].tokens;
    }
    for (uint32_t expert = 0; expert < experts; expert++) {
        uint32_t count = runner->by_expert[expert];
        uint32_t end = xpd_output_expert(job, expert, start, count);
        needed = end > needed ? end : needed;
        runner->starts[expert] = start;
        start += (uint32_t)xpd_round_up(count, job->alignment);
    }
    if (xpd_layout_is(job->layout, XPD_IS_BY_TOKEN))
        xpd_output_run(job, 0, 0, tokens);
    uint64_t rows = xpd_layout_is(job->layout, XPD_IS_BY_TOKEN) ? tokens : start;
    runner->streams = xpd_worth_streaming(rows * job->row_bytes);
    return xpd_layout_is(job->layout, XPD_IS_BY_TOKEN) ? tokens : needed;
}

static void copy_row(xpd_cpu_worker_t *worker, const xpd_job_t *job, char *const *to,
                     uint32_t count, const char *from)
{
    if (worker->runner->streams)
        xpd_stream(to, count, from, job->row_bytes);
    else
        for (uint32_t i = 0; i < count; i++)
            memcpy(to[i], from, job->row_bytes);
    xpd_yield_count(&worker->yield, count * (job->row_bytes + XPD_CHOICE_COST));
}

/* Copies a token, with its side data, to those rows of the output. */
static void copy_token(xpd_cpu_worker_t *worker, const xpd_job_t *job, const xpd_received_t *head,
                       const uint32_t *rows, uint32_t count)
{
    const xpd_cpu_runner_t *runner = worker->runner;
    const char *from = xpd_source_row(&runner->view, job, runner->slot, head->source, head);
    char *to[XPD_MAX_TOP_K];
    for (uint32_t i = 0; i < count; i++) {
        uint64_t row = rows[i];
        to[i] = (char *)job->at[XPD_ARG_OUT_ROWS] + row * job->row_bytes;
        if (job->scale_words)
            xpd_columns_put(&worker->columns, rows[i],
                            xpd_output_scales(job, rows[i], rows[i] / job->capacity),
                            (const uint32_t *)(from + xpd_scales_offset(job)));
        if (job->extra_bytes)
            memcpy((char *)job->at[XPD_ARG_OUT_EXTRA] + row * job->extra_bytes,
                   from + xpd_extra_offset(job), job->extra_bytes);
        xpd_output_word(job, XPD_ARG_OUT_SOURCES, row,
                        head->source * job->max_tokens + head->token);
    }
    if (!xpd_pushes_rows(&runner->view, job))
        copy_row(worker, job, to, count, from);
}

/* Copies one of this rank's own tokens to each rank that it is for. */
static void push_token(xpd_cpu_worker_t *worker, const xpd_job_t *job, uint32_t run, uint32_t token)
{
    (void)run;
    const xpd_cpu_runner_t *runner = worker->runner;
    char *to[XPD_MAX_COUNTED_RANKS];
    uint32_t count = 0, served = 0;
    for (uint32_t k = 0; k < job->top_k; k++) {
        xpd_sent_t sent = xpd_cpu_sent(&runner->view, job, token, k);
        xpd_portion_t portion = runner->portions[sent.rank];
        if (sent.expert < 0 || served >> sent.rank & 1 || sent.rows.folded >= portion.room)
            continue;
        served |= 1U << sent.rank;
        to[count++] = portion.first + (uint64_t)sent.rows.folded * job->row_bytes;
    }
    copy_row(worker, job, to, count,
             (const char *)job->at[XPD_ARG_ROWS] + (uint64_t)token * job->row_bytes);
}

static void push_chunk(xpd_cpu_runner_t *runner, const xpd_job_t *job)
{
    const xpd_view_t *view = &runner->view;
    for (uint32_t rank = 0; rank < view->shape.ranks; rank++)
        runner->portions[rank] = xpd_portion_of(view, job, runner->slot, rank);
    xpd_run_t tokens = xpd_chunk_tokens(&view->shape, job, job->tokens, runner->chunk);
    uint64_t bytes = (uint64_t)job->row_bytes * xpd_min(job->top_k, view->shape.ranks);
    runner->streams = xpd_worth_streaming(job->tokens * bytes);
    xpd_cpu_do(runner, job, (xpd_cpu_work_t){&tokens, 1, bytes, push_token, NULL});
}

static xpd_received_t *route_of(const xpd_cpu_runner_t *runner, const xpd_job_t *job,
                                uint32_t source, uint32_t number)
{
    const xpd_view_t *view = &runner->view;
    return xpd_route(view, xpd_inbox_from(view, runner->slot, source), job->top_k, job->ring_tokens,
                     number);
}

static bool has_landed(const xpd_cpu_runner_t *runner, const xpd_job_t *job, uint32_t source,
                       uint32_t number)
{
    xpd_received_t head = XPD_LOAD(xpd_received_t, route_of(runner, job, source, number));
    return xpd_cpu_has_landed(runner, job,
                              xpd_source_row(&runner->view, job, runner->slot, source, &head));
}

static void collect_token(xpd_cpu_worker_t *worker, const xpd_job_t *job, uint32_t source,
                          uint32_t number)
{
    const xpd_cpu_runner_t *runner = worker->runner;
    const xpd_view_t *view = &runner->view;
    uint32_t experts = xpd_local_experts(view, job);
    const uint32_t *earlier = count_earlier(worker, experts, source);
    xpd_received_t *route = route_of(runner, job, source, number);
    xpd_received_t head = XPD_LOAD(xpd_received_t, route);
    head.source = source;
    head.token = xpd_min(head.token, job->max_tokens - 1);
    head.mask &= xpd_top_k_mask(job);
    uint32_t index = runner->intakes[source].first + number, rows[XPD_MAX_TOP_K], count = 0;
    *xpd_received(job, index) = head;

    bool by_token = xpd_layout_is(job->layout, XPD_IS_BY_TOKEN);
    for (uint32_t k = 0; k < job->top_k; k++) {
        xpd_route_choice_t choice = XPD_LOAD(xpd_route_choice_t, xpd_choices(route) + k);
        uint32_t expert = xpd_min(choice.expert, experts - 1);
        xpd_place_t place = {XPD_NONE, 0};
        if (head.mask >> k & 1)
            place = (xpd_place_t){xpd_output_row(job, index, expert, runner->starts[expert],
                                                 earlier[expert] + choice.number),
                                  choice.weight};
        xpd_places(job, index)[k] = place;
        bool placed = xpd_is_placed(place.row);
        if (place.row == XPD_DROPPED)
            XPD_STAMP(xpd_counterpart(job, source)->dropped, true);
        if (by_token && index < job->capacity)
            xpd_output_choice(job, (uint64_t)index * job->top_k + k, placed ? (int32_t)expert : -1,
                              place.weight);
        if (placed && !by_token)
            xpd_output_word(job, XPD_ARG_OUT_WEIGHTS, place.row, xpd_float_bits(place.weight));
        if (placed && !(by_token && count))
            rows[count++] = place.row;
    }
    copy_token(worker, job, &head, rows, count);
}

/* A source may be lost before its later chunks have come. */
static void void_promised(xpd_cpu_runner_t *runner, const xpd_job_t *job, uint32_t experts,
                          uint32_t source)
{
    const xpd_intake_t *intake = &runner->intakes[source];
    const uint32_t *earlier = count_earlier(&runner->own, experts, source);
    bool by_token = xpd_layout_is(job->layout, XPD_IS_BY_TOKEN);
    for (uint32_t index = intake->first; index < intake->first + intake->tokens; index++) {
        xpd_received(job, index)->mask = 0;
        if (by_token)
            xpd_output_void(job, xpd_output_row(job, index, 0, 0, 0));
    }
    for (uint32_t expert = 0; !by_token && expert < experts; expert++) {
        uint32_t count = xpd_min(XPD_ONCE(counts_from(runner, source)[expert]), job->capacity);
        for (uint32_t number = 0; number < count; number++)
            xpd_output_void(job, xpd_output_row(job, 0, expert, runner->starts[expert],
                                                earlier[expert] + number));
    }
}

static void collect_chunk(xpd_cpu_runner_t *runner, const xpd_job_t *job, uint32_t experts)
{
    const xpd_view_t *view = &runner->view;
    runner->own.counted = XPD_NONE;
    for (uint32_t source = 0; source < view->shape.ranks; source++) {
        uint32_t tokens = runner->intakes[source].tokens;
        xpd_run_t run = xpd_chunk_routes(view, runner->slot, source, runner->chunk, tokens);
        if (xpd_masks(&view->shape) && runner->chunk == 0 && run.end < tokens)
            void_promised(runner, job, experts, source);
        runner->runs[source] = xpd_cpu_lacks(runner, source)
                                   ? (xpd_run_t){0, 0}
                                   : xpd_cpu_due(runner, job, source, run, has_landed);
    }
    xpd_cpu_do(runner, job,
               (xpd_cpu_work_t){runner->runs, view->shape.ranks, xpd_cpu_token_bytes(view, job),
                                collect_token, NULL});
}

static void report(xpd_cpu_runner_t *runner, const xpd_job_t *job, uint32_t experts,
                   uint32_t needed)
{
    const xpd_view_t *view = &runner->view;
    xpd_record_t *record = xpd_record(view, runner->epoch);
    XPD_STAMP(*xpd_recorded_experts(view, record), job->experts);
    for (uint32_t expert = 0; expert < experts; expert++)
        XPD_STAMP(xpd_expert_rows(view, record)[expert], runner->by_expert[expert]);
    if (needed > job->capacity)
        runner->skipped = (xpd_fault_t){XPD_ERR_CAPACITY,
                                        XPD_FAULT_CAPACITY,
                                        runner->epoch,
                                        {needed, job->capacity, job->layout}};
    uint64_t top_k = xpd_layout_is(job->layout, XPD_IS_BY_TOKEN) ? job->top_k : 0;
    for (uint64_t i = needed * top_k; i < job->capacity * top_k; i++)
        xpd_output_choice(job, i, -1, 0);
}

bool xpd_cpu_dispatch_collect(xpd_cpu_runner_t *runner, const xpd_job_t *job)
{
    uint32_t experts = xpd_local_experts(&runner->view, job);
    if (runner->chunk == 0 && !take_in(runner, job))
        return false;
    for (uint32_t source = 0; source < runner->view.shape.ranks; source++)
        xpd_counterpart(job, source)->lacked = xpd_cpu_lacks(runner, source);
    /* Rows stay where the first chunk has placed them, whoever is lost later. */
    for (uint32_t source = 0; runner->chunk && source < runner->view.shape.ranks; source++) {
        xpd_intake_t *intake = &runner->intakes[source];
        *intake = XPD_LOAD(xpd_intake_t, &xpd_counterpart(job, source)->intake);
        intake->tokens = experts ? xpd_min(intake->tokens, job->max_tokens) : 0;
    }
    uint32_t needed = place_experts(runner, job, experts);
    if (job->phases == XPD_PHASE_COUNT)
        return true;
    if (runner->chunk == 0 && !runner->early)
        report(runner, job, experts, needed);
    collect_chunk(runner, job, experts);
    if (xpd_pushes_rows(&runner->view, job) && !runner->early)
        push_chunk(runner, job);
    return true;
}
