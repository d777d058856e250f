/* The public dispatch calls. */
#include "client/lib/group.h"

#include <string.h>

xpd_status_t xpd_read_dispatch_in(const xpd_group_t *group, const xpd_dispatch_in_t *in,
                                  xpd_job_t *job, xpd_handle_t *repeat)
{
    xpd_dispatch_in_t own;
    XPD_TRY(XPD_NEED(group));
    XPD_TRY(XPD_READ_STRUCT(in, &own));
    XPD_TRY(xpd_check_range("id_type", (int32_t)own.id_type, XPD_INT32, XPD_INT64));
    uint32_t traits = xpd_format_traits(own.format);
    bool opaque = traits & XPD_IS_OPAQUE;
    if (own.global_scale && !(traits & XPD_IS_TWO_LEVEL))
        return xpd_fail(XPD_ERR_INVALID, "global_scale goes with the nvfp4 format");
    if (!opaque && (own.scales || own.scale_words))
        return xpd_fail(XPD_ERR_INVALID, "scales and scale_words go with the prequantised format");
    if (own.repeat && (own.ids || own.weights || own.in_rank))
        return xpd_fail(XPD_ERR_INVALID,
                        "a repeat takes its ids and weights from the handle, and no in_rank");
    *job = (xpd_job_t){.kind = XPD_KIND_DISPATCH,
                       .flags = (own.id_type == XPD_INT64 ? XPD_JOB_IDS_64 : 0) |
                                (own.repeat ? XPD_JOB_REPEAT : 0),
                       .tokens = (uint32_t)own.tokens,
                       .format = own.format,
                       .scale_words = (uint32_t)own.scale_words,
                       .extra_bytes = (uint32_t)own.extra_bytes,
                       .alignment = 1,
                       .tag = own.tag,
                       .at = {[XPD_ARG_ROWS] = (uint64_t)own.rows,
                              [XPD_ARG_SCALES] = (uint64_t)(opaque ? own.scales : own.global_scale),
                              [XPD_ARG_EXTRA] = (uint64_t)own.extra,
                              [XPD_ARG_IDS] = (uint64_t)own.ids,
                              [XPD_ARG_IN_RANK] = (uint64_t)own.in_rank,
                              [XPD_ARG_WEIGHTS] = (uint64_t)own.weights}};
    if (opaque) {
        bool dense = !own.scale_token_stride && !own.scale_word_stride;
        job->scale_token_stride = (uint32_t)(dense ? own.scale_words : own.scale_token_stride);
        job->scale_word_stride = (uint32_t)(dense ? 1 : own.scale_word_stride);
    }
    *repeat = own.repeat;
    return xpd_read_call_shape(own.shape, job);
}

xpd_status_t xpd_read_dispatch_out(const xpd_group_t *group, const xpd_dispatch_out_t *out,
                                   xpd_job_t *job)
{
    xpd_dispatch_out_t own;
    XPD_TRY(XPD_READ_STRUCT(out, &own));
    XPD_TRY(xpd_check_range("id_type", (int32_t)own.id_type, XPD_INT32, XPD_INT64));
    XPD_TRY(xpd_check_range("scale_order", (int32_t)own.scale_order, 0, XPD_SCALES_SWIZZLED));
    XPD_TRY(xpd_check_range("reserved", own.reserved | own.reserved_2, 0, 0));
    job->layout = own.layout;
    job->capacity = (uint32_t)own.capacity;
    job->alignment = own.alignment ? (uint32_t)own.alignment : 1;
    job->flags |= (own.id_type == XPD_INT64 ? XPD_JOB_OUT_IDS_64 : 0) |
                  (own.scale_order == XPD_SCALES_COLUMN_MAJOR ? XPD_JOB_COLUMN_MAJOR : 0) |
                  (own.scale_order == XPD_SCALES_SWIZZLED ? XPD_JOB_SWIZZLED : 0);
    job->at[XPD_ARG_OUT_ROWS] = (uint64_t)own.rows;
    job->at[XPD_ARG_OUT_SCALES] = (uint64_t)own.scales;
    job->at[XPD_ARG_OUT_EXTRA] = (uint64_t)own.extra;
    job->at[XPD_ARG_OUT_COUNTS] = (uint64_t)own.counts;
    job->at[XPD_ARG_OUT_OFFSETS] = (uint64_t)own.offsets;
    job->at[XPD_ARG_OUT_SOURCE_COUNTS] = (uint64_t)own.source_counts;
    job->at[XPD_ARG_OUT_ALL_COUNTS] = (uint64_t)own.all_counts;
    job->at[XPD_ARG_OUT_SOURCES] = (uint64_t)own.sources;
    job->at[XPD_ARG_OUT_WEIGHTS] = (uint64_t)own.weights;
    job->at[XPD_ARG_OUT_IDS] = (uint64_t)own.ids;
    job->at[XPD_ARG_OUT_LACKING] = (uint64_t)own.lacking;
    return own.in_place ? xpd_put_in_place(group, own.rows, job) : XPD_OK;
}

/* Publishes, and without `operation` also collects into `out`. */
static xpd_status_t dispatch(xpd_group_t *group, const xpd_dispatch_in_t *in,
                             const xpd_dispatch_out_t *out, void *stream, xpd_handle_t *handle,
                             xpd_operation_t *operation)
{
    xpd_job_t job;
    xpd_handle_t id = 0;
    XPD_TRY(XPD_NEED(handle));
    xpd_status_t status = xpd_read_dispatch_in(group, in, &job, &id);
    if (status == XPD_OK && !operation)
        status = xpd_read_dispatch_out(group, out, &job);
    if (status == XPD_OK)
        status = xpd_publish(group, &job, stream, &id, operation);
    *handle = xpd_went(group, status) ? id : 0;
    return status;
}

