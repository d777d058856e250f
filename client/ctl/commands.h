/*
 * expertctl's commands. argv[0] is the command's name, and flags that came before it follow it.
 * Each returns the exit status.
 */
#ifndef XPD_CLIENT_CTL_COMMANDS_H
#define XPD_CLIENT_CTL_COMMANDS_H

#include "base/options.h"

enum { XPD_EXIT_OK = 0, XPD_EXIT_FAILURE = 1, XPD_EXIT_USAGE = 2 };

int xpd_ctl_demo(int argc, char **argv);
int xpd_ctl_bench(int argc, char **argv);
int xpd_ctl_events(int argc, char **argv);
int xpd_ctl_probe(int argc, char **argv);
int xpd_ctl_doctor(int argc, char **argv);
int xpd_ctl_stats(int argc, char **argv);
int xpd_ctl_top(int argc, char **argv);
int xpd_ctl_trace(int argc, char **argv);
int xpd_ctl_health(int argc, char **argv);
int xpd_ctl_status(int argc, char **argv);
int xpd_ctl_diagnose(int argc, char **argv);
int xpd_ctl_size(int argc, char **argv);
int xpd_ctl_drain(int argc, char **argv);
int xpd_ctl_evict(int argc, char **argv);

/* Part of demo. With a `socket`, it starts no daemon. */
int xpd_ctl_pool_demo(int nodes, const char *socket);

/* Comparisons for qsort(). */
static inline int xpd_doubles_ascending(const void *left, const void *right)
{
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

/* words.c: times and sizes for people. The macros' text lasts until the end of the enclosing block.
 */
#define XPD_UNITS_TEXT 32

/* Such as "850 ns", "12.3 µs" or "4.0 s". */
const char *xpd_time_text(double ns, char text[XPD_UNITS_TEXT]);
#define XPD_TIME(ns) xpd_time_text((double)(ns), (char[XPD_UNITS_TEXT]){0})

/* Such as "12 B" or "1.5 MiB". */
const char *xpd_size_text(double bytes, char text[XPD_UNITS_TEXT]);
#define XPD_SIZE(bytes) xpd_size_text((double)(bytes), (char[XPD_UNITS_TEXT]){0})

/* words.c: how a command prints its help, and its error. */
/* Returns the exit status. */
int xpd_ctl_help(const char *command, const char *about, const xpd_option_t *options);

/* Prints the thread's error, and returns `exit_status`. */
int xpd_ctl_complain(int exit_status);

#endif
