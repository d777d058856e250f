/*
 * Links. Receipts tell a link how much of what it sent has landed. That bounds the bytes in flight,
 * shows that the path is alive, and lets a group know when it may go.
 */
#include "base/wait.h"
#include "server/nics/nics.h"
#include "server/process.h"
#include "server/settings.h"
#include "server/shippers/probe.h"
#include "server/shippers/shipping.h"

#include <stdlib.h>
#include <string.h>

#define FIRST_BACKOFF_NS (20 * XPD_MS)
/* A port that is going down reads as active for a moment, in which using it aborts UCX. */
#define FIRST_RDMA_BACKOFF_NS (500 * XPD_MS)
#define YIELD_NS (100 * XPD_MS)
#define KEEP_PROBE_BUFFERS_NS (2 * XPD_SECOND)

_Static_assert(sizeof(xpd_wire_header_t) <= XPD_MOST_HEADER_BYTES, "transports take no more");

xpd_link_t *xpd_link_to(xpd_rail_t *rail, xpd_peer_t *peer, uint32_t far_rail)
{
    xpd_link_t **link = &rail->links;
    while (*link && ((*link)->peer != peer || (*link)->far_rail != far_rail))
        link = &(*link)->next;
    if (!*link && (*link = calloc(1, sizeof **link))) {
        **link = (xpd_link_t){.rail = rail,
                              .peer = xpd_peer_hold(peer),
                              .far_rail = far_rail,
                              .its_resets = peer->its_resets,
                              .heard_at = rail->now};
        TAILQ_INIT(&(*link)->pulls);
        TAILQ_INIT(&(*link)->pipe.outgoing);
    }
    return *link;
}

xpd_packet_t *xpd_packet_take(xpd_link_t *link, xpd_channel_t *channel)
{
    xpd_rail_t *rail = link->rail;
    xpd_packet_t *packet = rail->spare_packets;
    if (packet)
        rail->spare_packets = packet->next;
    else if (!(packet = malloc(sizeof *packet)))
        return NULL;
    *packet = (xpd_packet_t){.link = link, .channel = channel};
    link->transfers++;
    if (channel)
        channel->transfers++;
    return packet;
}

static void return_packet(xpd_packet_t *packet)
{
    xpd_rail_t *rail = packet->link->rail;
    packet->link->transfers--;
    if (packet->channel)
        packet->channel->transfers--;
    xpd_mail_release(packet->mail);
    packet->next = rail->spare_packets;
    rail->spare_packets = packet;
}

void xpd_link_use(xpd_link_t *link)
{
    if (link->streams++ > 0)
        return;
    /* It was not pinged while it had none, and the clocks have drifted since. */
    link->heard_at = link->rail->now;
    if (link->state == XPD_LINK_PROVEN)
        link->state = XPD_LINK_CONNECTED;
}

int64_t xpd_link_time(xpd_link_t *link, const xpd_wire_header_t *header)
{
    int64_t now = xpd_now_ns();
    int64_t flight = xpd_flight_measure(&link->flights, now, header->sent_at, header->least_lag);
    if (link->flights.round_trip_ns)
        atomic_store_explicit(&link->peer->round_trip_ns, link->flights.round_trip_ns,
                              memory_order_relaxed);
    return now - flight;
}

static void on_sent(xpd_completion_t *transfer, bool ok)
{
    xpd_packet_t *packet = (xpd_packet_t *)transfer;
    xpd_link_t *link = packet->link;
    if (!ok && packet->resets == link->resets && !link->endpoint.fault)
        link->endpoint.fault = "a send failed";
    return_packet(packet);
}

static bool is_open(const xpd_link_t *link)
{
    return link->endpoint.connection && !link->endpoint.fault;
}

bool xpd_link_can_send(const xpd_link_t *link)
{
    return is_open(link) && link->state == XPD_LINK_PROVEN;
}

bool xpd_link_has_room(xpd_link_t *link, xpd_level_t level, uint64_t bytes)
{
    xpd_rail_t *rail = link->rail;
    uint64_t in_flight = link->sent - link->landed;
    xpd_turns_want(&link->turns, level, rail->now);
    xpd_yield_claim(level, rail->now); /* An inline group has no executor to do so. */
    if (in_flight >= (uint64_t)xpd_settings.in_flight_bytes) {
        rail->lowest_first |= xpd_turns_is_owed(&link->turns, level, bytes);
        return false;
    }
    if (xpd_turns_allow(&link->turns, level, bytes, in_flight, rail->now))
        return true;
    if (link->marked <= link->landed) /* Under the cap, none need be on its way. */
        xpd_link_ask_receipt(link, link->sent);
    return false;
}

