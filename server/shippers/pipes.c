/* Pipes: the messages of pools, one after another on a link to each peer. */
#include "base/wait.h"
#include "server/shippers/rail.h"

#include <stdlib.h>
#include <string.h>

/* A request's rows, and its choices. */
#define MOST_BYTES (XPD_MAX_EXCHANGE_BYTES + (uint64_t)XPD_MAX_TOKENS * XPD_MAX_TOP_K * 8)

static xpd_pipe_reader_t *deliver;

void xpd_pipes_listen(xpd_pipe_reader_t *reader)
{
    deliver = reader;
}

static uint32_t rail_of(const Expertd__V1__PeerState *daemon, const xpd_peer_t *peer)
{
    return peer->rdma ? 0 : (uint32_t)xpd_tcp_rail(daemon);
}

static xpd_mail_t *new_mail(xpd_peer_t *peer, const xpd_envelope_t *envelope)
{
    xpd_mail_t *mail = malloc(sizeof *mail);
    if (mail)
        *mail = (xpd_mail_t){.peer = xpd_peer_hold(peer), .envelope = *envelope, .references = 1};
    return mail;
}

void xpd_pipe_send(xpd_peer_t *peer, uint64_t pipe, const xpd_envelope_t *envelope,
                   xpd_payload_t *payload)
{
    xpd_rail_t *rail = &xpd_rails[rail_of(&xpd_self, peer)];
    xpd_mail_t *mail = new_mail(peer, envelope);
    if (!mail) {
        xpd_peer_reset(peer);
        return;
    }
    mail->pipe = pipe;
    mail->payload = xpd_payload_hold(payload);
    xpd_mail_t *next = rail->new_mail;
    do
        mail->link.tqe_next = next;
    while (!atomic_compare_exchange_weak(&rail->new_mail, &next, mail));
    xpd_rail_wake(rail);
}

void xpd_pipe_open(xpd_peer_t *peer)
{
    xpd_pipe_send(peer, 0, &(xpd_envelope_t){0}, NULL);
}

/* Behind those of its level, and behind one that has begun. */
static void queue(xpd_rail_t *rail, xpd_mail_t *mail)
{
    xpd_peer_t *peer = mail->peer;
    xpd_link_t *link = peer->lost ? NULL : xpd_link_to(rail, peer, rail_of(peer->card, peer));
    if (link && !link->pipe.open) {
        link->pipe.open = true;
        xpd_link_use(link);
    }
    if (!link)
        xpd_peer_reset(peer);
    if (!link || !mail->envelope.kind) {
        xpd_mail_release(mail);
        return;
    }
    xpd_mails_t *mails = &link->pipe.outgoing;
    xpd_mail_t *before = TAILQ_LAST(mails, xpd_mails);
    while (before && before != TAILQ_FIRST(mails) && before->envelope.level < mail->envelope.level)
        before = TAILQ_PREV(before, xpd_mails, link);
    if (before)
        TAILQ_INSERT_AFTER(mails, before, mail, link);
    else
        TAILQ_INSERT_HEAD(mails, mail, link);
}

static void take_new_mail(xpd_rail_t *rail)
{
    xpd_mail_t *oldest = NULL, *next;
    for (xpd_mail_t *mail = atomic_exchange(&rail->new_mail, NULL); mail; mail = next) {
        next = mail->link.tqe_next;
        mail->link.tqe_next = oldest;
        oldest = mail;
    }
    for (; oldest; oldest = next) {
        next = oldest->link.tqe_next;
        queue(rail, oldest);
    }
}

static void drop_first(xpd_pipe_t *pipe)
{
    xpd_mail_t *mail = TAILQ_FIRST(&pipe->outgoing);
    TAILQ_REMOVE(&pipe->outgoing, mail, link);
    xpd_mail_release(mail);
}

static void close_pipe(xpd_link_t *link)
{
    while (!TAILQ_EMPTY(&link->pipe.outgoing))
        drop_first(&link->pipe);
    xpd_mail_release(link->pipe.incoming);
    link->pipe.incoming = NULL;
    if (link->pipe.open)
        link->peer->pipe = 0;
    link->streams -= link->pipe.open;
    link->pipe.open = false;
}

