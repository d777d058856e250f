/*
 * A node acknowledges an epoch when all its ranks have collected it. Every message carries the
 * newest, so one of its own is sent only when the other side would otherwise have to wait.
 */
#include "base/wait.h"
#include "server/groups/flags.h"
#include "server/shippers/span.h"

void xpd_duty_read_collects(xpd_duty_t *duty)
{
    const xpd_group_state_t *group = duty->span->group;
    for (uint32_t slot = 0; slot < group->shape.depth; slot++) {
        uint64_t least = UINT64_MAX;
        for (uint32_t seat = 0; seat < group->locals; seat++) {
            const xpd_member_t *member = xpd_member_at(group, seat);
            /* Pairs with the kernels' release: what they have collected, they have read. */
            if (!member->masked_from)
                least =
                    xpd_smaller(least, xpd_acquire(&xpd_member_control(member)->collected[slot]));
        }
        if (least != UINT64_MAX)
            duty->collected[slot] = least;
    }
}

bool xpd_acknowledgement_is_due(const xpd_span_t *span, uint32_t node, uint64_t epoch)
{
    const xpd_group_state_t *group = span->group;
    const xpd_debt_t *debt = &span->debts[node];
    uint64_t last_free = epoch + group->shape.depth - 1; /* The publish after this one needs it. */
    if (epoch <= debt->told[epoch % group->shape.depth])
        return false;
    if (debt->newest[false] >= last_free)
        return true;
    /* In a whole call, the other side waits for our parcels of that epoch in any case. */
    bool due = debt->newest[true] >= last_free;
    for (uint32_t seat = 0; due && seat < group->locals; seat++)
        due = xpd_seat_epoch(group, seat) >= last_free || xpd_member_at(group, seat)->masked_from;
    return due;
}

void xpd_acknowledgements_write(xpd_duty_t *duty, uint32_t node, xpd_wire_header_t *header)
{
    xpd_debt_t *debt = &duty->span->debts[node];
    if (debt->must_repeat)
        debt->must_repeat = false;
    for (uint32_t slot = 0; slot < duty->span->group->shape.depth; slot++) {
        xpd_raise(&debt->told[slot], duty->collected[slot]);
        header->acknowledged[slot] = debt->told[slot];
    }
}

void xpd_release_slot(xpd_group_state_t *group, uint32_t slot)
{
    uint64_t least = UINT64_MAX;
    for (uint32_t node = 1; node < group->node_count; node++)
        if (!(xpd_masks(&group->shape) && group->nodes[node].gone))
            least = xpd_smaller(least, group->nodes[node].acknowledged[slot]);
    if (least <= group->released[slot])
        return;
    xpd_raise(&group->released[slot], least);
    /* Two rails may be here. Whichever stores last then finds that it has stored the newest. */
    for (uint64_t stored = 0;
         group->shape.device == XPD_DEVICE_CUDA && stored != group->released[slot];) {
        stored = group->released[slot];
        for (uint32_t seat = 0; seat < group->locals; seat++) /* Pairs with begin_publish(). */
            __atomic_store_n(xpd_released(&xpd_member_at(group, seat)->view, slot), stored,
                             __ATOMIC_SEQ_CST);
    }
    xpd_wake_blocked(group, least, true);
}

void xpd_acknowledgements_read(xpd_span_t *span, uint32_t node, const xpd_wire_header_t *header)
{
    xpd_group_state_t *group = span->group;
    for (uint32_t slot = 0; slot < group->shape.depth; slot++) {
        uint64_t epoch = header->acknowledged[slot];
        /* The node cannot have collected what has not been published. */
        if (epoch <= group->nodes[node].acknowledged[slot] || epoch > xpd_newest_published(group))
            continue;
        xpd_raise(&group->nodes[node].acknowledged[slot], epoch);
        xpd_release_slot(group, slot);
    }
}
