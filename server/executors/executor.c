#include "server/executors/executor.h"

#include "base/wait.h"
#include "kernels/backend.h"
#include "proto/folding.h"
#include "server/executors/recovery.h"
#include "server/executors/stamps.h"
#include "server/groups/flags.h"
#include "server/groups/registry.h"
#include "server/settings.h"
#include "server/shippers/shippers.h"
#include "server/thread.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <time.h>

/* A GPU cannot wake a thread, so its executor polls: hot after a job, and then with naps. */
#define GPU_HOT_NS (100 * XPD_MS)
#define GPU_NAP_NS (100 * XPD_US)
#define CPU_SPIN_NS (50 * XPD_US)
#define NETWORK_SPIN_NS XPD_MS

typedef struct {
    xpd_job_t job; /* With references. `phases` holds those still to run. */
    uint32_t sequence;
    uint32_t held_by; /* The last seat that kept it from its slot, or XPD_NONE. */
    uint64_t epoch;
    uint64_t last_epoch; /* Of its call, once that is in its later rounds. */
    uint32_t each_round; /* The phases that it runs in those. */
    bool untallied;      /* A GPU is collecting its first round, and will say how many follow. */
    int64_t skew_ns;
    uint64_t bytes[XPD_ARG_COUNT];
} task_t;

struct xpd_rank_executor {
    xpd_member_t *member;
    xpd_control_t *control;
    xpd_buffers_t *buffers;
    const xpd_backend_t *backend;
    void *runner;
    pthread_t thread;
    atomic_bool stop;
    bool spins; /* Whether there are cores to spare. */

    uint32_t sequence;       /* The last job taken. */
    uint64_t taken, started; /* The last epochs taken and published. */
    uint64_t noted;          /* The last whose flag was seen to come up. */
    uint32_t task_count;
    task_t tasks[XPD_RING_CELLS + 1]; /* One job may be two: see begin_rounds(). */
};

/* Fails this rank with what ended the group. That ends its waits, on the host and on a GPU. */
static void abandon(xpd_rank_executor_t *executor, uint64_t epoch)
{
    const xpd_member_t *member = executor->member;
    const xpd_fault_t fault = {member->masked_from ? XPD_ERR_RANK_LOST : member->group->ended,
                               XPD_FAULT_ABORTED,
                               epoch,
                               {0}};
    xpd_control_fail(executor->control, &fault);
    for (uint32_t i = 0; i < executor->task_count; i++)
        xpd_wake(&executor->control->cells[executor->tasks[i].sequence % XPD_RING_CELLS].done);
    executor->task_count = 0;
}

static void fail_job(xpd_rank_executor_t *executor, xpd_status_t status)
{
    xpd_member_t *member = executor->member;
    xpd_set_error("the daemon cannot run a job of rank %u of group \"%s\": %s", member->rank,
                  member->group->name, xpd_last_error());
    xpd_member_drop(member, status == XPD_ERR_DEVICE ? status : XPD_ERR_RANK_LOST,
                    xpd_last_error());
    abandon(executor, executor->taken);
}

static xpd_status_t assign_epoch(xpd_rank_executor_t *executor, task_t *task)
{
    uint32_t depth = executor->member->view.shape.depth;
    xpd_stub_t *stubs = executor->control->recovery.stubs;
    xpd_stub_t stub = {task->job.at[XPD_ARG_HANDLE], 0, task->job.ticket};
    task->epoch = 0;
    if (task->job.phases & XPD_PHASE_PUBLISH) {
        task->epoch = stub.epoch = ++executor->taken;
        stubs[stub.epoch % depth] = stub;
        return XPD_OK;
    }
    for (const xpd_stub_t *kept = stubs; kept < stubs + depth; kept++)
        if (kept->handle == stub.handle && kept->ticket == stub.ticket && kept->epoch > task->epoch)
            task->epoch = kept->epoch;
    return task->epoch ? XPD_OK : xpd_fail(XPD_ERR_INVALID, "it collects nothing published");
}

