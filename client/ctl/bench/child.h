/* Child processes that end with this one, and the signals that ask it to stop. */
#ifndef XPD_CTL_BENCH_CHILD_H
#define XPD_CTL_BENCH_CHILD_H

#include "base/error.h"

#include <stdbool.h>
#include <sys/types.h>

/* How long a child gets to end by itself. Killing a busy MPS client can hurt the others. */
#define XPD_GRACE_SECONDS 15

/* From now on Ctrl-C and the like are only noted, here and in forks, so that all can clean up. */
void xpd_stop_catch(void);
/* The signal that was noted, or 0. */
int xpd_stop_signal(void);
/* Dies of that signal, if there was one, as a shell expects. */
void xpd_stop_obey(void);

/* Forks. The child, in which `pid` is 0, gets SIGTERM if this process dies. */
xpd_status_t xpd_child_fork(pid_t *pid);
/* Runs a program, found on PATH, that reads `input` and writes to the descriptor `log`. */
xpd_status_t xpd_child_run(const char *const *argv, const char *input, int log, pid_t *pid);
/* Waits for the child, kills it if the grace period passes, and returns its wait status. */
int xpd_child_reap(pid_t pid);
/* Turns a wait status into an error such as "expertd exited with status 1". */
xpd_status_t xpd_child_status(const char *name, int wait_status);

#endif
