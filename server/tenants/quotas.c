#include "server/tenants/tenant.h"

#include "base/wait.h"

#include <inttypes.h>

#define SETTLE_NS (500 * XPD_MS)

const char *const xpd_quota_names[] = {"memory", "groups", "connections"};

xpd_status_t xpd_quota_take(xpd_tenant_t *tenant, xpd_quota_t quota, uint64_t amount,
                            const char *what)
{
    uint64_t limit = tenant->limits[quota], used = tenant->used[quota];
    uint64_t slack = quota == XPD_QUOTA_CONNECTIONS ? tenant->leaving : 0;
    while (!limit || used + amount <= limit + slack)
        if (atomic_compare_exchange_weak(&tenant->used[quota], &used, used + amount))
            return XPD_OK;
    tenant->refusals[quota]++;
    if (quota == XPD_QUOTA_MEMORY)
        return xpd_fail(XPD_ERR_NO_MEMORY,
                        "tenant %s cannot have %s of %" PRIu64 " bytes: it uses %" PRIu64
                        " of its quota of %" PRIu64,
                        tenant->name, what, amount, used, limit);
    return xpd_fail(XPD_ERR_BUSY, "tenant %s cannot have %s: its quota of %s is %" PRIu64,
                    tenant->name, what, xpd_quota_names[quota], limit);
}

void xpd_quota_return(xpd_tenant_t *tenant, xpd_quota_t quota, uint64_t amount)
{
    tenant->used[quota] -= amount;
}

void xpd_quotas_settle(const xpd_tenant_t *tenant)
{
    if (!tenant->limits[XPD_QUOTA_MEMORY] && !tenant->limits[XPD_QUOTA_GROUPS])
        return;
    for (int64_t end = xpd_now_ns() + SETTLE_NS; tenant->leaving && xpd_now_ns() < end;)
        xpd_sleep_ns(XPD_MS);
}
