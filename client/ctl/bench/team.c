#include "client/ctl/bench/site.h"

#include "base/wait.h"
#include "client/ctl/bench/cell.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

struct xpd_team {
    int first, ranks;
    int64_t spin_ns;
    xpd_team_body_t *body;
    void *context;
    atomic_int arrived;
    uint32_t round; /* Barriers passed. */
    atomic_int failure;
    char message[XPD_MESSAGE_BYTES]; /* Read only after the ranks have gone. */
};

typedef struct {
    xpd_team_t *team;
    int rank;
    pthread_t thread;
} member_t;

xpd_status_t xpd_team_share(size_t bytes, void **memory)
{
    *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (*memory == MAP_FAILED)
        return xpd_fail(XPD_ERR_NO_MEMORY, "cannot map %zu bytes: %m", bytes);
    return XPD_OK;
}

void xpd_team_fail(xpd_team_t *team, xpd_status_t status)
{
    int none = XPD_OK;
    if (status != XPD_OK && atomic_compare_exchange_strong(&team->failure, &none, (int)status))
        snprintf(team->message, sizeof team->message, "%s", xpd_last_error());
}

int xpd_team_stopping(void *team)
{
    return xpd_stop_signal() || ((xpd_team_t *)team)->failure != XPD_OK;
}

xpd_status_t xpd_team_barrier(xpd_team_t *team)
{
    /* Pairs with the last rank's release, which publishes what all wrote before they arrived. */
    uint32_t round = xpd_acquire(&team->round);
    if (++team->arrived == team->ranks) {
        team->arrived = 0;
        xpd_release(&team->round, round + 1);
        xpd_wake(&team->round);
    }
    xpd_spin_while(&team->round, round, team->spin_ns);
    while (xpd_acquire(&team->round) == round && !xpd_team_stopping(team))
        xpd_sleep_while(&team->round, round, 20 * XPD_MS);
    return xpd_team_stopping(team) ? xpd_fail(XPD_ERR_INTERRUPTED, "interrupted") : XPD_OK;
}

static void *run_member(void *argument)
{
    const member_t *member = argument;
    xpd_team_t *team = member->team;
    xpd_team_fail(team, team->body(team, member->rank, team->context));
    return NULL;
}

static void run_threads(xpd_team_t *team)
{
    /* Streams that share a hardware queue would wait behind each other's waiting kernels. */
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 1);
    member_t members[XPD_CELL_MAX_RANKS];
    int started = 0;
    for (; started < team->ranks; started++) {
        member_t *member = &members[started];
        *member = (member_t){.team = team, .rank = team->first + started};
        int error = pthread_create(&member->thread, NULL, run_member, member);
        if (error) {
            xpd_team_fail(team,
                          xpd_fail(XPD_ERR_SYSTEM, "cannot start a thread: %s", strerror(error)));
            break;
        }
    }
    while (started--)
        pthread_join(members[started].thread, NULL);
}

static void note_end(xpd_team_t *team, bool threads, int child, int wait_status)
{
    char name[32] = "the ranks' process";
    if (!threads)
        snprintf(name, sizeof name, "rank %d", team->first + child);
    xpd_team_fail(team, xpd_child_status(name, wait_status));
}

static void await_children(xpd_team_t *team, bool threads, pid_t *pids, int count)
{
    for (int left = count, ended; left && !xpd_team_stopping(team);) {
        xpd_sleep_ns(10 * XPD_MS);
        for (int i = 0; i < count; i++) {
            if (pids[i] && waitpid(pids[i], &ended, WNOHANG) > 0) {
                note_end(team, threads, i, ended);
                pids[i] = 0;
                left--;
            }
        }
    }
    if (xpd_stop_signal()) /* It may have come to this process alone. */
        xpd_team_fail(team, xpd_fail(XPD_ERR_INTERRUPTED, "interrupted"));
    for (int i = 0; i < count; i++)
        if (pids[i])
            xpd_child_reap(pids[i]);
}

xpd_status_t xpd_team_run(int first, int ranks, bool threads, xpd_team_body_t *body, void *context)
{
    void *memory;
    XPD_TRY(xpd_team_share(sizeof(xpd_team_t), &memory));
    xpd_team_t *team = memory;
    team->first = first;
    team->ranks = ranks;
    team->body = body;
    team->context = context;
    /* A rank that had to be woken would start late, and the others would time its delay. */
    team->spin_ns = 2 * ranks <= xpd_core_count() ? 20 * XPD_MS : 20 * XPD_US;

    pid_t pids[XPD_CELL_MAX_RANKS];
    int started = 0;
    for (; started < (threads ? 1 : ranks); started++) {
        xpd_status_t status = xpd_child_fork(&pids[started]);
        xpd_team_fail(team, status);
        if (status != XPD_OK)
            break;
        if (pids[started] != 0)
            continue;
        if (threads)
            run_threads(team);
        else
            run_member(&(member_t){.team = team, .rank = team->first + started});
        exit(0); /* Not _exit: CUDA says goodbye to MPS in an exit handler. */
    }
    await_children(team, threads, pids, started);
    xpd_status_t status = team->failure ? xpd_fail(team->failure, "%s", team->message) : XPD_OK;
    munmap(team, sizeof *team);
    return status;
}
