/* Tells the local ranks of a chunk as its pieces land, and raises the flags when it is whole. */
#include "base/wait.h"
#include "server/groups/groups.h"
#include "server/shippers/shipping.h"
#include "server/state/progress.h"

#include <string.h>

static xpd_landing_t *landing_after(const xpd_shipping_t *shipping, uint32_t source, uint64_t after)
{
    const xpd_shape_t *shape = &shipping->group->shape;
    uint64_t remote = shipping->group->tables.ranks[source].vrank - shipping->group->locals;
    return &shipping->landings[remote * shape->depth * xpd_open_per_slot(shape) +
                               xpd_open_chunk(shape, after)];
}

xpd_landing_t *xpd_landing_of(const xpd_shipping_t *shipping, const xpd_wire_header_t *header)
{
    return landing_after(shipping, header->source, xpd_position(header->epoch, header->after));
}

uint64_t xpd_next_after(const xpd_member_t *source, uint32_t slot)
{
    uint64_t landed = source->landed[slot];
    return landed && xpd_step_at(landed) != XPD_STEP_DONE
               ? landed
               : xpd_position(xpd_next_landing(source, slot), 0);
}

xpd_member_t *xpd_holder_of(const xpd_group_state_t *group, uint32_t source)
{
    return xpd_member_at(group, group->tables.ranks[source].vrank % group->locals);
}

/* A NIC's writes are ordered before the flag only for the GPU that they went to, if for that. */
static void flush_gpu_writes(xpd_member_t *holder)
{
    const xpd_gpu_t *gpu = holder->gpu;
    if (!gpu->needs_flush)
        return;
    int entered = xpd_gpu_enter(gpu);
    xpd_status_t status =
        XPD_CUDA(FlushGPUDirectRDMAWrites, XPD_CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX,
                 XPD_CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_ALL_DEVICES);
    xpd_gpu_exit(gpu, entered);
    if (status == XPD_OK)
        return;
    xpd_set_error("group \"%s\" cannot land a parcel on rank %u's GPU: %s", holder->group->name,
                  holder->rank, xpd_last_error());
    xpd_member_end_group(holder, status, xpd_last_error(), 1);
    holder->group->network.shipping->broken = true;
}

static void raise_flags(xpd_shipping_t *shipping, uint32_t rank, uint32_t slot, uint64_t position,
                        bool whole)
{
    xpd_group_state_t *group = shipping->group;
    xpd_location_t source = group->tables.ranks[rank];
    uint64_t epoch = xpd_epoch_at(position);
    xpd_raise(&shipping->acks[source.node].newest[whole], epoch);
    /* Pairs with the acquire in fetch(), publishing the mirror and the inboxes. */
    for (uint32_t vrank = 0; group->shape.device == XPD_DEVICE_CUDA && vrank < group->locals;
         vrank++)
        xpd_release(
            &xpd_landed_inbox(&xpd_member_at(group, vrank)->view, slot, source.vrank)->progress,
            position);
    /* Last, because the daemon executor starts a collect on this. */
    group->members[rank].landed[slot] = position;
    xpd_wake_blocked(group, xpd_step_need(epoch, xpd_collect_step(0), group->shape.depth));
}

static void note_stamps(xpd_landing_t *landing, const xpd_link_t *link,
                        const xpd_wire_header_t *header, int64_t left_at)
{
    xpd_shipment_t *shipment = &landing->shipment;
    shipment->bytes = (landing->landed ? shipment->bytes : 0) + header->bytes;
    if (header->piece + 1 < header->pieces)
        return;
    shipment->waking_ns = (uint64_t)header->waking * XPD_TICK_NS;
    shipment->queued_ns = (uint64_t)header->queued * XPD_TICK_NS;
    shipment->sending_ns = (uint64_t)header->sending * XPD_TICK_NS;
    shipment->from_rail = link->far_rail;
    shipment->to_rail = link->rail->index;
    landing->left_at = left_at;
}

/* A parcel's shipment is that of all its chunks. */
static void note_shipment(xpd_shipping_t *shipping, uint32_t rank, uint32_t slot,
                          xpd_landing_t *landing)
{
    xpd_group_state_t *group = shipping->group;
    uint64_t epoch = xpd_epoch_at(landing->reaches),
             remote = group->tables.ranks[rank].vrank - group->locals;
    uint64_t *bytes = &shipping->parcel_bytes[remote * group->shape.depth + slot];
    landing->shipment.bytes = *bytes =
        (xpd_step_at(landing->after) ? *bytes : 0) + landing->shipment.bytes;
    /* Until now, so that it covers a rendezvous, and pieces that the last one overtook. */
    landing->shipment.flight_ns = (uint64_t)(xpd_now_ns() - landing->left_at);
    if (xpd_step_at(landing->reaches) == XPD_STEP_DONE)
        xpd_timing_landed(group, rank, epoch, &landing->shipment);
    if (xpd_step_at(landing->after) < xpd_relay_step(0))
        xpd_note_raised(&group->members[rank], epoch);
}

static uint32_t slot_of(const xpd_group_state_t *group, const xpd_landing_t *landing)
{
    return (uint32_t)(xpd_epoch_at(landing->after) % group->shape.depth);
}

