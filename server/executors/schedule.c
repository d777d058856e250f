#include "server/executors/schedule.h"

#include "base/wait.h"
#include "proto/folding.h"
#include "server/executors/recovery.h"
#include "server/executors/stamps.h"
#include "server/groups/flags.h"
#include "server/groups/registry.h"
#include "server/shippers/shippers.h"

#include <string.h>
#include <sys/eventfd.h>

/* Fails this rank with what ended the group. That ends its waits, on the host and on a GPU. */
static void abandon(xpd_schedule_t *schedule, uint64_t epoch)
{
    const xpd_member_t *member = schedule->member;
    const xpd_fault_t fault = {member->masked_from ? XPD_ERR_RANK_LOST : member->group->ended,
                               XPD_FAULT_ABORTED,
                               epoch,
                               {0}};
    xpd_control_fail(schedule->control, &fault);
    for (uint32_t i = 0; i < schedule->task_count; i++)
        xpd_wake(&schedule->control->cells[schedule->tasks[i].sequence % XPD_RING_CELLS].done);
    schedule->task_count = 0;
}

static void fail_job(xpd_schedule_t *schedule, xpd_status_t status)
{
    xpd_member_t *member = schedule->member;
    xpd_set_error("the daemon cannot run a job of rank %u of group \"%s\": %s", member->rank,
                  member->group->name, xpd_last_error());
    xpd_member_drop(member, status == XPD_ERR_DEVICE ? status : XPD_ERR_RANK_LOST,
                    xpd_last_error());
    abandon(schedule, schedule->taken);
}

static xpd_status_t assign_epoch(xpd_schedule_t *schedule, xpd_task_t *task)
{
    uint32_t depth = schedule->member->view.shape.depth;
    xpd_stub_t *stubs = schedule->control->recovery.stubs;
    xpd_stub_t stub = {task->job.at[XPD_ARG_HANDLE], 0, task->job.ticket};
    task->epoch = 0;
    if (task->job.phases & XPD_PHASE_PUBLISH) {
        task->epoch = stub.epoch = ++schedule->taken;
        stubs[stub.epoch % depth] = stub;
        return XPD_OK;
    }
    for (const xpd_stub_t *kept = stubs; kept < stubs + depth; kept++)
        if (kept->handle == stub.handle && kept->ticket == stub.ticket && kept->epoch > task->epoch)
            task->epoch = kept->epoch;
    if (!task->epoch)
        return xpd_fail(XPD_ERR_INVALID, "it collects nothing published");
    return xpd_check_noted_epoch(task->epoch);
}

static xpd_status_t check_task(const xpd_schedule_t *schedule, xpd_task_t *task)
{
    const xpd_view_t *view = &schedule->member->view;
    task->job.round = 0;
    XPD_TRY(xpd_job_check(&(xpd_extents_t){view->shape, view->local_experts, view->handle_bytes},
                          &task->job, task->bytes));
    task->job.phases |= xpd_job_is_in_place(&task->job) ? XPD_PHASE_END : 0;
    return XPD_OK;
}

static xpd_status_t take_jobs(xpd_schedule_t *schedule)
{
    while (schedule->task_count < XPD_RING_CELLS) {
        uint32_t sequence = xpd_next_sequence(schedule->sequence);
        const xpd_ring_cell_t *cell = &schedule->control->cells[sequence % XPD_RING_CELLS];
        if (xpd_acquire(&cell->posted) != sequence) /* Pairs with the poster's release. */
            break;
        xpd_task_t *task = &schedule->tasks[schedule->task_count++];
        task->sequence = schedule->sequence = sequence;
        task->job = cell->job;
        atomic_signal_fence(memory_order_seq_cst); /* From here on, only the copy is read. */
        XPD_TRY(check_task(schedule, task));
        XPD_TRY(assign_epoch(schedule, task));
        xpd_recovery_t *recovery = &schedule->control->recovery;
        recovery->epochs[sequence % XPD_RING_CELLS] = task->epoch;
        recovery->phases[sequence % XPD_RING_CELLS] = task->job.phases;
        xpd_release(&recovery->sequence, sequence);
        task->held_by = XPD_NONE;
        task->untallied = false;
        task->skew_ns = xpd_stamp_taken(schedule->member, &task->job, task->epoch, cell->posted_ns);
    }
    return XPD_OK;
}

/* Moves a task on to the round of that epoch. Past the last, it is left with no phase. */
static void enter_round(xpd_schedule_t *schedule, xpd_task_t *task, uint64_t epoch)
{
    task->job.round += (uint32_t)(epoch - task->epoch);
    task->job.phases = epoch <= task->last_epoch ? task->each_round : 0;
    if (epoch <= schedule->started) /* By an earlier daemon. */
        task->job.phases &= ~(uint32_t)XPD_PHASE_PUBLISH;
    task->epoch = epoch;
    task->held_by = XPD_NONE;
    if (task->job.phases & XPD_PHASE_PUBLISH)
        xpd_stamp_taken(schedule->member, &task->job, epoch,
                        (uint64_t)xpd_now_ns() + (uint64_t)task->skew_ns);
}

