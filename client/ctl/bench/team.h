/* Runs one function as several ranks, which meet at barriers and all end if one fails. */
#ifndef XPD_CTL_BENCH_TEAM_H
#define XPD_CTL_BENCH_TEAM_H

#include "base/error.h"

#include <stdbool.h>

typedef struct xpd_team xpd_team_t;
typedef xpd_status_t xpd_team_body_t(xpd_team_t *team, int rank, void *context);

/*
 * Each rank is a child process, or with `threads` a thread of one child. So the caller never
 * initialises CUDA, and can fork again. Ranks count from `first`. Returns the first failure, once
 * every rank has gone.
 */
xpd_status_t xpd_team_run(int first, int ranks, bool threads, xpd_team_body_t *body, void *context);

/* Fails if the team is stopping. */
xpd_status_t xpd_team_barrier(xpd_team_t *team);
/* Stops the team. Of all such calls, the first one's xpd_last_error() is reported. */
void xpd_team_fail(xpd_team_t *team, xpd_status_t status);
/* Whether a rank has failed or a signal has come. Fits xpd_config_t.interrupted. */
int xpd_team_stopping(void *team);

/* Zeroed memory that the ranks of later teams share with the caller. Release it with munmap(). */
xpd_status_t xpd_team_share(size_t bytes, void **memory);

#endif
