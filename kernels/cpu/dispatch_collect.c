/* A dispatch's collect: place the experts, then copy each token to its rows. */
#include "kernels/cpu/runner.h"
#include "kernels/scale.h"

#include <string.h>

static void add_counts(xpd_cpu_runner_t *runner, uint32_t source)
{
    const xpd_view_t *view = &runner->view;
    const uint32_t *counts = xpd_counts(xpd_inbox_from(view, runner->slot, source));
    for (uint32_t expert = 0; !runner->lacking[source] && expert < view->local_experts; expert++)
        runner->by_expert[expert] += counts[expert];
}

/* Writes the counts and offsets, and returns the capacity that the output needs. */
static uint32_t place_experts(xpd_cpu_runner_t *runner, const xpd_job_t *job)
{
    const xpd_view_t *view = &runner->view;
    uint32_t tokens = 0, start = 0, needed = 0;
    memset(runner->by_expert, 0, view->local_experts * sizeof *runner->by_expert);
    for (uint32_t source = 0; source < view->shape.ranks; source++) {
        add_counts(runner, source);
        xpd_output_word(job, XPD_ARG_OUT_SOURCE_COUNTS, source, runner->tokens[source]);
        tokens += runner->tokens[source];
    }
    for (uint32_t expert = 0; expert < view->local_experts; expert++) {
        uint32_t count = runner->by_expert[expert];
        uint32_t end = xpd_output_expert(job, expert, start, count);
        needed = end > needed ? end : needed;
        runner->starts[expert] = start;
        start += (uint32_t)xpd_round_up(count, job->alignment);
    }
    if (job->layout == XPD_LAYOUT_BY_TOKEN)
        xpd_output_run(job, 0, 0, tokens);
    uint64_t rows = job->layout == XPD_LAYOUT_BY_TOKEN ? tokens : start;
    runner->streams = xpd_worth_streaming(rows * xpd_row_bytes(&view->shape, job->format));
    return job->layout == XPD_LAYOUT_BY_TOKEN ? tokens : needed;
}

/* Copies a received token to each of its places. */
static void copy_token(xpd_cpu_runner_t *runner, const xpd_job_t *job, uint32_t source,
                       uint32_t index, xpd_whence_t whence)
{
    const xpd_view_t *view = &runner->view;
    char *parcel = xpd_shared_parcel(view, runner->slot, xpd_seat(view, source));
    char *from = xpd_token_row(view, job, parcel, whence.row), *to[XPD_MAX_TOP_K];
    uint64_t bytes = xpd_row_bytes(&view->shape, job->format);
    uint32_t count = 0, most = job->layout == XPD_LAYOUT_BY_TOKEN ? 1 : XPD_MAX_TOP_K;
    for (uint32_t k = 0; k < view->shape.top_k && count < most; k++) {
        uint32_t row = XPD_ONCE(xpd_places(view, job, index)[k].row);
        if (row >= xpd_job_rows(job, view->local_experts))
            continue;
        to[count++] = (char *)job->at[XPD_ARG_OUT_ROWS] + row * bytes;
        if (job->scale_words)
            xpd_columns_put(&runner->columns, row, xpd_output_scales(job, row, row / job->capacity),
                            xpd_token_scales(view, job, from));
        xpd_output_word(job, XPD_ARG_OUT_SOURCES, row,
                        source * view->shape.max_tokens + whence.token);
    }
    if (runner->streams)
        xpd_stream(to, count, from, bytes);
    for (uint32_t i = 0; !runner->streams && i < count; i++)
        memcpy(to[i], from, bytes);
    xpd_courtesy_count(&runner->courtesy, count * (bytes + XPD_CHOICE_COST));
}

