/* The public combine calls. */
#include "client/lib/group.h"

/* Keeps the first that are given. */
static xpd_status_t take_weights(const float *weights, xpd_job_t *job)
{
    if (weights && !(job->flags & (XPD_JOB_UNFOLDED | XPD_JOB_WEIGHTS)))
        return xpd_fail(XPD_ERR_INVALID, "a folded combine takes its weights from the dispatch; "
                                         "set unfolded to give them here");
    if (!job->at[XPD_ARG_WEIGHTS])
        job->at[XPD_ARG_WEIGHTS] = (uint64_t)weights;
    return XPD_OK;
}

static xpd_status_t read_input(const xpd_group_t *group, const xpd_combine_in_t *in, xpd_job_t *job,
                               xpd_handle_t *handle)
{
    xpd_combine_in_t own;
    XPD_TRY(XPD_READ_STRUCT(in, &own));
    XPD_TRY(xpd_check_range("reserved", own.reserved, 0, 0));
    if (own.format != XPD_FORMAT_PLAIN && own.format != XPD_FORMAT_FP8)
        return xpd_fail(XPD_ERR_INVALID, "format is %d, but a combine's is plain or fp8",
                        (int)own.format);
    *job = (xpd_job_t){
        .kind = XPD_KIND_COMBINE,
        .format = own.format ? XPD_COMBINE_FORMAT : XPD_FORMAT_PLAIN,
        .flags = own.unfolded ? XPD_JOB_UNFOLDED : 0,
        .alignment = 1,
        .tag = own.tag,
        .extra_bytes = (uint32_t)own.extra_bytes,
        .at = {[XPD_ARG_ROWS] = (uint64_t)own.rows, [XPD_ARG_EXTRA] = (uint64_t)own.extra}};
    XPD_TRY(take_weights(own.weights, job));
    XPD_TRY(xpd_read_call_shape(own.shape, job));
    *handle = own.handle;
    return own.in_place ? xpd_put_in_place(group, own.rows, job) : XPD_OK;
}

xpd_status_t xpd_read_combine_out(const xpd_combine_out_t *out, xpd_job_t *job)
{
    xpd_combine_out_t own;
    XPD_TRY(XPD_READ_STRUCT(out, &own));
    XPD_TRY(take_weights(own.weights, job));
    job->at[XPD_ARG_OUT_ROWS] = (uint64_t)own.rows;
    job->at[XPD_ARG_OUT_EXTRA] = (uint64_t)own.extra;
    job->at[XPD_ARG_BIAS_0] = (uint64_t)own.bias[0];
    job->at[XPD_ARG_BIAS_1] = (uint64_t)own.bias[1];
    job->at[XPD_ARG_OUT_LACKING] = (uint64_t)own.lacking;
    return XPD_OK;
}

/* Publishes, and without `operation` also collects into `out`. */
static xpd_status_t combine(xpd_group_t *group, const xpd_combine_in_t *in,
                            const xpd_combine_out_t *out, void *stream, xpd_operation_t *operation)
{
    xpd_job_t job;
    xpd_handle_t handle;
    XPD_TRY(read_input(group, in, &job, &handle));
    if (!operation)
        XPD_TRY(xpd_read_combine_out(out, &job));
    return xpd_publish(group, &job, stream, &handle, operation);
}

xpd_status_t xpd_combine(xpd_group_t *group, const xpd_combine_in_t *in,
                         const xpd_combine_out_t *out, void *stream)
{
    return xpd_end_call(group, combine(group, in, out, stream, NULL));
}

xpd_status_t xpd_combine_publish(xpd_group_t *group, const xpd_combine_in_t *in, void *stream,
                                 xpd_operation_t *operation)
{
    XPD_TRY(xpd_end_call(group, XPD_NEED(operation)));
    *operation = 0;
    return xpd_end_call(group, combine(group, in, NULL, stream, operation));
}

xpd_status_t xpd_combine_collect(xpd_group_t *group, xpd_operation_t operation,
                                 const xpd_combine_out_t *out, void *stream)
{
    xpd_pending_t *pending;
    XPD_TRY(xpd_pending_get(group, operation, XPD_KIND_COMBINE, &pending));
    xpd_job_t job = pending->job;
    job.phases = XPD_PHASE_COLLECT;
    xpd_status_t status = xpd_read_combine_out(out, &job);
    if (status == XPD_OK)
        status = xpd_collect(group, pending, &job, stream);
    xpd_pending_put(pending);
    return status;
}
