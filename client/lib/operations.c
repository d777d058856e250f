/* What every operation shares: its turn in the group, its handle, and the link between halves. */
#include "client/lib/group.h"

#include <inttypes.h>
#include <string.h>

xpd_status_t xpd_check_stream(const xpd_group_t *group, const void *stream)
{
    return stream && !group->gpu ? xpd_fail(XPD_ERR_INVALID, "a CPU group takes no stream")
                                 : XPD_OK;
}

static xpd_status_t read_stream(const xpd_group_t *group, void *stream, uint64_t *capture)
{
    *capture = 0;
    return group->gpu ? xpd_gpu_capture(stream, capture) : xpd_check_stream(group, stream);
}

xpd_status_t xpd_exit_gpu(xpd_group_t *group, int entered, xpd_status_t status)
{
    xpd_gpu_exit(group->gpu, entered);
    return status == XPD_ERR_DEVICE ? xpd_give_up(group, status) : status;
}

static void note_output(xpd_handle_record_t *handle, const xpd_job_t *job)
{
    if (job->kind != XPD_KIND_DISPATCH)
        return;
    handle->layout = job->layout;
    handle->capacity = job->capacity;
    handle->hidden = job->hidden;
    handle->dtype = job->dtype;
    handle->max_tokens = job->max_tokens;
    handle->max_received = job->max_received;
    handle->most_tokens = job->most_tokens;
    handle->complete = job->phases & XPD_PHASE_COLLECT; /* Publishes the fields above. */
}

static void take_default(uint32_t *field, uint32_t value)
{
    *field = *field ? *field : value;
}

/* Completes a dispatch that routes anew. */
static void follow_group(const xpd_shape_t *shape, xpd_job_t *job)
{
    take_default(&job->experts, shape->experts);
    take_default(&job->top_k, shape->top_k);
    take_default(&job->hidden, shape->hidden);
    bool overflows = xpd_streams(shape) && (int32_t)job->tokens > (int32_t)shape->max_tokens;
    take_default(&job->max_tokens, overflows ? job->tokens : shape->max_tokens);
    job->dtype = job->dtype == XPD_UNSTATED_DTYPE ? shape->dtype : job->dtype;
    /* A publish half receives nothing, and its collect may know better how much will come. */
    job->max_received = job->phases == XPD_PHASE_PUBLISH ? 1 : shape->ranks * job->max_tokens;
    job->most_tokens = job->phases == XPD_PHASE_PUBLISH ? job->tokens : job->max_tokens;
}

/* Sent weights take the place of the handle's own, which a graph's replay may yet want. */
static xpd_status_t plan_weights(const xpd_shape_t *shape, const xpd_handle_record_t *handle,
                                 xpd_job_t *job)
{
    bool given = job->flags & XPD_JOB_UNFOLDED;
    if (given && handle->weighted)
        return xpd_fail(XPD_ERR_INVALID, "weights came with the dispatch, so the combine is "
                                         "folded; give them to one or the other");
    if (!xpd_folds_nodes(shape))
        return XPD_OK;
    if (handle->combined && handle->combined != 1U + given)
        return xpd_fail(
            XPD_ERR_INVALID,
            "with node_folding, weights come with all of a dispatch's combines or with none");
    job->flags ^= given ? XPD_JOB_UNFOLDED | XPD_JOB_WEIGHTS : 0;
    return XPD_OK;
}

/* Checks a job against the dispatch that made its handle, and completes it from that. */
static xpd_status_t follow_handle(const xpd_group_t *group, const xpd_handle_record_t *handle,
                                  xpd_job_t *job)
{
    if (handle->generation != group->generation)
        return xpd_fail(XPD_ERR_INVALID, "the handle is from before a readmit");
    if (!handle->complete)
        return xpd_fail(XPD_ERR_BUSY, "the handle's dispatch has not been collected");
    take_default(&job->experts, handle->experts);
    take_default(&job->top_k, handle->top_k);
    take_default(&job->hidden, handle->hidden);
    if (job->experts != handle->experts || job->top_k != handle->top_k)
        return xpd_fail(XPD_ERR_INVALID,
                        "%d experts and top_k %d, but the handle's dispatch had %u and %u",
                        (int32_t)job->experts, (int32_t)job->top_k, handle->experts, handle->top_k);
    job->dtype = job->dtype == XPD_UNSTATED_DTYPE ? handle->dtype : job->dtype;
    job->max_tokens = handle->max_tokens;
    job->max_received = handle->max_received;
    job->most_tokens = handle->most_tokens;
    if (job->kind == XPD_KIND_COMBINE) {
        job->flags |= handle->lines;
        job->tokens = handle->tokens;
        job->layout = handle->layout;
        job->capacity = handle->capacity;
        return plan_weights(&group->extents.shape, handle, job);
    }
    for (uint32_t i = 0; i < group->extents.shape.depth; i++)
        if (group->pending[i].id && group->pending[i].handle == handle)
            return xpd_fail(XPD_ERR_BUSY, "a combine with this handle has not been collected");
    if (job->tokens != handle->tokens)
        return xpd_fail(XPD_ERR_INVALID, "%d tokens, but the dispatch being repeated had %u",
                        (int32_t)job->tokens, handle->tokens);
    return XPD_OK;
}

