/* Results as JSON, and what bench's and demo's tables share. */
#ifndef XPD_CTL_BENCH_REPORT_H
#define XPD_CTL_BENCH_REPORT_H

#include "client/ctl/bench/measure.h"

/* Indexed by xpd_cell_t.unfolded. Ends with NULL. */
extern const char *const xpd_report_combine_names[];

/* Prints {"device", "device_name", "results": [...]}. */
xpd_status_t xpd_report_json(const xpd_result_t *results, int count);

/* Fails if stdout did not take everything. */
xpd_status_t xpd_report_flush(void);

#endif
