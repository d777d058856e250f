/* A proxy's life, and following what its member publishes. */
#include "server/pools/proxy.h"

#include "base/wait.h"
#include "server/groups/groups.h"
#include "server/state/progress.h"

#include <stdlib.h>

#define LOOK_NS (200 * XPD_MS) /* For a pool that has ended. */

xpd_status_t xpd_proxy_open(xpd_member_t *member, xpd_proxy_t **opened)
{
    const xpd_group_state_t *group = member->group;
    const xpd_role_ops_t *role =
        group->pool.role == XPD_POOL_SERVER ? &xpd_server_ops : &xpd_client_ops;
    xpd_proxy_t *proxy = calloc(1, role->bytes(group));
    if (!proxy)
        return xpd_fail(XPD_ERR_NO_MEMORY, "the daemon cannot allocate a proxy");
    *proxy = (xpd_proxy_t){.member = member, .role = role};
    xpd_status_t status = xpd_pool_enter(member, &proxy->pool);
    if (status != XPD_OK) {
        free(proxy);
        return status;
    }
    *opened = proxy;
    if (group->resumed) { /* Whatever is still in its slots is heard again. */
        uint64_t published = xpd_vrank_epoch(group, 0);
        proxy->heard = published - xpd_smaller(published, group->shape.depth);
        xpd_proxy_recover(proxy);
    }
    return xpd_upkeep_wake();
}

void xpd_proxy_close(xpd_proxy_t *proxy)
{
    if (!proxy)
        return;
    proxy->role->close(proxy);
    xpd_pool_leave(proxy->member, proxy->pool);
    free(proxy);
    xpd_upkeep_wake();
}

static xpd_status_t hear_next(xpd_proxy_t *proxy, bool *heard)
{
    const xpd_member_t *member = proxy->member;
    uint64_t epoch = proxy->heard + 1;
    uint32_t slot = xpd_proxy_slot(proxy, epoch);
    uint64_t position = xpd_vrank_position(member->group, 0, slot);
    if (proxy->pool->ended)
        return xpd_fail(XPD_ERR_MISMATCH, "%s", proxy->pool->cause);
    if (position < xpd_position(epoch, xpd_relay_step(0)))
        return XPD_OK;
    *heard = true;
    proxy->heard = epoch;
    if (xpd_proxy_has_released(proxy, epoch)) /* An earlier daemon has seen to it. */
        return XPD_OK;
    xpd_header_t header = XPD_LOAD(xpd_header_t, &xpd_inbox_to(&member->view, slot, 1)->header);
    if (xpd_epoch_at(position) != epoch)
        return xpd_fail(XPD_ERR_MISMATCH, "it has published out of turn");
    return proxy->role->hear(proxy, epoch, &header);
}

bool xpd_proxy_poll(xpd_proxy_t *proxy, int64_t *most_ns)
{
    bool worked = false;
    if (proxy->failed || proxy->member->group->abort_from)
        return false;
    *most_ns = LOOK_NS;
    xpd_status_t status = hear_next(proxy, &worked);
    if (status == XPD_OK)
        status = proxy->role->poll(proxy, most_ns, &worked);
    if (status == XPD_OK)
        return worked;
    proxy->failed = true;
    xpd_set_error("%s (pid %u) is dropped from pool \"%s\": %s", proxy->member->label,
                  proxy->member->pid, proxy->pool->name, xpd_last_error());
    xpd_member_drop(proxy->member, status, xpd_last_error());
    proxy->role->close(proxy);
    return true;
}
