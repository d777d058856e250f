/* The CPU back end: the protocol around each operation's own work. */
#include "kernels/cpu/runner.h"

#include "base/wait.h"
#include "kernels/backend.h"

#include <stdlib.h>
#include <sys/mman.h>

static xpd_status_t open_runner(const xpd_view_t *view, const xpd_gpu_t *gpu, uint32_t sms,
                                void **opened)
{
    (void)gpu;
    (void)sms;
    /* Mapped, so that scratch which the shape does not need takes no memory. */
    xpd_cpu_runner_t *runner =
        mmap(NULL, sizeof *runner, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (runner == MAP_FAILED)
        return xpd_fail(XPD_ERR_NO_MEMORY, "cannot allocate a CPU runner: %m");
    runner->view = *view;
    runner->rows = xpd_cpu_rows();
    runner->courtesy.level = xpd_level(&view->shape);
    *opened = runner;
    return XPD_OK;
}

static void close_runner(void *runner)
{
    munmap(runner, sizeof(xpd_cpu_runner_t));
}

static void publish(xpd_cpu_runner_t *runner, const xpd_job_t *job)
{
    const xpd_view_t *view = &runner->view;
    if (job->kind == XPD_KIND_DISPATCH)
        xpd_cpu_dispatch_publish(runner, job);
    else if (job->kind == XPD_KIND_COMBINE)
        xpd_cpu_combine_publish(runner, job);
    else
        xpd_cpu_collective_publish(runner, job);
    XPD_STAMP(xpd_record(view, runner->epoch)->publishing.published_ns, (uint64_t)xpd_now_ns());
    /* Pairs with the acquire by which the shipper and each reader's executor find the flag up. */
    xpd_release(&((xpd_control_t *)view->control)->published, runner->epoch);
}

static bool read_headers(xpd_cpu_runner_t *runner, const xpd_job_t *job)
{
    const xpd_view_t *view = &runner->view;
    uint32_t dropped_by = 0;
    runner->most_tokens = 0;
    for (uint32_t source = 0; source < view->shape.ranks; source++) {
        runner->lacking[source] = xpd_lacks(xpd_cpu_masked_from(view, source), runner->epoch);
        xpd_output_word(job, XPD_ARG_OUT_LACKING, source, runner->lacking[source]);
        runner->tokens[source] = 0;
        if (runner->lacking[source])
            continue;
        const xpd_flag_t *inbox = xpd_inbox_from(view, runner->slot, source);
        xpd_parcel_t theirs = inbox->parcel;
        xpd_parcel_t ours = xpd_job_is_collective(job) ? xpd_expected_parcel(view, job, source)
                                                       : xpd_cpu_parcel(runner, job, 0);
        if (xpd_job_has_rounds(&view->shape, job) && theirs.signature == ours.signature) {
            runner->most_tokens =
                (uint32_t)xpd_larger(runner->most_tokens, theirs.origin >> XPD_ORIGIN_BITS);
            theirs.origin &= XPD_ORIGIN_MASK;
            ours.origin = runner->origin;
        }
        if (theirs.signature != ours.signature || theirs.origin != ours.origin ||
            inbox->tag != job->tag) {
            bool masked = theirs.signature == XPD_SIGNATURE_MASKED;
            const xpd_fault_t fault = {masked ? XPD_ERR_RANK_LOST : XPD_ERR_MISMATCH,
                                       masked ? XPD_FAULT_MASKED : XPD_FAULT_MISMATCH,
                                       runner->epoch,
                                       {source, theirs.signature, (int64_t)theirs.origin,
                                        ours.signature, (int64_t)ours.origin,
                                        xpd_both_tags(inbox->tag, job->tag)}};
            xpd_control_fail((xpd_control_t *)view->control, &fault);
            return false;
        }
        runner->tokens[source] =
            view->local_experts ? xpd_min(theirs.tokens, view->shape.max_tokens) : 0;
        dropped_by = inbox->dropped && !dropped_by ? source + 1 : dropped_by;
    }
    if (job->kind == XPD_KIND_COMBINE) /* An in-place one's result comes from a later phase. */
        xpd_handle_head(job)->dropped_by = dropped_by;
    return true;
}

/* Returns false if it has failed the rank. */
static bool collect(xpd_cpu_runner_t *runner, const xpd_job_t *job)
{
    if (!read_headers(runner, job))
        return false;
    if (xpd_job_is_collective(job))
        return xpd_cpu_collective_collect(runner, job);
    if (job->kind == XPD_KIND_DISPATCH)
        xpd_cpu_dispatch_collect(runner, job);
    else
        xpd_cpu_combine_collect(runner, job);
    return true;
}

/* After a call's first collect. Returns whether it has more rounds. */
static bool count_rounds(const xpd_cpu_runner_t *runner, const xpd_job_t *job)
{
    const xpd_shape_t *shape = &runner->view.shape;
    xpd_control_t *control = (xpd_control_t *)runner->view.control;
    if (job->round || !xpd_job_may_go_on(shape, job))
        return false;
    uint32_t more =
        xpd_later_rounds(shape, job, runner->most_tokens) + xpd_job_folds_nodes(&runner->view, job);
    control->rounds.last = runner->epoch + more;
    xpd_release(&control->rounds.first, runner->epoch); /* A successor may read the two. */
    return more;
}

static xpd_fault_t result_of(const xpd_cpu_runner_t *runner, const xpd_job_t *job)
{
    bool combined = job->kind == XPD_KIND_COMBINE && job->phases != XPD_PHASE_PUBLISH;
    uint32_t dropped_by = combined ? XPD_ONCE(xpd_handle_head(job)->dropped_by) : 0;
    if (dropped_by)
        return (xpd_fault_t){XPD_ERR_CAPACITY, XPD_FAULT_DROPPED, runner->epoch, {dropped_by - 1}};
    return runner->skipped;
}

static xpd_status_t run(void *opened, xpd_job_t *job, uint64_t epoch)
{
    xpd_cpu_runner_t *runner = opened;
    xpd_control_t *control = (xpd_control_t *)runner->view.control;
    runner->epoch = epoch;
    runner->slot = (uint32_t)(epoch % runner->view.shape.depth);
    runner->origin =
        xpd_job_makes_handle(job) && !job->round ? epoch : xpd_handle_head(job)->origin;
    runner->skipped.status = XPD_OK;
    xpd_courtesy_claim(runner->courtesy.level, xpd_now_ns());

    bool collected = false;
    if (job->phases == XPD_PHASE_PUBLISH)
        publish(runner, job);
    else if (job->phases != XPD_PHASE_END)
        collected = collect(runner, job) && job->phases == XPD_PHASE_COLLECT;
    xpd_ring_cell_t *cell = &control->cells[job->sequence % XPD_RING_CELLS];
    bool done = job->sequence && !(collected && count_rounds(runner, job));
    if (job->sequence &&
        !job->round) /* First, because a successor takes an acknowledged job for done. */
        cell->result = result_of(runner, job);
    if (collected) {
        xpd_record_t *record = xpd_record(&runner->view, epoch);
        XPD_STAMP(record->done.ns, (uint64_t)xpd_now_ns());
        xpd_release(&record->done.epoch, epoch); /* Pairs with the acquire of its reader. */
        /* Pairs with the acquire by which each source's executor finds its slot free. */
        xpd_release(&control->collected[runner->slot], epoch);
    }
    if (done) {
        /* Pairs with the client's acquire, publishing the outputs and the result. */
        xpd_release(&cell->done, job->sequence);
        xpd_wake(&cell->done);
    }
    return XPD_OK;
}

const xpd_backend_t xpd_cpu_backend = {open_runner, run, NULL, close_runner};