static bool send_piece(xpd_link_t *link, xpd_mail_t *mail)
{
    uint64_t total = mail->payload ? mail->payload->bytes : 0;
    xpd_bytes_t data = {.at = total ? (char *)mail->payload->data + mail->offset : NULL,
                        .bytes = xpd_smaller(total - mail->offset, XPD_PIECE_BYTES)};
    if (data.bytes && !xpd_link_has_room(link, mail->envelope.level, data.bytes))
        return false;
    xpd_packet_t *packet = xpd_packet_take(link, NULL);
    if (!packet)
        return false;
    packet->header = (xpd_wire_header_t){
        .kind = XPD_WIRE_POOL, .envelope = mail->envelope, .epoch = total, .offset = mail->offset};
    packet->mail = mail;
    mail->references++;
    mail->offset += data.bytes;
    bool is_last = mail->offset == total;
    xpd_link_send(packet, &data, is_last ? XPD_SEND_AUTO : XPD_SEND_BULK);
    if (is_last)
        drop_first(&link->pipe);
    link->rail->mailed_at = link->rail->now;
    return true;
}

static bool serve(xpd_link_t *link)
{
    xpd_pipe_t *pipe = &link->pipe;
    uint64_t current = xpd_link_can_send(link) ? link->resets + 1 : 0;
    if (link->peer->pipe != current)
        link->peer->pipe = current;
    xpd_mail_t *mail;
    while ((mail = TAILQ_FIRST(&pipe->outgoing)) && mail->pipe && mail->pipe != current)
        drop_first(pipe);
    if (mail && pipe->resets != link->resets)
        mail->offset = 0;
    pipe->resets = link->resets;
    link->rail->pipes_wait |= mail || !current;
    return mail && current && send_piece(link, mail);
}

bool xpd_pipes_serve(xpd_rail_t *rail)
{
    bool sent = false;
    if (rail->new_mail)
        take_new_mail(rail);
    rail->pipes_wait = false;
    for (xpd_link_t *link = rail->links; link; link = link->next) {
        if (link->peer->lost || rail->abandoned)
            close_pipe(link);
        else if (link->pipe.open)
            sent |= serve(link);
    }
    return sent;
}

void xpd_pipes_close(xpd_rail_t *rail)
{
    take_new_mail(rail);
    for (xpd_link_t *link = rail->links; link; link = link->next)
        close_pipe(link);
}

static void note_landed(xpd_mail_t *mail, uint64_t bytes)
{
    mail->missing -= bytes;
    if (!mail->missing && deliver)
        deliver(mail->peer, &mail->envelope, mail->payload);
}

static void on_pulled(xpd_completion_t *transfer, bool ok)
{
    xpd_packet_t *packet = (xpd_packet_t *)transfer;
    if (ok)
        note_landed(packet->mail, packet->header.bytes);
    else
        xpd_peer_reset(packet->link->peer);
    xpd_link_pulled(packet, ok);
}

static bool begin_landing(xpd_link_t *link, const xpd_wire_header_t *header)
{
    xpd_mail_release(link->pipe.incoming);
    xpd_mail_t *mail = link->pipe.incoming = new_mail(link->peer, &header->envelope);
    if (!mail)
        return false;
    mail->missing = header->epoch;
    mail->payload = xpd_payload_new(header->epoch);
    return mail->payload;
}

xpd_drop_t xpd_pipe_land(xpd_link_t *link, const xpd_wire_header_t *header, xpd_arrival_t *arrival)
{
    if (header->epoch > MOST_BYTES || header->offset > header->epoch ||
        header->bytes > header->epoch - header->offset)
        return XPD_DROP_TOO_LONG;
    if (header->envelope.level >= XPD_LEVELS || link->peer->lost)
        return XPD_DROP_MALFORMED;
    if (header->offset == 0 && !begin_landing(link, header))
        return XPD_DROP_TOO_LONG;
    xpd_mail_t *mail = link->pipe.incoming;
    if (!mail || !mail->payload || mail->offset != header->offset ||
        mail->payload->bytes != header->epoch ||
        memcmp(&mail->envelope, &header->envelope, sizeof mail->envelope) != 0)
        return XPD_DROP_MALFORMED;
    xpd_packet_t *packet = arrival->rendezvous ? xpd_packet_take(link, NULL) : NULL;
    if (arrival->rendezvous && !packet)
        return XPD_DROP_TOO_LONG;
    const xpd_bytes_t to = {.at = (char *)mail->payload->data + mail->offset,
                            .bytes = header->bytes};
    mail->offset += to.bytes;
    link->rail->mailed_at = link->rail->now;
    if (packet) {
        packet->header = *header;
        packet->mail = mail;
        mail->references++;
        packet->transfer.done = on_pulled;
        xpd_link_pull(packet, arrival, &to);
    } else {
        if (to.bytes)
            memcpy(to.at, arrival->data, to.bytes);
        note_landed(mail, to.bytes);
    }
    if (mail->offset == header->epoch) {
        link->pipe.incoming = NULL;
        xpd_mail_release(mail);
    }
    return XPD_KEEP;
}