/* Counts data being sent. Returns whether the next of its level may wait for its receipt. */
static bool take_turn(const xpd_packet_t *packet, uint64_t bytes)
{
    xpd_link_t *link = packet->link;
    xpd_level_t level = packet->channel ? xpd_channel_level(packet->channel)
                        : packet->mail  ? packet->mail->envelope.level
                                        : XPD_PROBE_LEVEL;
    xpd_rail_count(link->rail, level, bytes);
    xpd_turns_charge(&link->turns, level, bytes);
    if (!xpd_turns_is_outranked(&link->turns, level, link->rail->now) ||
        link->sent - link->marked < XPD_PIECE_BYTES / 2)
        return false;
    xpd_turns_time(&link->turns, link->sent, link->sent - link->landed, xpd_now_ns());
    return true;
}

static void complete_header(xpd_packet_t *packet, const xpd_bytes_t *data)
{
    xpd_link_t *link = packet->link;
    xpd_wire_header_t *header = &packet->header;
    uint64_t bytes = sizeof *header + data->bytes;
    header->version = XPD_PROTOCOL_VERSION;
    header->rail = link->rail->index;
    header->daemon = xpd_self.daemon;
    header->connection = link->connection;
    header->bytes = (uint32_t)data->bytes;
    if (header->kind != XPD_WIRE_RECEIPT) {
        link->sent += bytes;
        bool outranked = data->bytes && take_turn(packet, data->bytes);
        if (outranked || header->kind == XPD_WIRE_PING ||
            link->sent - link->marked >= (uint64_t)xpd_settings.in_flight_bytes / 4)
            header->mark = link->marked = link->sent;
    }
    link->rail->counters.bytes_sent += bytes;
    link->peer->bytes_sent += bytes;
    packet->resets = link->resets;
    packet->transfer.done = on_sent;
    header->least_lag = link->flights.least_lag;
    header->sent_at = (uint64_t)xpd_now_ns();
}

void xpd_link_send(xpd_packet_t *packet, const xpd_bytes_t *data, xpd_send_mode_t mode)
{
    complete_header(packet, data);
    xpd_endpoint_send(&packet->link->endpoint, &packet->header, sizeof packet->header, data, mode,
                      &packet->transfer);
}

void xpd_link_put(xpd_packet_t *packet, const xpd_bytes_t *data, const xpd_put_t *put)
{
    xpd_endpoint_t *endpoint = &packet->link->endpoint;
    packet->header.put = put->value;
    complete_header(packet, data);
    endpoint->worker->transport->put(endpoint, &packet->header, sizeof packet->header, data, put,
                                     &packet->transfer);
}

bool xpd_link_send_bare(xpd_link_t *link, const xpd_wire_header_t *header)
{
    xpd_packet_t *packet = is_open(link) ? xpd_packet_take(link, NULL) : NULL;
    if (!packet)
        return false;
    packet->header = *header;
    xpd_link_send(packet, &(xpd_bytes_t){0}, XPD_SEND_EAGER);
    return true;
}

static bool send_bare(xpd_link_t *link, uint16_t kind, uint64_t mark)
{
    return xpd_link_send_bare(link, &(xpd_wire_header_t){.kind = kind, .mark = mark});
}

/* The receipt waits for `after`, if there is such a pull. */
static void owe_receipt(xpd_link_t *link, xpd_packet_t *after, uint64_t mark)
{
    uint64_t *owed = after ? &after->header.mark : &link->owed_receipt;
    if (mark > *owed)
        *owed = mark;
}

void xpd_link_owe_receipt(xpd_link_t *link, uint64_t mark)
{
    owe_receipt(link, TAILQ_LAST(&link->pulls, xpd_pulls), mark);
}

void xpd_link_expect(xpd_packet_t *packet)
{
    packet->is_listed = true;
    TAILQ_INSERT_TAIL(&packet->link->pulls, packet, among_pulls);
}

