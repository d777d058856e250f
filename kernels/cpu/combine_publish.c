/* A combine's publish answers each received token of the chunk. A relay then sums its node's. */
#include "kernels/cpu/runner.h"

#include <string.h>

static void put_row(xpd_cpu_worker_t *worker, const xpd_job_t *job, char *to, const char *row,
                    bool streams)
{
    if (xpd_job_packs(job))
        xpd_cpu_pack(worker, job, row ? row : memset(worker->unpacked, 0, job->row_bytes), to);
    else if (row && streams)
        xpd_stream(&to, 1, row, job->row_bytes);
    else if (row)
        memcpy(to, row, job->row_bytes);
    else
        memset(to, 0, job->row_bytes);
    xpd_yield_count(&worker->yield, job->row_bytes);
}

static void answer_token(xpd_cpu_worker_t *worker, const xpd_job_t *job, uint32_t vrank,
                         uint32_t index, const xpd_received_t *received)
{
    const xpd_cpu_runner_t *runner = worker->runner;
    const xpd_view_t *view = &runner->view;
    bool streams = runner->streams && !xpd_is_remote(view, vrank); /* A shipper reads at once. */
    char *parcel = xpd_answer_parcel(view, job, runner->slot, vrank);
    uint32_t row = xpd_answer_rows(view, job, vrank, received).first;
    xpd_stamp_partial(view, job, runner->epoch, runner->slot, vrank, row);
    if (xpd_layout_is(job->layout, XPD_IS_BY_TOKEN)) {
        put_row(worker, job, xpd_ring_row(view, job, parcel, row), xpd_input_row(view, job, index),
                streams);
        return;
    }
    xpd_sum_t fold = {.count = 0};
    for (uint32_t left = received->mask & xpd_top_k_mask(job); left; left &= left - 1) {
        xpd_place_t place = XPD_LOAD(xpd_place_t, xpd_places(job, index) + __builtin_ctz(left));
        const char *input = xpd_input_row(view, job, place.row);
        if (job->flags & XPD_JOB_UNFOLDED)
            put_row(worker, job, xpd_ring_row(view, job, parcel, row++), input, streams);
        else
            xpd_add_term(&fold, input, place.weight);
    }
    if (!(job->flags & XPD_JOB_UNFOLDED))
        xpd_cpu_answer(worker, job, &fold, xpd_ring_row(view, job, parcel, row), streams);
}

/* Other nodes' runs come first, so that theirs ship meanwhile. */
static uint32_t vrank_of(const xpd_view_t *view, uint32_t run)
{
    return (view->locals + run) % view->shape.ranks;
}

static void answer(xpd_cpu_worker_t *worker, const xpd_job_t *job, uint32_t run, uint32_t index)
{
    const xpd_cpu_runner_t *runner = worker->runner;
    const xpd_view_t *view = &runner->view;
    uint32_t vrank = vrank_of(view, run), source = xpd_rank_at(view, vrank);
    xpd_received_t received = XPD_LOAD(xpd_received_t, xpd_received(job, index));
    if (job->extra_bytes && !xpd_reads_input(view, &runner->side, source))
        answer_token(worker, &runner->side, vrank, index, &received);
    if (!xpd_reads_input(view, job, source))
        answer_token(worker, job, vrank, index, &received);
    for (uint32_t k = 0; xpd_job_is_in_place(job) && k < job->top_k; k++)
        xpd_push_locator(view, job, runner->slot, &received, k,
                         XPD_LOAD(xpd_place_t, xpd_places(job, index) + k));
}

static void ship_answer(const xpd_cpu_runner_t *runner, const xpd_job_t *job, uint32_t run,
                        uint32_t index)
{
    uint32_t vrank = vrank_of(&runner->view, run);
    xpd_received_t received = XPD_LOAD(xpd_received_t, xpd_received(job, index));
    xpd_cpu_filled(runner, vrank, xpd_answer_rows(&runner->view, job, vrank, &received).end);
}

/* The first of a source's received tokens that is not before its token `token`. */
static uint32_t find_token(const xpd_job_t *job, const xpd_intake_t *owed, uint32_t token)
{
    uint32_t low = owed->first, high = token ? owed->first + owed->tokens : low;
    while (low < high && token < owed->dispatched) {
        uint32_t middle = low + (high - low) / 2;
        if (xpd_received(job, middle)->token < token)
            low = middle + 1;
        else
            high = middle;
    }
    return high;
}