static xpd_status_t check_task(const xpd_rank_executor_t *executor, task_t *task)
{
    const xpd_view_t *view = &executor->member->view;
    task->job.round = 0;
    return xpd_job_check(&(xpd_extents_t){view->shape, view->local_experts, view->handle_bytes},
                         &task->job, task->bytes);
}

static xpd_status_t take_jobs(xpd_rank_executor_t *executor)
{
    while (executor->task_count < XPD_RING_CELLS) {
        uint32_t sequence = xpd_next_sequence(executor->sequence);
        const xpd_ring_cell_t *cell = &executor->control->cells[sequence % XPD_RING_CELLS];
        if (xpd_acquire(&cell->posted) != sequence) /* Pairs with the poster's release. */
            break;
        task_t *task = &executor->tasks[executor->task_count++];
        task->sequence = executor->sequence = sequence;
        task->job = cell->job;
        atomic_signal_fence(memory_order_seq_cst); /* From here on, only the copy is read. */
        XPD_TRY(check_task(executor, task));
        XPD_TRY(assign_epoch(executor, task));
        xpd_recovery_t *recovery = &executor->control->recovery;
        recovery->epochs[sequence % XPD_RING_CELLS] = task->epoch;
        recovery->phases[sequence % XPD_RING_CELLS] = task->job.phases;
        xpd_release(&recovery->sequence, sequence);
        task->held_by = XPD_NONE;
        task->untallied = false;
        task->skew_ns = xpd_stamp_taken(executor->member, &task->job, task->epoch, cell->posted_ns);
    }
    return XPD_OK;
}

/* Moves a task on to the round of that epoch. Past the last, it is left with no phase. */
static void enter_round(xpd_rank_executor_t *executor, task_t *task, uint64_t epoch)
{
    task->job.round += (uint32_t)(epoch - task->epoch);
    task->job.phases = epoch <= task->last_epoch ? task->each_round : 0;
    if (epoch <= executor->started) /* By an earlier daemon. */
        task->job.phases &= ~(uint32_t)XPD_PHASE_PUBLISH;
    task->epoch = epoch;
    task->held_by = XPD_NONE;
    if (task->job.phases & XPD_PHASE_PUBLISH)
        xpd_stamp_taken(executor->member, &task->job, epoch,
                        (uint64_t)xpd_now_ns() + (uint64_t)task->skew_ns);
}

/*
 * If the call of the only task has collected its first round and has more, makes it two tasks. One
 * publishes them, as far ahead as the slots allow, and the other collects them. With node folding
 * it stays one, whose rounds are whole: see proto/folding.h.
 */
static xpd_status_t begin_rounds(xpd_rank_executor_t *executor, task_t *task)
{
    uint64_t first = task->epoch, last = xpd_last_round(executor->member, &task->job, first);
    uint64_t uncollected = xpd_first_uncollected(executor->member, first, last);
    if (uncollected == first || uncollected > last)
        return XPD_OK;
    if (executor->task_count > 1 || executor->taken > last || executor->started < first)
        return xpd_fail(XPD_ERR_INVALID, "it overlaps a call that has rounds");
    executor->taken = task->last_epoch = last;
    task->job.flags &= ~(uint32_t)(XPD_JOB_WHOLE | XPD_JOB_COUNTED);
    task->each_round = XPD_PHASE_COLLECT;
    if (xpd_job_folds_nodes(&executor->member->view, &task->job)) {
        task->job.flags |= XPD_JOB_WHOLE;
        task->each_round |= XPD_PHASE_PUBLISH;
    } else if (executor->started < last) {
        task[1] = task[0];
        task->sequence = 0;
        task->each_round = XPD_PHASE_PUBLISH;
        enter_round(executor, task++, executor->started + 1);
        executor->task_count++;
    }
    enter_round(executor, task, uncollected);
    return XPD_OK;
}