/*
 * If the call of the only task has collected its first round and has more, makes it two tasks. One
 * publishes them, as far ahead as the slots allow, and the other collects them. With node folding
 * it stays one, whose rounds are whole: see proto/folding.h.
 */
static xpd_status_t begin_rounds(xpd_schedule_t *schedule, xpd_task_t *task)
{
    uint64_t first = task->epoch, last = xpd_last_round(schedule->member, &task->job, first);
    uint64_t uncollected = xpd_first_uncollected(schedule->member, first, last);
    if (uncollected == first || uncollected > last)
        return XPD_OK;
    if (schedule->task_count > 1 || schedule->taken > last || schedule->started < first)
        return xpd_fail(XPD_ERR_INVALID, "it overlaps a call that has rounds");
    schedule->taken = task->last_epoch = last;
    task->job.flags &= ~(uint32_t)(XPD_JOB_WHOLE | XPD_JOB_COUNTED);
    task->each_round = XPD_PHASE_COLLECT;
    if (xpd_job_folds_nodes(&schedule->member->view, &task->job)) {
        task->job.flags |= XPD_JOB_WHOLE;
        task->each_round |= XPD_PHASE_PUBLISH;
    } else if (schedule->started < last) {
        task[1] = task[0];
        task->sequence = 0;
        task->each_round = XPD_PHASE_PUBLISH;
        enter_round(schedule, task++, schedule->started + 1);
        schedule->task_count++;
    }
    enter_round(schedule, task, uncollected);
    return XPD_OK;
}

static xpd_status_t take_over(xpd_schedule_t *schedule)
{
    xpd_unfinished_t jobs[XPD_RING_CELLS];
    XPD_TRY(xpd_recover_jobs(schedule->member, schedule->buffers, jobs, &schedule->task_count));
    schedule->sequence = xpd_acquire(&schedule->control->recovery.sequence);
    schedule->taken = schedule->started = schedule->noted =
        xpd_acquire(&schedule->control->published);
    XPD_TRY(xpd_check_noted_epoch(schedule->taken));
    for (uint32_t i = 0; i < schedule->task_count; i++) {
        xpd_task_t *task = &schedule->tasks[i];
        *task = (xpd_task_t){jobs[i].job, jobs[i].sequence, XPD_NONE, .epoch = jobs[i].epoch};
        XPD_TRY(check_task(schedule, task));
        /* The rank can write these notes, and a job's arrays are checked for its own phases. */
        if (jobs[i].phases & ~task->job.phases)
            return xpd_fail(XPD_ERR_INVALID,
                            "an unfinished job is noted with phases that it lacks");
        task->job.phases = jobs[i].phases;
        schedule->taken += (task->job.phases & XPD_PHASE_PUBLISH) != 0;
    }
    bool collects = schedule->task_count && (schedule->tasks->job.phases & XPD_PHASE_COLLECT);
    return collects ? begin_rounds(schedule, schedule->tasks) : XPD_OK;
}

static bool can_run(xpd_schedule_t *schedule, xpd_task_t *task)
{
    const xpd_group_state_t *group = schedule->member->group;
    if (task->untallied)
        return xpd_first_uncollected(schedule->member, task->epoch, task->epoch) > task->epoch;
    if (task->job.phases == XPD_PHASE_END)
        return xpd_node_has_read(group, task->epoch);
    if (!(task->job.phases & XPD_PHASE_PUBLISH))
        return xpd_first_behind(group, task->epoch, false) == XPD_NONE;
    /* A failed rank's stream goes on posting, though its earlier jobs have left it no results. */
    if (task->epoch != schedule->started + 1 || xpd_acquire(&schedule->control->failure.status))
        return false;
    if (task->epoch <= group->shape.depth)
        return true;
    uint32_t reader = xpd_first_behind(group, task->epoch - group->shape.depth, true);
    if (reader != XPD_NONE) {
        task->held_by = reader;
        xpd_release(&schedule->control->held_epoch, task->epoch);
    }
    return reader == XPD_NONE;
}

/* On the CPU, whoever waits for the phase may be asleep. */
static void announce(const xpd_member_t *member, uint64_t epoch, bool collected)
{
    xpd_wake_blocked(member->group, epoch, collected);
    if (member->group->span)
        xpd_span_notify(member, epoch, collected);
}

static void note_flags(xpd_schedule_t *schedule)
{
    xpd_member_t *member = schedule->member;
    while (schedule->noted < schedule->started &&
           schedule->noted < xpd_acquire(&schedule->control->published)) {
        xpd_note_raised(member, ++schedule->noted);
        if (schedule->noted % (member->view.record_count / 4) == 0) /* Before the ring is full. */
            eventfd_write(member->wake_fd, 1);
    }
}

