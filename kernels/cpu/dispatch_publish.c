/* A dispatch's publish: number each choice, push the routes, and put the rows in the parcels. */
#include "kernels/cpu/runner.h"

#include <string.h>

static xpd_sent_t read_choice(const xpd_view_t *view, const xpd_job_t *job, uint32_t token,
                              uint32_t k)
{
    uint32_t index = token * view->shape.top_k + k;
    const float *weights = (const float *)job->at[XPD_ARG_WEIGHTS];
    xpd_sent_t sent = {.weight = weights ? weights[index] : 1};
    int64_t id;
    if (job->flags & XPD_JOB_REPEAT) {
        sent.weight = xpd_sent(view, job, token)[k].weight;
        id = XPD_ONCE(xpd_sent(view, job, token)[k].expert);
    } else {
        id = xpd_job_id(job, index);
    }
    /* The library has refused bad ids; this only guards the daemon. */
    sent.expert = (int16_t)((uint64_t)id < view->shape.experts ? id : -1);
    return sent;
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

static void route_token(xpd_cpu_runner_t *runner, const xpd_job_t *job, uint32_t token)
{
    const xpd_view_t *view = &runner->view;
    uint32_t local_row = token % xpd_parcel_tokens(&view->shape);
    if (local_row == 0) /* A round begins, with empty parcels. */
        memset(runner->by_node, 0, view->nodes * sizeof *runner->by_node);
    set_t readers = {.count = 0}, nodes = {.count = 0};
    for (uint32_t k = 0; k < view->shape.top_k; k++) {
        xpd_sent_t sent = read_choice(view, job, token, k);
        if (sent.expert >= 0) {
            xpd_home_t home = xpd_tables(view)->homes[sent.expert];
            xpd_whereabouts_t reader = xpd_whereabouts(view, home.rank);
            sent.rank = home.rank;
            sent.node_row = (uint16_t)runner->by_node[reader.node];
            sent.folded_row = (uint16_t)runner->tokens[home.rank];
            sent.unfolded_row = runner->choices[home.rank]++;
            xpd_route_t *route =
                xpd_route(view, xpd_inbox_to(view, runner->slot, reader.seat), sent.folded_row);
            add(&nodes, reader.node);
            if (add(&readers, home.rank))
                route[0] = (xpd_route_t){
                    .head = {token, 0, sent.unfolded_row, reader.node ? sent.node_row : local_row}};
            route[0].head.mask |= 1U << k;
            route[1 + k] = (xpd_route_t){
                .choice = {home.local, runner->by_expert[sent.expert]++, sent.weight, 0}};
        }
        xpd_sent(view, job, token)[k] = sent;
    }
    for (uint32_t i = 0; i < readers.count; i++)
        runner->tokens[readers.members[i]]++;
    for (uint32_t i = 0; i < nodes.count; i++)
        runner->by_node[nodes.members[i]]++;
    xpd_courtesy_count(&runner->courtesy, view->shape.top_k * XPD_CHOICE_COST);
}

static void write_row(const xpd_cpu_runner_t *runner, const xpd_job_t *job, uint32_t token,
                      char *row)
{
    const xpd_view_t *view = &runner->view;
    const xpd_shape_t *shape = &view->shape;
    bool quantises = xpd_format_quantises(job->format);
    uint64_t bytes = xpd_row_bytes(shape, quantises ? XPD_FORMAT_PLAIN : job->format);
    const char *from = (const char *)job->at[XPD_ARG_ROWS] + token * bytes;
    uint32_t *scales = xpd_token_scales(view, job, row);
    if (quantises) {
        runner->rows->quantise(from, shape->dtype, shape->hidden, job->format, (uint8_t *)row,
                               scales);
        return;
    }
    memcpy(row, from, bytes);
    const uint32_t *given = (const uint32_t *)job->at[XPD_ARG_SCALES];
    for (uint64_t w = 0; w < job->scale_words; w++)
        scales[w] = given[(uint64_t)token * job->scale_token_stride + w * job->scale_word_stride];
}

/* Puts the token's row in the parcel of each node that needs it. */
static void pack_token(xpd_cpu_runner_t *runner, const xpd_job_t *job, uint32_t token,
                       uint64_t stride)
{
    const xpd_view_t *view = &runner->view;
    set_t nodes = {.count = 0};
    const char *first = NULL;
    for (uint32_t k = 0; k < view->shape.top_k; k++) {
        const xpd_sent_t *sent = &xpd_sent(view, job, token)[k];
        uint16_t node = xpd_whereabouts(view, XPD_ONCE(sent->rank)).node;
        if (sent->expert < 0 || !add(&nodes, node))
            continue;
        uint32_t seat = xpd_first_seat(view, node);
        char *row = xpd_token_row(view, job, xpd_parcel_to(view, runner->slot, seat),
                                  node ? XPD_ONCE(sent->node_row)
                                       : token % xpd_parcel_tokens(&view->shape));
        if (first)
            memcpy(row, first, stride);
        else
            write_row(runner, job, token, row);
        first = row;
        xpd_cpu_filled(runner, seat, row + stride);
        xpd_courtesy_count(&runner->courtesy, stride);
    }
}

static void route_all(xpd_cpu_runner_t *runner, const xpd_job_t *job)
{
    const xpd_view_t *view = &runner->view;
    memset(runner->by_expert, 0, view->shape.experts * sizeof *runner->by_expert);
    memset(runner->choices, 0, view->shape.ranks * sizeof *runner->choices);
    xpd_handle_head(job)->origin = runner->origin;
    for (uint32_t token = 0; token < job->tokens; token++)
        route_token(runner, job, token);
    for (uint32_t e = 0; e < view->shape.experts; e++) {
        xpd_home_t home = xpd_tables(view)->homes[e];
        xpd_counts(xpd_inbox_to(view, runner->slot, xpd_seat(view, home.rank)))[home.local] =
            runner->by_expert[e];
    }
}

/* Sets `by_node` to the rows that these tokens have in each node's parcel. */
static void count_rows(xpd_cpu_runner_t *runner, const xpd_job_t *job, xpd_run_t tokens)
{
    const xpd_view_t *view = &runner->view;
    memset(runner->by_node, 0, view->nodes * sizeof *runner->by_node);
    const xpd_sent_t *end = xpd_sent(view, job, tokens.end);
    for (const xpd_sent_t *sent = xpd_sent(view, job, tokens.first); sent < end; sent++)
        if (sent->expert >= 0)
            runner->by_node[xpd_whereabouts(view, XPD_ONCE(sent->rank)).node] = sent->node_row + 1U;
}

void xpd_cpu_dispatch_publish(xpd_cpu_runner_t *runner, const xpd_job_t *job)
{
    const xpd_view_t *view = &runner->view;
    uint64_t stride = xpd_token_stride(&view->shape, job->format, job->scale_words);
    xpd_run_t tokens = xpd_round_sent(view, job, job->round);
    memset(runner->tokens, 0, view->shape.ranks * sizeof *runner->tokens);
    memset(runner->by_node, 0, view->nodes * sizeof *runner->by_node);
    if (job->round == 0)
        route_all(runner, job);
    if (xpd_has_rounds(&view->shape))
        count_rows(runner, job, tokens);
    for (uint32_t rank = 0; rank < view->shape.ranks; rank++) {
        xpd_whereabouts_t reader = xpd_whereabouts(view, rank);
        xpd_head_parcel(view, job, runner->slot, reader.seat,
                        xpd_cpu_parcel(runner, job, runner->tokens[rank]),
                        runner->by_node[reader.node] * stride, true);
    }
    xpd_cpu_begin_shipping(runner);
    for (uint32_t token = tokens.first; token < tokens.end; token++)
        pack_token(runner, job, token, stride);
}
