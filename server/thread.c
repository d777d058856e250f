#include "server/process.h"

#include "base/wait.h"

#include <string.h>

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
