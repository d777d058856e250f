/*
 * A combine. In a whole call, a rank's answers to itself skip the window: its collect works them
 * out from the input, with the same roundings.
 */
#include "kernels/cpu/runner.h"

#include <string.h>

typedef struct {
    const void *rows[2 + XPD_MAX_TOP_K];
    float weights[2 + XPD_MAX_TOP_K];
    uint32_t count;
} terms_t;

static void add_term(terms_t *terms, const void *row, float weight)
{
    if (!row)
        return;
    terms->rows[terms->count] = row;
    terms->weights[terms->count++] = weight;
}

static void sum(xpd_cpu_runner_t *runner, const terms_t *terms, void *to)
{
    const xpd_shape_t *shape = &runner->view.shape;
    runner->rows->sum(terms->rows, terms->weights, terms->count, shape->dtype, shape->hidden, to);
    xpd_courtesy_count(&runner->courtesy,
                       (1ULL + terms->count) * xpd_row_bytes(shape, XPD_FORMAT_PLAIN));
}

static const char *choice_row(const xpd_view_t *view, const xpd_job_t *job, uint32_t index,
                              uint32_t k)
{
    return xpd_input_row(view, job, XPD_ONCE(xpd_places(view, job, index)[k].row));
}

static void fold(xpd_cpu_runner_t *runner, const xpd_job_t *job, uint32_t index, void *to)
{
    const xpd_view_t *view = &runner->view;
    terms_t terms = {.count = 0};
    for (uint32_t k = 0; k < view->shape.top_k; k++)
        add_term(&terms, choice_row(view, job, index, k), xpd_places(view, job, index)[k].weight);
    sum(runner, &terms, to);
}

static void copy_or_zero(xpd_cpu_runner_t *runner, char *to, const char *row)
{
    size_t bytes = xpd_row_bytes(&runner->view.shape, XPD_FORMAT_PLAIN);
    if (row)
        memcpy(to, row, bytes);
    else
        memset(to, 0, bytes);
    xpd_courtesy_count(&runner->courtesy, bytes);
}

/* Each parcel starts with row `first_row`. */
static void pack(xpd_cpu_runner_t *runner, const xpd_job_t *job, xpd_run_t run, uint32_t first_row)
{
    const xpd_view_t *view = &runner->view;
    uint32_t stride = xpd_row_stride(&view->shape, XPD_FORMAT_PLAIN);
    for (uint32_t index = run.first; index < run.end; index++) {
        uint32_t source = XPD_ONCE(xpd_received(view, job, index)->source), mask;
        if (source == view->rank && (job->flags & XPD_JOB_WHOLE))
            continue;
        uint32_t seat = xpd_seat(view, source);
        xpd_run_t rows = xpd_answer_rows(view, job, index, &mask);
        char *to = xpd_combine_rows(view, xpd_parcel_to(view, runner->slot, seat),
                                    rows.first - first_row, rows.end - rows.first);
        const char *end = to + (uint64_t)(rows.end - rows.first) * stride;
        if (job->flags & XPD_JOB_UNFOLDED) {
            for (; mask; mask &= mask - 1, to += stride)
                copy_or_zero(runner, to,
                             choice_row(view, job, index, (uint32_t)__builtin_ctz(mask)));
        } else if (job->layout == XPD_LAYOUT_BY_TOKEN) {
            copy_or_zero(runner, to, xpd_input_row(view, job, index));
        } else {
            fold(runner, job, index, to);
        }
        xpd_cpu_filled(runner, seat, end);
    }
}

void xpd_cpu_combine_publish(xpd_cpu_runner_t *runner, const xpd_job_t *job)
{
    const xpd_view_t *view = &runner->view;
    for (uint32_t seat = 0; seat < view->shape.ranks; seat++) {
        xpd_parcel_t parcel = xpd_cpu_parcel(runner, job, 0);
        if (xpd_cpu_masked_from(view, xpd_seated(view, seat))) /* Its node may not know yet. */
            parcel.signature = XPD_SIGNATURE_MASKED;
        xpd_head_parcel(view, job, runner->slot, seat, parcel, xpd_answer_bytes(view, job, seat),
                        false);
    }
    xpd_cpu_begin_shipping(runner);
    if (!xpd_has_rounds(&view->shape)) {
        uint32_t tokens = xpd_min(XPD_ONCE(xpd_handle_head(job)->received), xpd_max_received(view));
        pack(runner, job, (xpd_run_t){0, tokens}, 0);
        return;
    }
    for (uint32_t source = 0; source < view->shape.ranks; source++) {
        xpd_run_t run = xpd_round_received(view, job, source);
        pack(runner, job, run, xpd_answer_run(view, job, run).first);
    }
}

