/* A report's records, spans and shipments as a trace's slices. */
#ifndef XPD_CLIENT_CTL_TRACE_SLICES_H
#define XPD_CLIENT_CTL_TRACE_SLICES_H

#include "client/ctl/trace/clocks.h"

xpd_status_t xpd_trace_write(FILE *to, const Expertd__V1__Report *report,
                             const xpd_timeline_t *timeline);

#endif
