/* The calls of a pool's client. Each request is a dispatch that receives nothing, and a combine. */
#include "client/lib/group.h"

#include <stdio.h>

static xpd_status_t take_pools(const char *name, int32_t *given, uint32_t pools)
{
    if (*given && (uint32_t)*given != pools)
        return xpd_fail(XPD_ERR_INVALID, "%s is %d, but the pool's is %u", name, *given, pools);
    *given = (int32_t)pools;
    return XPD_OK;
}

static xpd_status_t read_input(const xpd_group_t *client, const xpd_dispatch_in_t *in,
                               xpd_job_t *job)
{
    const xpd_pool_shape_t *pool = &client->request.pool.shape;
    xpd_dispatch_in_t own;
    XPD_TRY(XPD_READ_STRUCT(in, &own));
    own.size = sizeof own;
    if (own.repeat || own.shape || own.in_rank)
        return xpd_fail(XPD_ERR_INVALID, "a request to a pool takes no repeat, shape or in_rank");
    XPD_TRY(xpd_check_range("tokens", own.tokens, 0, XPD_MAX_CALL_TOKENS));
    XPD_TRY(take_pools("format", (int32_t *)&own.format, pool->format));
    XPD_TRY(take_pools("scale_words", &own.scale_words, pool->scale_words));
    XPD_TRY(take_pools("extra_bytes", &own.extra_bytes, pool->extra_bytes));
    XPD_TRY(xpd_read_dispatch_in(client, &own, job, &(xpd_handle_t){0}));
    job->experts = pool->experts;
    job->top_k = pool->top_k;
    job->hidden = pool->hidden;
    job->dtype = pool->dtype;
    return XPD_OK;
}

/* All that could be refused, since the request is on its way by the time of its combine. */
static xpd_status_t read_output(const xpd_group_t *client, const xpd_combine_out_t *out,
                                uint32_t tokens, xpd_job_t *job)
{
    *job = xpd_pool_job(&client->request.pool.shape, XPD_KIND_COMBINE);
    XPD_TRY(xpd_read_combine_out(out, job));
    if (job->at[XPD_ARG_OUT_LACKING] || job->at[XPD_ARG_OUT_EXTRA])
        return xpd_fail(XPD_ERR_INVALID, "a pool's answers have no lacking and no extra");
    uint64_t all = job->at[XPD_ARG_OUT_ROWS] | job->at[XPD_ARG_BIAS_0] | job->at[XPD_ARG_BIAS_1];
    if (tokens && (!job->at[XPD_ARG_OUT_ROWS] || all % xpd_dtype_bytes(job->dtype)))
        return xpd_fail(XPD_ERR_INVALID,
                        "the output's rows is NULL, or it or a bias is not aligned");
    return XPD_OK;
}

static uint32_t count_requests(const xpd_group_t *client, const xpd_job_t *call)
{
    return call->tokens ? xpd_ceil_div(call->tokens, client->extents.shape.max_tokens) : 1;
}

static void skip(xpd_job_t *job, xpd_arg_t arg, uint64_t bytes)
{
    job->at[arg] += job->at[arg] ? bytes : 0;
}

/* The dispatch of one of a call's requests. */
static xpd_job_t cut(const xpd_group_t *client, xpd_job_t job, uint32_t request)
{
    uint64_t most = client->extents.shape.max_tokens, first = request * most;
    bool opaque = xpd_format_traits(job.format) & XPD_IS_OPAQUE;
    job.tokens = (uint32_t)xpd_smaller(job.tokens - first, most);
    skip(&job, XPD_ARG_ROWS, first * job.hidden * (opaque ? 1 : xpd_dtype_bytes(job.dtype)));
    skip(&job, XPD_ARG_SCALES, first * job.scale_token_stride * sizeof(uint32_t));
    skip(&job, XPD_ARG_EXTRA, first * job.extra_bytes);
    skip(&job, XPD_ARG_IDS, first * job.top_k * (job.flags & XPD_JOB_IDS_64 ? 8 : 4));
    skip(&job, XPD_ARG_WEIGHTS, first * job.top_k * sizeof(float));
    return job;
}

/* Without `operation`, it also collects into `sums`. */
static xpd_status_t send_request(xpd_turn_t *turn, xpd_job_t dispatch, xpd_job_t sums,
                                 xpd_operation_t *operation)
{
    xpd_handle_t handle = 0;
    XPD_TRY(xpd_turn_publish(turn, &dispatch, &handle, NULL));
    turn->sent = true;
    xpd_status_t status = xpd_turn_publish(turn, &sums, &handle, operation);
    xpd_handle_release(turn->group, handle);
    return status;
}

static xpd_status_t publish_request(xpd_turn_t *turn, const xpd_job_t *call, uint32_t request,
                                    xpd_operation_t *operation)
{
    const xpd_group_t *client = turn->group;
    return send_request(turn, cut(client, *call, request),
                        xpd_pool_job(&client->request.pool.shape, XPD_KIND_COMBINE), operation);
}

/* `sums` has the outputs of a whole call, of which this request begins at token `first`. */
static xpd_status_t collect_request(xpd_group_t *client, xpd_pending_t *pending,
                                    const xpd_job_t *sums, uint64_t first, void *stream)
{
    static const xpd_arg_t outputs[] = {XPD_ARG_OUT_ROWS, XPD_ARG_BIAS_0, XPD_ARG_BIAS_1};
    xpd_job_t job = pending->job;
    job.phases = XPD_PHASE_COLLECT;
    for (size_t i = 0; i < sizeof outputs / sizeof *outputs; i++) {
        job.at[outputs[i]] = sums->at[outputs[i]];
        skip(&job, outputs[i], first * sums->row_bytes);
    }
    return xpd_collect(client, pending, &job, stream);
}

