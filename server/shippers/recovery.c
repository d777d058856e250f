/*
 * Works out from a resumed group's regions where its shipping stood. Whatever was not acknowledged
 * is shipped again, in both directions, so it is enough never to claim too much.
 */
#include "base/wait.h"
#include "server/shippers/shipping.h"
#include "server/state/progress.h"

static void recover_acknowledgements(xpd_group_state_t *group, uint32_t slot)
{
    uint64_t released = 0;
    for (uint32_t vrank = 0; vrank < group->locals; vrank++)
        released = xpd_larger(released,
                              xpd_acquire(xpd_released(&xpd_member_at(group, vrank)->view, slot)));
    group->network.released[slot] = released;
    for (uint32_t node = 1; node < group->node_count; node++)
        group->nodes[node].acknowledged[slot] = released;
    for (uint32_t vrank = 0; vrank < group->locals; vrank++) /* Pairs with ask_released(). */
        xpd_release(xpd_released(&xpd_member_at(group, vrank)->view, slot), released);
}

/* A GPU may be reading a parcel whose flag is up, so that one must not land again. */
static uint64_t recover_gpu_flags(const xpd_group_state_t *group, uint32_t slot, uint32_t source)
{
    uint64_t landed = 0;
    for (uint32_t vrank = 0; vrank < group->locals; vrank++)
        landed = xpd_larger(
            landed,
            xpd_acquire(
                &xpd_landed_inbox(&xpd_member_at(group, vrank)->view, slot, source)->progress));
    for (uint32_t vrank = 0; vrank < group->locals; vrank++) /* Pairs with fetch(). */
        xpd_release(&xpd_landed_inbox(&xpd_member_at(group, vrank)->view, slot, source)->progress,
                    landed);
    return landed;
}

/* On the CPU, what some rank has not collected lands again. */
static uint64_t recover_cpu_flags(const xpd_group_state_t *group, uint32_t slot, uint32_t source,
                                  uint64_t collected)
{
    uint32_t step = xpd_step_at(collected), chunk = xpd_step_chunk(step), last = 0;
    for (uint32_t vrank = 0; vrank < group->locals; vrank++) {
        const xpd_member_t *member = xpd_member_at(group, vrank);
        const xpd_inbox_t *inbox =
            xpd_inbox_from(&member->view, slot, group->tables.rank_at[source]);
        last = member->masked_from ? last : XPD_ONCE(inbox->header.contents.last_chunk);
    }
    if (!collected || step == XPD_STEP_DONE)
        return collected;
    return xpd_position(xpd_epoch_at(collected),
                        chunk < last ? xpd_relay_step(chunk) : XPD_STEP_DONE);
}

static void recover_landings(xpd_shipping_t *shipping, uint32_t slot, uint64_t collected)
{
    xpd_group_state_t *group = shipping->group;
    bool on_gpu = group->shape.device == XPD_DEVICE_CUDA;
    for (uint32_t source = group->locals; source < group->shape.ranks; source++) {
        xpd_member_t *member = xpd_member_at(group, source);
        xpd_acks_t *acks = &shipping->acks[group->tables.ranks[member->rank].node];
        member->landed[slot] = on_gpu ? recover_gpu_flags(group, slot, source)
                                      : recover_cpu_flags(group, slot, source, collected);
        /* A publish that was cut short runs again, and its routes are not sound meanwhile. */
        for (uint32_t vrank = 0; vrank < group->locals; vrank++)
            xpd_release(&xpd_inbox_to(&xpd_member_at(group, vrank)->view, slot, source)->progress,
                        0);
        acks->told[slot] = collected;
        xpd_raise(&acks->newest[false], xpd_epoch_at(member->landed[slot]));
    }
}

void xpd_shipping_recover(xpd_shipping_t *shipping)
{
    xpd_group_state_t *group = shipping->group;
    uint32_t depth = group->shape.depth;
    xpd_channel_read_collects(shipping->channels);
    for (uint32_t slot = 0; slot < depth; slot++) {
        recover_acknowledgements(group, slot);
        recover_landings(shipping, slot, shipping->channels->collected[slot]);
    }
    for (xpd_channel_t *channel = shipping->channels;
         channel < shipping->channels + xpd_self.n_rails; channel++) {
        for (xpd_stream_t *stream = channel->streams;
             stream < channel->streams + channel->stream_count; stream++) {
            uint64_t published = xpd_vrank_epoch(group, stream->source->view.vrank);
            stream->shipped = xpd_position(published > depth ? published - depth + 1 : 1, 0);
        }
    }
}
