/* Checks each message, lands its piece, and raises the flags when a chunk is whole. */
#include "base/wait.h"
#include "server/groups/groups.h"
#include "server/shippers/probe.h"
#include "server/shippers/shipping.h"
#include "server/state/progress.h"

#include <string.h>

static xpd_channel_t *find_channel(const xpd_rail_t *rail, uint64_t key)
{
    for (int dozing = 0; dozing < 2; dozing++)
        for (xpd_channel_t *channel = dozing ? rail->dozing : rail->channels; channel;
             channel = channel->next)
            if (channel->shipping->group->key == key)
                return channel;
    return NULL;
}

static bool is_sender(const xpd_peer_t *peer, const xpd_rail_t *rail,
                      const xpd_wire_header_t *header)
{
    const Expertd__V1__PeerState *card = peer->card;
    return card->daemon == header->daemon && !peer->lost && header->rail < card->n_rails &&
           (bool)card->rails[header->rail]->rdma == rail->rdma;
}

typedef struct {
    xpd_rail_t *rail;
    const xpd_wire_header_t *header;
    xpd_link_t *link;
} greeting_t;

static void greet(const xpd_peer_t *peer, void *context)
{
    greeting_t *greeting = context;
    xpd_rail_t *rail = greeting->rail;
    if (!peer->refused && peer->rdma == rail->rdma && is_sender(peer, rail, greeting->header))
        greeting->link = xpd_link_to(rail, (xpd_peer_t *)peer, greeting->header->rail);
}

/* The link back to the sender, if that is a peer. */
static xpd_link_t *find_link(xpd_rail_t *rail, const xpd_wire_header_t *header)
{
    for (const xpd_link_t *link = rail->links; link; link = link->next)
        if (is_sender(link->peer, rail, header))
            return xpd_link_to(rail, link->peer, header->rail);
    /* A probe needs no group. Only the ping that opens a peer's first link takes this lock. */
    greeting_t greeting = {rail, header, NULL};
    if (header->kind == XPD_WIRE_PING)
        xpd_membership_visit(greet, &greeting);
    return greeting.link;
}

static uint32_t slot_of(const xpd_group_state_t *group, const xpd_wire_header_t *header)
{
    return (uint32_t)(header->epoch % group->shape.depth);
}

static xpd_landing_t *landing_after(const xpd_shipping_t *shipping, uint32_t source, uint64_t after)
{
    const xpd_shape_t *shape = &shipping->group->shape;
    uint64_t remote = shipping->group->tables.ranks[source].vrank - shipping->group->locals;
    return &shipping->landings[remote * shape->depth * xpd_open_per_slot(shape) +
                               xpd_open_chunk(shape, after)];
}

static xpd_landing_t *landing_of(const xpd_shipping_t *shipping, const xpd_wire_header_t *header)
{
    return landing_after(shipping, header->source, xpd_position(header->epoch, header->after));
}

/* The position that the next chunk to count in a slot follows. */
static uint64_t next_after(const xpd_member_t *source, uint32_t slot)
{
    uint64_t landed = source->landed[slot];
    return landed && xpd_step_at(landed) != XPD_STEP_DONE
               ? landed
               : xpd_position(xpd_next_landing(source, slot), 0);
}

static xpd_member_t *holder_of(const xpd_group_state_t *group, uint32_t source)
{
    return xpd_member_at(group, group->tables.ranks[source].vrank % group->locals);
}