/* The first of a task's phases. On a GPU, the last rank to come collects in the same launch. */
static uint32_t next_phases(const xpd_schedule_t *schedule, const xpd_task_t *task)
{
    const xpd_member_t *member = schedule->member;
    uint32_t phases = task->job.phases, whole = XPD_PHASE_PUBLISH | XPD_PHASE_COLLECT;
    if (member->gpu && (phases & whole) == whole && !xpd_calls_go_on(&member->view.shape) &&
        xpd_member_is_last(member, task->epoch))
        return whole;
    return phases & -phases;
}

static xpd_status_t run_phase(xpd_schedule_t *schedule, xpd_task_t *task)
{
    if (task->untallied) {
        task->untallied = false;
        return begin_rounds(schedule, task);
    }
    xpd_job_t job = task->job;
    job.phases = next_phases(schedule, task);
    if (job.phases & XPD_PHASE_PUBLISH) {
        schedule->started = task->epoch;
        xpd_span_prepare(schedule->member, job.tokens);
        if (task->held_by != XPD_NONE)
            xpd_stamp_freed(schedule->member, task->epoch, task->skew_ns, task->held_by);
    }
    if ((job.phases & (XPD_PHASE_COLLECT | XPD_PHASE_COUNT)) && !(job.flags & XPD_JOB_COUNTED))
        xpd_stamp_arrivals(schedule->member, task->epoch, task->skew_ns);
    task->job.phases &= ~job.phases;
    bool ends = !task->job.phases && (!job.round || task->epoch == task->last_epoch);
    job.sequence = ends ? task->sequence : 0;
    for (int arg = 0; arg < XPD_ARG_COUNT; arg++)
        if (job.at[arg])
            XPD_TRY(xpd_buffers_resolve(schedule->buffers, &job.at[arg], task->bytes[arg]));
    XPD_TRY(schedule->backend->run(schedule->runner, &job, task->epoch));
    note_flags(schedule);
    if (!schedule->member->gpu && (job.phases & (XPD_PHASE_PUBLISH | XPD_PHASE_COLLECT)))
        announce(schedule->member, task->epoch, job.phases == XPD_PHASE_COLLECT);
    if (job.round && !task->job.phases)
        enter_round(schedule, task, task->epoch + 1);
    if (job.round || job.phases != XPD_PHASE_COLLECT)
        return XPD_OK;
    task->untallied =
        schedule->member->gpu && xpd_job_may_go_on(&schedule->member->view.shape, &job);
    return task->untallied ? XPD_OK : begin_rounds(schedule, task);
}

static bool advance(xpd_schedule_t *schedule)
{
    /* Read first: an operation that was ready before the abort still runs. */
    uint64_t abort_from = schedule->member->group->abort_from;
    for (uint32_t i = 0; i < schedule->task_count; i++) {
        xpd_task_t *task = &schedule->tasks[i];
        if (!can_run(schedule, task))
            continue;
        schedule->member->blocked = false;
        xpd_status_t status = run_phase(schedule, task);
        if (status != XPD_OK)
            fail_job(schedule, status);
        else if (!task->job.phases && !task->untallied)
            memmove(task, task + 1, (--schedule->task_count - i) * sizeof *task);
        return true;
    }
    for (uint32_t i = 0; abort_from && i < schedule->task_count; i++)
        if (schedule->tasks[i].epoch >= abort_from)
            abandon(schedule, schedule->tasks[i].epoch);
    return false;
}

bool xpd_schedule_poll(xpd_schedule_t *schedule)
{
    if (schedule->buffers->any_retired) {
        if (schedule->backend->drain)
            schedule->backend->drain(schedule->runner);
        xpd_buffers_reap(schedule->buffers, false);
    }
    note_flags(schedule);
    xpd_status_t status = take_jobs(schedule);
    if (status != XPD_OK)
        fail_job(schedule, status);
    schedule->member->blocked = schedule->task_count > 0;
    atomic_thread_fence(memory_order_seq_cst); /* See xpd_wake_blocked(). */
    return advance(schedule);
}

xpd_status_t xpd_schedule_open(xpd_schedule_t *schedule, xpd_member_t *member,
                               xpd_buffers_t *buffers)
{
    *schedule = (xpd_schedule_t){.member = member,
                                 .control = xpd_member_control(member),
                                 .buffers = buffers,
                                 .backend = member->gpu ? &xpd_cuda_backend : &xpd_cpu_backend};
    XPD_TRY(schedule->backend->open(&member->view, member->gpu, member->sms, &schedule->runner));
    xpd_status_t status = member->group->resumed ? take_over(schedule) : XPD_OK;
    if (status != XPD_OK)
        xpd_schedule_close(schedule);
    return status;
}

void xpd_schedule_close(xpd_schedule_t *schedule)
{
    schedule->backend->close(schedule->runner);
}
