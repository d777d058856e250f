/*
 * A node acknowledges a chunk when all its ranks have collected it. Every message carries the
 * newest, so one of its own is sent only when the other side would otherwise have to wait.
 */
#include "base/wait.h"
#include "server/shippers/shipping.h"
#include "server/state/progress.h"

/* The end of the last collect step that a rank at that position has taken. */
static uint64_t last_collect(uint64_t position, uint32_t depth)
{
    uint64_t epoch = xpd_epoch_at(position);
    uint32_t step = xpd_step_at(position);
    if (step < xpd_collect_step(0))
        return xpd_step_need(epoch, xpd_publish_step(0), depth).position;
    if (step >= XPD_STEP_READ)
        return xpd_position(epoch, XPD_STEP_DONE);
    return xpd_position(epoch, xpd_collect_step(xpd_step_chunk(step - step % 3)));
}

void xpd_channel_read_collects(xpd_channel_t *channel)
{
    const xpd_group_state_t *group = channel->shipping->group;
    for (uint32_t slot = 0; slot < group->shape.depth; slot++) {
        uint64_t least = UINT64_MAX;
        for (uint32_t vrank = 0; vrank < group->locals; vrank++)
            if (!xpd_member_at(group, vrank)->masked_from)
                least = xpd_smaller(least, xpd_vrank_position(group, vrank, slot));
        if (least != UINT64_MAX)
            channel->collected[slot] = last_collect(least, group->shape.depth);
    }
}

bool xpd_acknowledgement_is_due(const xpd_shipping_t *shipping, uint32_t node, uint64_t position)
{
    const xpd_group_state_t *group = shipping->group;
    const xpd_acks_t *acks = &shipping->acks[node];
    uint64_t epoch = xpd_epoch_at(position);
    uint64_t last_free = epoch + group->shape.depth - 1; /* The publish after this one needs it. */
    if (position <= acks->told[epoch % group->shape.depth])
        return false;
    if (xpd_step_at(position) != XPD_STEP_DONE || acks->newest[false] >= last_free)
        return true;
    /* In a whole call, the other side waits for our parcels of that epoch in any case. */
    bool due = acks->newest[true] >= last_free;
    for (uint32_t vrank = 0; due && vrank < group->locals; vrank++)
        due =
            xpd_vrank_epoch(group, vrank) >= last_free || xpd_member_at(group, vrank)->masked_from;
    return due;
}

void xpd_acknowledgements_write(xpd_channel_t *channel, uint32_t node, xpd_wire_header_t *header)
{
    xpd_acks_t *acks = &channel->shipping->acks[node];
    if (acks->must_repeat)
        acks->must_repeat = false;
    for (uint32_t slot = 0; slot < channel->shipping->group->shape.depth; slot++) {
        xpd_raise(&acks->told[slot], channel->collected[slot]);
        header->acknowledged[slot] = acks->told[slot];
    }
}

void xpd_release_slot(xpd_group_state_t *group, uint32_t slot)
{
    uint64_t least = UINT64_MAX;
    for (uint32_t node = 1; node < group->node_count; node++)
        if (!(xpd_masks(&group->shape) && group->nodes[node].gone))
            least = xpd_smaller(least, group->nodes[node].acknowledged[slot]);
    if (least <= group->network.released[slot])
        return;
    /* First, so that a successor knows of whatever a kernel has acted on. Two rails may be here. */
    for (uint32_t vrank = 0; vrank < group->locals; vrank++) {
        uint64_t *word = xpd_released(&xpd_member_at(group, vrank)->view, slot),
                 seen = xpd_acquire(word);
        /* Pairs with the kernels' acquire. A client may scribble, so it does not try for ever. */
        for (size_t tries = 0; seen < least && tries <= xpd_self.n_rails; tries++)
            if (__atomic_compare_exchange_n(word, &seen, least, false, __ATOMIC_SEQ_CST,
                                            __ATOMIC_RELAXED))
                break;
    }
    xpd_raise(&group->network.released[slot], least);
    xpd_wake_blocked(group, (xpd_need_t){least, XPD_FROM_READERS});
}

void xpd_acknowledgements_read(xpd_shipping_t *shipping, uint32_t node,
                               const xpd_wire_header_t *header)
{
    xpd_group_state_t *group = shipping->group;
    for (uint32_t slot = 0; slot < group->shape.depth; slot++) {
        uint64_t position = header->acknowledged[slot];
        /* The node cannot have collected what has not been published. */
        if (position <= group->nodes[node].acknowledged[slot] ||
            xpd_epoch_at(position) > xpd_newest_published(group))
            continue;
        xpd_raise(&group->nodes[node].acknowledged[slot], position);
        xpd_release_slot(group, slot);
    }
}
