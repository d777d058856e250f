/* The CPU back end: the protocol around each operation's own work. */
#include "kernels/cpu/runner.h"

#include "base/machine.h"
#include "kernels/backend.h"

#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>

static xpd_status_t open_runner(const xpd_view_t *view, const xpd_gpu_t *gpu, uint32_t threads,
                                void **opened)
{
    (void)gpu;
    xpd_cpu_runner_t *runner = xpd_scratch(sizeof *runner);
    if (!runner)
        return xpd_fail(XPD_ERR_NO_MEMORY, "cannot allocate a CPU runner: %m");
    runner->view = *view;
    runner->latest = view;
    runner->rows = xpd_cpu_rows();
    runner->own.yield.level = xpd_level(&view->shape);
    runner->threads = threads;
    runner->own.runner = runner;
    *opened = runner;
    return XPD_OK;
}

static void close_runner(void *runner)
{
    munmap(runner, sizeof(xpd_cpu_runner_t));
}

/* Returns whether that has changed since the last look. */
static bool note_lacking(xpd_cpu_runner_t *runner)
{
    const xpd_view_t *view = &runner->view;
    const xpd_masks_t *masks = &((xpd_control_t *)view->control)->masks;
    bool changed = false;
    for (uint32_t rank = 0; xpd_masks(&view->shape) && rank < view->shape.ranks; rank++) {
        /* The daemon stores it before the executor can see the mask, and before that rank fails. */
        if (!xpd_lacks(xpd_acquire(&masks->from[rank]), runner->epoch) ||
            xpd_cpu_lacks(runner, rank))
            continue;
        runner->lacking[rank / 32] |= 1U << rank % 32;
        changed = true;
    }
    return changed;
}

/* The caller has placed its experts by the counts, so a source that was in them stays. */
static void recall_lacking(xpd_cpu_runner_t *runner, const xpd_job_t *job)
{
    for (uint32_t rank = 0; xpd_masks(&runner->view.shape) && rank < runner->view.shape.ranks;
         rank++)
        if (XPD_ONCE(xpd_counterpart(job, rank)->lacked))
            runner->lacking[rank / 32] |= 1U << rank % 32;
}

static bool check_headers(xpd_cpu_runner_t *runner, const xpd_job_t *job)
{
    const xpd_view_t *view = &runner->view;
    uint32_t dropped_by = 0, last_chunk = 0;
    for (uint32_t source = 0; source < view->shape.ranks; source++) {
        if (xpd_cpu_lacks(runner, source))
            continue;
        xpd_header_t theirs =
            XPD_LOAD(xpd_header_t, &xpd_inbox_from(view, runner->slot, source)->header);
        uint64_t origin =
            xpd_job_is_collective(job) ? xpd_expected_origin(view, job, source) : runner->origin;
        if (!xpd_same_signature(&theirs.signature, &job->signature) ||
            theirs.contents.origin != origin)
            return xpd_cpu_fail(runner,
                                xpd_mismatch(runner->epoch, source, theirs.signature,
                                             theirs.contents.origin, job->signature, origin));
        if (!dropped_by && (theirs.details.flags & XPD_PARCEL_DROPPED))
            dropped_by = source + 1;
        last_chunk = (uint32_t)xpd_larger(last_chunk, theirs.contents.last_chunk);
    }
    xpd_handle_head(job)->dropped_by = dropped_by;
    xpd_handle_head(job)->last_chunk = last_chunk;
    return true;
}

typedef struct {
    void (*publish)(xpd_cpu_runner_t *, const xpd_job_t *);
    bool (*collect)(xpd_cpu_runner_t *, const xpd_job_t *);
} kernels_t;

static kernels_t kernels_for(const xpd_job_t *job)
{
    if (xpd_job_is_collective(job))
        return (kernels_t){xpd_cpu_collective_publish, xpd_cpu_collective_collect};
    if (job->kind == XPD_KIND_DISPATCH)
        return (kernels_t){xpd_cpu_dispatch_publish, xpd_cpu_dispatch_collect};
    if (xpd_job_sends_weights(job))
        return (kernels_t){xpd_cpu_weights_publish, xpd_cpu_weights_collect};
    return (kernels_t){xpd_cpu_combine_publish, xpd_cpu_combine_collect};
}

/* Returns false if the rank cannot go on. */
static bool collect(xpd_cpu_runner_t *runner, const xpd_job_t *job)
{
    const xpd_control_t *control = (xpd_control_t *)runner->view.control;
    if (runner->chunk == 0 && !check_headers(runner, job))
        return false;
    do { /* A masked rank's rows in place are its own again, and may have changed meanwhile. */
        for (uint32_t rank = 0; rank < runner->view.shape.ranks; rank++)
            xpd_output_word(job, XPD_ARG_OUT_LACKING, rank, xpd_cpu_lacks(runner, rank));
        if (!kernels_for(job).collect(runner, job))
            return false;
        atomic_thread_fence(memory_order_acquire); /* The looks below come after its reads. */
    } while (xpd_job_lends(job) && note_lacking(runner));
    return !xpd_may_be_overwritten(&runner->view.shape, job) ||
           !xpd_lacks(xpd_acquire(&control->ending_from), runner->epoch);
}

