#include "server/executors/executor.h"

#include "base/wait.h"
#include "server/executors/schedule.h"
#include "server/pools/pools.h"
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
    xpd_member_t *member;
    xpd_schedule_t schedule; /* It has no member under the inline executor. */
    xpd_proxy_t *proxy;      /* Only in a pool. */
    pthread_t thread;
    atomic_bool stop;
    bool spins; /* Whether there are cores to spare. */
};

/* `most_ns` is negative for no limit. */
static void rest(xpd_rank_executor_t *executor, uint32_t rung, int64_t idle_since, int64_t most_ns)
{
    const xpd_member_t *member = executor->member;
    const uint32_t *doorbell = &xpd_member_control(member)->doorbell;
    bool hot = xpd_settings.pollers == XPD_POLLERS_HOT;
    if (!hot && !member->gpu) {
        bool awaits_nodes = executor->schedule.task_count && member->group->network.shipping;
        if (!executor->spins ||
            !xpd_spin_while(doorbell, rung, awaits_nodes ? NETWORK_SPIN_NS : CPU_SPIN_NS))
            xpd_sleep_while(doorbell, rung, most_ns);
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
        uint32_t rung = xpd_acquire(&xpd_member_control(executor->member)->doorbell);
        if (executor->stop)
            return NULL;
        int64_t most_ns = -1;
        bool worked = executor->schedule.member && xpd_schedule_poll(&executor->schedule);
        worked |= executor->proxy && xpd_proxy_poll(executor->proxy, &most_ns);
        if (worked)
            idle_since = xpd_now_ns();
        else
            rest(executor, rung, idle_since, most_ns);
    }
}

static void close_executor(xpd_rank_executor_t *executor, bool scheduled)
{
    xpd_proxy_close(executor->proxy);
    if (scheduled)
        xpd_schedule_close(&executor->schedule);
    free(executor);
}

xpd_status_t xpd_executor_start(xpd_member_t *member, xpd_buffers_t *buffers,
                                xpd_rank_executor_t **started)
{
    xpd_rank_executor_t *executor = calloc(1, sizeof *executor);
    if (!executor)
        return xpd_fail(XPD_ERR_NO_MEMORY, "cannot allocate an executor");
    executor->member = member;
    executor->spins = xpd_group_spins(member->group);
    xpd_status_t status =
        member->group->pool.role ? xpd_proxy_open(member, &executor->proxy) : XPD_OK;
    bool scheduled = status == XPD_OK && member->view.shape.executor == XPD_EXECUTOR_DAEMON;
    if (scheduled)
        scheduled = (status = xpd_schedule_open(&executor->schedule, member, buffers)) == XPD_OK;
    if (status == XPD_OK)
        status = xpd_thread_start(&executor->thread, "executor", serve, executor);
    if (status == XPD_OK)
        *started = executor;
    else
        close_executor(executor, scheduled);
    return status;
}

void xpd_executor_stop(xpd_rank_executor_t *executor)
{
    if (!executor)
        return;
    executor->stop = true;
    struct timespec deadline;
    do { /* Again and again, because the client can write the doorbell too. */
        xpd_control_ring(xpd_member_control(executor->member));
        deadline = xpd_deadline(XPD_SECOND);
    } while (pthread_timedjoin_np(executor->thread, NULL, &deadline) != 0);
    close_executor(executor, executor->schedule.member);
}
