/* Times cells and checks their results. */
#ifndef XPD_CTL_BENCH_MEASURE_H
#define XPD_CTL_BENCH_MEASURE_H

#include "client/ctl/bench/replay.h"

#define XPD_DEVICE_NAME_BYTES 128

/* What a cell ran on, as rank 0 saw it. */
typedef struct {
    int32_t executor, sms, mps;
    char device_name[XPD_DEVICE_NAME_BYTES];
} xpd_setup_t;

typedef struct {
    xpd_cell_t cell;
    bool threads; /* The ranks are threads of one process. */
    bool untimed; /* One checked pair on each set, and nothing else. */
    /* The rest is measured. */
    bool checked;
    double us[XPD_STEP_COUNT];
    int32_t capacity;
    xpd_setup_t setup;
} xpd_result_t;

/*
 * Fills results whose `cell` and `threads` are set. One team runs them all, so they must agree on
 * ranks, device and `threads`. After a failure, the earlier results are still marked as checked.
 * `first` is the number of cells that the run has measured before these.
 */
xpd_status_t xpd_measure(const xpd_nodes_t *nodes, int first, xpd_result_t *results, int count);

/* Fails if no rank could run on `device` here. */
xpd_status_t xpd_measure_probe(int32_t device);

/* report.c: results as JSON, and what bench's and demo's tables share. */
/* Indexed by xpd_cell_t.unfolded. Ends with NULL. */
extern const char *const xpd_report_combine_names[];

/* Prints {"device", "device_name", "results": [...]}. */
xpd_status_t xpd_report_json(const xpd_result_t *results, int count);

/* Fails if stdout did not take everything. */
xpd_status_t xpd_report_flush(void);

#endif