static bool take_step(xpd_cpu_runner_t *runner, const xpd_job_t *job, uint32_t step)
{
    runner->chunk = xpd_step_chunk(step);
    memset(runner->lacking, 0, sizeof runner->lacking);
    if (step == xpd_collect_step(0) && (job->flags & XPD_JOB_COUNTED))
        recall_lacking(runner, job);
    else
        note_lacking(runner);
    xpd_action_t action = xpd_step_action(step);
    if (action == XPD_PUBLISHING)
        kernels_for(job).publish(runner, job);
    else if (action == XPD_RELAYING && xpd_relays(&runner->view, job))
        xpd_cpu_combine_relay(runner, job);
    return action != XPD_COLLECTING || collect(runner, job);
}

static xpd_fault_t result_of(const xpd_cpu_runner_t *runner, const xpd_job_t *job)
{
    bool combines = job->kind == XPD_KIND_COMBINE && job->phases != XPD_PHASE_PUBLISH;
    uint32_t dropped_by = combines ? XPD_ONCE(xpd_handle_head(job)->dropped_by) : 0;
    if (dropped_by)
        return (xpd_fault_t){XPD_ERR_CAPACITY, XPD_FAULT_DROPPED, runner->epoch, {dropped_by - 1}};
    return runner->skipped;
}

static void enter(xpd_cpu_runner_t *runner, const xpd_job_t *job, uint64_t epoch, bool early)
{
    if (xpd_job_is_in_place(job))
        runner->view = *runner->latest;
    runner->epoch = epoch;
    runner->early = early;
    runner->slot = (uint32_t)(epoch % runner->view.shape.depth);
    runner->origin = xpd_job_makes_handle(job) ? epoch : xpd_handle_head(job)->origin;
    runner->skipped.status = XPD_OK;
    if (job->kind == XPD_KIND_COMBINE && job->extra_bytes) {
        runner->side = *job;
        xpd_turn_to_side_data(&runner->side);
    }
    xpd_yield_claim(runner->own.yield.level, xpd_now_ns());
}

static void run_early(void *opened, xpd_job_t *job, uint64_t epoch)
{
    if (xpd_job_is_collective(job) || xpd_job_sends_weights(job))
        return;
    enter(opened, job, epoch, true);
    xpd_cpu_find_gaps(opened, job);
    take_step(opened, job, xpd_collect_step(0));
}

static xpd_status_t run(void *opened, xpd_job_t *job, uint64_t epoch)
{
    xpd_cpu_runner_t *runner = opened;
    enter(runner, job, epoch, false);
    const xpd_view_t *view = &runner->view;
    xpd_control_t *control = (xpd_control_t *)view->control;
    bool first = job->phases == XPD_PHASE_PUBLISH;
    uint32_t step = first ? xpd_publish_step(0) : job->step;
    if (!take_step(runner, job, step))
        return XPD_OK;
    /* A call returns as soon as its rank has failed, so its input may have changed since. */
    atomic_thread_fence(memory_order_acquire);
    if (xpd_step_sends(view, job, step) && xpd_acquire(&control->failure.status))
        return XPD_OK;

    /* Before the progress, because a successor takes that step for done. */
    xpd_ring_cell_t *cell = &control->cells[job->sequence % XPD_RING_CELLS];
    if (job->sequence && step <= xpd_collect_step(0))
        cell->result = result_of(runner, job);
    uint32_t last = xpd_streams(&view->shape) && !xpd_job_is_collective(job)
                        ? xpd_min(XPD_ONCE(xpd_handle_head(job)->last_chunk), XPD_MAX_CALL_TOKENS)
                        : 0;
    uint32_t reached =
        xpd_step_reached(step, last, xpd_relays(view, job), xpd_job_is_in_place(job));
    xpd_record_t *record = xpd_record(view, epoch);
    if (first)
        XPD_STAMP(record->publishing.published_ns, (uint64_t)xpd_now_ns());
    if (job->phases == XPD_PHASE_COLLECT && reached >= XPD_STEP_READ && step < XPD_STEP_READ) {
        XPD_STAMP(record->done.ns, (uint64_t)xpd_now_ns());
        xpd_release(&record->done.epoch, epoch); /* Pairs with the acquire of its reader. */
    }
    /* Pairs with the acquires of the shipper and of the other ranks' executors. */
    if (job->phases != XPD_PHASE_COUNT)
        xpd_release(&control->progress[runner->slot], xpd_position(epoch, reached));
    if (job->sequence && (job->phases != XPD_PHASE_COLLECT || reached == XPD_STEP_DONE)) {
        /* Pairs with the client's acquire, publishing the outputs and the result. */
        xpd_release(&cell->done, job->sequence);
        xpd_wake(&cell->done);
    }
    return XPD_OK;
}

const xpd_backend_t xpd_cpu_backend = {open_runner, run, run_early, NULL, close_runner};
