/* Compares a rank's outputs with what the routing and the pool say they must be. */
#ifndef XPD_CTL_BENCH_CHECK_H
#define XPD_CTL_BENCH_CHECK_H

#include "client/ctl/bench/workload.h"

/*
 * Checks the host arrays after a dispatch and combine of `set`. Dispatched rows must have the
 * right bits, and sums must be right within rounding. The error names the first wrong place.
 */
xpd_status_t xpd_workload_check(const xpd_workload_t *work, int set);

#endif
