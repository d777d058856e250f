/* A dispatch's publish: number every choice, and then push each chunk's routes and rows. */
#include "kernels/cpu/runner.h"

#include <string.h>

static xpd_home_t home_of(const xpd_view_t *view, const xpd_job_t *job, uint32_t expert)
{
    return job->experts == view->shape.experts
               ? xpd_tables(view)->homes[expert]
               : xpd_home_in_runs(job->experts, view->shape.ranks, expert);
}

static xpd_sent_t given_choice(const xpd_view_t *view, const xpd_job_t *job, uint32_t token,
                               uint32_t k)
{
    if (job->flags & XPD_JOB_REPEAT)
        return xpd_cpu_sent(view, job, token, k);
    uint32_t index = token * job->top_k + k;
    const float *weights = (const float *)job->at[XPD_ARG_WEIGHTS];
    int64_t id = xpd_job_id(job, index);
    /* The library has refused bad ids; this only guards the daemon. */
    bool goes = (uint64_t)id < job->experts &&
                !xpd_job_bars(job, view->shape.ranks, token, home_of(view, job, (uint32_t)id).rank);
    return (xpd_sent_t){.expert = (int16_t)(goes ? id : -1),
                        .weight = weights ? weights[index] : 1};
}

/* The ranks or the nodes that one token goes to. */
typedef struct {
    uint16_t members[XPD_MAX_TOP_K];
    uint32_t count;
} set_t;

/* Returns whether it is new. */
static bool add(set_t *set, uint16_t member)
{
    for (uint32_t i = 0; i < set->count; i++)
        if (set->members[i] == member)
            return false;
    set->members[set->count++] = member;
    return true;
}

static void number_token(xpd_cpu_runner_t *runner, const xpd_job_t *job, uint32_t token)
{
    const xpd_view_t *view = &runner->view;
    set_t readers = {.count = 0}, nodes = {.count = 0};
    for (uint32_t k = 0; k < job->top_k; k++) {
        xpd_sent_t sent = given_choice(view, job, token, k);
        if (sent.expert >= 0) {
            sent.rank = home_of(view, job, (uint32_t)sent.expert).rank;
            uint16_t node = xpd_location(view, sent.rank).node;
            runner->tokens[sent.rank] += add(&readers, sent.rank);
            runner->by_node[node] += add(&nodes, node);
            sent.rows = (xpd_rows_t){runner->tokens[sent.rank] - 1, runner->by_node[node] - 1,
                                     runner->choices[sent.rank]++};
            xpd_numbers(job, token)[k] = runner->by_expert[sent.expert]++;
        }
        xpd_sent(job, token)[k] = sent;
    }
    xpd_yield_count(&runner->own.yield, job->top_k * XPD_CHOICE_COST);
}

static void head_parcels(xpd_cpu_runner_t *runner, const xpd_job_t *job)
{
    const xpd_view_t *view = &runner->view;
    memset(runner->by_expert, 0, job->experts * sizeof *runner->by_expert);
    memset(runner->tokens, 0, view->shape.ranks * sizeof *runner->tokens);
    memset(runner->choices, 0, view->shape.ranks * sizeof *runner->choices);
    memset(runner->by_node, 0, view->nodes * sizeof *runner->by_node);
    xpd_handle_head(job)->origin = runner->origin;
    for (uint32_t token = 0; token < job->tokens; token++)
        number_token(runner, job, token);
    for (uint32_t e = 0; e < job->experts; e++) {
        xpd_home_t home = home_of(view, job, e);
        xpd_counts(xpd_inbox_to(view, runner->slot, xpd_vrank(view, home.rank)))[home.local] =
            runner->by_expert[e];
    }
    for (uint32_t rank = 0; rank < view->shape.ranks; rank++)
        xpd_head_dispatch(view, job, runner->slot, runner->origin, rank, runner->tokens[rank],
                          runner->choices[rank], runner->by_node[xpd_location(view, rank).node]);
    for (uint32_t vrank = 0; xpd_count_shares(view) && vrank < view->shape.ranks; vrank++)
        memcpy(xpd_inbox_to(view, runner->slot, vrank)->header.shares, runner->tokens,
               view->shape.ranks * sizeof *runner->tokens);
    for (uint32_t rank = 0; xpd_pushes_rows(view, job) && rank < view->shape.ranks; rank++)
        xpd_offer_outlet(view, job, runner->epoch, runner->slot, rank);
    for (uint32_t node = 1; xpd_folds_nodes(&view->shape) && node < view->nodes; node++)
        xpd_name_relay(view, job, runner->slot, node);
}

static void extend(xpd_run_t *run, uint32_t row)
{
    *run = (xpd_run_t){run->end ? run->first : row, row + 1};
}

