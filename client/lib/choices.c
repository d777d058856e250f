/* Counting where a rank's choices would go. */
#include "client/lib/group.h"

#include <string.h>

static xpd_status_t check(const xpd_choices_job_t *job)
{
    const xpd_count_choices_t *call = &job->call;
    XPD_TRY(xpd_check_range("id_type", (int32_t)call->id_type, XPD_INT32, XPD_INT64));
    XPD_TRY(xpd_check_range("tokens", call->tokens, 0, XPD_MAX_CALL_TOKENS));
    XPD_TRY(xpd_check_range("top_k", call->top_k, 1, XPD_MAX_TOP_K));
    XPD_TRY(xpd_check_range("experts", call->experts, 1, XPD_MAX_EXPERTS));
    XPD_TRY(xpd_check_range("node_ranks", call->node_ranks, call->by_node != NULL, XPD_MAX_RANKS));
    XPD_TRY(xpd_check_range("reserved", call->reserved, 0, 0));
    if ((uint32_t)call->experts % job->ranks)
        return xpd_fail(XPD_ERR_INVALID, "experts is %d, but must be a multiple of the %u ranks",
                        call->experts, job->ranks);
    uintptr_t counts =
        (uintptr_t)call->by_expert | (uintptr_t)call->by_rank | (uintptr_t)call->by_node;
    if (counts % sizeof(int32_t) || (uintptr_t)call->ids % (call->id_type == XPD_INT64 ? 8 : 4))
        return xpd_fail(XPD_ERR_INVALID, "ids and counts must be aligned to their elements");
    return call->tokens ? XPD_NEED(call->ids) : XPD_OK;
}

/* Counts the choices in each run of `width` experts or, if `once`, their tokens. */
static void count_runs(const xpd_count_choices_t *call, uint32_t width, bool once, int32_t *counts)
{
    uint32_t runs = xpd_ceil_div((uint32_t)call->experts, width);
    int32_t last[XPD_MAX_EXPERTS]; /* By run: the token that it has counted last. */
    memset(counts, 0, runs * sizeof *counts);
    memset(last, 0xff, runs * sizeof *last);
    for (int32_t token = 0; token < call->tokens; token++)
        for (int32_t k = 0; k < call->top_k; k++) {
            uint32_t expert = xpd_chosen(call, (uint32_t)token, (uint32_t)k), run = expert / width;
            if (expert == XPD_MAX_EXPERTS || (once && last[run] == token))
                continue;
            counts[run]++;
            last[run] = token;
        }
}

static void count_on_host(const xpd_choices_job_t *job)
{
    const xpd_count_choices_t *call = &job->call;
    uint32_t each = (uint32_t)call->experts / job->ranks;
    if (call->by_expert)
        count_runs(call, 1, false, call->by_expert);
    if (call->by_rank)
        count_runs(call, each, true, call->by_rank);
    if (call->by_node)
        count_runs(call, each * (uint32_t)call->node_ranks, true, call->by_node);
    for (uint32_t token = 0; call->in_rank && token < (uint32_t)call->tokens; token++) {
        uint8_t *flags = memset(call->in_rank + (size_t)token * job->ranks, 0, job->ranks);
        for (uint32_t k = 0; k < (uint32_t)call->top_k; k++) {
            uint32_t expert = xpd_chosen(call, token, k);
            if (expert < XPD_MAX_EXPERTS)
                flags[expert / each] = 1;
        }
    }
}

xpd_status_t xpd_count_choices(xpd_group_t *group, const xpd_count_choices_t *call, void *stream)
{
    XPD_TRY(xpd_failure(group));
    XPD_TRY(xpd_check_stream(group, stream));
    xpd_choices_job_t job = {.ranks = group->extents.shape.ranks};
    XPD_TRY(XPD_READ_STRUCT(call, &job.call));
    XPD_TRY(check(&job));
    job.call.node_ranks = (int32_t)xpd_min((uint32_t)job.call.node_ranks, job.ranks);
    if (!group->gpu) {
        count_on_host(&job);
        return XPD_OK;
    }
    int entered = xpd_gpu_enter(group->gpu);
    return xpd_exit_gpu(group, entered, xpd_launcher_count(&group->launcher, &job, stream));
}
