/* What ranks need around them: a daemon, which is private unless one is named, and perhaps MPS. */
#ifndef XPD_CTL_BENCH_SITE_H
#define XPD_CTL_BENCH_SITE_H

#include "base/error.h"

#include <stdbool.h>
#include <sys/types.h>

typedef struct {
    const char *socket;
    char folder[64]; /* Short, because a socket's path has 107 bytes at most. */
    char private_socket[80];
    int log; /* Takes the output of every program that is started. */
    pid_t daemon;
    bool mps;
} xpd_site_t;

/* With a `socket`, starts nothing. Call xpd_site_close() even if this fails. */
xpd_status_t xpd_site_open(xpd_site_t *site, const char *socket, bool mps);

/*
 * Ends and removes everything, once the ranks have gone. If `status` is an error, prints it with
 * the log. Returns the command's exit status, or dies of the signal that asked it to stop.
 */
int xpd_site_close(xpd_site_t *site, const char *command, xpd_status_t status);

#endif
