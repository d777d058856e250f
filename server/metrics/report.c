#include "server/metrics/metrics.h"

#include "base/wait.h"
#include "server/pools/pools.h"
#include "server/settings.h"
#include "server/shippers/shippers.h"
#include "server/tenants/tenant.h"
#include "server/timing/timing.h"

static void describe_tenant(xpd_arena_t *arena, const xpd_tenant_t *tenant,
                            Expertd__V1__TenantReport *report)
{
    report->name = xpd_arena_text(arena, tenant->name);
    report->socket = xpd_arena_text(arena, tenant->socket);
    for (xpd_quota_t kind = 0; kind < XPD_QUOTAS; kind++) {
        Expertd__V1__Quota *quota = XPD_APPEND(arena, report, quotas, quota);
        quota->name = (char *)xpd_quota_names[kind];
        quota->used = tenant->used[kind];
        quota->limit = tenant->limits[kind];
        quota->refusals = tenant->refusals[kind];
    }
}

Expertd__V1__NodeReport *xpd_node_report(xpd_arena_t *arena, const char *group, uint32_t records)
{
    Expertd__V1__NodeReport *report = XPD_NEW(arena, node_report);
    report->node = (char *)xpd_settings.node;
    report->unix_ns = xpd_unix_ns();
    report->network = xpd_network_report(arena);
    for (uint32_t i = 0; i < xpd_tenant_count; i++)
        describe_tenant(arena, &xpd_tenants[i], XPD_APPEND(arena, report, tenants, tenant_report));
    xpd_timing_report(arena, group, records, report);
    report->pools = xpd_pools_report(arena, group, records > 0, &report->n_pools);
    return report;
}