void xpd_link_pull(xpd_packet_t *packet, xpd_arrival_t *arrival, const xpd_bytes_t *to)
{
    xpd_link_expect(packet);
    xpd_worker_t *worker = packet->link->rail->worker;
    worker->transport->pull(worker, arrival, to, &packet->transfer);
}

void xpd_link_pulled(xpd_packet_t *packet, bool ok)
{
    xpd_link_t *link = packet->link;
    if (packet->is_listed) {
        if (ok)
            owe_receipt(link, TAILQ_PREV(packet, xpd_pulls, among_pulls), packet->header.mark);
        TAILQ_REMOVE(&link->pulls, packet, among_pulls);
    }
    return_packet(packet);
}

void xpd_link_ask_receipt(xpd_link_t *link, uint64_t mark)
{
    if (link->marked < mark)
        send_bare(link, XPD_WIRE_PING, 0);
}

void xpd_link_take_receipt(xpd_link_t *link, uint64_t mark)
{
    if (mark > link->landed && mark <= link->sent) {
        link->landed = mark;
        xpd_turns_take_receipt(&link->turns, mark, link->flights.round_trip_ns, xpd_now_ns());
    }
    if (mark <= link->tried_at_mark || !is_open(link))
        return;
    /* The first round trip includes the connection's handshake, so flights need another. */
    if (link->state == XPD_LINK_CONNECTING)
        link->state = XPD_LINK_CONNECTED;
    else if (link->state == XPD_LINK_TIMING)
        link->state = XPD_LINK_PROVEN;
    if (link->last_fault)
        xpd_log("rail %u reaches peer %s again", link->rail->index, link->peer->card->node);
    link->heard_at = link->rail->now;
    link->backoff_ns = 0;
    link->last_fault = NULL;
}

bool xpd_link_is_silent(const xpd_link_t *link)
{
    /* Two heartbeats more, so that a peer which is silent altogether is reported as that. */
    return link->rail->now - link->heard_at > xpd_settings.grace_ns + 2 * xpd_heartbeat_ns();
}

/* The streams then ship again all that has not been acknowledged. */
static void forget_sent(xpd_link_t *link)
{
    link->resets++;
    link->rail->review_at = 0;
    link->landed = link->marked = link->sent;
    /*
     * A pull from an endpoint that has gone can hang, and must not hold its successor up. A put
     * that hangs must: only when its sender has given the endpoint up is it sure never to land.
     */
    for (xpd_packet_t *pull = TAILQ_FIRST(&link->pulls), *next; pull; pull = next) {
        next = TAILQ_NEXT(pull, among_pulls);
        pull->is_listed = pull->header.put;
        if (!pull->is_listed)
            TAILQ_REMOVE(&link->pulls, pull, among_pulls);
    }
}

static void break_off(xpd_link_t *link, const char *fault)
{
    if (!link->last_fault && link->streams && !link->peer->lost && !link->rail->abandoned)
        xpd_log("rail %u lost its link to peer %s: %s", link->rail->index, link->peer->card->node,
                fault);
    link->last_fault = link->streams ? fault : NULL;
    link->owed_receipt = 0;
    forget_sent(link);
    xpd_endpoint_close(&link->endpoint);
    xpd_peer_reset(link->peer);
    link->state = XPD_LINK_CONNECTING;
    link->backoff_ns = link->backoff_ns   ? 2 * link->backoff_ns
                       : link->rail->rdma ? FIRST_RDMA_BACKOFF_NS
                                          : FIRST_BACKOFF_NS;
    if (link->backoff_ns > xpd_heartbeat_ns())
        link->backoff_ns = xpd_heartbeat_ns();
    link->open_at = link->rail->now + link->backoff_ns;
}

static ProtobufCBinaryData address_of(const xpd_link_t *link)
{
    return link->peer->card->rails[link->far_rail]->address;
}

/*
 * UCX 1.13 can abort if both sides connect at once, or if an endpoint is made before it has cleared
 * the last away. So there is a pause, and one side gives the other time to come first.
 */
