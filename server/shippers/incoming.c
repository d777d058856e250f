/* Checks each message, and puts its piece in its place. */
#include "base/wait.h"
#include "server/groups/groups.h"
#include "server/shippers/probe.h"
#include "server/shippers/shipping.h"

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

static void drop(xpd_rail_t *rail, xpd_link_t *link, xpd_drop_t kind)
{
    rail->counters.dropped[kind]++;
    /* It may have been a piece that was damaged on its way, and is still needed. */
    if (link && kind != XPD_DROP_REPEATED && kind != XPD_DROP_UNKNOWN_GROUP)
        xpd_peer_reset(link->peer);
}

static void note_piece(xpd_channel_t *channel, xpd_link_t *link, const xpd_wire_header_t *header,
                       int64_t left_at)
{
    if (!xpd_piece_landed(channel, link, header, left_at))
        drop(channel->rail, link, XPD_DROP_MALFORMED);
}

static void on_pulled(xpd_completion_t *transfer, bool ok)
{
    xpd_packet_t *packet = (xpd_packet_t *)transfer;
    if (ok) {
        note_piece(packet->channel, packet->link, &packet->header, packet->left_at);
    } else {
        const xpd_group_state_t *group = packet->channel->shipping->group;
        xpd_landing_t *landing = xpd_landing_of(packet->channel->shipping, &packet->header);
        landing->by_piece[packet->header.piece].state = XPD_PIECE_AWAITED;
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
    if (xpd_rail_for(xpd_holder_of(group, header->source), &group->nodes[node]) !=
            channel->rail->index ||
        header->section > group->locals || header->piece >= header->pieces ||
        !steps_agree(&group->shape, header))
        return XPD_DROP_MALFORMED;
    uint64_t room = header->section ? shipping->view->parcel_bytes
                                    : xpd_manifest_capacity(shipping->view, group->locals);
    if (header->bytes > XPD_PIECE_BYTES || header->offset > room ||
        header->bytes > room - header->offset || header->pieces > shipping->most_pieces)
        return XPD_DROP_TOO_LONG;

    const xpd_landing_t *landing = xpd_landing_of(shipping, header);
    uint64_t after = xpd_position(header->epoch, header->after);
    uint64_t next = xpd_next_after(&group->members[header->source], slot);
    if (after < next || (landing->after == after && landing->by_piece[header->piece].state))
        return XPD_DROP_REPEATED;
    /* A ring is filled again only as far as this node has acknowledged. */
    uint64_t told = shipping->acks[node].told[slot];
    uint32_t depth = group->shape.depth, chunk = xpd_next_chunk(header->after);
    if (header->epoch > xpd_epoch_at(next) ||
        told < xpd_step_need(header->epoch, xpd_publish_step(0), depth).position ||
        told < xpd_step_need(header->epoch, xpd_publish_step(chunk), depth).position ||
        (landing->pieces && (landing->pieces != header->pieces || landing->after != after)) ||
        (group->network.direct && header->section && !arrival->rendezvous && !header->put))
        return XPD_DROP_MALFORMED;
    return XPD_KEEP;
}

static xpd_drop_t land(xpd_channel_t *channel, xpd_link_t *link, const xpd_wire_header_t *header,
                       xpd_arrival_t *arrival, int64_t left_at)
{
    const xpd_group_state_t *group = channel->shipping->group;
    xpd_landing_t *landing = xpd_landing_of(channel->shipping, header);
    xpd_bytes_t to = {.at = landing->manifest};
    if (header->section > 0) {
        to = channel->mirrors[xpd_holder_of(group, header->source)->view.vrank];
        to.at = xpd_parcel_from(&xpd_member_at(group, header->section - 1)->view,
                                slot_of(group, header), group->tables.ranks[header->source].vrank);
    }
    to.at = (char *)to.at + header->offset;
    to.bytes = header->bytes;
    bool apart = arrival->rendezvous || header->put; /* Its data is not in the message. */
    xpd_packet_t *packet = apart ? xpd_packet_take(link, channel) : NULL;
    if (apart && !packet)
        return XPD_DROP_TOO_LONG;
    channel->landings += landing->pieces == 0;
    landing->pieces = header->pieces;
    landing->after = xpd_position(header->epoch, header->after);
    landing->reaches = xpd_position(header->epoch, header->step);
    landing->by_piece[header->piece] =
        (xpd_landing_piece_t){XPD_PIECE_BEGUN, header->section, header->offset + header->bytes};
    xpd_rail_count(channel->rail, xpd_channel_level(channel), to.bytes);
    if (packet) {
        packet->header = *header;
        packet->left_at = left_at;
        packet->transfer.done = on_pulled;
    }
    if (header->put) {
        xpd_put_await(packet);
    } else if (packet) {
        xpd_link_pull(packet, arrival, &to);
        if (header->section)
            xpd_grant_give(channel, link, header);
    } else {
        if (to.bytes)
            memcpy(to.at, arrival->data, to.bytes);
        note_piece(channel, link, header, left_at);
    }
    return XPD_KEEP;
}

static void on_unread(xpd_completion_t *transfer, bool ok)
{
    xpd_link_pulled((xpd_packet_t *)transfer, ok);
}

/* Nobody is left to read it, but a put needs the mirror until it has landed. */
static xpd_drop_t take_when_closing(xpd_channel_t *channel, xpd_link_t *link,
                                    const xpd_wire_header_t *header)
{
    xpd_packet_t *packet = header->put ? xpd_packet_take(link, channel) : NULL;
    if (packet) {
        packet->header = *header;
        packet->transfer.done = on_unread;
        xpd_put_await(packet);
    }
    return XPD_KEEP;
}

static xpd_drop_t take_for_group(xpd_link_t *link, const xpd_wire_header_t *header,
                                 xpd_arrival_t *arrival, int64_t left_at)
{
    xpd_channel_t *channel = find_channel(link->rail, header->key);
    if (!channel) /* Grants are taken back from nodes that have closed too. */
        return header->kind == XPD_WIRE_GRANT ? XPD_KEEP : XPD_DROP_UNKNOWN_GROUP;
    xpd_channel_stir(channel);
    const xpd_group_state_t *group = channel->shipping->group;
    if (header->source >= group->shape.ranks)
        return XPD_DROP_MALFORMED;
    uint32_t node = group->tables.ranks[header->source].node;
    if (group->nodes[node].peer != link->peer ||
        (header->put && (!channel->flags.registration || !header->section || arrival->rendezvous)))
        return XPD_DROP_MALFORMED;
    if (header->kind == XPD_WIRE_GRANT)
        return xpd_grant_take(channel, link, header, arrival);
    if (channel->shipping->closing)
        return take_when_closing(channel, link, header);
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
    size_t bytes = header->put ? 0 : header->bytes;
    if (arrival->bytes != bytes)
        return arrival->bytes < bytes ? XPD_DROP_TRUNCATED : XPD_DROP_TOO_LONG;
    if (header->version != XPD_PROTOCOL_VERSION || header->kind < XPD_WIRE_PIECE ||
        header->kind > XPD_WIRE_POOL || (header->put && header->kind != XPD_WIRE_PIECE))
        return XPD_DROP_MALFORMED;
    if (!link)
        return XPD_DROP_UNKNOWN_GROUP;
    link->its_connection = (uint32_t)xpd_larger(link->its_connection, header->connection);
    int64_t left_at = xpd_link_time(link, header);
    if (header->kind == XPD_WIRE_RECEIPT) {
        xpd_link_take_receipt(link, header->mark);
        return XPD_KEEP;
    }
    xpd_drop_t verdict = XPD_KEEP;
    if (header->kind < XPD_WIRE_PING || header->kind == XPD_WIRE_GRANT)
        verdict = take_for_group(link, header, arrival, left_at);
    else if (header->kind == XPD_WIRE_PROBE || header->kind == XPD_WIRE_GPU_PROBE)
        verdict = xpd_probe_land(link, header, arrival);
    else if (header->kind == XPD_WIRE_POOL)
        verdict = xpd_pipe_land(link, header, arrival);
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
    uint64_t bytes = arrival->header_bytes + (header.put ? header.bytes : arrival->bytes);
    rail->counters.bytes_received += bytes;
    if (link)
        link->peer->bytes_received += bytes;
    xpd_drop_t verdict = complete ? take(link, &header, arrival) : XPD_DROP_TRUNCATED;
    if (verdict != XPD_KEEP)
        drop(rail, link, verdict);
}
