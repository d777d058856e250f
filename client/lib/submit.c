/* Getting a job to its kernels: a launch on the caller's stream, or the daemon's ring. */
#include "client/lib/group.h"

#define SPIN_NS (100 * XPD_US)

/* Only the CPU's ids can be seen from here. A GPU kernel skips and reports bad ones. */
static xpd_status_t check_ids(const xpd_group_t *group, const xpd_job_t *job)
{
    const xpd_shape_t *shape = &group->extents.shape;
    for (uint32_t i = 0; job->at[XPD_ARG_IDS] && i < job->tokens * shape->top_k; i++) {
        int64_t id = xpd_job_id(job, i);
        if (id >= -1 && id < shape->experts)
            continue;
        const xpd_fault_t fault = {
            XPD_ERR_INVALID, XPD_FAULT_BAD_ID, 0, {i / shape->top_k, i % shape->top_k, id}};
        return xpd_fault_explain(&fault, shape, group->rank);
    }
    return XPD_OK;
}

static xpd_status_t ring_from_host(xpd_group_t *group, const xpd_job_t *job)
{
    uint32_t sequence;
    do /* 0 is skipped, as in xpd_next_sequence(). */
        sequence = ++group->sequence;
    while (sequence == 0);
    xpd_ring_cell_t *cell = &group->control->cells[sequence % XPD_RING_CELLS];
    uint32_t before = xpd_acquire(&cell->done);
    cell->job = *job;
    cell->posted_ns = (uint64_t)xpd_now_ns();
    xpd_release(&cell->posted, sequence); /* Pairs with the executor's acquire. */
    xpd_control_ring(group->control);

    if (group->spins)
        xpd_spin_while(&cell->done, before, SPIN_NS);
    /* The acquire pairs with the kernel's release, after the outputs. */
    for (bool slept = false; xpd_acquire(&cell->done) == before; slept = true) {
        XPD_TRY(xpd_failure(group));
        if (slept)
            XPD_TRY(xpd_poll_interrupt(group));
        xpd_sleep_while(&cell->done, before, XPD_POLL_NS);
    }
    XPD_TRY(xpd_failure(group));
    if (cell->result.status != XPD_OK)
        return xpd_fault_explain(&cell->result, &group->extents.shape, group->rank);
    return XPD_OK;
}

/* Copies the inputs in, or the outputs out, for each array that has a place in the staging. */
static xpd_status_t copy(const xpd_group_t *group, const xpd_job_t *job, char *const *staged,
                         const uint64_t *bytes, bool outputs, void *stream)
{
    for (int arg = 0; arg < XPD_ARG_COUNT; arg++) {
        if (!staged[arg] || outputs != (arg >= XPD_ARG_OUT_ROWS))
            continue;
        char *array = (char *)job->at[arg];
        char *to = outputs ? array : staged[arg], *from = outputs ? staged[arg] : array;
        XPD_TRY(xpd_copy(group, to, from, bytes[arg], stream));
    }
    return XPD_OK;
}

static xpd_status_t ring(xpd_group_t *group, const xpd_job_t *job, const uint64_t *bytes,
                         void *stream)
{
    xpd_job_t posted = *job;
    uint64_t staged_bytes = 0;
    for (int arg = 0; arg < XPD_ARG_COUNT; arg++) {
        posted.at[arg] = bytes[arg] ? xpd_buffer_reference(group, job->at[arg], bytes[arg]) : 0;
        if (!posted.at[arg])
            staged_bytes += xpd_round_up(bytes[arg], XPD_STAGING_ALIGNMENT);
    }
    xpd_staging_t *staging = NULL;
    char *staged[XPD_ARG_COUNT] = {NULL};
    if (staged_bytes) {
        XPD_TRY(xpd_staging_take(group, stream, staged_bytes, &staging));
        char *next = staging->memory;
        for (int arg = 0; arg < XPD_ARG_COUNT; arg++) {
            if (!bytes[arg] || posted.at[arg])
                continue;
            staged[arg] = next;
            posted.at[arg] = xpd_buffer_reference(group, (uint64_t)next, bytes[arg]);
            next += xpd_round_up(bytes[arg], XPD_STAGING_ALIGNMENT);
        }
    }

    xpd_status_t status = copy(group, job, staged, bytes, false, stream);
    if (status == XPD_OK)
        status = group->gpu ? xpd_launcher_run(&group->launcher, &posted, stream)
                            : ring_from_host(group, &posted);
    if (status == XPD_OK || status == XPD_ERR_CAPACITY) {
        xpd_status_t copied = copy(group, job, staged, bytes, true, stream);
        status = copied == XPD_OK ? status : XPD_ERR_DEVICE;
    }
    if (staging)
        xpd_staging_return(staging);
    return status;
}

static xpd_status_t check(const xpd_group_t *group, xpd_job_t *job, uint64_t bytes[XPD_ARG_COUNT])
{
    job->local_experts = group->extents.local_experts;
    XPD_TRY(xpd_job_check(&group->extents, job, bytes));
    return group->gpu ? XPD_OK : check_ids(group, job);
}

xpd_status_t xpd_vet(const xpd_group_t *group, xpd_job_t job)
{
    uint64_t bytes[XPD_ARG_COUNT];
    return check(group, &job, bytes);
}

static xpd_status_t run(xpd_group_t *group, xpd_job_t *job, const uint64_t *bytes, void *stream)
{
    const xpd_shape_t *shape = &group->extents.shape;
    if (shape->executor != XPD_EXECUTOR_INLINE)
        return ring(group, job, bytes, stream);
    XPD_TRY(xpd_launcher_run(&group->launcher, job, stream));
    if (!(job->phases & XPD_PHASE_COLLECT) || !xpd_job_may_go_on(shape, job))
        return XPD_OK;
    return xpd_launcher_run_sequel(&group->launcher, job, stream);
}

/* A collect publishes later rounds, so the next job must follow it, whatever its stream. */
static xpd_status_t run_in_chain(xpd_group_t *group, xpd_job_t *job, const uint64_t *bytes,
                                 void *stream)
{
    xpd_chain_t *chain = &group->chain;
    uint64_t capture;
    XPD_TRY(xpd_gpu_capture(stream, &capture));
    if (chain->begun && stream != chain->stream && capture == chain->capture)
        XPD_TRY(XPD_CUDA(StreamWaitEvent, stream, chain->event, 0));
    XPD_TRY(run(group, job, bytes, stream));
    *chain = (xpd_chain_t){stream, chain->event, capture, true};
    return XPD_CUDA(EventRecord, chain->event, stream);
}

xpd_status_t xpd_submit(xpd_group_t *group, xpd_job_t job, void *stream)
{
    uint64_t bytes[XPD_ARG_COUNT];
    XPD_TRY(check(group, &job, bytes));
    if (group->gpu && xpd_calls_go_on(&group->extents.shape))
        return run_in_chain(group, &job, bytes, stream);
    return run(group, &job, bytes, stream);
}
