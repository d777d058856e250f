/* What the daemon needs as a process: its log, signals, threads and ports. */
#ifndef XPD_SERVER_PROCESS_H
#define XPD_SERVER_PROCESS_H

#include "base/error.h"
#include "base/options.h"

#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>

/*
 * log.c
 * The daemon's log: lines of text or JSON, on standard error. While nobody reads that, lines are
 * dropped and counted, so that no thread is held up.
 */
#define XPD_LOG_BYTES 1024

/* Call it before any thread starts. */
void xpd_log_as_json(void);

void xpd_log(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* In JSON, the first three become fields unless they are empty. In text, the job ends the line. */
void xpd_log_event(const char *kind, const char *group, const char *job, const char *text);

/* Tells systemd a state, if there is a $NOTIFY_SOCKET. A failure is logged, with the `meaning`. */
void xpd_notify(const char *state, const char *meaning);
/* How often it is to hear that the daemon is alive, or 0 if there is no watchdog. */
int64_t xpd_watchdog_ns(void);

/* Gives a descriptor to poll for the signals that stop the daemon. Call it before any thread. */
xpd_status_t xpd_signals_take(int *fd);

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

/* port.c: taking a TCP port on every address that a host stands for. */
#define XPD_MAX_LISTENERS 8

typedef struct {
    int fds[XPD_MAX_LISTENERS];
    size_t count;
} xpd_listeners_t;

/*
 * Replaces port 0 with the one picked. `flag` is for the advice in errors. `listeners` starts
 * empty, and its sockets are the caller's even after a failure.
 */
xpd_status_t xpd_port_listen(const char *flag, xpd_address_t *address, xpd_listeners_t *listeners);

/* Whether its host stands for any address that is not loopback. An unknown one does not. */
bool xpd_port_is_off_loopback(const xpd_address_t *address);

#endif