static uint64_t count_published(const xpd_group_t *group)
{
    return group->clocks[0] + group->clocks[1];
}

static uint32_t next_ticket(const xpd_group_t *group)
{
    return (uint32_t)(count_published(group) % group->extents.shape.depth);
}

/* Refuses a call if any of its operations needs the slot of one that is not collected. */
static xpd_status_t check_depth(const xpd_group_t *group, uint64_t operations)
{
    uint32_t depth = group->extents.shape.depth;
    for (uint32_t i = 0; xpd_folds_nodes(&group->extents.shape) && i < depth; i++)
        if (group->pending[i].id && xpd_job_sends_weights(&group->pending[i].job))
            return xpd_fail(XPD_ERR_BUSY, "with node_folding, a combine that was given weights "
                                          "must be collected before the next publish");
    uint64_t published = count_published(group);
    for (uint64_t i = 0; i < operations && i < depth; i++) {
        if (!group->pending[(published + i) % depth].id)
            continue;
        xpd_set_error("cannot publish operation %" PRIu64 " before collecting operation %" PRIu64
                      ": the group's depth is %u",
                      published + i + 1, published + i + 1 - depth, depth);
        if (operations > 1)
            xpd_set_error("%s, and this call takes %" PRIu64 " operations", xpd_last_error(),
                          operations);
        return XPD_ERR_BUSY;
    }
    return XPD_OK;
}

static xpd_status_t check_order(const xpd_group_t *group, xpd_operation_t operation)
{
    bool overtakes = false;
    for (uint32_t i = 0; xpd_collects_in_order(&group->extents.shape) && i < XPD_MAX_DEPTH; i++) {
        xpd_operation_t other = group->pending[i].id;
        overtakes |= other && other < operation;
    }
    if (!overtakes)
        return XPD_OK;
    return xpd_fail(XPD_ERR_BUSY,
                    "an earlier operation has not been collected, and this group's "
                    "%s makes it collect them in order",
                    xpd_folds_nodes(&group->extents.shape) ? "node_folding" : "memory_budget");
}

static xpd_status_t start_publishing(xpd_group_t *group, uint32_t role, bool goes_on)
{
    static const char *const names[] = {"a group's rank", "a pool's client", "a pool's server"};
    XPD_TRY(xpd_failure_ahead(group));
    if (xpd_pool_role(group) != role)
        return xpd_fail(XPD_ERR_INVALID, "the call is for %s, but this is %s", names[role],
                        names[xpd_pool_role(group)]);
    if (!goes_on)
        XPD_TRY(xpd_check_step(group));
    if (atomic_flag_test_and_set(&group->publishing))
        return xpd_fail(XPD_ERR_BUSY, "another thread is publishing on this group; the ranks "
                                      "could not agree on which comes first");
    return XPD_OK;
}

/*
 * A publish waits for the collect that frees its slot. If it did so in its kernel, it would hold
 * the SMs that a collect on another stream has yet to get.
 */
static xpd_status_t follow_collect(xpd_pending_t *before, void *stream, uint64_t capture)
{
    if (before->collected && stream != before->stream && capture == before->capture)
        XPD_TRY(XPD_CUDA(StreamWaitEvent, stream, before->event, 0));
    return XPD_OK;
}

/* For a call of several operations, of which some are sent. */
static xpd_status_t fail_halfway(xpd_group_t *group, xpd_status_t status)
{
    if (xpd_failure(group) != XPD_OK)
        return status;
    return xpd_give_up(group, xpd_fail(XPD_ERR_RANK_LOST, "rank %u cannot finish a call: %s",
                                       group->rank, xpd_last_error()));
}

/* The folded combine that follows a job's weights. */
static xpd_job_t after_weights(xpd_job_t job)
{
    job.flags &= ~(uint32_t)XPD_JOB_WEIGHTS;
    if (job.phases == XPD_PHASE_COLLECT) {
        job.phases |= XPD_PHASE_PUBLISH;
        job.flags |= XPD_JOB_WHOLE;
    }
    return job;
}

