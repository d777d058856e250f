/* A combine's collect: sum the terms of each of this rank's tokens in the chunk. */
#include "kernels/cpu/runner.h"

#include <string.h>

/* A token's choice. A folded sum goes by `node`, the lowest rank there, and then by rank. */
typedef struct {
    xpd_sent_t sent;
    uint32_t k, node;
} choice_t;

/* Lists those that count, in the order of the sum. */
static uint32_t list_choices(const xpd_view_t *view, const xpd_job_t *job, const uint32_t *lacking,
                             uint32_t token, choice_t *listed)
{
    uint32_t count = 0;
    for (uint32_t k = 0; k < job->top_k; k++) {
        xpd_sent_t sent = XPD_LOAD(xpd_sent_t, xpd_sent(job, token) + k);
        sent.rank = (uint16_t)xpd_min(sent.rank, view->shape.ranks - 1);
        if (sent.expert >= 0 && !xpd_has_bit(lacking, sent.rank))
            listed[count++] = (choice_t){sent, k, sent.rank};
    }
    for (uint32_t i = 0; xpd_folds_nodes(&view->shape) && i < count; i++)
        for (uint32_t j = 0; j < count; j++)
            if (xpd_location(view, listed[i].sent.rank).node ==
                xpd_location(view, listed[j].sent.rank).node)
                listed[i].node = xpd_min(listed[i].node, listed[j].sent.rank);
    for (uint32_t i = 1; !(job->flags & XPD_JOB_UNFOLDED) && i < count; i++) {
        choice_t moving = listed[i];
        uint32_t at = i, key = moving.node << 16 | moving.sent.rank;
        for (; at && (listed[at - 1].node << 16 | listed[at - 1].sent.rank) > key; at--)
            listed[at] = listed[at - 1];
        listed[at] = moving;
    }
    return count;
}

/* Makes a partial sum one term of the next, by way of `*room` unless it is one row already. */
static void round_into(xpd_cpu_worker_t *worker, const xpd_job_t *job, xpd_sum_t *part,
                       xpd_sum_t *whole, char **room)
{
    if (part->count == 1 && part->weights[0] == 1) {
        xpd_add_term(whole, part->rows[0], 1);
    } else if (part->count && xpd_job_packs(job)) {
        xpd_cpu_answer(worker, job, part, worker->packed, false);
        xpd_add_term(whole, xpd_cpu_read(worker, job, worker->packed, room), 1);
    } else if (part->count) {
        xpd_cpu_sum(worker, job, part, *room, false);
        xpd_add_term(whole, *room, 1);
        *room += xpd_round_up(job->row_bytes, 64);
    }
    part->count = 0;
}

static void sum_token(xpd_cpu_worker_t *worker, const xpd_job_t *job, uint64_t token,
                      const choice_t *listed, uint32_t count)
{
    const xpd_cpu_runner_t *runner = worker->runner;
    const float *weights = (const float *)job->at[XPD_ARG_WEIGHTS];
    uint32_t own_first = XPD_ONCE(xpd_handle_head(job)->own_first);
    char *room = worker->sums;
    xpd_sum_t on_rank, on_node, total;
    on_rank.count = on_node.count = total.count = 0;
    for (int arg = XPD_ARG_BIAS_0; arg <= XPD_ARG_BIAS_1; arg++)
        if (job->at[arg])
            xpd_add_term(&total, (const char *)job->at[arg] + token * job->row_bytes, 1);
    for (const choice_t *each = listed, *end = listed + count; each < end; each++) {
        bool folds;
        xpd_term_t term =
            xpd_term_of(&runner->view, job, runner->slot, own_first, &each->sent, each->k,
                        each == listed || each[-1].sent.rank != each->sent.rank,
                        each == listed || each[-1].node != each->node, &folds);
        term.row = xpd_cpu_read(worker, job, term.row, &room);
        if (job->flags & XPD_JOB_UNFOLDED) {
            xpd_add_term(&total, term.row, weights[token * job->top_k + each->k]);
            continue;
        }
        xpd_add_term(&on_rank, term.row, term.weight);
        if (each + 1 == end || each[1].sent.rank != each->sent.rank)
            round_into(worker, job, &on_rank, &on_node, &room);
        if (each + 1 == end || each[1].node != each->node)
            round_into(worker, job, &on_node, &total, &room);
    }
    xpd_cpu_sum(worker, job, &total, (char *)job->at[XPD_ARG_OUT_ROWS] + token * job->row_bytes,
                runner->streams);
}

/* Under node folding, another node's relay says whose terms its sums have. */
static void find_lacking(xpd_cpu_runner_t *runner, const xpd_job_t *job)
{
    const xpd_view_t *view = &runner->view;
    uint32_t *lacking = runner->lacking_terms;
    memcpy(lacking, runner->lacking, sizeof runner->lacking);
    if (!xpd_masks(&view->shape) || !xpd_folds_nodes(&view->shape))
        return;
    for (uint32_t vrank = view->locals; vrank < view->shape.ranks; vrank++) {
        uint32_t rank = xpd_rank_at(view, vrank), relay = xpd_their_relay(view, job, rank);
        uint32_t lacks =
            xpd_relay_lacks(view, runner->slot, rank, relay, xpd_cpu_lacks(runner, relay));
        lacking[rank / 32] = (lacking[rank / 32] & ~(1U << rank % 32)) | lacks << rank % 32;
        xpd_output_word(job, XPD_ARG_OUT_LACKING, rank, lacks);
    }
}

static void collect_token(xpd_cpu_worker_t *worker, const xpd_job_t *job, uint32_t run,
                          uint32_t token)
{
    (void)run;
    const xpd_cpu_runner_t *runner = worker->runner;
    choice_t listed[XPD_MAX_TOP_K];
    uint32_t count = list_choices(&runner->view, job, runner->lacking_terms, token, listed);
    sum_token(worker, job, token, listed, count);
    if (job->extra_bytes)
        sum_token(worker, &runner->side, token, listed, count);
}

static bool has_landed(const xpd_cpu_runner_t *runner, const xpd_job_t *job, uint32_t run,
                       uint32_t token)
{
    (void)run;
    const xpd_view_t *view = &runner->view;
    for (uint32_t k = 0; k < job->top_k; k++) {
        xpd_sent_t sent = xpd_cpu_sent(view, job, token, k);
        if (sent.expert < 0 || !xpd_is_remote(view, xpd_vrank(view, sent.rank)))
            continue;
        xpd_term_t term = xpd_term_of(view, job, runner->slot, 0, &sent, k, true, true, &(bool){0});
        if (!xpd_cpu_has_landed(runner, job, term.row))
            return false;
    }
    return true;
}

bool xpd_cpu_combine_collect(xpd_cpu_runner_t *runner, const xpd_job_t *job)
{
    find_lacking(runner, job);
    runner->streams = xpd_worth_streaming((uint64_t)job->tokens * job->row_bytes);
    xpd_run_t tokens = xpd_chunk_tokens(&runner->view.shape, job, job->tokens, runner->chunk);
    tokens = xpd_cpu_due(runner, job, 0, tokens, has_landed);
    uint64_t bytes = (uint64_t)job->stride * xpd_ceil_div(job->top_k, 2);
    xpd_cpu_do(runner, job, (xpd_cpu_work_t){&tokens, 1, bytes, collect_token, NULL});
    return true;
}
