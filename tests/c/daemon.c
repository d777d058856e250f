#include "tests/c/daemon.h"

#include "tests/c/check.h"

#include <libgen.h>
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#define MOST_RANKS 8

static char folder[32], socket_path[64];
static pid_t daemon_pid;

static void spawn(void)
{
    char self[PATH_MAX] = "", program[PATH_MAX];
    assert_true(readlink("/proc/self/exe", self, sizeof self - 1) > 0);
    snprintf(program, sizeof program, "%s/expertd", dirname(self));
    daemon_pid = fork();
    assert_true(daemon_pid >= 0);
    if (daemon_pid == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        /* NOLINTNEXTLINE(clang-analyzer-optin.taint.GenericTaint): the path is our own. */
        execl(program, program, "--socket", socket_path, "--listen", "127.0.0.1:0",
              "--grace-period", "300ms", (char *)NULL);
        perror(program);
        _exit(127);
    }
}

int start_daemon(UNUSED void **state)
{
    setenv("EXPERTD_JOB", "test", 1);
    setenv("CMOCKA_TEST_ABORT", "1", 1);
    snprintf(folder, sizeof folder, "/tmp/xpd-XXXXXX"); /* $TMPDIR may be too long for a socket. */
    assert_non_null(mkdtemp(folder));
    snprintf(socket_path, sizeof socket_path, "%s/expertd.sock", folder);
    spawn();

    const xpd_config_t probe = {
        .name = "probe", .ranks = 1, .experts = 1, .top_k = 1, .hidden = 1, .max_tokens = 1};
    xpd_group_t *group = NULL;
    xpd_status_t status;
    while ((status = join_daemon(probe, &group)) == XPD_ERR_NO_DAEMON) {
        if (waitpid(daemon_pid, NULL, WNOHANG) != 0)
            fail_msg("expertd did not start");
        usleep(5000);
    }
    assert_ok(status);
    xpd_leave(group);
    return 0;
}

void end_daemon(int signal)
{
    int status;
    assert_true(daemon_pid > 0);
    assert_int_equal(kill(daemon_pid, signal), 0);
    assert_int_equal(waitpid(daemon_pid, &status, 0), daemon_pid);
    daemon_pid = 0;
    /* A sanitizer's finding, a leak included, shows in the status. */
    assert_int_equal(status, signal == SIGTERM ? 0 : signal);
}

int stop_daemon(UNUSED void **state)
{
    if (daemon_pid)
        end_daemon(SIGTERM);
    char lock[sizeof socket_path + 8];
    snprintf(lock, sizeof lock, "%s.lock", socket_path);
    unlink(lock);
    unlink(socket_path);
    rmdir(folder);
    return 0;
}

xpd_status_t join_daemon(xpd_config_t config, xpd_group_t **group)
{
    config.size = sizeof config;
    config.socket = socket_path;
    config.name = config.name ? config.name : "test";
    return xpd_join(&config, group);
}

typedef struct {
    pthread_t thread;
    xpd_config_t config;
    void (*body)(xpd_group_t *group, const xpd_config_t *config);
} rank_t;

static void *run_rank(void *argument)
{
    const rank_t *rank = argument;
    xpd_group_t *group;
    assert_ok(join_daemon(rank->config, &group));
    rank->body(group, &rank->config);
    xpd_leave(group);
    return NULL;
}

void run_ranks(xpd_config_t config, void (*body)(xpd_group_t *group, const xpd_config_t *config))
{
    static unsigned groups;
    char name[32];
    snprintf(name, sizeof name, "group-%u", ++groups);
    config.name = name;

    rank_t ranks[MOST_RANKS];
    assert_in_range(config.ranks, 1, MOST_RANKS);
    for (int r = 0; r < config.ranks; r++) {
        ranks[r] = (rank_t){.config = config, .body = body};
        ranks[r].config.rank = r;
        assert_int_equal(pthread_create(&ranks[r].thread, NULL, run_rank, &ranks[r]), 0);
    }
    for (int r = 0; r < config.ranks; r++)
        pthread_join(ranks[r].thread, NULL);
}