uint32_t xpd_cpu_last_chunk(const xpd_cpu_runner_t *runner, const xpd_job_t *job)
{
    uint32_t most = xpd_min(XPD_ONCE(xpd_handle_head(job)->most_tokens), job->max_tokens);
    return xpd_later_chunks(&runner->view.shape, job, most);
}

xpd_run_t xpd_cpu_answered(const xpd_cpu_runner_t *runner, const xpd_job_t *job, uint32_t source)
{
    xpd_intake_t owed = xpd_owed(job, source);
    xpd_run_t tokens = xpd_chunk_tokens(&runner->view.shape, job, owed.dispatched, runner->chunk);
    if (tokens.first == tokens.end)
        return (xpd_run_t){0, 0};
    return (xpd_run_t){find_token(job, &owed, tokens.first), find_token(job, &owed, tokens.end)};
}

void xpd_cpu_combine_publish(xpd_cpu_runner_t *runner, const xpd_job_t *job)
{
    const xpd_view_t *view = &runner->view;
    uint32_t ranks = view->shape.ranks, last = xpd_cpu_last_chunk(runner, job);
    uint64_t answered = 0;
    for (uint32_t i = 0; i < ranks; i++) {
        uint32_t vrank = vrank_of(view, i);
        xpd_run_t run = xpd_cpu_answered(runner, job, xpd_rank_at(view, vrank));
        bool own = vrank == view->vrank && (job->flags & XPD_JOB_WHOLE); /* It reads the input. */
        runner->runs[i] = own ? (xpd_run_t){0, 0} : run;
        answered += run.end - run.first;
        if (runner->chunk == 0)
            xpd_head_combine(view, job, runner->slot, runner->origin, last, vrank);
        if (xpd_is_remote(view, vrank))
            xpd_label_answers(view, job, runner->slot, runner->chunk, vrank, run);
    }
    if (!xpd_relays(view, job))
        xpd_cpu_begin_shipping(runner);
    runner->streams = xpd_worth_streaming(answered * job->row_bytes);
    bool moves = !xpd_job_is_in_place(job) || xpd_spans_nodes(view);
    xpd_cpu_do(runner, job,
               (xpd_cpu_work_t){runner->runs, ranks, moves ? xpd_cpu_token_bytes(view, job) : 0,
                                answer, xpd_relays(view, job) ? NULL : ship_answer});
}

static void relay_row(xpd_cpu_worker_t *worker, const xpd_job_t *job, uint32_t vrank, uint32_t row)
{
    const xpd_cpu_runner_t *runner = worker->runner;
    const xpd_view_t *view = &runner->view;
    xpd_sum_t sum = {.count = 0};
    char *room = worker->sums;
    for (uint32_t local = 0; local < view->locals && sum.count < XPD_MAX_TERMS; local++) {
        const char *term = xpd_partials_row(view, job, runner->epoch, runner->slot, local, vrank,
                                            row, runner->lacking);
        xpd_add_term(&sum, xpd_cpu_read(worker, job, term, &room), 1);
    }
    xpd_cpu_answer(worker, job, &sum,
                   xpd_ring_row(view, job, xpd_parcel_to(view, runner->slot, vrank), row), false);
}

static void relay(xpd_cpu_worker_t *worker, const xpd_job_t *job, uint32_t run, uint32_t row)
{
    uint32_t vrank = vrank_of(&worker->runner->view, run);
    if (job->extra_bytes)
        relay_row(worker, &worker->runner->side, vrank, row);
    relay_row(worker, job, vrank, row);
}

static void ship_sum(const xpd_cpu_runner_t *runner, const xpd_job_t *job, uint32_t run,
                     uint32_t row)
{
    (void)job;
    xpd_cpu_filled(runner, vrank_of(&runner->view, run), row + 1);
}

void xpd_cpu_combine_relay(xpd_cpu_runner_t *runner, const xpd_job_t *job)
{
    const xpd_view_t *view = &runner->view;
    for (uint32_t i = 0; i < xpd_remotes(view); i++)
        runner->runs[i] = xpd_relayed_rows(view, job, runner->slot, runner->chunk,
                                           vrank_of(view, i), runner->lacking, true);
    xpd_cpu_begin_shipping(runner);
    xpd_cpu_do(runner, job,
               (xpd_cpu_work_t){runner->runs, xpd_remotes(view), job->stride, relay, ship_sum});
}