static void push_routes(xpd_cpu_runner_t *runner, const xpd_job_t *job, uint32_t token)
{
    const xpd_view_t *view = &runner->view;
    xpd_sent_t sent[XPD_MAX_TOP_K];
    uint32_t *masks = runner->choices; /* By rank. They are 0 between tokens. */
    for (uint32_t k = 0; k < job->top_k; k++) {
        sent[k] = xpd_cpu_sent(view, job, token, k);
        masks[sent[k].rank] |= (uint32_t)(sent[k].expert >= 0) << k;
    }
    for (uint32_t k = 0; k < job->top_k; k++) {
        if (sent[k].expert < 0)
            continue;
        xpd_location_t reader = xpd_location(view, sent[k].rank);
        xpd_route_choice_t choice = {home_of(view, job, (uint32_t)sent[k].expert).local,
                                     xpd_numbers(job, token)[k], sent[k].weight};
        xpd_push_route(view, job, runner->slot, reader.vrank, token, k, masks[sent[k].rank],
                       sent[k].rows, choice);
        extend(&runner->runs[sent[k].rank], sent[k].rows.folded);
        extend(&runner->node_runs[reader.node], sent[k].rows.node);
    }
    for (uint32_t k = 0; k < job->top_k; k++)
        masks[sent[k].rank] = 0;
}

static void write_row(const xpd_cpu_runner_t *runner, const xpd_job_t *job, uint64_t token,
                      char *row)
{
    const char *input = (const char *)job->at[XPD_ARG_ROWS];
    uint32_t *scales = (uint32_t *)(row + xpd_scales_offset(job));
    if (job->extra_bytes)
        memcpy(row + xpd_extra_offset(job),
               (const char *)job->at[XPD_ARG_EXTRA] + token * job->extra_bytes, job->extra_bytes);
    if (job->traits & XPD_IS_QUANTISED) {
        const float *global = (const float *)job->at[XPD_ARG_SCALES];
        runner->rows->quantise(input + token * job->hidden * xpd_dtype_bytes(job->dtype),
                               job->dtype, job->hidden, job->format, global ? *global : 0,
                               (uint8_t *)row, scales);
        return;
    }
    if (!xpd_pushes_rows(&runner->view, job))
        memcpy(row, input + token * job->row_bytes, job->row_bytes);
    const uint32_t *given = (const uint32_t *)job->at[XPD_ARG_SCALES];
    for (uint64_t w = 0; w < job->scale_words; w++)
        scales[w] = given[token * job->scale_token_stride + w * job->scale_word_stride];
}

/* Puts the token's row in the parcel of each node that needs it. */
static void pack_token(xpd_cpu_worker_t *worker, const xpd_job_t *job, uint32_t run, uint32_t token)
{
    (void)run;
    const xpd_cpu_runner_t *runner = worker->runner;
    const xpd_view_t *view = &runner->view;
    set_t nodes = {.count = 0};
    const char *first = NULL;
    for (uint32_t k = 0; k < job->top_k; k++) {
        xpd_sent_t sent = xpd_cpu_sent(view, job, token, k);
        uint16_t node = xpd_location(view, sent.rank).node;
        if (sent.expert < 0 || !add(&nodes, node))
            continue;
        uint32_t vrank = xpd_first_vrank(view, node), number = node ? sent.rows.node : token;
        char *row = xpd_ring_row(view, job, xpd_parcel_to(view, runner->slot, vrank), number);
        if (first)
            memcpy(row, first, job->stride);
        else
            write_row(runner, job, token, row);
        first = row;
        xpd_yield_count(&worker->yield, job->stride);
    }
}

static void ship_token(const xpd_cpu_runner_t *runner, const xpd_job_t *job, uint32_t run,
                       uint32_t token)
{
    (void)run;
    const xpd_view_t *view = &runner->view;
    for (uint32_t k = 0; k < job->top_k; k++) {
        xpd_sent_t sent = xpd_cpu_sent(view, job, token, k);
        if (sent.expert >= 0)
            xpd_cpu_filled(runner, xpd_first_vrank(view, xpd_location(view, sent.rank).node),
                           sent.rows.node + 1);
    }
}

void xpd_cpu_dispatch_publish(xpd_cpu_runner_t *runner, const xpd_job_t *job)
{
    const xpd_view_t *view = &runner->view;
    if (runner->chunk == 0)
        head_parcels(runner, job);
    memset(runner->choices, 0, view->shape.ranks * sizeof *runner->choices);
    memset(runner->runs, 0, view->shape.ranks * sizeof *runner->runs);
    memset(runner->node_runs, 0, view->nodes * sizeof *runner->node_runs);
    xpd_run_t tokens = xpd_chunk_tokens(&view->shape, job, job->tokens, runner->chunk);
    for (uint32_t token = tokens.first; token < tokens.end; token++)
        push_routes(runner, job, token);
    for (uint32_t rank = 0; runner->chunk && rank < view->shape.ranks; rank++) {
        xpd_location_t reader = xpd_location(view, rank);
        *xpd_label(xpd_inbox_to(view, runner->slot, reader.vrank), runner->chunk) =
            (xpd_label_t){runner->runs[rank], runner->node_runs[reader.node]};
    }
    xpd_cpu_begin_shipping(runner);
    xpd_cpu_do(runner, job, (xpd_cpu_work_t){&tokens, 1, job->stride, pack_token, ship_token});
}
