/* Times cells and checks their results. */
#ifndef XPD_CTL_BENCH_MEASURE_H
#define XPD_CTL_BENCH_MEASURE_H

#include "client/ctl/bench/replay.h"

#define XPD_DEVICE_NAME_BYTES 128

typedef struct {
    xpd_cell_t cell;
    bool threads; /* The ranks are threads of one process. */
    /* The rest is measured, as rank 0 saw it. */
    bool checked;
    double us[XPD_STEP_COUNT];
    int32_t executor, sms, capacity;
    bool mps;
    char device_name[XPD_DEVICE_NAME_BYTES];
} xpd_result_t;

/*
 * Fills results whose `cell` and `threads` are set. One team runs them all, so they must agree on
 * ranks, device and `threads`. After a failure, the earlier results are still marked as checked.
 */
xpd_status_t xpd_measure(const char *socket, xpd_result_t *results, int count);

#endif
