/* What ranks need around them: daemons, which are private unless one is named, and perhaps MPS. */
#ifndef XPD_CLIENT_CTL_BENCH_SITE_H
#define XPD_CLIENT_CTL_BENCH_SITE_H

#include "base/error.h"
#include "client/ctl/bench/nodes.h"

#include <stdbool.h>
#include <sys/types.h>

/* daemon.c: one private daemon, on loopback. */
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

/* site.c */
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

/* child.c: child processes that end with this one, and the signals that ask it to stop. */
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

/* team.c: runs one function as several ranks, which meet at barriers and all end if one fails. */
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
