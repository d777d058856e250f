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

void xpd_cpu_combine_publish(xpd_cpu_runner_t *runner, const xpd_job_t *job)
{
    const xpd_view_t *view = &runner->view;
    uint32_t tokens = xpd_min(XPD_ONCE(xpd_handle_head(job)->received), xpd_max_received(view));
    bool unfolded = job->flags & XPD_JOB_UNFOLDED;
    uint32_t stride = xpd_row_stride(&view->shape, XPD_FORMAT_PLAIN);
    for (uint32_t seat = 0; seat < view->shape.ranks; seat++)
        xpd_head_parcel(view, job, runner->slot, seat, xpd_cpu_parcel(runner, job, 0),
                        xpd_owed_bytes(view, job, seat), false);
    xpd_cpu_begin_shipping(runner);
    for (uint32_t index = 0; index < tokens; index++) {
        const xpd_received_t *received = xpd_received(view, job, index);
        uint32_t source = XPD_ONCE(received->source);
        if (source == view->rank && (job->flags & XPD_JOB_WHOLE))
            continue;
        uint32_t mask = XPD_ONCE(received->mask) & xpd_top_k_mask(view);
        uint32_t seat = xpd_seat(view, source);
        uint32_t rows = unfolded ? (uint32_t)__builtin_popcount(mask) : 1;
        char *to = xpd_combine_rows(
            view, xpd_parcel_to(view, runner->slot, seat),
            unfolded ? XPD_ONCE(received->unfolded_row) : XPD_ONCE(received->folded_row), rows);
        const char *end = to + (uint64_t)rows * stride;
        if (unfolded) {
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

void xpd_cpu_combine_collect(xpd_cpu_runner_t *runner, const xpd_job_t *job)
{
    const xpd_view_t *view = &runner->view;
    uint32_t top_k = view->shape.top_k;
    uint64_t bytes = xpd_row_bytes(&view->shape, XPD_FORMAT_PLAIN);
    const float *weights = (const float *)job->at[XPD_ARG_WEIGHTS];
    for (uint32_t token = 0; token < job->tokens; token++) {
        xpd_sent_t sent[XPD_MAX_TOP_K]; /* A copy, which the client cannot change. */
        memcpy(sent, xpd_sent(view, job, token), top_k * sizeof *sent);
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
