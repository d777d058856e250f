/* A combine's collect: sum the answers to each of this rank's tokens. */
#include "kernels/cpu/answers.h"

#include <string.h>

static bool skips_window(const xpd_view_t *view, const xpd_job_t *job, const xpd_sent_t *sent)
{
    return sent->rank == view->rank && (job->flags & XPD_JOB_WHOLE);
}

static xpd_locator_t locator_of(const xpd_cpu_runner_t *runner, const xpd_sent_t *sent)
{
    const xpd_view_t *view = &runner->view;
    return *(const volatile xpd_locator_t *)xpd_locator(
        view, xpd_inbox_from(view, runner->slot, sent->rank), sent->unfolded_row);
}

/* Like answer(), from the in-place area of another rank of this node. */
static const char *answer_in_place(xpd_cpu_runner_t *runner, const xpd_job_t *job,
                                   const xpd_sent_t *sent, uint32_t k, char *room)
{
    const xpd_view_t *view = &runner->view;
    uint32_t seat = xpd_seat(view, sent[k].rank);
    xpd_locator_t first = locator_of(runner, &sent[k]);
    if ((job->flags & XPD_JOB_UNFOLDED) || !first.folds)
        return xpd_located_row(view, seat, first.offset);
    xpd_terms_t terms = {.count = 0};
    for (uint32_t other = k; other < view->shape.top_k; other++) {
        if (sent[other].expert < 0 || sent[other].rank != sent[k].rank)
            continue;
        xpd_locator_t locator = locator_of(runner, &sent[other]);
        xpd_add_term(&terms, xpd_located_row(view, seat, locator.offset), locator.weight);
    }
    xpd_cpu_sum(runner, &terms, room, false);
    return room;
}

/*
 * The row that answers choice k of one of this rank's tokens. If it is a fold, k is the first
 * choice on its rank, and it may be made in that choice's room.
 */
static const char *answer(xpd_cpu_runner_t *runner, const xpd_job_t *job, const xpd_sent_t *sent,
                          uint32_t k)
{
    const xpd_view_t *view = &runner->view;
    bool unfolded = job->flags & XPD_JOB_UNFOLDED;
    if (skips_window(view, job, &sent[k])) {
        uint32_t index = xpd_min(XPD_ONCE(xpd_handle_head(job)->own_first) + sent[k].folded_row,
                                 xpd_max_received(view) - 1);
        return unfolded ? xpd_choice_row(view, job, index, k)
                        : xpd_cpu_fold(runner, job, index, runner->row, false);
    }
    uint32_t seat = xpd_seat(view, sent[k].rank);
    if (xpd_job_is_in_place(job) && !xpd_is_remote(view, seat))
        return answer_in_place(runner, job, sent, k,
                               runner->folds + k * xpd_row_stride(&view->shape, XPD_FORMAT_PLAIN));
    return xpd_combine_rows(view, xpd_parcel_from(view, runner->slot, seat),
                            unfolded ? sent[k].unfolded_row : sent[k].folded_row, 1);
}

/* Takes the sum from the node of choice k, which stands for all the token's choices there. */
static const char *relayed(const xpd_cpu_runner_t *runner, xpd_sent_t *sent, uint32_t k)
{
    const xpd_view_t *view = &runner->view;
    uint32_t node = xpd_whereabouts(view, sent[k].rank).node;
    for (uint32_t other = 0; other < view->shape.top_k; other++)
        if (xpd_whereabouts(view, sent[other].rank).node == node)
            sent[other].expert = -1;
    char *parcel = xpd_parcel_from(view, runner->slot, xpd_relay(view, view->seat, node));
    return xpd_combine_rows(view, parcel, sent[k].node_row, 1);
}

static void add_by_rank(xpd_cpu_runner_t *runner, const xpd_job_t *job, xpd_sent_t *sent,
                        xpd_terms_t *terms)
{
    const xpd_view_t *view = &runner->view;
    uint32_t top_k = view->shape.top_k;
    for (uint32_t lowest = 0;;) {
        uint32_t next = top_k;
        for (uint32_t k = 0; k < top_k; k++)
            if (sent[k].expert >= 0 && sent[k].rank >= lowest &&
                (next == top_k || sent[k].rank < sent[next].rank))
                next = k;
        if (next == top_k)
            return;
        bool by_node =
            xpd_job_folds_nodes(view, job) && xpd_whereabouts(view, sent[next].rank).node;
        xpd_add_term(terms, by_node ? relayed(runner, sent, next) : answer(runner, job, sent, next),
                     1);
        lowest = sent[next].rank + 1U;
    }
}

/* A later round's parcels start with its first row from each rank, which `tokens` remembers. */
static void count_from_round(xpd_cpu_runner_t *runner, const xpd_job_t *job, xpd_sent_t *sent)
{
    for (const xpd_sent_t *end = sent + runner->view.shape.top_k; sent < end; sent++) {
        if (sent->expert < 0 || skips_window(&runner->view, job, sent))
            continue;
        uint32_t *first = &runner->tokens[sent->rank];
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
    uint32_t lag = xpd_job_folds_nodes(view, job);
    if (job->round < lag)
        return;
    xpd_run_t tokens = xpd_round_sent(view, job, job->round - lag);
    bool streams = xpd_worth_streaming(job->tokens * bytes);
    memset(runner->tokens, 0xff, view->shape.ranks * sizeof *runner->tokens);
    for (uint32_t token = tokens.first; token < tokens.end; token++) {
        xpd_sent_t sent[XPD_MAX_TOP_K]; /* A copy, which the client cannot change. */
        memcpy(sent, xpd_sent(view, job, token), top_k * sizeof *sent);
        for (uint32_t k = 0; k < top_k; k++) {
            sent[k].rank = (uint16_t)xpd_min(sent[k].rank, view->shape.ranks - 1);
            if (runner->lacking[sent[k].rank])
                sent[k].expert = -1;
        }
        if (job->round > lag)
            count_from_round(runner, job, sent);
        xpd_terms_t terms = {.count = 0};
        for (int arg = XPD_ARG_BIAS_0; arg <= XPD_ARG_BIAS_1; arg++)
            if (job->at[arg])
                xpd_add_term(&terms, (const char *)job->at[arg] + token * bytes, 1);
        if (job->flags & XPD_JOB_UNFOLDED) {
            for (uint32_t k = 0; k < top_k; k++)
                if (sent[k].expert >= 0)
                    xpd_add_term(&terms, answer(runner, job, sent, k), weights[token * top_k + k]);
        } else {
            add_by_rank(runner, job, sent, &terms);
        }
        xpd_cpu_sum(runner, &terms, (char *)job->at[XPD_ARG_OUT_ROWS] + token * bytes, streams);
    }
    xpd_stream_end();
}