/* `by_expert` holds the rows from lower sources. */
static void collect_token(xpd_cpu_runner_t *runner, const xpd_job_t *job, uint32_t source,
                          uint32_t number, uint32_t index)
{
    const xpd_view_t *view = &runner->view;
    uint32_t top_k = view->shape.top_k;
    const xpd_route_t *route = xpd_route(view, xpd_inbox_from(view, runner->slot, source), number);
    uint32_t mask = route->head.mask & xpd_top_k_mask(view);
    *xpd_received(view, job, index) =
        (xpd_received_t){source, mask, number, route->head.first_choice};

    bool by_token = job->layout == XPD_LAYOUT_BY_TOKEN;
    for (uint32_t k = 0; k < top_k; k++) {
        uint32_t expert = xpd_min(XPD_ONCE(route[1 + k].choice.expert), view->local_experts - 1);
        xpd_place_t place = {XPD_NONE, 0};
        if (mask >> k & 1) {
            place.weight = route[1 + k].choice.weight;
            place.row = xpd_output_row(job, index, expert, runner->starts[expert],
                                       runner->by_expert[expert] + route[1 + k].choice.number);
        }
        xpd_places(view, job, index)[k] = place;
        bool placed = xpd_is_placed(place.row);
        if (place.row == XPD_DROPPED)
            *xpd_dropped(view, job, xpd_seat(view, source)) = true;
        if (by_token && index < job->capacity)
            xpd_output_choice(job, (uint64_t)index * top_k + k, placed ? (int32_t)expert : -1,
                              place.weight);
        if (placed && !by_token)
            xpd_output_word(job, XPD_ARG_OUT_WEIGHTS, place.row, xpd_float_bits(place.weight));
    }
    const xpd_whence_t whence = {
        (uint16_t)xpd_min(XPD_ONCE(route->head.token), view->shape.max_tokens - 1),
        (uint16_t)route->head.row};
    if (xpd_calls_go_on(&view->shape))
        *xpd_whence(view, job, index) = whence;
    if (whence.token < xpd_parcel_tokens(&view->shape))
        copy_token(runner, job, source, index, whence);
}

static void collect_first_round(xpd_cpu_runner_t *runner, const xpd_job_t *job)
{
    const xpd_view_t *view = &runner->view;
    uint32_t index = 0;
    memset(runner->by_expert, 0, view->local_experts * sizeof *runner->by_expert);
    for (uint32_t source = 0; source < view->shape.ranks; source++) {
        if (source == view->rank)
            xpd_handle_head(job)->own_first = index;
        for (uint32_t number = 0; number < runner->tokens[source]; number++)
            collect_token(runner, job, source, number, index++);
        add_counts(runner, source);
        uint32_t seat = xpd_seat(view, source);
        if (!xpd_is_remote(view, seat))
            continue;
        uint32_t tokens = runner->tokens[source];
        *xpd_owed(view, job, seat) = (xpd_owed_t){
            tokens, tokens ? xpd_inbox_from(view, runner->slot, source)->label.choices : 0};
    }
    xpd_handle_head(job)->received = index;
    xpd_columns_end(&runner->columns);
    xpd_stream_end();

    if (job->layout != XPD_LAYOUT_BY_TOKEN)
        return;
    uint64_t top_k = view->shape.top_k;
    for (uint64_t i = index * top_k; i < job->capacity * top_k; i++)
        xpd_output_choice(job, i, -1, 0);
}

static void collect_later_round(xpd_cpu_runner_t *runner, const xpd_job_t *job)
{
    const xpd_view_t *view = &runner->view;
    for (uint32_t source = 0; source < view->shape.ranks; source++) {
        xpd_run_t run = xpd_round_received(view, job, source);
        for (uint32_t index = run.first; index < run.end; index++)
            copy_token(runner, job, source, index, *xpd_whence(view, job, index));
    }
    xpd_columns_end(&runner->columns);
}

void xpd_cpu_dispatch_collect(xpd_cpu_runner_t *runner, const xpd_job_t *job)
{
    const xpd_view_t *view = &runner->view;
    runner->streams = false;
    runner->columns.words = job->scale_words;
    runner->columns.step = xpd_scale_step(job);
    uint32_t needed = job->round ? 0 : place_experts(runner, job);
    if (job->phases == XPD_PHASE_COUNT)
        return;
    uint32_t *rows = xpd_expert_rows(view, xpd_record(view, runner->epoch));
    for (uint32_t expert = 0; expert < view->local_experts; expert++)
        XPD_STAMP(rows[expert], job->round ? 0 : runner->by_expert[expert]);
    if (job->round) {
        collect_later_round(runner, job);
        return;
    }
    if (needed > job->capacity)
        runner->skipped = (xpd_fault_t){XPD_ERR_CAPACITY,
                                        XPD_FAULT_CAPACITY,
                                        runner->epoch,
                                        {needed, job->capacity, job->layout}};
    collect_first_round(runner, job);
}
