/* A dispatch's publish: number each choice, push the routes, and put the rows in the window. */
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
    sent.expert = (uint64_t)id < view->shape.experts ? (int32_t)id : -1;
    return sent;
}

/* Returns whether any rank wants the token. */
static bool route_token(xpd_cpu_runner_t *runner, const xpd_job_t *job, uint32_t token)
{
    const xpd_view_t *view = &runner->view;
    const xpd_home_t *homes = ((const xpd_state_t *)view->state)->homes;
    uint16_t readers[XPD_MAX_TOP_K];
    uint32_t reader_count = 0;
    for (uint32_t k = 0; k < view->shape.top_k; k++) {
        xpd_sent_t sent = read_choice(view, job, token, k);
        if (sent.expert >= 0) {
            xpd_home_t home = homes[sent.expert];
            sent.rank = home.rank;
            sent.folded_row = (uint16_t)runner->tokens[home.rank];
            sent.unfolded_row = runner->choices[home.rank]++;
            xpd_route_t *route =
                xpd_route(view, home.rank, runner->slot, view->rank, sent.folded_row);
            uint32_t known = 0;
            while (known < reader_count && readers[known] != home.rank)
                known++;
            if (known == reader_count) {
                readers[reader_count++] = home.rank;
                route[0] = (xpd_route_t){.head = {token, 0, sent.unfolded_row, 0}};
            }
            route[0].head.mask |= 1U << k;
            route[1 + k] = (xpd_route_t){
                .choice = {home.local, runner->by_expert[sent.expert]++, sent.weight, 0}};
        }
        xpd_sent(view, job, token)[k] = sent;
    }
    for (uint32_t i = 0; i < reader_count; i++)
        runner->tokens[readers[i]]++;
    return reader_count > 0;
}

static void publish_row(const xpd_cpu_runner_t *runner, const xpd_job_t *job, uint32_t token)
{
    const xpd_view_t *view = &runner->view;
    const xpd_shape_t *shape = &view->shape;
    bool quantises = xpd_format_quantises(job->format);
    uint64_t bytes = xpd_row_bytes(shape, quantises ? XPD_FORMAT_PLAIN : job->format);
    const char *from = (const char *)job->at[XPD_ARG_ROWS] + token * bytes;
    char *row = xpd_token_row(view, job, view->rank, runner->slot, token);
    uint32_t *scales = xpd_token_scales(view, job, view->rank, runner->slot, token);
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

void xpd_cpu_dispatch_publish(xpd_cpu_runner_t *runner, const xpd_job_t *job)
{
    const xpd_view_t *view = &runner->view;
    memset(runner->by_expert, 0, view->shape.experts * sizeof *runner->by_expert);
    memset(runner->choices, 0, view->shape.ranks * sizeof *runner->choices);
    xpd_handle_head(job)->origin = runner->origin;
    for (uint32_t token = 0; token < job->tokens; token++)
        if (route_token(runner, job, token))
            publish_row(runner, job, token);

    const xpd_home_t *homes = ((const xpd_state_t *)view->state)->homes;
    for (uint32_t e = 0; e < view->shape.experts; e++)
        xpd_counts(view, homes[e].rank, runner->slot, view->rank)[homes[e].local] =
            runner->by_expert[e];
}