/* Once, since ranks may be reading the inboxes afterwards. Returns false if it is unsound. */
static bool open_manifest(const xpd_shipping_t *shipping, uint32_t rank, xpd_landing_t *landing)
{
    const xpd_group_state_t *group = shipping->group;
    landing->opened =
        landing->opened ||
        (landing->manifest_bytes <= xpd_manifest_capacity(shipping->view, group->locals) &&
         xpd_manifest_read(group, group->tables.ranks[rank].vrank, landing));
    return landing->opened;
}

/* Under the mask policy, only a flag says that a source counts. */
static bool is_read_early(const xpd_shape_t *shape, const xpd_landing_t *landing)
{
    return (shape->device == XPD_DEVICE_CPU || shape->executor == XPD_EXECUTOR_INLINE) &&
           !xpd_masks(shape) && xpd_step_at(landing->after) < xpd_relay_step(0);
}

/* Says that all has landed up to `end` in that section. */
static void tell_filled(const xpd_group_state_t *group, uint32_t rank, const xpd_landing_t *landing,
                        uint32_t section, uint64_t end)
{
    for (uint32_t vrank = 0; vrank < group->locals; vrank++) {
        const xpd_member_t *member = xpd_member_at(group, vrank);
        xpd_inbox_t *inbox =
            xpd_member_inbox(member, slot_of(group, landing), group->tables.ranks[rank].vrank);
        uint32_t its = XPD_ONCE(inbox->header.details.flags) & XPD_PARCEL_SHARED ? 1 : 1 + vrank;
        uint64_t bytes = its < section ? UINT64_MAX : its == section ? end : 0;
        uint64_t rows = bytes / xpd_larger(XPD_ONCE(inbox->header.remote.stride), 1);
        if (member->gpu) /* Pairs with await_landing() and follow_landings(). */
            xpd_release(&inbox->landing, xpd_promise(xpd_epoch_at(landing->after), rows));
        else /* Pairs with xpd_cpu_find_gaps(). */
            xpd_release(&inbox->filled, bytes);
    }
}

/* Lets the ranks begin with the rows that are here, once the manifest is. */
static void offer_early(xpd_shipping_t *shipping, uint32_t rank, xpd_landing_t *landing)
{
    xpd_group_state_t *group = shipping->group;
    uint32_t before = landing->in_order, slot = slot_of(group, landing);
    while (landing->by_piece[landing->in_order].state == XPD_PIECE_LANDED) /* Not all are. */
        landing->in_order++;
    if (landing->in_order == before)
        return;
    const xpd_landing_piece_t *last = &landing->by_piece[landing->in_order - 1];
    if (!last->section || !open_manifest(shipping, rank, landing))
        return;
    if (group->network.direct)
        flush_gpu_writes(xpd_holder_of(group, rank));
    if (shipping->broken)
        return;
    tell_filled(group, rank, landing, last->section, last->end);
    group->members[rank].arriving[slot] =
        xpd_position(xpd_epoch_at(landing->after), xpd_min(landing->in_order, XPD_STEP_DONE));
    xpd_wake_blocked(group, (xpd_need_t){0});
}

/* Returns false if the chunk was unsound. */
static bool deliver(xpd_channel_t *channel, uint32_t rank, xpd_landing_t *landing)
{
    xpd_shipping_t *shipping = channel->shipping;
    xpd_group_state_t *group = shipping->group;
    uint32_t slot = slot_of(group, landing);
    bool sound = open_manifest(shipping, rank, landing);
    if (sound && group->network.direct && landing->pieces > 1)
        flush_gpu_writes(xpd_holder_of(group, rank));
    if (sound && group->shape.device == XPD_DEVICE_CPU && is_read_early(&group->shape, landing))
        tell_filled(group, rank, landing, XPD_NONE, 0);
    channel->landings--;
    channel->last_was_small = landing->pieces == 1;
    memset(landing->by_piece, 0, landing->pieces * sizeof *landing->by_piece);
    landing->pieces = landing->landed = landing->in_order = 0;
    landing->manifest_bytes = 0;
    landing->opened = false;
    if (sound && !shipping->broken) {
        note_shipment(shipping, rank, slot, landing);
        raise_flags(shipping, rank, slot, landing->reaches, landing->whole);
    }
    return sound;
}

bool xpd_piece_landed(xpd_channel_t *channel, const xpd_link_t *link,
                      const xpd_wire_header_t *header, int64_t left_at)
{
    const xpd_group_state_t *group = channel->shipping->group;
    xpd_landing_t *landing = xpd_landing_of(channel->shipping, header);
    uint32_t slot = slot_of(group, landing);
    if (header->section == 0)
        landing->manifest_bytes += header->bytes;
    note_stamps(landing, link, header, left_at);
    landing->by_piece[header->piece].state = XPD_PIECE_LANDED;
    landing->landed++;
    for (;;) { /* Chunks count in order, though one may have overtaken another. */
        uint64_t after = xpd_next_after(&group->members[header->source], slot);
        landing = landing_after(channel->shipping, header->source, after);
        if (!landing->pieces || landing->after != after)
            return true;
        if (landing->landed < landing->pieces)
            break;
        if (!deliver(channel, header->source, landing))
            return false;
    }
    if (is_read_early(&group->shape, landing))
        offer_early(channel->shipping, header->source, landing);
    return true;
}