/* Collects a long call's requests, and keeps as many in flight as the depth allows. */
static xpd_status_t finish(xpd_turn_t *turn, const xpd_job_t *call, xpd_operation_t first,
                           const xpd_job_t *sums)
{
    xpd_group_t *client = turn->group;
    uint32_t requests = count_requests(client, call), most = client->extents.shape.depth / 2;
    xpd_operation_t open[XPD_MAX_DEPTH] = {first};
    xpd_report_t unanswered = {XPD_OK, ""};
    turn->sent = true;
    for (uint32_t sent = 1, done = 0; done < requests; done++) {
        for (; sent < requests && sent - done < most; sent++)
            XPD_TRY(publish_request(turn, call, sent, &open[sent % XPD_MAX_DEPTH]));
        xpd_pending_t *pending;
        XPD_TRY(xpd_pending_get(client, open[done % XPD_MAX_DEPTH], XPD_KIND_COMBINE, &pending));
        xpd_status_t status = collect_request(
            client, pending, sums, (uint64_t)done * client->extents.shape.max_tokens, turn->stream);
        xpd_pending_put(pending);
        if (!xpd_went(client, status))
            return status;
        if (status != XPD_OK) {
            unanswered.status = status;
            snprintf(unanswered.text, sizeof unanswered.text, "%s", xpd_last_error());
        }
    }
    return unanswered.status ? xpd_fail(unanswered.status, "%s", unanswered.text) : XPD_OK;
}

static xpd_status_t end_turn(xpd_turn_t *turn, xpd_status_t status)
{
    turn->sent &= !xpd_went(turn->group, status);
    return xpd_turn_end(turn, status);
}

static xpd_status_t check_room(const xpd_group_t *client, uint32_t requests)
{
    uint32_t depth = client->extents.shape.depth;
    uint64_t next = client->clocks[0] + client->clocks[1];
    for (uint64_t i = 0; i < 2ULL * requests && i < depth; i++)
        if (client->long_run.first || client->pending[(next + i) % depth].id)
            return xpd_fail(XPD_ERR_BUSY,
                            "an earlier call must be collected first: the client's depth is %u, "
                            "and a call of more than %u tokens must be the only one in flight",
                            depth / 2, client->extents.shape.max_tokens);
    return XPD_OK;
}

/* Publishes, and without `operation` also collects into `out`. */
static xpd_status_t run(xpd_turn_t *turn, const xpd_dispatch_in_t *in, const xpd_combine_out_t *out,
                        xpd_operation_t *operation)
{
    xpd_group_t *client = turn->group;
    xpd_job_t call, sums;
    XPD_TRY(read_input(client, in, &call));
    if (!operation)
        XPD_TRY(read_output(client, out, call.tokens, &sums));
    bool is_long = count_requests(client, &call) > 1;
    XPD_TRY(check_room(client, is_long ? XPD_MAX_DEPTH : 1));
    if (!is_long)
        return operation ? publish_request(turn, &call, 0, operation)
                         : send_request(turn, call, sums, NULL);
    xpd_operation_t first;
    XPD_TRY(xpd_check_ids(client, &call));
    XPD_TRY(publish_request(turn, &call, 0, &first));
    if (!operation)
        return finish(turn, &call, first, &sums);
    client->long_run.job = call;
    client->long_run.first = *operation = first;
    return XPD_OK;
}

xpd_status_t xpd_run(xpd_group_t *client, const xpd_dispatch_in_t *in, const xpd_combine_out_t *out,
                     void *stream)
{
    xpd_turn_t turn = {.group = client, .stream = stream, .role = XPD_POOL_CLIENT};
    XPD_TRY(xpd_turn_begin(&turn, 0));
    return end_turn(&turn, run(&turn, in, out, NULL));
}

xpd_status_t xpd_run_publish(xpd_group_t *client, const xpd_dispatch_in_t *in, void *stream,
                             xpd_operation_t *operation)
{
    xpd_turn_t turn = {.group = client, .stream = stream, .role = XPD_POOL_CLIENT};
    XPD_TRY(XPD_NEED(operation));
    *operation = 0;
    XPD_TRY(xpd_turn_begin(&turn, 0));
    return end_turn(&turn, run(&turn, in, NULL, operation));
}

static xpd_status_t collect_long_run(xpd_turn_t *turn, const xpd_combine_out_t *out)
{
    xpd_long_run_t *call = &turn->group->long_run;
    xpd_job_t sums;
    XPD_TRY(read_output(turn->group, out, call->job.tokens, &sums));
    xpd_operation_t first = atomic_exchange(&call->first, 0);
    return first ? finish(turn, &call->job, first, &sums)
                 : xpd_fail(XPD_ERR_INVALID, "another thread has collected this call");
}

xpd_status_t xpd_run_collect(xpd_group_t *client, xpd_operation_t operation,
                             const xpd_combine_out_t *out, void *stream)
{
    XPD_TRY(XPD_NEED(client));
    if (operation && operation == client->long_run.first) {
        xpd_turn_t turn = {
            .group = client, .stream = stream, .role = XPD_POOL_CLIENT, .goes_on = true};
        XPD_TRY(xpd_turn_begin(&turn, 0));
        return end_turn(&turn, collect_long_run(&turn, out));
    }
    xpd_pending_t *pending;
    xpd_job_t sums;
    XPD_TRY(xpd_pending_get(client, operation, XPD_KIND_COMBINE, &pending));
    xpd_status_t status = read_output(client, out, pending->job.tokens, &sums);
    if (status == XPD_OK)
        status = collect_request(client, pending, &sums, 0, stream);
    xpd_pending_put(pending);
    return status;
}
