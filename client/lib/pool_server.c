/* The calls of a pool's server. */
#include "client/lib/group.h"

#include <inttypes.h>

/* The daemon gives a batch no more than max_tokens rows for any one expert. */
static xpd_status_t check_capacity(const xpd_group_t *server, const xpd_dispatch_out_t *out)
{
    const xpd_extents_t *extents = &server->extents;
    int64_t needed = extents->shape.max_tokens, experts = extents->local_experts;
    if (xpd_layout_is(out->layout, XPD_IS_PACKED))
        needed = needed * xpd_min(extents->shape.top_k, extents->local_experts) +
                 experts * (out->alignment > 1 ? out->alignment - 1 : 0);
    if (out->capacity >= needed)
        return XPD_OK;
    return xpd_fail(XPD_ERR_INVALID,
                    "capacity is %d, but a batch may need %" PRId64
                    "; give that, or read its counts",
                    out->capacity, needed);
}

static xpd_status_t read_output(const xpd_group_t *server, const xpd_dispatch_out_t *out,
                                xpd_taken_t *taken, bool counted, xpd_dispatch_out_t *own)
{
    XPD_TRY(XPD_READ_STRUCT(out, own));
    if (own->all_counts || own->in_place)
        return xpd_fail(XPD_ERR_INVALID, "a pool's batch has no all_counts, and is not in place");
    own->size = sizeof *own;
    own->all_counts = (int32_t *)taken;
    return counted ? XPD_OK : check_capacity(server, own);
}

/* Publishes, and without `operation` also collects into `out`. */
static xpd_status_t take(const xpd_turn_t *turn, const xpd_dispatch_out_t *out, xpd_taken_t *taken,
                         xpd_operation_t *operation)
{
    xpd_group_t *server = turn->group;
    xpd_job_t job = xpd_pool_job(&server->request.pool.shape, XPD_KIND_DISPATCH);
    xpd_dispatch_out_t own;
    xpd_handle_t handle = 0;
    if (job.traits & XPD_IS_TWO_LEVEL) /* It has no tokens, so any word does for a global scale. */
        job.at[XPD_ARG_SCALES] = server->bare_handle;
    if (!operation) {
        XPD_TRY(read_output(server, out, taken, false, &own));
        XPD_TRY(xpd_read_dispatch_out(server, &own, &job));
    }
    XPD_TRY(xpd_turn_publish(turn, &job, &handle, operation));
    if (server->batch)
        xpd_handle_release(server, server->batch);
    server->batch = handle;
    return XPD_OK;
}

xpd_status_t xpd_take(xpd_group_t *server, const xpd_dispatch_out_t *out, xpd_taken_t *taken,
                      void *stream)
{
    xpd_turn_t turn = {.group = server, .stream = stream, .role = XPD_POOL_SERVER};
    XPD_TRY(xpd_turn_begin(&turn, XPD_MAX_DEPTH));
    return xpd_turn_end(&turn, take(&turn, out, taken, NULL));
}

xpd_status_t xpd_take_publish(xpd_group_t *server, void *stream, xpd_operation_t *operation)
{
    xpd_turn_t turn = {.group = server, .stream = stream, .role = XPD_POOL_SERVER};
    XPD_TRY(XPD_NEED(operation));
    *operation = 0;
    XPD_TRY(xpd_turn_begin(&turn, XPD_MAX_DEPTH));
    return xpd_turn_end(&turn, take(&turn, NULL, NULL, operation));
}

xpd_status_t xpd_take_collect(xpd_group_t *server, xpd_operation_t operation,
                              const xpd_dispatch_out_t *out, xpd_taken_t *taken, void *stream)
{
    xpd_dispatch_out_t own;
    XPD_TRY(XPD_NEED(server));
    bool counted = server->pending[operation % XPD_MAX_DEPTH].counted;
    XPD_TRY(read_output(server, out, taken, counted, &own));
    return xpd_dispatch_collect(server, operation, &own, stream);
}

static xpd_status_t answer(const xpd_turn_t *turn, const void *rows)
{
    xpd_group_t *server = turn->group;
    if (!server->batch)
        return xpd_fail(XPD_ERR_INVALID, "the server has taken no batch yet");
    xpd_job_t job = xpd_pool_job(&server->request.pool.shape, XPD_KIND_COMBINE);
    job.at[XPD_ARG_ROWS] = (uint64_t)rows;
    return xpd_turn_publish(turn, &job, &server->batch, NULL);
}

xpd_status_t xpd_answer(xpd_group_t *server, const void *rows, void *stream)
{
    xpd_turn_t turn = {.group = server, .stream = stream, .role = XPD_POOL_SERVER};
    XPD_TRY(xpd_turn_begin(&turn, 0));
    return xpd_turn_end(&turn, answer(&turn, rows));
}
