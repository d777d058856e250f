#include "server/tenants/tenant.h"

#include "base/machine.h"
#include "base/wait.h"

#include <inttypes.h>

#define SETTLE_NS (500 * XPD_MS)
#define OWN_BYTES (64U << 20) /* What the daemon needs beside its regions. */

/* Regions take pages only as they are used, so the kernel would refuse none in time. */
static _Atomic uint64_t promised_bytes;

const char *const xpd_quota_names[] = {"memory", "groups", "connections"};

xpd_status_t xpd_quota_take(xpd_tenant_t *tenant, xpd_quota_t quota, uint64_t amount,
                            const char *what)
{
    uint64_t limit = tenant->limits[quota], used = tenant->used[quota];
    while (!limit || used + amount <= limit)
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

static bool any_is_leaving(void)
{
    for (uint32_t i = 0; i < xpd_tenant_count; i++)
        if (xpd_tenants[i].leaving)
            return true;
    return false;
}

static xpd_status_t promise(uint64_t bytes, const char *what)
{
    xpd_memory_limit_t limit = xpd_memory_limit();
    for (int64_t end = xpd_now_ns() + SETTLE_NS;; xpd_sleep_ns(XPD_MS)) {
        bool may_shrink = any_is_leaving() && xpd_now_ns() < end;
        uint64_t used = promised_bytes;
        while (used + bytes + OWN_BYTES <= limit.bytes)
            if (atomic_compare_exchange_weak(&promised_bytes, &used, used + bytes))
                return XPD_OK;
        if (!may_shrink)
            return xpd_fail(XPD_ERR_NO_MEMORY,
                            "%s needs %" PRIu64 " bytes of host memory, but %s has %" PRIu64
                            ", of which the daemon and its groups may use %" PRIu64 " already",
                            what, bytes, limit.is_cgroups ? "the daemon's cgroup" : "the machine",
                            limit.bytes, used + OWN_BYTES);
    }
}

xpd_status_t xpd_memory_take(xpd_tenant_t *tenant, xpd_charge_t charge, bool exists,
                             const char *what)
{
    XPD_TRY(xpd_quota_take(tenant, XPD_QUOTA_MEMORY, charge.bytes, what));
    if (exists || !charge.host_bytes) {
        promised_bytes += charge.host_bytes;
        return XPD_OK;
    }
    xpd_status_t status = promise(charge.host_bytes, what);
    if (status != XPD_OK)
        xpd_quota_return(tenant, XPD_QUOTA_MEMORY, charge.bytes);
    return status;
}

void xpd_memory_return(xpd_tenant_t *tenant, xpd_charge_t charge)
{
    xpd_quota_return(tenant, XPD_QUOTA_MEMORY, charge.bytes);
    promised_bytes -= charge.host_bytes;
}

void xpd_quotas_settle(const xpd_tenant_t *tenant)
{
    if (!tenant->limits[XPD_QUOTA_MEMORY] && !tenant->limits[XPD_QUOTA_GROUPS])
        return;
    for (int64_t end = xpd_now_ns() + SETTLE_NS; tenant->leaving && xpd_now_ns() < end;)
        xpd_sleep_ns(XPD_MS);
}
