#include "server/node_report.h"

#include "base/wait.h"
#include "server/settings.h"
#include "server/shippers/network_report.h"
#include "server/timing/timing.h"

#include <time.h>

Expertd__V1__NodeReport *xpd_node_report(xpd_arena_t *arena, const char *group, uint32_t records)
{
    Expertd__V1__NodeReport *report =
        xpd_arena_message(arena, &expertd__v1__node_report__descriptor);
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    report->node = (char *)xpd_settings.node;
    report->unix_ns = now.tv_sec * XPD_SECOND + now.tv_nsec;
    report->network = xpd_network_report(arena);
    xpd_timing_report(arena, group, records, report);
    return report;
}
