#include "server/executors/executor.h"

#include "base/wait.h"
#include "server/executors/schedule.h"
#include "server/process.h"
#include "server/settings.h"

#include <pthread.h>
#include <stdlib.h>

/* A GPU cannot wake a thread, so its executor polls: hot after a job, and then with naps. */
#define GPU_HOT_NS (100 * XPD_MS)
#define GPU_NAP_NS (100 * XPD_US)
#define CPU_SPIN_NS (50 * XPD_US)
#define NETWORK_SPIN_NS XPD_MS

struct xpd_rank_executor {
    xpd_schedule_t schedule;
    pthread_t thread;
    atomic_bool stop;
    bool spins; /* Whether there are cores to spare. */
};

static void rest(xpd_rank_executor_t *executor, uint32_t rung, int64_t idle_since)
{
    const xpd_schedule_t *schedule = &executor->schedule;
    const uint32_t *doorbell = &schedule->control->doorbell;
    bool hot = xpd_settings.pollers == XPD_POLLERS_HOT;
    if (!hot && !schedule->member->gpu) {
        bool awaits_nodes = schedule->task_count && schedule->member->group->network.shipping;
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
        uint32_t rung = xpd_acquire(&executor->schedule.control->doorbell);
        if (executor->stop)
            return NULL;
        if (xpd_schedule_poll(&executor->schedule))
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
    executor->spins = xpd_group_spins(member->group);
    xpd_status_t status = xpd_schedule_open(&executor->schedule, member, buffers);
    if (status != XPD_OK)
        goto free_executor;
    status = xpd_thread_start(&executor->thread, "executor", serve, executor);
    if (status != XPD_OK)
        goto close_schedule;
    *started = executor;
    return XPD_OK;

close_schedule:
    xpd_schedule_close(&executor->schedule);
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
        xpd_control_ring(executor->schedule.control);
        deadline = xpd_deadline(XPD_SECOND);
    } while (pthread_timedjoin_np(executor->thread, NULL, &deadline) != 0);
    xpd_schedule_close(&executor->schedule);
    free(executor);
}
