#include "server/executors/schedule.h"

#include "base/wait.h"
#include "proto/record.h"
#include "server/groups/groups.h"
#include "server/shippers/shippers.h"
#include "server/state/progress.h"

#include <string.h>
#include <sys/eventfd.h>

/* The executor waits in place of its kernels, so it stamps the waits. */

/* For a job just taken off the ring. Returns the skew: the rank's clock, less the node's. */
static int64_t stamp_taken(const xpd_member_t *member, const xpd_job_t *job, uint64_t epoch,
                           uint64_t posted_ns)
{
    uint64_t now = (uint64_t)xpd_now_ns();
    if (!member->gpu && now - posted_ns > XPD_SECOND) /* It may be in another time namespace. */
        posted_ns = now;
    xpd_record_t *record = xpd_record(&member->view, epoch);
    if (job->phases & XPD_PHASE_PUBLISH) {
        XPD_STAMP(record->entered.ns, posted_ns);
        XPD_STAMP(record->entered.kind, (uint16_t)job->kind);
        XPD_STAMP(record->entered.held_by, 0);
        xpd_release(&record->entered.epoch, (uint32_t)epoch); /* Pairs with note_waiting(). */
    } else if (job->flags & XPD_JOB_COUNTED) {
        XPD_STAMP(record->resumed_ns, posted_ns);
    } else {
        XPD_STAMP(record->collecting_ns, posted_ns);
    }
    return member->gpu ? (int64_t)(posted_ns - now) : 0;
}

/* For a publish that vrank `held_by` has kept waiting, as it starts. */
static void stamp_freed(const xpd_member_t *member, uint64_t epoch, int64_t skew_ns,
                        uint32_t held_by)
{
    xpd_record_t *record = xpd_record(&member->view, epoch);
    XPD_STAMP(record->entered.held_by, (uint16_t)held_by);
    XPD_STAMP(record->publishing.freed_ns, (uint64_t)xpd_now_ns() + (uint64_t)skew_ns);
}

/* For a collect or count, as it starts. */
static void stamp_arrivals(const xpd_member_t *member, uint64_t epoch, int64_t skew_ns)
{
    const xpd_group_state_t *group = member->group;
    uint64_t *missed = xpd_missed(xpd_record(&member->view, epoch));
    uint32_t slot = (uint32_t)(epoch % group->shape.depth);
    int64_t now = xpd_now_ns();
    for (uint32_t rank = 0; rank < group->shape.ranks; rank++) {
        const xpd_member_t *source = &group->members[rank];
        /* A flag that is not noted yet has only just come up. */
        int64_t ns = source->raised[slot].epoch == epoch ? source->raised[slot].ns : now;
        XPD_STAMP(missed[rank],
                  xpd_lacks(source->masked_from, epoch) ? 0 : (uint64_t)ns + (uint64_t)skew_ns);
    }
}

/* For a later step that a vrank has kept waiting so long. Its parcel counts as that much later. */
static void stamp_held(const xpd_member_t *member, uint64_t epoch, uint32_t vrank, int64_t ns)
{
    xpd_record_t *record = xpd_record(&member->view, epoch);
    uint64_t *missed = &xpd_missed(record)[member->group->tables.rank_at[vrank]];
    uint64_t since =
        xpd_larger(XPD_ONCE(record->collecting_ns), XPD_ONCE(record->publishing.published_ns));
    XPD_STAMP(*missed, xpd_larger(XPD_ONCE(*missed), since) + (uint64_t)ns);
}

static void drain(const xpd_schedule_t *schedule)
{
    if (schedule->backend->drain)
        schedule->backend->drain(schedule->runner);
}

