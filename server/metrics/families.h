/* The metrics, as views of this node's report. docs/metrics.md lists them, with their bounds. */
#ifndef XPD_SERVER_METRICS_FAMILIES_H
#define XPD_SERVER_METRICS_FAMILIES_H

#include "server/metrics/page.h"

#include <report.pb-c.h>

void xpd_metrics_add_groups(xpd_page_t *page, const Expertd__V1__NodeReport *node);
/* The daemon itself, its peers and its devices. */
void xpd_metrics_add_node(xpd_page_t *page, const Expertd__V1__NodeReport *node);

static inline double xpd_seconds(uint64_t ns)
{
    return (double)ns / 1e9;
}

#endif