static void drop(xpd_rail_t *rail, xpd_link_t *link, xpd_drop_t kind)
{
    rail->counters.dropped[kind]++;
    /* It may have been a piece that was damaged on its way, and is still needed. */
    if (link && kind != XPD_DROP_REPEATED && kind != XPD_DROP_UNKNOWN_GROUP)
        xpd_peer_reset(link->peer);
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

/* Returns false if the chunk was unsound. */
static bool deliver(xpd_channel_t *channel, uint32_t rank, uint32_t slot, xpd_landing_t *landing)
{
    xpd_shipping_t *shipping = channel->shipping;
    xpd_group_state_t *group = shipping->group;
    bool whole = false;
    bool sound = landing->manifest_bytes <= xpd_manifest_capacity(shipping->view, group->locals) &&
                 xpd_manifest_read(group, group->tables.ranks[rank].vrank, landing, &whole);
    if (sound && group->network.direct && landing->pieces > 1)
        flush_gpu_writes(holder_of(group, rank));
    channel->landings--;
    channel->last_was_small = landing->pieces == 1;
    memset(landing->begun, 0, landing->pieces);
    landing->pieces = landing->landed = 0;
    landing->manifest_bytes = 0;
    if (sound && !shipping->broken) {
        note_shipment(shipping, rank, slot, landing);
        raise_flags(shipping, rank, slot, landing->reaches, whole);
    }
    return sound;
}

static void note_piece(xpd_channel_t *channel, xpd_link_t *link, const xpd_wire_header_t *header,
                       int64_t left_at)
{
    const xpd_group_state_t *group = channel->shipping->group;
    uint32_t slot = slot_of(group, header);
    xpd_landing_t *landing = landing_of(channel->shipping, header);
    if (header->section == 0)
        landing->manifest_bytes += header->bytes;
    note_stamps(landing, link, header, left_at);
    landing->landed++;
    for (;;) { /* Chunks count in order, though one may have overtaken another. */
        uint64_t after = next_after(&group->members[header->source], slot);
        landing = landing_after(channel->shipping, header->source, after);
        if (!landing->pieces || landing->landed < landing->pieces || landing->after != after)
            return;
        if (!deliver(channel, header->source, slot, landing))
            drop(channel->rail, link, XPD_DROP_MALFORMED);
    }
}

static void on_pulled(xpd_completion_t *transfer, bool ok)
{
    xpd_packet_t *packet = (xpd_packet_t *)transfer;
    if (ok) {
        note_piece(packet->channel, packet->link, &packet->header, packet->left_at);
    } else {
        const xpd_group_state_t *group = packet->channel->shipping->group;
        landing_of(packet->channel->shipping, &packet->header)->begun[packet->header.piece] = false;
        /* Not the link's peer: its successor's copy of the piece has passed for a repeat. */
        xpd_peer_reset(group->nodes[group->tables.ranks[packet->header.source].node].peer);
    }
    xpd_link_pulled(packet, ok);
}

/* Whether a source can have such a chunk in this group. */
static bool steps_agree(const xpd_shape_t *shape, const xpd_wire_header_t *header)
{
    uint32_t after = header->after, next = xpd_relay_step(xpd_next_chunk(after));
    if (header->epoch > xpd_epoch_at(INT64_MAX) || after > xpd_relay_step(XPD_MAX_CALL_TOKENS))
        return false;
    if (!after && header->step == XPD_STEP_DONE)
        return true;
    return xpd_collects_in_order(shape) &&
           (after < xpd_relay_step(0) || xpd_step_action(after) == XPD_RELAYING) &&
           (header->step == next || header->step == XPD_STEP_DONE ||
            (!after && header->step == xpd_publish_step(0)));
}

static xpd_drop_t check_piece(const xpd_channel_t *channel, const xpd_wire_header_t *header,
                              const xpd_arrival_t *arrival)
{
    const xpd_shipping_t *shipping = channel->shipping;
    const xpd_group_state_t *group = shipping->group;
    uint32_t node = group->tables.ranks[header->source].node, slot = slot_of(group, header);
    if (xpd_rail_for(holder_of(group, header->source), &group->nodes[node]) !=
            channel->rail->index ||
        header->section > group->locals || header->piece >= header->pieces ||
        !steps_agree(&group->shape, header))
        return XPD_DROP_MALFORMED;
    uint64_t room = header->section ? shipping->view->parcel_bytes
                                    : xpd_manifest_capacity(shipping->view, group->locals);
    if (header->bytes > XPD_PIECE_BYTES || header->offset > room ||
        header->bytes > room - header->offset || header->pieces > shipping->most_pieces)
        return XPD_DROP_TOO_LONG;

    const xpd_landing_t *landing = landing_of(shipping, header);
    uint64_t after = xpd_position(header->epoch, header->after);
    uint64_t next = next_after(&group->members[header->source], slot);
    if (after < next || (landing->after == after && landing->begun[header->piece]))
        return XPD_DROP_REPEATED;
    /* A ring is filled again only as far as this node has acknowledged. */
    uint64_t told = shipping->acks[node].told[slot];
    uint32_t depth = group->shape.depth, chunk = xpd_next_chunk(header->after);
    if (header->epoch > xpd_epoch_at(next) ||
        told < xpd_step_need(header->epoch, xpd_publish_step(0), depth).position ||
        told < xpd_step_need(header->epoch, xpd_publish_step(chunk), depth).position ||
        (landing->pieces && (landing->pieces != header->pieces || landing->after != after)) ||
        (group->network.direct && header->section && !arrival->rendezvous))
        return XPD_DROP_MALFORMED;
    return XPD_KEEP;
}

static xpd_drop_t land(xpd_channel_t *channel, xpd_link_t *link, const xpd_wire_header_t *header,
                       xpd_arrival_t *arrival, int64_t left_at)
{
    const xpd_group_state_t *group = channel->shipping->group;
    xpd_landing_t *landing = landing_of(channel->shipping, header);
    xpd_bytes_t to = {.at = landing->manifest};
    if (header->section > 0) {
        to = channel->mirrors[holder_of(group, header->source)->view.vrank];
        to.at = xpd_parcel_from(&xpd_member_at(group, header->section - 1)->view,
                                slot_of(group, header), group->tables.ranks[header->source].vrank);
    }
    to.at = (char *)to.at + header->offset;
    to.bytes = header->bytes;
    xpd_packet_t *packet = arrival->rendezvous ? xpd_packet_take(link, channel) : NULL;
    if (arrival->rendezvous && !packet)
        return XPD_DROP_TOO_LONG;
    channel->landings += landing->pieces == 0;
    landing->pieces = header->pieces;
    landing->after = xpd_position(header->epoch, header->after);
    landing->reaches = xpd_position(header->epoch, header->step);
    landing->begun[header->piece] = true;
    xpd_rail_count(channel->rail, xpd_channel_level(channel), to.bytes);
    if (packet) {
        packet->header = *header;
        packet->left_at = left_at;
        packet->transfer.done = on_pulled;
        xpd_link_pull(packet, arrival, &to);
    } else {
        if (to.bytes)
            memcpy(to.at, arrival->data, to.bytes);
        note_piece(channel, link, header, left_at);
    }
    return XPD_KEEP;
}

static xpd_drop_t take_for_group(xpd_link_t *link, const xpd_wire_header_t *header,
                                 xpd_arrival_t *arrival, int64_t left_at)
{
    xpd_channel_t *channel = find_channel(link->rail, header->key);
    if (!channel)
        return XPD_DROP_UNKNOWN_GROUP;
    xpd_channel_stir(channel);
    const xpd_group_state_t *group = channel->shipping->group;
    if (header->source >= group->shape.ranks)
        return XPD_DROP_MALFORMED;
    uint32_t node = group->tables.ranks[header->source].node;
    if (group->nodes[node].peer != link->peer)
        return XPD_DROP_MALFORMED;
    if (channel->shipping->closing) /* Nobody is left to read it. */
        return XPD_KEEP;
    bool is_piece = header->kind == XPD_WIRE_PIECE &&
                    !xpd_lacks(group->members[header->source].masked_from, header->epoch);
    xpd_drop_t verdict = is_piece ? check_piece(channel, header, arrival) : XPD_KEEP;
    if (verdict == XPD_KEEP || verdict == XPD_DROP_REPEATED)
        xpd_acknowledgements_read(channel->shipping, node, header);
    return is_piece && verdict == XPD_KEEP ? land(channel, link, header, arrival, left_at)
                                           : verdict;
}

static xpd_drop_t take(xpd_link_t *link, const xpd_wire_header_t *header, xpd_arrival_t *arrival)
{
    if (arrival->bytes != header->bytes)
        return arrival->bytes < header->bytes ? XPD_DROP_TRUNCATED : XPD_DROP_TOO_LONG;
    if (header->version != XPD_PROTOCOL_VERSION || header->kind < XPD_WIRE_PIECE ||
        header->kind > XPD_WIRE_GPU_PROBE)
        return XPD_DROP_MALFORMED;
    if (!link)
        return XPD_DROP_UNKNOWN_GROUP;
    int64_t left_at = xpd_link_time(link, header);
    if (header->kind == XPD_WIRE_RECEIPT) {
        xpd_link_take_receipt(link, header->mark);
        return XPD_KEEP;
    }
    xpd_drop_t verdict = XPD_KEEP;
    if (header->kind < XPD_WIRE_PING)
        verdict = take_for_group(link, header, arrival, left_at);
    else if (header->kind == XPD_WIRE_PROBE || header->kind == XPD_WIRE_GPU_PROBE)
        verdict = xpd_probe_land(link, header, arrival);
    else if (header->kind == XPD_WIRE_ANSWER)
        xpd_probe_take_answer(link, header);
    if (!arrival->pulled)
        xpd_link_owe_receipt(link, header->mark);
    return verdict;
}

void xpd_rail_receive(void *context, xpd_arrival_t *arrival)
{
    xpd_rail_t *rail = context;
    xpd_wire_header_t header = {0};
    bool complete = arrival->header_bytes >= sizeof header;
    if (arrival->header_bytes)
        memcpy(&header, arrival->header, complete ? sizeof header : arrival->header_bytes);
    xpd_rail_take_channels(rail); /* A group's first parcel can come before the loop has seen it. */
    xpd_link_t *link = find_link(rail, &header);
    rail->counters.bytes_received += arrival->header_bytes + arrival->bytes;
    if (link)
        link->peer->bytes_received += arrival->header_bytes + arrival->bytes;
    xpd_drop_t verdict = complete ? take(link, &header, arrival) : XPD_DROP_TRUNCATED;
    if (verdict != XPD_KEEP)
        drop(rail, link, verdict);
}