/* Fails this rank with what ended the group. That ends its waits, on the host and on a GPU. */
static void abandon(xpd_schedule_t *schedule, uint64_t epoch)
{
    const xpd_member_t *member = schedule->member;
    const xpd_fault_t fault = {member->masked_from ? XPD_ERR_RANK_LOST : member->group->ended,
                               XPD_FAULT_ABORTED,
                               epoch,
                               {0}};
    drain(schedule); /* A step under way must not write the outputs after they are spoiled. */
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

static xpd_status_t assign_epoch(xpd_schedule_t *schedule, xpd_job_state_t *task)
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

static xpd_status_t check_task(const xpd_schedule_t *schedule, xpd_job_state_t *task)
{
    const xpd_extents_t extents = xpd_view_extents(&schedule->member->view);
    task->job.step = 0;
    task->held_by = XPD_NONE;
    task->begun = xpd_publish_step(0);
    task->arrival_mark = 0;
    return xpd_job_check(&extents, schedule->member->rank, &task->job, task->bytes);
}

static xpd_status_t take_jobs(xpd_schedule_t *schedule)
{
    while (schedule->task_count < XPD_RING_CELLS) {
        uint32_t sequence = xpd_next_sequence(schedule->sequence);
        const xpd_ring_cell_t *cell = &schedule->control->cells[sequence % XPD_RING_CELLS];
        if (xpd_acquire(&cell->posted) != sequence) /* Pairs with the poster's release. */
            break;
        xpd_job_state_t *task = &schedule->tasks[schedule->task_count++];
        task->sequence = schedule->sequence = sequence;
        task->job = cell->job;
        atomic_signal_fence(memory_order_seq_cst); /* From here on, only the copy is read. */
        XPD_TRY(check_task(schedule, task));
        XPD_TRY(assign_epoch(schedule, task));
        xpd_recovery_t *recovery = &schedule->control->recovery;
        recovery->epochs[sequence % XPD_RING_CELLS] = task->epoch;
        xpd_release(&recovery->sequence, sequence);
        task->skew_ns = stamp_taken(schedule->member, &task->job, task->epoch, cell->posted_ns);
    }
    return XPD_OK;
}

static xpd_status_t take_over(xpd_schedule_t *schedule)
{
    XPD_TRY(xpd_recover_jobs(schedule));
    schedule->sequence = xpd_acquire(&schedule->control->recovery.sequence);
    schedule->taken = schedule->started = schedule->noted = xpd_published(schedule->control);
    XPD_TRY(xpd_check_noted_epoch(schedule->taken));
    for (uint32_t i = 0; i < schedule->task_count; i++) {
        xpd_job_state_t *task = &schedule->tasks[i];
        XPD_TRY(check_task(schedule, task));
        if (task->published)
            task->job.phases &= ~(uint32_t)XPD_PHASE_PUBLISH;
        schedule->taken += (task->job.phases & XPD_PHASE_PUBLISH) != 0;
    }
    return XPD_OK;
}

#define FINISHED (XPD_STEP_DONE + 1)

/* The kernels' progress tells it. It is 0 until they have ended the last step that was begun. */
static uint32_t next_step(const xpd_schedule_t *schedule, const xpd_job_state_t *task)
{
    if (task->job.phases & XPD_PHASE_PUBLISH)
        return xpd_publish_step(0);
    if (task->job.phases != XPD_PHASE_COLLECT)
        return task->job.phases ? xpd_collect_step(0) : FINISHED;
    const xpd_member_t *member = schedule->member;
    uint64_t position = xpd_vrank_position(member->group, member->view.vrank,
                                           (uint32_t)(task->epoch % member->view.shape.depth));
    if (position < xpd_position(task->epoch, task->begun))
        return 0;
    return xpd_epoch_at(position) > task->epoch ? FINISHED : xpd_step_at(position) + 1;
}

static bool can_take(xpd_schedule_t *schedule, xpd_job_state_t *task, uint32_t step)
{
    const xpd_group_state_t *group = schedule->member->group;
    bool first = step == xpd_publish_step(0);
    /* A failed rank's stream goes on posting, though its earlier jobs have left it no results. */
    if (first &&
        (task->epoch != schedule->started + 1 || xpd_acquire(&schedule->control->failure.status)))
        return false;
    uint32_t vrank = xpd_first_behind(group, xpd_step_need(task->epoch, step, group->shape.depth));
    if (vrank == XPD_NONE ||
        (task->job.phases == XPD_PHASE_COUNT && xpd_arrival_mark(group, task->epoch)))
        return true;
    if (first)
        xpd_release(&schedule->control->held_epoch, task->epoch);
    else if (task->held_by == XPD_NONE)
        task->held_since = xpd_now_ns();
    task->held_by = vrank;
    return false;
}

/* On the CPU, whoever waits for the step may be asleep. */
static void announce(const xpd_member_t *member, uint64_t epoch, uint32_t step)
{
    bool publishes = xpd_step_action(step) == XPD_PUBLISHING;
    xpd_wake_blocked(member->group,
                     (xpd_need_t){xpd_position(epoch, publishes ? step : XPD_STEP_DONE),
                                  publishes ? XPD_FROM_SOURCES : XPD_FROM_READERS});
    if (member->group->network.shipping)
        xpd_shipping_notify(member, epoch, step);
}

static void note_flags(xpd_schedule_t *schedule)
{
    xpd_member_t *member = schedule->member;
    while (schedule->noted < schedule->started &&
           schedule->noted < xpd_published(schedule->control)) {
        xpd_note_raised(member, ++schedule->noted);
        if (schedule->noted % (member->view.record_count / 4) == 0) /* Before the ring is full. */
            eventfd_write(member->wake_fd, 1);
    }
}

static void stamp_waits(const xpd_schedule_t *schedule, xpd_job_state_t *task, uint32_t step,
                        uint32_t phases)
{
    const xpd_member_t *member = schedule->member;
    bool collects_first =
        step == xpd_collect_step(0) || phases == (XPD_PHASE_PUBLISH | XPD_PHASE_COLLECT);
    if (step == xpd_publish_step(0) && task->held_by != XPD_NONE)
        stamp_freed(member, task->epoch, task->skew_ns, task->held_by);
    if (collects_first && !(task->job.flags & XPD_JOB_COUNTED))
        stamp_arrivals(member, task->epoch, task->skew_ns);
    bool later =
        step > xpd_collect_step(0) || (collects_first && task->job.flags & XPD_JOB_COUNTED);
    if (later && step < XPD_STEP_READ && task->held_by != XPD_NONE)
        stamp_held(member, task->epoch, task->held_by, xpd_now_ns() - task->held_since);
    task->held_by = XPD_NONE;
}

/* Gives a copy of the task's job addresses in place of its references. */
static xpd_status_t resolve(xpd_schedule_t *schedule, const xpd_job_state_t *task, xpd_job_t *job)
{
    const xpd_view_t *view = &schedule->member->view;
    for (int arg = 0; arg < XPD_ARG_COUNT; arg++)
        if (job->at[arg])
            XPD_TRY(xpd_buffers_resolve(schedule->buffers, &job->at[arg], task->bytes[arg]));
    xpd_job_locate_output(job, (uint64_t)xpd_area(view, view->vrank));
    return XPD_OK;
}

static xpd_status_t take_step(xpd_schedule_t *schedule, xpd_job_state_t *task, uint32_t step)
{
    xpd_member_t *member = schedule->member;
    xpd_job_t job = task->job;
    if (step == xpd_publish_step(0)) {
        /* On a GPU, the last rank to come collects in the same launch. */
        if (!member->gpu || xpd_collects_in_order(&member->view.shape) ||
            !xpd_member_is_last(member, task->epoch))
            job.phases = XPD_PHASE_PUBLISH;
        schedule->started = task->epoch;
        xpd_shipping_prepare(member, (uint64_t)job.tokens * job.row_bytes);
    } else {
        job.step = step;
    }
    stamp_waits(schedule, task, step, job.phases);
    task->job.phases &= XPD_PHASE_COLLECT;
    task->begun = job.phases > XPD_PHASE_COLLECT ? xpd_collect_step(0) : step;
    job.sequence = job.phases == XPD_PHASE_PUBLISH && task->job.phases ? 0 : task->sequence;
    XPD_TRY(resolve(schedule, task, &job));
    XPD_TRY(schedule->backend->run(schedule->runner, &job, task->epoch));
    note_flags(schedule);
    if (!member->gpu && job.phases != XPD_PHASE_COUNT)
        announce(member, task->epoch, step);
    return XPD_OK;
}

/* Returns whether more of its rows had landed. */
static bool collect_early(xpd_schedule_t *schedule, xpd_job_state_t *task)
{
    if (!schedule->backend->run_early || task->job.phases != XPD_PHASE_COLLECT ||
        next_step(schedule, task) != xpd_collect_step(0) ||
        xpd_acquire(&schedule->control->failure.status))
        return false;
    uint64_t mark = xpd_arrival_mark(schedule->member->group, task->epoch);
    if (!mark || mark == task->arrival_mark)
        return false;
    task->arrival_mark = mark;
    schedule->member->blocked = false;
    xpd_job_t job = task->job;
    xpd_status_t status = resolve(schedule, task, &job);
    if (status == XPD_OK)
        schedule->backend->run_early(schedule->runner, &job, task->epoch);
    else
        fail_job(schedule, status);
    return true;
}

static bool advance(xpd_schedule_t *schedule)
{
    /* Read first: an operation that was ready before the abort still runs. */
    uint64_t abort_from = schedule->member->group->abort_from;
    for (uint32_t i = 0; i < schedule->task_count; i++) {
        xpd_job_state_t *task = &schedule->tasks[i];
        uint32_t step = next_step(schedule, task);
        if (!step || (step != FINISHED && !can_take(schedule, task, step)))
            continue;
        schedule->member->blocked = false;
        xpd_status_t status = step == FINISHED ? XPD_OK : take_step(schedule, task, step);
        if (status != XPD_OK)
            fail_job(schedule, status);
        else if (next_step(schedule, task) == FINISHED)
            memmove(task, task + 1, (--schedule->task_count - i) * sizeof *task);
        return true;
    }
    for (uint32_t i = 0; abort_from && i < schedule->task_count; i++)
        if (schedule->tasks[i].epoch >= abort_from)
            abandon(schedule, schedule->tasks[i].epoch);
    for (uint32_t i = 0; i < schedule->task_count; i++)
        if (collect_early(schedule, &schedule->tasks[i]))
            return true;
    return false;
}

bool xpd_schedule_poll(xpd_schedule_t *schedule)
{
    if (schedule->buffers->any_retired) {
        drain(schedule);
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
    XPD_TRY(schedule->backend->open(&member->view, member->gpu,
                                    member->gpu ? member->sms : xpd_group_threads(member->group),
                                    &schedule->runner));
    xpd_status_t status = member->group->resumed ? take_over(schedule) : XPD_OK;
    if (status != XPD_OK)
        xpd_schedule_close(schedule);
    return status;
}

void xpd_schedule_close(xpd_schedule_t *schedule)
{
    schedule->backend->close(schedule->runner);
}
