/* The operation that sends a combine's weights. */
#include "kernels/weights.h"
#include "kernels/cpu/runner.h"

#include <string.h>

void xpd_cpu_weights_publish(xpd_cpu_runner_t *runner, const xpd_job_t *job)
{
    const xpd_view_t *view = &runner->view;
    const float *weights = (const float *)job->at[XPD_ARG_WEIGHTS];
    xpd_run_t tokens = xpd_chunk_tokens(&view->shape, job, job->tokens, runner->chunk);
    for (uint32_t node = 0; node < view->nodes; node++) {
        for (uint32_t token = tokens.first; token < tokens.end; token++)
            memcpy(xpd_weights_to(view, job, runner->slot, node, token),
                   weights + (size_t)token * job->top_k, job->row_bytes);
        xpd_yield_count(&runner->own.yield, xpd_run_length(tokens) * XPD_CHOICE_COST);
    }
    uint32_t last_chunk = xpd_cpu_last_chunk(runner, job);
    for (uint32_t vrank = 0; vrank < view->shape.ranks; vrank++)
        xpd_label_weights(view, job, runner->slot, runner->origin, last_chunk, runner->chunk,
                          vrank);
}

bool xpd_cpu_weights_collect(xpd_cpu_runner_t *runner, const xpd_job_t *job)
{
    const xpd_view_t *view = &runner->view;
    for (uint32_t source = 0; source < view->shape.ranks; source++) {
        if (xpd_cpu_lacks(runner, source))
            continue;
        xpd_run_t run = xpd_cpu_answered(runner, job, source);
        for (uint32_t index = run.first; index < run.end; index++) {
            const float *weights = xpd_weights_from(view, job, runner->slot, source, index);
            for (uint32_t k = 0; k < job->top_k; k++)
                xpd_places(job, index)[k].weight = weights[k];
        }
        xpd_yield_count(&runner->own.yield, xpd_run_length(run) * XPD_CHOICE_COST);
    }
    return true;
}
