/* What ranks need around them: daemons, which are private unless one is named, and perhaps MPS. */
#ifndef XPD_CTL_BENCH_SITE_H
#define XPD_CTL_BENCH_SITE_H

#include "client/ctl/bench/daemon.h"
#include "client/ctl/bench/nodes.h"

typedef struct {
    xpd_nodes_t nodes;
    char folder[64]; /* Short, because a socket's path has 107 bytes at most. */
    xpd_bench_daemon_t daemons[XPD_MAX_NODES]; /* The first one's log also takes MPS's output. */
    int opened;
    bool mps;
} xpd_site_t;

/*
 * Starts `count` daemons as each other's peers. With a `socket`, starts nothing: that daemon is
 * `node` of them. Call xpd_site_close() even if this fails.
 */
xpd_status_t xpd_site_open(xpd_site_t *site, int count, const char *socket, int node, bool mps);

/* Starts the names of its groups with `command`, not with "bench". They stay unique. */
void xpd_site_name(xpd_site_t *site, const char *command);

/*
 * Ends and removes everything, once the ranks have gone. If `status` is an error, prints it with
 * the logs. Returns the command's exit status, or dies of the signal that asked it to stop.
 */
int xpd_site_close(xpd_site_t *site, const char *command, xpd_status_t status);

#endif
