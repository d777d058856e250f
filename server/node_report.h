/* All that this node knows of its groups and network. Calls, metrics and dumps are views of it. */
#ifndef XPD_SERVER_NODE_REPORT_H
#define XPD_SERVER_NODE_REPORT_H

#include "server/arena.h"

#include <report.pb-c.h>

/* Of the groups named `group`, or all if that is empty, with up to `records` for each rank. */
Expertd__V1__NodeReport *xpd_node_report(xpd_arena_t *arena, const char *group, uint32_t records);

#endif
