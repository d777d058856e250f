/* The parts of what `expertctl stats` prints. Without `all`, long tables show only some rows. */
#ifndef XPD_CLIENT_CTL_STATS_STATS_H
#define XPD_CLIENT_CTL_STATS_STATS_H

#include "client/ctl/report_source.h"

#define XPD_STATS_ROWS 16 /* A table with more is long. */

void xpd_stats_print_group(const xpd_whole_group_t *group, bool all);
void xpd_stats_print_network(const Expertd__V1__Report *report, bool all);

#endif
