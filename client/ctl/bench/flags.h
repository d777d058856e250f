/* The flags that bench and demo share, and their answer to bad usage. */
#ifndef XPD_CTL_BENCH_FLAGS_H
#define XPD_CTL_BENCH_FLAGS_H

#include "base/options.h"

typedef struct {
    int32_t device, nodes;
    const char *socket, *addr;
    bool json, help;
} xpd_bench_flags_t;

/*
 * Parses the shared flags and the command's `own`. Returns whether to go on. If not, it has
 * printed the help or the error, and set `exit_status`.
 */
bool xpd_bench_parse(xpd_bench_flags_t *flags, const xpd_option_t *own, const char *about, int argc,
                     char **argv, int *exit_status);

/* Prints xpd_last_error() as bad usage, and returns the exit status. */
int xpd_bench_refuse(const char *command);

#endif
