/*
 * A combine's publish: answer each received token. In a whole call, a rank's answers to itself skip
 * the window: its collect works them out from the input, with the same roundings.
 */
#include "kernels/cpu/answers.h"

#include <stdatomic.h>
#include <string.h>

static void put_row(xpd_cpu_runner_t *runner, char *to, const char *row, bool streams)
{
    size_t bytes = xpd_row_bytes(&runner->view.shape, XPD_FORMAT_PLAIN);
    if (row == to)
        return;
    if (row && streams)
        xpd_stream(&to, 1, row, bytes);
    else if (row)
        memcpy(to, row, bytes);
    else
        memset(to, 0, bytes);
    xpd_courtesy_count(&runner->courtesy, bytes);
}

/* Answers either the remote sources or the local. Each parcel starts with row `first_row`. */
static void pack(xpd_cpu_runner_t *runner, const xpd_job_t *job, xpd_run_t run, uint32_t first_row,
                 bool remote)
{
    const xpd_view_t *view = &runner->view;
    uint32_t stride = xpd_row_stride(&view->shape, XPD_FORMAT_PLAIN);
    bool streams = runner->streams && !remote; /* A shipper reads its rows at once. */
    for (uint32_t index = run.first; index < run.end; index++) {
        uint32_t source = XPD_ONCE(xpd_received(view, job, index)->source), mask;
        uint32_t seat = xpd_seat(view, source);
        if (xpd_is_remote(view, seat) != remote ||
            (source == view->rank && (job->flags & XPD_JOB_WHOLE)))
            continue;
        xpd_run_t rows = xpd_answer_rows(view, job, index, &mask);
        char *to = xpd_combine_rows(view, xpd_parcel_to(view, runner->slot, seat),
                                    rows.first - first_row, rows.end - rows.first);
        const char *end = to + (uint64_t)(rows.end - rows.first) * stride;
        if (job->flags & XPD_JOB_UNFOLDED)
            for (; mask; mask &= mask - 1, to += stride)
                put_row(runner, to, xpd_choice_row(view, job, index, (uint32_t)__builtin_ctz(mask)),
                        streams);
        else
            put_row(runner, to, xpd_cpu_fold(runner, job, index, to, streams), streams);
        xpd_cpu_filled(runner, seat, end);
    }
}

static void push_locators(const xpd_cpu_runner_t *runner, const xpd_job_t *job, uint32_t tokens)
{
    const xpd_view_t *view = &runner->view;
    for (uint32_t index = 0; index < tokens; index++) {
        xpd_received_t received = *xpd_received(view, job, index);
        atomic_signal_fence(memory_order_seq_cst); /* From here on, only the copy is read. */
        uint32_t seat = xpd_seat(view, received.source), number = received.unfolded_row;
        if (xpd_is_remote(view, seat) || seat == view->seat)
            continue;
        xpd_flag_t *inbox = xpd_inbox_to(view, runner->slot, seat);
        for (uint32_t mask = received.mask & xpd_top_k_mask(view); mask; mask &= mask - 1, number++)
            *xpd_locator(view, inbox, number) =
                xpd_locate(view, job, xpd_places(view, job, index)[__builtin_ctz(mask)],
                           number == received.unfolded_row);
    }
}

static void pack_round(xpd_cpu_runner_t *runner, const xpd_job_t *job, uint32_t seat)
{
    const xpd_view_t *view = &runner->view;
    xpd_run_t run = xpd_round_received(view, job, xpd_seated(view, seat));
    pack(runner, job, run, xpd_answer_run(view, job, run).first, xpd_is_remote(view, seat));
}

static void head(xpd_cpu_runner_t *runner, const xpd_job_t *job, uint32_t seat, uint64_t bytes)
{
    const xpd_view_t *view = &runner->view;
    xpd_parcel_t parcel = xpd_cpu_parcel(runner, job, 0);
    if (xpd_cpu_masked_from(view, xpd_seated(view, seat))) /* Its node may not know yet. */
        parcel.signature = XPD_SIGNATURE_MASKED;
    xpd_head_parcel(view, job, runner->slot, seat, parcel, bytes, false);
}

/* A received token's row in its dispatch's parcel, and so in a tray and in its relay's parcel. */
static uint32_t node_row(const xpd_view_t *view, const xpd_job_t *job, uint32_t index)
{
    return xpd_min(XPD_ONCE(xpd_whence(view, job, index)->row), xpd_parcel_rows(&view->shape) - 1);
}

static uint32_t node_rows(const xpd_view_t *view, const xpd_job_t *job, xpd_run_t run)
{
    return run.first < run.end ? node_row(view, job, run.end - 1) + 1 : 0;
}