/* The row that answers choice k of one of this rank's tokens; NULL if it was dropped here. */
static const char *answer(xpd_cpu_runner_t *runner, const xpd_job_t *job, const xpd_sent_t *sent,
                          uint32_t k)
{
    const xpd_view_t *view = &runner->view;
    bool unfolded = job->flags & XPD_JOB_UNFOLDED;
    if (sent->rank != view->rank || !(job->flags & XPD_JOB_WHOLE))
        return xpd_combine_rows(view,
                                xpd_parcel_from(view, runner->slot, xpd_seat(view, sent->rank)),
                                unfolded ? sent->unfolded_row : sent->folded_row, 1);
    uint32_t index = xpd_min(XPD_ONCE(xpd_handle_head(job)->own_first) + sent->folded_row,
                             xpd_max_received(view) - 1);
    if (unfolded)
        return choice_row(view, job, index, k);
    if (job->layout == XPD_LAYOUT_BY_TOKEN)
        return xpd_input_row(view, job, index);
    fold(runner, job, index, runner->row);
    return runner->row;
}

static void add_by_rank(xpd_cpu_runner_t *runner, const xpd_job_t *job, const xpd_sent_t *sent,
                        terms_t *terms)
{
    uint32_t top_k = runner->view.shape.top_k;
    for (uint32_t lowest = 0;;) {
        uint32_t next = top_k;
        for (uint32_t k = 0; k < top_k; k++)
            if (sent[k].expert >= 0 && sent[k].rank >= lowest &&
                (next == top_k || sent[k].rank < sent[next].rank))
                next = k;
        if (next == top_k)
            return;
        add_term(terms, answer(runner, job, &sent[next], next), 1);
        lowest = sent[next].rank + 1U;
    }
}

/* A later round's parcels start with its first row from each rank, which `tokens` remembers. */
static void count_from_round(xpd_cpu_runner_t *runner, const xpd_job_t *job, xpd_sent_t *sent)
{
    for (const xpd_sent_t *end = sent + runner->view.shape.top_k; sent < end; sent++) {
        if (sent->expert < 0)
            continue;
        uint32_t *first = &runner->tokens[xpd_min(sent->rank, XPD_MAX_RANKS - 1)];
        if (*first == XPD_NONE)
            *first = job->flags & XPD_JOB_UNFOLDED ? sent->unfolded_row : sent->folded_row;
        sent->unfolded_row -= *first;
        sent->folded_row = (uint16_t)(sent->folded_row - *first);
    }
}

void xpd_cpu_combine_collect(xpd_cpu_runner_t *runner, const xpd_job_t *job)
{
    const xpd_view_t *view = &runner->view;
    uint32_t top_k = view->shape.top_k;
    uint64_t bytes = xpd_row_bytes(&view->shape, XPD_FORMAT_PLAIN);
    const float *weights = (const float *)job->at[XPD_ARG_WEIGHTS];
    xpd_run_t tokens = xpd_round_sent(view, job, job->round);
    memset(runner->tokens, 0xff, view->shape.ranks * sizeof *runner->tokens);
    for (uint32_t token = tokens.first; token < tokens.end; token++) {
        xpd_sent_t sent[XPD_MAX_TOP_K]; /* A copy, which the client cannot change. */
        memcpy(sent, xpd_sent(view, job, token), top_k * sizeof *sent);
        for (uint32_t k = 0; k < top_k; k++)
            if (runner->lacking[xpd_min(sent[k].rank, view->shape.ranks - 1)])
                sent[k].expert = -1;
        if (job->round)
            count_from_round(runner, job, sent);
        terms_t terms = {.count = 0};
        for (int arg = XPD_ARG_BIAS_0; arg <= XPD_ARG_BIAS_1; arg++)
            if (job->at[arg])
                add_term(&terms, (const char *)job->at[arg] + token * bytes, 1);
        if (job->flags & XPD_JOB_UNFOLDED) {
            for (uint32_t k = 0; k < top_k; k++)
                if (sent[k].expert >= 0)
                    add_term(&terms, answer(runner, job, &sent[k], k), weights[token * top_k + k]);
        } else {
            add_by_rank(runner, job, sent, &terms);
        }
        sum(runner, &terms, (char *)job->at[XPD_ARG_OUT_ROWS] + token * bytes);
    }
}