static void open_if_due(xpd_link_t *link)
{
    xpd_rail_t *rail = link->rail;
    if (!link->streams && !link->owed_receipt)
        return;
    link->open_at = link->open_at ? link->open_at : rail->now;
    bool yields = rail->worker->transport == &xpd_ucx_transport &&
                  xpd_self.daemon > link->peer->card->daemon && !link->owed_receipt;
    if (rail->now < link->open_at + (yields ? YIELD_NS : 0))
        return;
    if (rail->port && strcmp(xpd_port_state(rail->port), "active") != 0) {
        link->last_fault =
            "the port is not active"; /* UCX aborts if it cannot send its handshake. */
        link->open_at = rail->now + xpd_heartbeat_ns() / 4;
        return;
    }
    xpd_endpoint_open(&link->endpoint, rail->worker, address_of(link).data, address_of(link).len);
    link->connection = ++rail->connections;
    link->tried_at_mark = link->sent;
    link->open_at = link->pinged_at = rail->now;
    send_bare(link, XPD_WIRE_PING, 0);
}

/*
 * After a partition, TCP's back-off could outlast the grace period. A new connection has none.
 * RDMA's handshake is left to its own retries, since a second beside it can abort the peer's
 * UCX 1.13.
 */
static bool is_stuck(const xpd_link_t *link)
{
    if (link->rail->rdma && link->state == XPD_LINK_CONNECTING)
        return false;
    int64_t now = link->rail->now,
            tried = link->heard_at > link->open_at ? link->heard_at : link->open_at;
    return link->streams && now - tried > xpd_settings.grace_ns / 3 &&
           now - link->peer->silent_since < 2 * xpd_heartbeat_ns();
}

static void tend(xpd_link_t *link)
{
    xpd_rail_t *rail = link->rail;
    bool over = link->peer->lost || rail->abandoned;
    bool given_up = over || (link->endpoint.connection && is_stuck(link));
    if (link->endpoint.fault)
        break_off(link, link->endpoint.fault);
    else if (link->endpoint.connection && given_up)
        break_off(link, "no reply");
    /* A pull keeps its group's memory. */
    if (given_up && link->transfers && rail->worker->transport->cut_off)
        rail->worker->transport->cut_off(rail->worker, address_of(link).data, address_of(link).len);
    if (link->probed_at && !link->transfers &&
        (over || rail->now - link->probed_at > KEEP_PROBE_BUFFERS_NS))
        xpd_probe_buffers_free(link);
    if (over)
        return;
    if (link->its_resets != link->peer->its_resets) {
        link->its_resets = link->peer->its_resets;
        forget_sent(link);
    }
    if (!link->endpoint.connection)
        open_if_due(link);
    if (link->owed_receipt && send_bare(link, XPD_WIRE_RECEIPT, link->owed_receipt))
        link->owed_receipt = 0;
    if (link->state == XPD_LINK_CONNECTED) {
        link->state = XPD_LINK_TIMING;
        link->tried_at_mark = link->sent;
        send_bare(link, XPD_WIRE_PING, 0);
    }
    int64_t quiet_since = link->heard_at > link->pinged_at ? link->heard_at : link->pinged_at;
    if (link->streams && rail->now - quiet_since > xpd_heartbeat_ns() &&
        send_bare(link, XPD_WIRE_PING, 0))
        link->pinged_at = rail->now;
}

static void drop(xpd_link_t **place)
{
    xpd_link_t *link = *place;
    *place = link->next;
    xpd_peer_release(link->peer);
    free(link);
}

void xpd_links_tend(xpd_rail_t *rail)
{
    for (xpd_link_t **place = &rail->links, *link; (link = *place);) {
        tend(link);
        if (link->peer->lost && !link->endpoint.connection && !link->streams && !link->transfers &&
            !link->probed_at && !link->pipe.incoming)
            drop(place);
        else
            place = &link->next;
    }
}

void xpd_links_close(xpd_rail_t *rail)
{
    for (xpd_link_t *link = rail->links; link; link = link->next)
        xpd_endpoint_close(&link->endpoint);
    while (rail->worker->transport->progress(rail->worker))
        continue;
    for (xpd_link_t *link = rail->links; link; link = link->next)
        if (!link->transfers)
            xpd_probe_buffers_free(link);
    rail->worker->transport->close(rail->worker); /* First, because it may still call back. */
    while (rail->links)
        drop(&rail->links);
    for (xpd_packet_t *packet; (packet = rail->spare_packets); free(packet))
        rail->spare_packets = packet->next;
}