static void fill_tray(xpd_cpu_runner_t *runner, const xpd_job_t *job, uint32_t seat)
{
    const xpd_view_t *view = &runner->view;
    xpd_run_t run = xpd_round_received(view, job, xpd_seated(view, seat));
    xpd_tray_t *tray = xpd_tray(view, view->seat, job->round, seat);
    uint32_t rows = tray->rows = node_rows(view, job, run);
    memset(tray->present, false, rows);
    for (uint32_t index = run.first; index < run.end; index++) {
        uint32_t row = node_row(view, job, index);
        char *to = xpd_tray_row(view, tray, row);
        put_row(runner, to, xpd_cpu_fold(runner, job, index, to, false), false);
        tray->present[row] = true;
    }
}

static uint32_t count_relayed(const xpd_view_t *view, const xpd_job_t *job, uint32_t seat)
{
    uint64_t rows = node_rows(view, job, xpd_round_received(view, job, xpd_seated(view, seat)));
    for (uint32_t local = 0; local < view->locals; local++)
        if (local != view->seat)
            rows = xpd_larger(rows, XPD_ONCE(xpd_tray(view, local, job->round, seat)->rows));
    return xpd_min((uint32_t)rows, xpd_parcel_rows(&view->shape));
}

static void relay(xpd_cpu_runner_t *runner, const xpd_job_t *job, uint32_t seat, uint32_t rows)
{
    const xpd_view_t *view = &runner->view;
    xpd_run_t own = xpd_round_received(view, job, xpd_seated(view, seat));
    char *to = xpd_parcel_to(view, runner->slot, seat);
    for (uint32_t row = 0; row < rows; row++) {
        xpd_terms_t terms = {.count = 0};
        for (uint32_t local = 0; local < view->locals; local++) {
            if (local != view->seat) {
                xpd_tray_t *tray = xpd_tray(view, local, job->round, seat);
                if (row < tray->rows && tray->present[row])
                    xpd_add_term(&terms, xpd_tray_row(view, tray, row), 1);
            } else if (own.first < own.end && node_row(view, job, own.first) == row) {
                xpd_add_term(&terms, xpd_cpu_fold(runner, job, own.first++, runner->row, false), 1);
            }
        }
        xpd_cpu_sum(runner, &terms, to, false);
        to += xpd_row_stride(&view->shape, XPD_FORMAT_PLAIN);
        xpd_cpu_filled(runner, seat, to);
    }
}

static bool is_relay(const xpd_view_t *view, uint32_t seat)
{
    return xpd_is_remote(view, seat) && xpd_relay(view, seat, 0) == view->seat;
}

/* As proto/folding.h has it. */
static void publish_by_node(xpd_cpu_runner_t *runner, const xpd_job_t *job)
{
    const xpd_view_t *view = &runner->view;
    xpd_job_t before = *job;
    before.round--;
    for (uint32_t seat = 0; seat < view->shape.ranks; seat++) {
        uint32_t rows = job->round && is_relay(view, seat) ? count_relayed(view, &before, seat) : 0;
        runner->tokens[seat] = rows;
        head(runner, job, seat, (uint64_t)rows * xpd_row_stride(&view->shape, XPD_FORMAT_PLAIN));
    }
    xpd_cpu_begin_shipping(runner);
    for (uint32_t seat = view->locals; seat < view->shape.ranks; seat++)
        if (runner->tokens[seat])
            relay(runner, &before, seat, runner->tokens[seat]);
    for (uint32_t seat = 0; job->round && seat < view->locals; seat++)
        pack_round(runner, &before, seat);
    if (job->round && !xpd_has_rounds(&view->shape)) /* The only set of trays is being read. */
        return;
    for (uint32_t seat = view->locals; seat < view->shape.ranks; seat++)
        if (!is_relay(view, seat))
            fill_tray(runner, job, seat);
}

/* What is for other nodes comes first, so that it ships meanwhile. */
void xpd_cpu_combine_publish(xpd_cpu_runner_t *runner, const xpd_job_t *job)
{
    const xpd_view_t *view = &runner->view;
    runner->streams = false;
    if (xpd_job_folds_nodes(view, job)) {
        publish_by_node(runner, job);
        return;
    }
    for (uint32_t seat = 0; seat < view->shape.ranks; seat++)
        head(runner, job, seat, xpd_answer_bytes(view, job, seat));
    xpd_cpu_begin_shipping(runner);
    if (!xpd_has_rounds(&view->shape)) {
        uint32_t tokens = xpd_min(XPD_ONCE(xpd_handle_head(job)->received), xpd_max_received(view));
        runner->streams =
            xpd_worth_streaming(tokens * xpd_row_bytes(&view->shape, XPD_FORMAT_PLAIN));
        if (view->nodes > 1)
            pack(runner, job, (xpd_run_t){0, tokens}, 0, true);
        if (xpd_job_is_in_place(job))
            push_locators(runner, job, tokens);
        else
            pack(runner, job, (xpd_run_t){0, tokens}, 0, false);
        xpd_stream_end();
        return;
    }
    for (uint32_t i = 0; i < view->shape.ranks; i++)
        pack_round(runner, job, (view->locals + i) % view->shape.ranks);
}
