/* How a command prints its help, and its error. */
#ifndef XPD_CLIENT_CTL_USAGE_H
#define XPD_CLIENT_CTL_USAGE_H

#include "base/options.h"

/* Returns the exit status. */
int xpd_ctl_help(const char *command, const char *about, const xpd_option_t *options);

/* Prints the thread's error, and returns `exit_status`. */
int xpd_ctl_complain(int exit_status);

#endif
