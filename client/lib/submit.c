/* Getting a job to its kernels: a launch on the caller's stream, or the daemon's ring. */
#include "client/lib/group.h"

#define SPIN_NS (100 * XPD_US)
/* A larger capacity may be there only for the worst routing. */
#define LIKELY_FILLED_BYTES (256ULL << 20)

xpd_status_t xpd_check_ids(const xpd_group_t *group, const xpd_job_t *job)
{
    for (uint32_t i = 0; !group->gpu && job->at[XPD_ARG_IDS] && i < job->tokens * job->top_k; i++) {
        int64_t id = xpd_job_id(job, i);
        if (id >= -1 && id < job->experts)
            continue;
        const xpd_fault_t fault = {XPD_ERR_INVALID,
                                   XPD_FAULT_BAD_ID,
                                   0,
                                   {i / job->top_k, i % job->top_k, id, job->experts}};
        return xpd_fault_explain(&fault, group->rank);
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
        return xpd_explain_skipped(group, &cell->result);
    return XPD_OK;
}

/* Which of a job's arrays, if any, is shaped like a dispatch's output. */
static int received_rows(const xpd_job_t *job)
{
    if (xpd_job_is_collective(job))
        return -1;
    return job->kind == XPD_KIND_DISPATCH ? XPD_ARG_OUT_ROWS : XPD_ARG_ROWS;
}

static uint64_t runs_of(const xpd_group_t *group, const xpd_job_t *job)
{
    return job->at[XPD_ARG_HANDLE] + xpd_handle_bytes(group->extents.shape.ranks);
}

static xpd_runs_copy_t plan_runs(const xpd_group_t *group, const xpd_job_t *job, uint64_t to,
                                 uint64_t from, uint32_t row_bytes)
{
    return (xpd_runs_copy_t){to,
                             from,
                             runs_of(group, job),
                             xpd_layout_is(job->layout, XPD_IS_BY_TOKEN) ? 1 : job->local_experts,
                             (uint32_t)xpd_job_rows(job, job->local_experts),
                             row_bytes};
}

/* A GPU copies the small arrays whole, which costs it no more than the launch. */
static xpd_status_t copy_array(xpd_group_t *group, const xpd_job_t *job, int arg, uint64_t to,
                               uint64_t from, uint64_t bytes, void *stream)
{
    uint32_t row_bytes = 0, columns = 1;
    if (arg == received_rows(job)) {
        row_bytes = job->row_bytes;
    } else if (arg == (job->kind == XPD_KIND_DISPATCH ? XPD_ARG_OUT_EXTRA : XPD_ARG_EXTRA)) {
        row_bytes = job->extra_bytes;
    } else if (arg == XPD_ARG_OUT_SCALES && !group->gpu && !(job->flags & XPD_JOB_SWIZZLED)) {
        columns = job->flags & XPD_JOB_COLUMN_MAJOR ? job->scale_words : 1;
        row_bytes = job->scale_words / columns * sizeof(uint32_t);
    } else if ((arg == XPD_ARG_OUT_SOURCES || arg == XPD_ARG_OUT_WEIGHTS) && !group->gpu &&
               !xpd_layout_is(job->layout, XPD_IS_BY_TOKEN)) {
        row_bytes = sizeof(uint32_t);
    }
    if (!row_bytes)
        return xpd_copy(group, (void *)to, (const void *)from, bytes, stream);
    xpd_runs_copy_t copy = plan_runs(group, job, to, from, row_bytes);
    return xpd_copy_runs(group, &copy, columns, job->capacity, stream);
}

/* Copies the inputs in, or the outputs out, for each array that `staged` has elsewhere. */
static xpd_status_t copy(xpd_group_t *group, const xpd_job_t *job, const xpd_job_t *staged,
                         const uint64_t *bytes, bool outputs, void *stream)
{
    for (int arg = 0; arg < XPD_ARG_COUNT; arg++) {
        if (staged->at[arg] == job->at[arg] || outputs != (arg >= XPD_ARG_OUT_ROWS))
            continue;
        uint64_t to = (outputs ? job : staged)->at[arg], from = (outputs ? staged : job)->at[arg];
        XPD_TRY(copy_array(group, job, arg, to, from, bytes[arg], stream));
    }
    return XPD_OK;
}

/*
 * Gives each array that the daemon cannot reach an offset, from 1, and returns their bytes.
 * Received rows come last, because a call may fill few of them.
 */
static uint64_t plan_staging(const xpd_group_t *group, const xpd_job_t *job, const uint64_t *bytes,
                             uint64_t offsets[XPD_ARG_COUNT], uint64_t *fills)
{
    int last = received_rows(job);
    uint64_t total = 0, rows = 0;
    for (int arg = 0; arg < XPD_ARG_COUNT; arg++) {
        bool staged = bytes[arg] && !xpd_buffer_reference(group, job->at[arg], bytes[arg]);
        offsets[arg] = staged ? total + 1 : 0;
        *(arg == last ? &rows : &total) +=
            staged ? xpd_round_up(bytes[arg], XPD_STAGING_ALIGNMENT) : 0;
    }
    if (rows)
        offsets[last] = total + 1;
    bool exact = (job->flags & XPD_JOB_COUNTED) && !xpd_layout_is(job->layout, XPD_IS_PADDED);
    *fills = total + (exact ? rows : xpd_smaller(rows, LIKELY_FILLED_BYTES));
    return total + rows;
}

static xpd_status_t ring(xpd_group_t *group, const xpd_job_t *job, const uint64_t *bytes,
                         void *stream)
{
    uint64_t offsets[XPD_ARG_COUNT], fills;
    uint64_t staged_bytes = plan_staging(group, job, bytes, offsets, &fills);
    xpd_staging_t *staging = NULL;
    if (staged_bytes)
        XPD_TRY(xpd_staging_take(group, stream, staged_bytes, fills, &staging));
    xpd_job_t staged = *job, posted = *job;
    for (int arg = 0; arg < XPD_ARG_COUNT; arg++) {
        if (staging && offsets[arg])
            staged.at[arg] = (uint64_t)staging->memory + offsets[arg] - 1;
        posted.at[arg] = bytes[arg] ? xpd_buffer_reference(group, staged.at[arg], bytes[arg]) : 0;
    }

    xpd_status_t status = copy(group, job, &staged, bytes, false, stream);
    if (status == XPD_OK)
        status = group->gpu ? xpd_launcher_post(&group->launcher, &posted, &staged, stream)
                            : ring_from_host(group, &posted);
    if (xpd_went(group, status)) {
        xpd_status_t copied = copy(group, job, &staged, bytes, true, stream);
        status = copied == XPD_OK ? status : XPD_ERR_DEVICE;
    }
    if (staging)
        xpd_staging_return(staging);
    return status;
}

static xpd_status_t check(const xpd_group_t *group, xpd_job_t *job, uint64_t bytes[XPD_ARG_COUNT])
{
    job->local_experts = xpd_experts_here(&group->extents, group->rank, job->experts);
    if (group->extents.shape.executor == XPD_EXECUTOR_DAEMON) /* For a dispatch's collect. */
        job->at[XPD_ARG_OUT_RUNS] = runs_of(group, job);
    XPD_TRY(xpd_job_check(&group->extents, group->rank, job, bytes));
    return xpd_check_ids(group, job);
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
    xpd_job_locate_output(job, group->area.address); /* That address outlasts a readmit. */
    return xpd_launcher_run(&group->launcher, shape, job, stream);
}

xpd_status_t xpd_submit(xpd_group_t *group, xpd_job_t job, void *stream)
{
    uint64_t bytes[XPD_ARG_COUNT], capture = 0;
    XPD_TRY(check(group, &job, bytes));
    /* Other ranks need this one's collects, so no later job may take their SMs, on any stream. */
    xpd_chain_t *chain = &group->chain;
    bool chains = group->gpu && xpd_collects_in_order(&group->extents.shape);
    if (chains)
        XPD_TRY(xpd_gpu_capture(stream, &capture));
    if (chain->event && stream != chain->stream && capture == chain->capture)
        XPD_TRY(XPD_CUDA(StreamWaitEvent, stream, chain->event, 0));
    XPD_TRY(run(group, &job, bytes, stream));

    /* The host waits for a count. */
    bool is_half = job.phases == XPD_PHASE_PUBLISH || job.phases == XPD_PHASE_COLLECT;
    if (!group->gpu || job.phases == XPD_PHASE_COUNT || !(chains || is_half))
        return XPD_OK;
    void *event = group->pending[job.ticket].event;
    if (chains)
        *chain = (xpd_chain_t){stream, event, capture};
    return XPD_CUDA(EventRecord, event, stream);
}
