/*
 * Leave to put. A source's first rows are pulled, and the answer is a grant, which lasts until its
 * link is reset. A put to memory that has gone would break the link for every group, so a group
 * takes its grants back before it closes.
 */
#include "base/wait.h"
#include "server/shippers/shipping.h"

#include <string.h>

/* More than can be on their way, so that no earlier grant's flag passes for a later one's. */
#define PUTS_APART (1U << 24)

bool xpd_channel_takes_puts(const xpd_channel_t *channel)
{
    /* A masked source's rows must not land, and nothing could stop its puts. */
    return channel->rail->worker->puts && !xpd_masks(&channel->shipping->group->shape);
}

static uint32_t remote_of(const xpd_group_state_t *group, uint32_t rank)
{
    return group->tables.ranks[rank].vrank - group->locals;
}

static bool send_grant(xpd_channel_t *channel, uint32_t rank, size_t bytes)
{
    const xpd_group_state_t *group = channel->shipping->group;
    xpd_granted_t *granted = &channel->shipping->granted[remote_of(group, rank)];
    xpd_packet_t *packet =
        xpd_link_can_send(granted->link) ? xpd_packet_take(granted->link, channel) : NULL;
    if (!packet)
        return false;
    packet->header = (xpd_wire_header_t){.kind = XPD_WIRE_GRANT,
                                         .key = group->key,
                                         .source = xpd_holder_of(group, rank)->rank,
                                         .epoch = granted->base,
                                         .section = rank};
    xpd_link_send(packet, &(xpd_bytes_t){.at = &granted->grant, .bytes = bytes}, XPD_SEND_EAGER);
    return true;
}

static bool make_grant(const xpd_channel_t *channel, uint32_t rank, xpd_wire_grant_t *grant)
{
    const xpd_group_state_t *group = channel->shipping->group;
    const xpd_view_t *view = &xpd_holder_of(group, rank)->view;
    xpd_worker_t *worker = channel->rail->worker;
    xpd_bytes_t mirror = channel->mirrors[view->vrank], flag = channel->flags;
    mirror.at = xpd_shared_parcel(view, 0, group->tables.ranks[rank].vrank);
    flag.at = &channel->shipping->flags[remote_of(group, rank)];
    grant->slot_bytes = view->slot_bytes;
    return worker->transport->offer(worker, &mirror, &grant->mirror) &&
           worker->transport->offer(worker, &flag, &grant->flag);
}

static void let_go(xpd_granted_t *granted)
{
    if (granted->link)
        granted->link->streams--;
    granted->link = NULL;
}

void xpd_grant_give(xpd_channel_t *channel, xpd_link_t *link, const xpd_wire_header_t *piece)
{
    uint64_t after = xpd_position(piece->epoch, piece->after);
    uint32_t rank = piece->source, remote = remote_of(channel->shipping->group, rank);
    xpd_granted_t *granted = &channel->shipping->granted[remote];
    if (!xpd_channel_takes_puts(channel) || granted->answered == after ||
        (!granted->base && !make_grant(channel, rank, &granted->grant)))
        return;
    xpd_link_use(link);
    let_go(granted);
    granted->link = link;
    granted->answered = after;
    granted->base =
        xpd_larger(granted->base, XPD_ONCE(channel->shipping->flags[remote])) + PUTS_APART;
    send_grant(channel, rank, sizeof granted->grant);
}

xpd_drop_t xpd_grant_take(xpd_channel_t *channel, const xpd_link_t *link,
                          const xpd_wire_header_t *header, const xpd_arrival_t *arrival)
{
    if (!link->rail->rdma || arrival->rendezvous ||
        (header->bytes && header->bytes != sizeof(xpd_wire_grant_t)))
        return XPD_DROP_MALFORMED;
    for (xpd_stream_t *stream = channel->streams; stream < channel->streams + channel->stream_count;
         stream++) {
        if (stream->link != link || stream->source->rank != header->section)
            continue;
        if (!header->bytes) {
            stream->put = 0;
        } else if (!stream->put && link->rail->worker->puts) {
            memcpy(&stream->grant, arrival->data, sizeof stream->grant);
            stream->put = header->epoch;
        }
    }
    return XPD_KEEP;
}

static bool is_cut_off(const xpd_link_t *link)
{
    return link->peer->lost || link->rail->abandoned || xpd_link_is_silent(link);
}

/* The receipt comes behind the headers of all its puts, which then count as transfers. */
static bool is_revoked(xpd_channel_t *channel, uint32_t rank, xpd_granted_t *granted)
{
    xpd_link_t *link = granted->link;
    if (is_cut_off(link))
        return true;
    if (!granted->revoked && send_grant(channel, rank, 0))
        granted->revoked = link->sent;
    xpd_link_ask_receipt(link, granted->revoked);
    return granted->revoked && link->landed >= granted->revoked;
}

bool xpd_grants_revoke(xpd_channel_t *channel)
{
    const xpd_group_state_t *group = channel->shipping->group;
    bool done = true;
    for (uint32_t vrank = group->locals; vrank < group->shape.ranks; vrank++) {
        uint32_t rank = group->tables.rank_at[vrank];
        xpd_granted_t *granted = &channel->shipping->granted[vrank - group->locals];
        if (xpd_holder_of(group, rank)->rail != channel->rail->index || !granted->link)
            continue;
        if (is_revoked(channel, rank, granted))
            let_go(granted);
        else
            done = false;
    }
    return done;
}

/* Returns whether its wait is over. While its endpoint lasts, a put may still land. */
static bool look(xpd_packet_t *packet)
{
    const xpd_link_t *link = packet->link;
    const xpd_shipping_t *shipping = packet->channel->shipping;
    /* Pairs with the sender's fence, after the data. */
    uint64_t flag =
        xpd_acquire(&shipping->flags[remote_of(shipping->group, packet->header.source)]);
    bool dead = packet->header.connection != link->its_connection || is_cut_off(link);
    if (!dead && flag < packet->header.put)
        return false;
    packet->transfer.done(&packet->transfer, !dead);
    return true;
}

void xpd_put_await(xpd_packet_t *packet)
{
    xpd_link_expect(packet);
    if (look(packet))
        return;
    packet->next = packet->channel->awaited;
    packet->channel->awaited = packet;
}

bool xpd_puts_look(xpd_channel_t *channel)
{
    for (xpd_packet_t **place = &channel->awaited, *packet; (packet = *place);) {
        xpd_packet_t *next = packet->next;
        if (look(packet))
            *place = next;
        else
            place = &packet->next;
    }
    return channel->awaited;
}
