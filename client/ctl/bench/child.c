#include "client/ctl/bench/site.h"

#include "base/wait.h"

#include <fcntl.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

static atomic_int noted;
static pid_t parent;

static void note(int number)
{
    /* A stuck child may have no parent left to kill it. */
    if (atomic_exchange(&noted, number) == 0 && getpid() != parent)
        alarm(XPD_GRACE_SECONDS);
}

void xpd_stop_catch(void)
{
    static const int numbers[] = {SIGINT, SIGTERM, SIGHUP, SIGPIPE};
    struct sigaction action = {.sa_handler = note, .sa_flags = SA_RESTART}, before;
    parent = getpid();
    signal(SIGCHLD, SIG_DFL); /* If it came ignored, children would leave no status. */
    for (size_t i = 0; i < sizeof numbers / sizeof *numbers; i++) {
        sigaction(numbers[i], NULL, &before);
        if (numbers[i] != SIGHUP || before.sa_handler != SIG_IGN) /* Respect nohup. */
            sigaction(numbers[i], &action, NULL);
    }
}

int xpd_stop_signal(void)
{
    return noted;
}

void xpd_stop_obey(void)
{
    if (noted) {
        signal(noted, SIG_DFL);
        raise(noted);
    }
}

xpd_status_t xpd_child_fork(pid_t *pid)
{
    pid_t self = getpid();
    fflush(NULL);
    *pid = fork();
    if (*pid < 0)
        return xpd_fail(XPD_ERR_SYSTEM, "cannot start a process: %m");
    if (*pid == 0 && (prctl(PR_SET_PDEATHSIG, SIGTERM) != 0 || getppid() != self))
        _exit(1);
    return XPD_OK;
}

static _Noreturn void become(const char *const *argv, int input, int log)
{
    setpgid(0, 0); /* Out of Ctrl-C's reach, so that it outlives the ranks. */
    signal(SIGTERM, SIG_DFL);
    if (noted)
        _exit(1);
    dup2(input, STDIN_FILENO);
    dup2(log, STDOUT_FILENO);
    dup2(log, STDERR_FILENO);
    execvp(argv[0], (char *const *)argv);
    fprintf(stderr, "cannot run %s: %m\n", argv[0]);
    _exit(127);
}

xpd_status_t xpd_child_run(const char *const *argv, const char *input, int log, pid_t *pid)
{
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0)
        return xpd_fail(XPD_ERR_SYSTEM, "cannot make a pipe: %m");
    xpd_status_t status = write(ends[1], input, strlen(input)) < 0
                              ? xpd_fail(XPD_ERR_SYSTEM, "cannot write to a pipe: %m")
                              : xpd_child_fork(pid);
    if (status == XPD_OK && *pid == 0)
        become(argv, ends[0], log);
    close(ends[0]);
    close(ends[1]);
    return status;
}

int xpd_child_reap(pid_t pid)
{
    int64_t deadline = xpd_now_ns() + XPD_GRACE_SECONDS * XPD_SECOND;
    int status = 0;
    while (waitpid(pid, &status, WNOHANG) == 0) {
        if (xpd_now_ns() > deadline)
            kill(pid, SIGKILL);
        xpd_sleep_ns(2 * XPD_MS);
    }
    return status;
}

xpd_status_t xpd_child_status(const char *name, int wait_status)
{
    if (WIFSIGNALED(wait_status))
        return xpd_fail(XPD_ERR_SYSTEM, "%s died of signal %d (%s)", name, WTERMSIG(wait_status),
                        strsignal(WTERMSIG(wait_status)));
    if (WEXITSTATUS(wait_status) != 0)
        return xpd_fail(XPD_ERR_SYSTEM, "%s exited with status %d", name, WEXITSTATUS(wait_status));
    return XPD_OK;
}