xpd_status_t xpd_dispatch(xpd_group_t *group, const xpd_dispatch_in_t *in,
                          const xpd_dispatch_out_t *out, void *stream, xpd_handle_t *handle)
{
    return xpd_end_call(group, dispatch(group, in, out, stream, handle, NULL));
}

xpd_status_t xpd_dispatch_publish(xpd_group_t *group, const xpd_dispatch_in_t *in, void *stream,
                                  xpd_handle_t *handle, xpd_operation_t *operation)
{
    XPD_TRY(xpd_end_call(group, XPD_NEED(operation)));
    *operation = 0;
    return xpd_end_call(group, dispatch(group, in, NULL, stream, handle, operation));
}

static uint32_t counted_experts(const xpd_group_t *group, const xpd_pending_t *pending)
{
    return xpd_experts_here(&group->extents, group->rank, pending->job.experts);
}

static int32_t received_tokens(const xpd_group_t *group, const xpd_pending_t *pending)
{
    int32_t tokens = 0;
    for (uint32_t source = 0; source < group->extents.shape.ranks; source++)
        tokens += pending->counts[counted_experts(group, pending) + source];
    return tokens;
}

xpd_status_t xpd_dispatch_counts(xpd_group_t *group, xpd_operation_t operation, void *stream,
                                 int32_t *counts, int32_t *tokens)
{
    xpd_pending_t *pending;
    XPD_TRY(xpd_pending_get(group, operation, XPD_KIND_DISPATCH, &pending));
    size_t count_bytes = counted_experts(group, pending) * sizeof *counts;
    xpd_status_t status = XPD_OK;
    if (!pending->counted) {
        xpd_job_t job = pending->job;
        job.phases = XPD_PHASE_COUNT;
        job.sms = 1;
        job.at[XPD_ARG_OUT_COUNTS] = (uint64_t)pending->counts;
        job.at[XPD_ARG_OUT_SOURCE_COUNTS] = job.at[XPD_ARG_OUT_COUNTS] + count_bytes;
        status = xpd_collect(group, pending, &job, stream);
    }
    if (status == XPD_OK && counts)
        memcpy(counts, pending->counts, count_bytes);
    if (status == XPD_OK && tokens)
        *tokens = received_tokens(group, pending);
    xpd_pending_put(pending);
    return status;
}

/* Once the counts are known, an output that is too small need not lose rows. */
static xpd_status_t check_room(const xpd_group_t *group, const xpd_pending_t *pending,
                               const xpd_job_t *job)
{
    int64_t needed =
        xpd_layout_is(job->layout, XPD_IS_BY_TOKEN) ? received_tokens(group, pending) : 0;
    int64_t start = 0;
    for (uint32_t expert = 0; expert < counted_experts(group, pending); expert++) {
        int32_t count = pending->counts[expert];
        if (!xpd_layout_is(job->layout, XPD_IS_BY_TOKEN) && count && start + count > needed)
            needed = start + count;
        if (xpd_layout_is(job->layout, XPD_IS_PACKED))
            start += (int64_t)xpd_round_up((uint32_t)count, job->alignment);
    }
    if (needed <= job->capacity)
        return XPD_OK;
    const xpd_fault_t fault = {
        XPD_ERR_INVALID, XPD_FAULT_CAPACITY, 0, {needed, job->capacity, job->layout}};
    return xpd_fault_explain(&fault, group->rank);
}

/* Sizes the handle for what has come, or else for what may. A repeat's is right already. */
static void bound_tokens(const xpd_group_t *group, const xpd_pending_t *pending, xpd_job_t *job)
{
    bool knows = pending->counted && xpd_streams(&group->extents.shape);
    uint32_t at = counted_experts(group, pending) + group->extents.shape.ranks;
    uint32_t most = knows ? (uint32_t)pending->counts[at] : job->max_tokens;
    if (!pending->bounded)
        job->max_tokens = (uint32_t)xpd_larger(job->max_tokens, most);
    if (!xpd_job_makes_handle(job))
        return;
    job->max_received = pending->counted ? (uint32_t)xpd_larger(received_tokens(group, pending), 1)
                                         : group->extents.shape.ranks * job->max_tokens;
    job->most_tokens = most;
}

xpd_status_t xpd_dispatch_collect(xpd_group_t *group, xpd_operation_t operation,
                                  const xpd_dispatch_out_t *out, void *stream)
{
    xpd_pending_t *pending;
    XPD_TRY(xpd_pending_get(group, operation, XPD_KIND_DISPATCH, &pending));
    xpd_job_t job = pending->job;
    job.phases = XPD_PHASE_COLLECT;
    xpd_status_t status = xpd_read_dispatch_out(group, out, &job);
    bound_tokens(group, pending, &job);
    job.flags |= pending->counted ? XPD_JOB_COUNTED : 0;
    if (status == XPD_OK && pending->counted)
        status = check_room(group, pending, &job);
    if (status == XPD_OK)
        status = xpd_collect(group, pending, &job, stream);
    xpd_pending_put(pending);
    return status;
}
