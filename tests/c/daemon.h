/* A private expertd, from the folder that holds this program, and ranks as threads. */
#ifndef XPD_TESTS_C_DAEMON_H
#define XPD_TESTS_C_DAEMON_H

#include "expertd.h"

/* cmocka fixtures. The daemon's log goes to stderr. Stopping asserts that it ends with status 0. */
int start_daemon(void **state);
int stop_daemon(void **state);
#define WITH_DAEMON(test) cmocka_unit_test_setup_teardown(test, start_daemon, stop_daemon)

/* Ends the daemon ahead of stop_daemon(). SIGTERM must give status 0. */
void end_daemon(int signal);

/* Joins through that daemon, under a default name. */
xpd_status_t join_daemon(xpd_config_t config, xpd_group_t **group);

/*
 * Joins config.ranks threads, runs `body` on each, and leaves. cmocka cannot unwind another thread,
 * so once the daemon has started, a failed assertion aborts the program.
 */
void run_ranks(xpd_config_t config, void (*body)(xpd_group_t *group, const xpd_config_t *config));

#endif