/* Refuses the call while that can still be done, which is before either operation. */
static xpd_status_t submit(xpd_group_t *group, const xpd_job_t *job, void *stream)
{
    if (xpd_job_sends_weights(job))
        XPD_TRY(xpd_vet(group, after_weights(*job)));
    return xpd_submit(group, *job, stream);
}

/* The other ranks now wait for it, so nothing is left to refuse. */
static xpd_status_t follow_weights(xpd_group_t *group, xpd_handle_record_t *handle,
                                   const xpd_job_t *weights, void *stream, uint64_t capture)
{
    xpd_job_t job = after_weights(*weights);
    job.ticket = next_ticket(group);
    xpd_status_t status = follow_collect(&group->pending[job.ticket], stream, capture);
    if (status == XPD_OK)
        status = xpd_submit(group, job, stream);
    if (!xpd_went(group, status))
        return fail_halfway(group, status);
    group->pending[job.ticket].collected = false;
    xpd_handle_use(group, handle, capture, false);
    return status;
}

static xpd_status_t publish(xpd_group_t *group, xpd_job_t *job, void *stream, xpd_handle_t *id,
                            xpd_operation_t *operation)
{
    uint64_t capture;
    XPD_TRY(read_stream(group, stream, &capture));
    XPD_TRY(check_depth(group, 1));
    if (!operation)
        XPD_TRY(check_order(group, UINT64_MAX));
    job->ticket = next_ticket(group);
    xpd_pending_t *pending = &group->pending[job->ticket];

    xpd_handle_record_t *handle;
    bool fresh = xpd_job_makes_handle(job);
    XPD_TRY(fresh ? xpd_handle_take(group, capture, job->max_tokens, &handle)
                  : xpd_handle_find(group, *id, &handle));
    bool bounded = job->max_tokens || !fresh;
    job->phases = operation ? XPD_PHASE_PUBLISH : XPD_PHASE_PUBLISH | XPD_PHASE_COLLECT;
    job->flags |= operation ? 0 : XPD_JOB_WHOLE;
    if (fresh) {
        follow_group(&group->extents.shape, job);
    } else {
        XPD_TRY(xpd_handle_check_capture(group, handle, capture));
        XPD_TRY(follow_handle(group, handle, job));
    }
    uint32_t traits = xpd_format_traits(job->format);
    if (traits & XPD_IS_QUANTISED)
        job->scale_words = xpd_scale_words(job->hidden, traits);
    /* Only a combine launched for lines takes them, and a graph's may follow any repeat. */
    if (job->kind == XPD_KIND_DISPATCH && (fresh || handle->lines) &&
        xpd_prefers_lines(&group->launcher.plan, &group->extents.shape, job))
        job->flags |= XPD_JOB_LINES;
    XPD_TRY(xpd_handle_fit(group, handle, job));
    XPD_TRY(follow_collect(pending, stream, capture));
    xpd_status_t status = submit(group, job, stream);
    if (!xpd_went(group, status))
        return status;
    pending->collected = false;

    if (fresh) {
        handle->generation = group->generation;
        handle->tokens = job->tokens;
        handle->experts = job->experts;
        handle->top_k = job->top_k;
        handle->weighted = job->at[XPD_ARG_WEIGHTS];
        handle->lines = job->flags & XPD_JOB_LINES;
        handle->combined = 0;
    } else if (job->kind == XPD_KIND_COMBINE) {
        handle->combined = 1 + xpd_job_sends_weights(job);
    }
    note_output(handle, job);
    *id = xpd_handle_use(group, handle, capture, fresh);
    if (operation) {
        pending->job = *job;
        pending->handle = handle;
        pending->stream = stream;
        pending->capture = capture;
        pending->counted = false;
        pending->bounded = bounded;
        /* Publishes the fields above to the thread that collects. */
        pending->id = *operation = xpd_unique() * XPD_MAX_DEPTH + job->ticket;
    } else if (xpd_job_sends_weights(job)) {
        return follow_weights(group, handle, job, stream, capture);
    }
    return status;
}

xpd_status_t xpd_publish(xpd_group_t *group, xpd_job_t *job, void *stream, xpd_handle_t *handle,
                         xpd_operation_t *operation)
{
    XPD_TRY(start_publishing(group, XPD_POOL_NONE, false));
    int entered = xpd_gpu_enter(group->gpu);
    xpd_status_t status =
        xpd_exit_gpu(group, entered, publish(group, job, stream, handle, operation));
    atomic_flag_clear(&group->publishing);
    return status;
}

xpd_status_t xpd_turn_begin(xpd_turn_t *turn, uint64_t operations)
{
    xpd_group_t *group = turn->group;
    XPD_TRY(start_publishing(group, turn->role, turn->goes_on));
    turn->entered = xpd_gpu_enter(group->gpu);
    xpd_status_t status = read_stream(group, turn->stream, &turn->capture);
    if (status == XPD_OK)
        status = check_depth(group, operations);
    if (status == XPD_OK)
        status = check_order(group, UINT64_MAX);
    return status == XPD_OK ? XPD_OK : xpd_turn_end(turn, status);
}