static xpd_status_t take_over(xpd_rank_executor_t *executor)
{
    xpd_unfinished_t jobs[XPD_RING_CELLS];
    XPD_TRY(xpd_recover_jobs(executor->member, executor->buffers, jobs, &executor->task_count));
    executor->sequence = xpd_acquire(&executor->control->recovery.sequence);
    executor->taken = executor->started = executor->noted =
        xpd_acquire(&executor->control->published);
    for (uint32_t i = 0; i < executor->task_count; i++) {
        task_t *task = &executor->tasks[i];
        *task = (task_t){jobs[i].job, jobs[i].sequence, XPD_NONE, .epoch = jobs[i].epoch};
        XPD_TRY(check_task(executor, task));
        task->job.phases &= jobs[i].phases;
        executor->taken += (task->job.phases & XPD_PHASE_PUBLISH) != 0;
    }
    return executor->task_count ? begin_rounds(executor, executor->tasks) : XPD_OK;
}

static bool can_run(xpd_rank_executor_t *executor, task_t *task)
{
    const xpd_group_state_t *group = executor->member->group;
    if (task->untallied)
        return xpd_first_uncollected(executor->member, task->epoch, task->epoch) > task->epoch;
    if (!(task->job.phases & XPD_PHASE_PUBLISH))
        return xpd_first_behind(group, task->epoch, false) == XPD_NONE;
    if (task->epoch != executor->started + 1)
        return false;
    if (task->epoch <= group->shape.depth)
        return true;
    uint32_t reader = xpd_first_behind(group, task->epoch - group->shape.depth, true);
    if (reader != XPD_NONE) {
        task->held_by = reader;
        xpd_release(&executor->control->held_epoch, task->epoch);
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

static void note_flags(xpd_rank_executor_t *executor)
{
    xpd_member_t *member = executor->member;
    while (executor->noted < executor->started &&
           executor->noted < xpd_acquire(&executor->control->published)) {
        xpd_note_raised(member, ++executor->noted);
        if (executor->noted % (member->view.record_count / 4) == 0) /* Before the ring is full. */
            eventfd_write(member->wake_fd, 1);
    }
}

static xpd_status_t run_phase(xpd_rank_executor_t *executor, task_t *task)
{
    if (task->untallied) {
        task->untallied = false;
        return begin_rounds(executor, task);
    }
    xpd_job_t job = task->job;
    if (job.phases & XPD_PHASE_PUBLISH) {
        job.phases = XPD_PHASE_PUBLISH;
        executor->started = task->epoch;
        xpd_span_prepare(executor->member, job.tokens);
        if (task->held_by != XPD_NONE)
            xpd_stamp_freed(executor->member, task->epoch, task->skew_ns, task->held_by);
    } else if (!(job.flags & XPD_JOB_COUNTED)) {
        xpd_stamp_arrivals(executor->member, task->epoch, task->skew_ns);
    }
    task->job.phases &= ~job.phases;
    bool ends = !task->job.phases && (!job.round || task->epoch == task->last_epoch);
    job.sequence = ends ? task->sequence : 0;
    for (int arg = 0; arg < XPD_ARG_COUNT; arg++)
        if (job.at[arg])
            XPD_TRY(xpd_buffers_resolve(executor->buffers, &job.at[arg], task->bytes[arg]));
    XPD_TRY(executor->backend->run(executor->runner, &job, task->epoch));
    note_flags(executor);
    if (!executor->member->gpu && job.phases != XPD_PHASE_COUNT)
        announce(executor->member, task->epoch, job.phases == XPD_PHASE_COLLECT);
    if (job.round && !task->job.phases)
        enter_round(executor, task, task->epoch + 1);
    if (job.round || job.phases != XPD_PHASE_COLLECT)
        return XPD_OK;
    task->untallied =
        executor->member->gpu && xpd_job_has_rounds(&executor->member->view.shape, &job);
    return task->untallied ? XPD_OK : begin_rounds(executor, task);
}

/* Runs the oldest phase that can run. Returns whether anything happened. */
static bool advance(xpd_rank_executor_t *executor)
{
    /* Read first: an operation that was ready before the abort still runs. */
    uint64_t abort_from = executor->member->group->abort_from;
    for (uint32_t i = 0; i < executor->task_count; i++) {
        task_t *task = &executor->tasks[i];
        if (!can_run(executor, task))
            continue;
        executor->member->blocked = false;
        xpd_status_t status = run_phase(executor, task);
        if (status != XPD_OK)
            fail_job(executor, status);
        else if (!task->job.phases && !task->untallied)
            memmove(task, task + 1, (--executor->task_count - i) * sizeof *task);
        return true;
    }
    for (uint32_t i = 0; abort_from && i < executor->task_count; i++)
        if (executor->tasks[i].epoch >= abort_from)
            abandon(executor, executor->tasks[i].epoch);
    return false;
}

static void rest(xpd_rank_executor_t *executor, uint32_t rung, int64_t idle_since)
{
    const uint32_t *doorbell = &executor->control->doorbell;
    bool hot = xpd_settings.pollers == XPD_POLLERS_HOT;
    if (!hot && !executor->member->gpu) {
        bool awaits_nodes = executor->task_count && executor->member->group->span;
        if (!executor->spins ||
            !xpd_spin_while(doorbell, rung, awaits_nodes ? NETWORK_SPIN_NS : CPU_SPIN_NS))
            xpd_sleep_while(doorbell, rung, -1);
    } else if (!hot && xpd_now_ns() - idle_since > GPU_HOT_NS) {
        xpd_sleep_while(doorbell, rung, GPU_NAP_NS);
    } else if (!executor->spins) {
        sched_yield();
    }
}

static void *serve(void *argument)
{
    xpd_rank_executor_t *executor = argument;
    int64_t idle_since = xpd_now_ns();
    for (;;) {
        uint32_t rung = xpd_acquire(&executor->control->doorbell);
        if (executor->stop)
            return NULL;
        if (executor->buffers->any_retired) {
            if (executor->backend->drain)
                executor->backend->drain(executor->runner);
            xpd_buffers_reap(executor->buffers, false);
        }
        note_flags(executor);
        xpd_status_t status = take_jobs(executor);
        if (status != XPD_OK)
            fail_job(executor, status);
        executor->member->blocked = executor->task_count > 0;
        atomic_thread_fence(memory_order_seq_cst); /* See xpd_wake_blocked(). */
        if (advance(executor))
            idle_since = xpd_now_ns();
        else
            rest(executor, rung, idle_since);
    }
}

xpd_status_t xpd_executor_start(xpd_member_t *member, xpd_buffers_t *buffers,
                                xpd_rank_executor_t **started)
{
    xpd_rank_executor_t *executor = calloc(1, sizeof *executor);
    if (!executor)
        return xpd_fail(XPD_ERR_NO_MEMORY, "cannot allocate an executor");
    executor->member = member;
    executor->control = xpd_member_control(member);
    executor->buffers = buffers;
    executor->backend = member->gpu ? &xpd_cuda_backend : &xpd_cpu_backend;
    executor->spins = xpd_group_spins(member->group);
    xpd_status_t status =
        executor->backend->open(&member->view, member->gpu, member->sms, &executor->runner);
    if (status != XPD_OK)
        goto free_executor;
    if (member->group->resumed && (status = take_over(executor)) != XPD_OK)
        goto close_runner;
    status = xpd_thread_start(&executor->thread, "executor", serve, executor);
    if (status != XPD_OK)
        goto close_runner;
    *started = executor;
    return XPD_OK;

close_runner:
    executor->backend->close(executor->runner);
free_executor:
    free(executor);
    return status;
}

void xpd_executor_stop(xpd_rank_executor_t *executor)
{
    if (!executor)
        return;
    executor->stop = true;
    struct timespec deadline;
    do { /* Again and again, because the client can write the doorbell too. */
        xpd_control_ring(executor->control);
        clock_gettime(CLOCK_REALTIME, &deadline);
        deadline.tv_sec++;
    } while (pthread_timedjoin_np(executor->thread, NULL, &deadline) != 0);
    executor->backend->close(executor->runner);
    free(executor);
}
