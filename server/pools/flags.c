/* A stand-in's flags and acknowledgements. All are in the host board too, for a successor. */
#include "base/wait.h"
#include "server/pools/proxy.h"
#include "server/state/progress.h"

#include <string.h>

static uint64_t *flag_of(const xpd_proxy_t *proxy, uint32_t slot, uint32_t vrank)
{
    return &xpd_landed_inbox(&proxy->member->view, slot, vrank)->progress;
}

static void note_released(const xpd_proxy_t *proxy, uint32_t slot, uint64_t position)
{
    xpd_group_state_t *group = proxy->member->group;
    for (uint32_t vrank = 1; vrank < group->shape.ranks; vrank++)
        group->nodes[vrank].acknowledged[slot] = position;
    group->network.released[slot] = position;
}

void xpd_proxy_recover(const xpd_proxy_t *proxy)
{
    const xpd_group_state_t *group = proxy->member->group;
    for (uint32_t slot = 0; slot < group->shape.depth; slot++) {
        for (uint32_t vrank = 1; vrank < group->shape.ranks; vrank++)
            xpd_member_at(group, vrank)->landed[slot] = xpd_acquire(flag_of(proxy, slot, vrank));
        note_released(proxy, slot, xpd_acquire(xpd_released(&proxy->member->view, slot)));
    }
}

bool xpd_proxy_has_raised(const xpd_proxy_t *proxy, uint64_t epoch, uint32_t vrank)
{
    return xpd_epoch_at(xpd_vrank_position(proxy->member->group, vrank,
                                           xpd_proxy_slot(proxy, epoch))) >= epoch;
}

xpd_inbox_t *xpd_proxy_echo(const xpd_proxy_t *proxy, uint64_t epoch, uint32_t vrank,
                            const xpd_header_t *header)
{
    xpd_inbox_t *inbox = xpd_member_inbox(proxy->member, xpd_proxy_slot(proxy, epoch), vrank);
    inbox->header = (xpd_header_t){.signature = header->signature,
                                   .contents = {.origin = header->contents.origin},
                                   .details = {.flags = header->details.flags & XPD_PARCEL_SHARED}};
    memset(inbox->labels, 0, sizeof inbox->labels);
    memset(xpd_counts(inbox), 0, proxy->member->view.local_experts * sizeof(uint32_t));
    return inbox;
}

void xpd_proxy_raise(const xpd_proxy_t *proxy, uint64_t epoch, uint32_t vrank)
{
    xpd_member_t *stand_in = xpd_member_at(proxy->member->group, vrank);
    uint32_t slot = xpd_proxy_slot(proxy, epoch);
    xpd_note_raised(stand_in, epoch);
    /* Pairs with the acquire in fetch(), publishing the mirror and the inbox. */
    xpd_release(flag_of(proxy, slot, vrank), xpd_position(epoch, XPD_STEP_DONE));
    stand_in->landed[slot] = xpd_position(epoch, XPD_STEP_DONE);
}

bool xpd_proxy_has_released(const xpd_proxy_t *proxy, uint64_t epoch)
{
    return xpd_epoch_at(proxy->member->group->network.released[xpd_proxy_slot(proxy, epoch)]) >=
           epoch;
}

void xpd_proxy_release(const xpd_proxy_t *proxy, uint64_t epoch)
{
    uint32_t slot = xpd_proxy_slot(proxy, epoch);
    /* Pairs with the kernels' acquire. */
    xpd_release(xpd_released(&proxy->member->view, slot), xpd_position(epoch, XPD_STEP_DONE));
    note_released(proxy, slot, xpd_position(epoch, XPD_STEP_DONE));
}