xpd_status_t xpd_turn_publish(const xpd_turn_t *turn, xpd_job_t *job, xpd_handle_t *handle,
                              xpd_operation_t *operation)
{
    return publish(turn->group, job, turn->stream, handle, operation);
}

xpd_status_t xpd_turn_run(xpd_turn_t *turn, xpd_job_t job)
{
    xpd_group_t *group = turn->group;
    if (turn->sent) /* A GPU's launches would go on long after the group had failed. */
        XPD_TRY(xpd_failure(group));
    job.phases = XPD_PHASE_PUBLISH | XPD_PHASE_COLLECT;
    job.flags = XPD_JOB_WHOLE;
    job.ticket = next_ticket(group);
    job.alignment = 1;
    job.at[XPD_ARG_HANDLE] = group->bare_handle;
    job.at[XPD_ARG_OUT_LACKING] = (uint64_t)turn->lacking;
    job.tag = turn->tag;
    XPD_TRY(follow_collect(&group->pending[job.ticket], turn->stream, turn->capture));
    XPD_TRY(xpd_submit(group, job, turn->stream));
    group->pending[job.ticket].collected = false;
    group->clocks[turn->capture != 0]++;
    turn->sent = true;
    return XPD_OK;
}

xpd_status_t xpd_turn_end(xpd_turn_t *turn, xpd_status_t status)
{
    xpd_group_t *group = turn->group;
    status = xpd_exit_gpu(group, turn->entered, status);
    if (status != XPD_OK && turn->sent)
        status = fail_halfway(group, status);
    atomic_flag_clear(&group->publishing);
    return status;
}

xpd_status_t xpd_pending_get(xpd_group_t *group, xpd_operation_t operation, uint32_t kind,
                             xpd_pending_t **pending)
{
    XPD_TRY(xpd_failure(group));
    *pending = &group->pending[operation % XPD_MAX_DEPTH];
    if (operation && (*pending)->id == operation) {
        if (atomic_flag_test_and_set(&(*pending)->in_use))
            return xpd_fail(XPD_ERR_BUSY, "another thread is collecting this operation");
        if ((*pending)->id == operation && (*pending)->job.kind == kind)
            return XPD_OK;
        xpd_pending_put(*pending);
    }
    return xpd_fail(XPD_ERR_INVALID,
                    "operation %#" PRIx64 " is not a %s of this group that awaits its collect",
                    operation, xpd_kind_names[kind]);
}

void xpd_pending_put(xpd_pending_t *pending)
{
    atomic_flag_clear(&pending->in_use);
}

static xpd_status_t collect(xpd_group_t *group, xpd_pending_t *pending, xpd_job_t *job,
                            void *stream)
{
    uint64_t capture;
    XPD_TRY(read_stream(group, stream, &capture));
    if (job->phases == XPD_PHASE_COUNT && (capture || pending->capture))
        return xpd_fail(XPD_ERR_INVALID, "counts cannot be read in a capture; give a capacity");
    if (!capture != !pending->capture)
        return xpd_fail(XPD_ERR_INVALID, "capture both halves of an operation, or neither");
    XPD_TRY(xpd_handle_check_capture(group, pending->handle, capture));
    XPD_TRY(check_order(group, pending->id));
    /* Between two graphs there is no event to wait for; the caller orders their replays. */
    if (stream != pending->stream && capture == pending->capture)
        XPD_TRY(XPD_CUDA(StreamWaitEvent, stream, pending->event, 0));
    XPD_TRY(xpd_handle_fit(group, pending->handle, job));
    xpd_status_t status = submit(group, job, stream);
    if (!xpd_went(group, status))
        return status;
    if (job->phases == XPD_PHASE_COUNT) {
        status = group->gpu ? xpd_await_stream(group, stream) : XPD_OK;
        pending->counted = status == XPD_OK;
        return status;
    }
    note_output(pending->handle, job);
    if (group->extents.shape.executor == XPD_EXECUTOR_INLINE) {
        pending->stream = stream;
        pending->capture = capture;
        pending->collected = true;
    }
    if (xpd_job_sends_weights(job))
        status = follow_weights(group, pending->handle, job, stream, capture);
    pending->id = 0;
    return status;
}

xpd_status_t xpd_collect(xpd_group_t *group, xpd_pending_t *pending, xpd_job_t *job, void *stream)
{
    int entered = xpd_gpu_enter(group->gpu);
    return xpd_exit_gpu(group, entered, collect(group, pending, job, stream));
}
