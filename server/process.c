/* Signals, threads, and telling systemd. */
#include "server/process.h"
#include "base/wait.h"
#include "proto/shape.h"

#include <signal.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

static pthread_t main_thread;
static bool under_nohup;

/* UCX takes SIGHUP in a constructor, so this must run before those. */
static void note_nohup(void)
{
    struct sigaction hangup;
    under_nohup = sigaction(SIGHUP, NULL, &hangup) == 0 && hangup.sa_handler == SIG_IGN;
}
__attribute__((section(".preinit_array"), used)) static void (*const early)(void) = note_nohup;

/* Runs on a thread that a library started before main(), and that so lacks the mask. */
static void pass_to_main_thread(int number)
{
    pthread_kill(main_thread, number);
}

xpd_status_t xpd_signals_take(int *fd)
{
    const int stops[] = {SIGTERM, SIGINT, SIGHUP}, count = under_nohup ? 2 : 3;
    sigset_t set;
    sigemptyset(&set);
    for (int i = 0; i < count; i++)
        sigaddset(&set, stops[i]);
    main_thread = pthread_self();
    pthread_sigmask(SIG_BLOCK, &set, NULL);
    for (int i = 0; i < count; i++)
        sigaction(stops[i],
                  &(struct sigaction){.sa_handler = pass_to_main_thread, .sa_flags = SA_RESTART},
                  NULL);
    if (under_nohup)
        signal(SIGHUP, SIG_IGN);
    signal(SIGPIPE, SIG_IGN);
    *fd = signalfd(-1, &set, SFD_CLOEXEC);
    return *fd < 0 ? xpd_fail(XPD_ERR_SYSTEM, "cannot watch for signals: %m") : XPD_OK;
}

xpd_status_t xpd_thread_start(pthread_t *thread, const char *name, void *(*run)(void *),
                              void *argument)
{
    int error = pthread_create(thread, NULL, run, argument);
    if (error)
        return xpd_fail(XPD_ERR_SYSTEM, "the daemon cannot start the thread %s: %s", name,
                        strerror(error));
    pthread_setname_np(*thread, name);
    return XPD_OK;
}

static void *run_ticker(void *argument)
{
    xpd_ticker_t *ticker = argument;
    for (;;) {
        xpd_sleep_while(&ticker->stopping, 0, ticker->period_ns);
        if (xpd_acquire(&ticker->stopping)) /* Pairs with the release in xpd_ticker_stop(). */
            return NULL;
        ticker->tick();
    }
}

xpd_status_t xpd_ticker_start(xpd_ticker_t *ticker, const char *name, int64_t period_ns,
                              void (*tick)(void))
{
    *ticker = (xpd_ticker_t){.tick = tick, .period_ns = period_ns};
    XPD_TRY(xpd_thread_start(&ticker->thread, name, run_ticker, ticker));
    ticker->started = true;
    return XPD_OK;
}

void xpd_ticker_stop(xpd_ticker_t *ticker)
{
    xpd_release(&ticker->stopping, 1);
    xpd_wake(&ticker->stopping);
    if (ticker->started)
        pthread_join(ticker->thread, NULL);
}

void xpd_notify(const char *state, const char *meaning)
{
    const char *path = getenv("NOTIFY_SOCKET");
    if (!path || !*path)
        return;
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    size_t length = strnlen(path, sizeof address.sun_path);
    memcpy(address.sun_path, path, length);
    if (*path == '@') /* An abstract name. */
        address.sun_path[0] = '\0';
    int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (fd < 0 || sendto(fd, state, strlen(state), 0, (struct sockaddr *)&address,
                         (socklen_t)(offsetof(struct sockaddr_un, sun_path) + length)) < 0)
        xpd_log("cannot tell NOTIFY_SOCKET %s that the daemon is %s: %m", path, meaning);
    if (fd >= 0)
        close(fd);
}

int64_t xpd_watchdog_ns(void)
{
    const char *limit_us = getenv("WATCHDOG_USEC");
    return limit_us ? (int64_t)xpd_smaller(strtoull(limit_us, NULL, 10), UINT32_MAX) * XPD_US / 4
                    : 0;
}
