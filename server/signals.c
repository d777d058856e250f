#include "server/process.h"

#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <sys/signalfd.h>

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
