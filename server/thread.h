/* Starting the daemon's threads. */
#ifndef XPD_SERVER_THREAD_H
#define XPD_SERVER_THREAD_H

#include "base/error.h"

#include <pthread.h>
#include <stdbool.h>

/* The thread is joinable. Its name, of at most 15 bytes, shows in top and in debuggers. */
xpd_status_t xpd_thread_start(pthread_t *thread, const char *name, void *(*run)(void *),
                              void *argument);

/* A thread that does one thing now and then. Zeroed, it has not started. */
typedef struct {
    pthread_t thread;
    void (*tick)(void);
    int64_t period_ns;
    uint32_t stopping;
    bool started;
} xpd_ticker_t;

/* The first tick comes after one period. */
xpd_status_t xpd_ticker_start(xpd_ticker_t *ticker, const char *name, int64_t period_ns,
                              void (*tick)(void));
/* Waits for a tick that is under way. Also after a start that failed, or none. */
void xpd_ticker_stop(xpd_ticker_t *ticker);

#endif
