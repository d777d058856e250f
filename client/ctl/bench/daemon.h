/* One private daemon, on loopback. */
#ifndef XPD_CTL_BENCH_DAEMON_H
#define XPD_CTL_BENCH_DAEMON_H

#include "base/error.h"

#include <sys/types.h>

#define XPD_LOOPBACK_TEXT sizeof "127.0.0.1:65535"

typedef struct {
    char node[16], socket[80], address[XPD_LOOPBACK_TEXT];
    int port; /* A socket that keeps the address from all but the daemon. */
    int log;
    pid_t pid;
} xpd_bench_daemon_t;

/* Chooses its names and reserves its address. Close it even if this fails. */
xpd_status_t xpd_bench_daemon_open(xpd_bench_daemon_t *daemon, const char *folder, int node);
/* `peers` may be NULL. */
xpd_status_t xpd_bench_daemon_start(xpd_bench_daemon_t *daemon, const char *peers);
xpd_status_t xpd_bench_daemon_await(xpd_bench_daemon_t *daemon);
/* Fails unless it ends cleanly. */
xpd_status_t xpd_bench_daemon_stop(xpd_bench_daemon_t *daemon);
/* Prints the end of its log on stderr. */
void xpd_bench_daemon_show_log(const xpd_bench_daemon_t *daemon);
void xpd_bench_daemon_close(xpd_bench_daemon_t *daemon);

#endif
