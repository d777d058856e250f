/* The sending end. */
#include "server/transports/stream/ends.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>

/* Less is a decode's, which must not queue behind a prefill. */
#define LEAST_QUEUED_BYTES (64U << 10)
/* A write costs the worker more than all else for a piece, so frames without data share one. */
#define MOST_HELD 4

typedef struct xpd_outlet {
    xpd_watched_t watched;
    xpd_stream_worker_t *worker;
    xpd_endpoint_t *endpoint;
    xpd_socket_t socket;
    uint32_t events;    /* As epoll has them. */
    xpd_pieces_t queue; /* What the socket has not taken yet. */
    uint64_t frames;
    uint32_t held, held_bytes; /* Frames in `heads`, which follow the queue. */
    char heads[MOST_HELD * XPD_MOST_HEAD_BYTES];
    uint32_t lane_count, last_lane;
    xpd_lane_t lanes[];
} outlet_t;

static void note_fault(xpd_endpoint_t *endpoint, const char *fault)
{
    if (!endpoint->fault)
        endpoint->fault = fault;
}

/* NULL for want of memory. */
static xpd_piece_t *make_piece(size_t head_bytes)
{
    xpd_piece_t *piece = malloc(sizeof *piece + head_bytes);
    if (piece)
        *piece = (xpd_piece_t){.parts = {{piece->head, head_bytes}}};
    return piece;
}

static void watch(outlet_t *outlet)
{
    bool blocked = !STAILQ_EMPTY(&outlet->queue) && outlet->socket.wants_room;
    struct epoll_event event = {EPOLLIN | (blocked ? EPOLLOUT : 0), {.ptr = outlet}};
    if (event.events != outlet->events &&
        epoll_ctl(outlet->worker->epoll, outlet->events ? EPOLL_CTL_MOD : EPOLL_CTL_ADD,
                  outlet->socket.fd, &event) != 0)
        note_fault(outlet->endpoint, strerror(errno));
    outlet->events = event.events;
}

static void flush(outlet_t *outlet)
{
    for (xpd_piece_t *piece; (piece = STAILQ_FIRST(&outlet->queue)) &&
                             xpd_socket_write(&outlet->socket, piece->parts);) {
        xpd_completion_t *transfer = piece->transfer;
        STAILQ_REMOVE_HEAD(&outlet->queue, link);
        free(piece);
        if (transfer)
            transfer->done(transfer, true);
    }
    note_fault(outlet->endpoint, outlet->socket.fault);
    watch(outlet);
}

static void serve(xpd_watched_t *watched, uint32_t events)
{
    outlet_t *outlet = (outlet_t *)watched;
    /* The other end never sends, so this learns why it has closed. */
    if ((events & ~(uint32_t)EPOLLOUT) && !outlet->socket.shaking &&
        xpd_socket_read(&outlet->socket, &(char){0}, 1))
        outlet->socket.fault = "its port does not speak this transport";
    flush(outlet);
}

static const char *dial(outlet_t *outlet, const xpd_stream_address_t *to, uint32_t lane)
{
    const xpd_stream_worker_t *worker = outlet->worker;
    const xpd_hello_t hello = {XPD_HELLO_MAGIC,   worker->address.id, to->id, worker->serial, lane,
                               outlet->lane_count};
    xpd_piece_t *piece = make_piece(sizeof hello);
    if (!piece)
        return strerror(ENOMEM);
    memcpy(piece->head, &hello, sizeof hello);
    xpd_socket_t socket = xpd_socket_connect(&worker->address.host, to);
    if (!lane) {
        outlet->socket = socket;
        STAILQ_INSERT_TAIL(&outlet->queue, piece, link);
        flush(outlet);
        return NULL;
    }
    xpd_lane_give(&outlet->lanes[lane - 1], piece);
    return xpd_lane_start(&outlet->lanes[lane - 1], socket) ? socket.fault
                                                            : "cannot start a thread";
}

void xpd_outlet_connect(xpd_endpoint_t *endpoint, const void *address, size_t bytes)
{
    xpd_stream_worker_t *worker = (xpd_stream_worker_t *)endpoint->worker;
    xpd_stream_address_t to;
    if (bytes != sizeof to) {
        endpoint->fault = "its address is not one of this transport";
        return;
    }
    memcpy(&to, address, sizeof to);
    outlet_t *outlet = malloc(sizeof *outlet + worker->base.lanes * sizeof *outlet->lanes);
    if (!outlet) {
        endpoint->fault = strerror(ENOMEM);
        return;
    }
    *outlet =
        (outlet_t){{serve}, worker, endpoint, XPD_NO_SOCKET, .lane_count = worker->base.lanes};
    STAILQ_INIT(&outlet->queue);
    for (uint32_t i = 0; i < outlet->lane_count; i++)
        xpd_lane_init(&outlet->lanes[i], &worker->finished, true);
    endpoint->connection = outlet;
    worker->serial++;
    for (uint32_t lane = 0; lane <= outlet->lane_count && !endpoint->fault; lane++)
        note_fault(endpoint, dial(outlet, &to, lane));
}

void xpd_outlet_disconnect(xpd_endpoint_t *endpoint)
{
    outlet_t *outlet = endpoint->connection;
    if (outlet->worker->holder == outlet)
        xpd_outlets_release(outlet->worker);
    xpd_socket_close(&outlet->socket);
    xpd_pieces_fail(&outlet->worker->finished, &outlet->queue);
    for (uint32_t i = 0; i < outlet->lane_count; i++)
        xpd_lane_stop(&outlet->lanes[i]);
    free(outlet);
}

/* The least busy, and of those the next in turn. Gives its number, or 0 for none. */
static uint16_t choose_lane(outlet_t *outlet, size_t bytes)
{
    uint32_t count = outlet->lane_count, best = outlet->last_lane % count;
    for (uint32_t step = 1; step < count; step++) {
        uint32_t other = (outlet->last_lane + step) % count;
        if (outlet->lanes[other].backlog < outlet->lanes[best].backlog)
            best = other;
    }
    if (outlet->lanes[best].backlog && bytes < LEAST_QUEUED_BYTES)
        return 0;
    outlet->last_lane = best + 1;
    return (uint16_t)outlet->last_lane;
}

/* Queues the held frames. `data` is the last one's, and `transfer` may be NULL. */
static void release(outlet_t *outlet, struct iovec data, xpd_completion_t *transfer)
{
    xpd_piece_t *piece = make_piece(outlet->held_bytes);
    if (piece)
        memcpy(piece->head, outlet->heads, outlet->held_bytes);
    outlet->held = outlet->held_bytes = 0;
    outlet->worker->holder = NULL;
    if (!piece) {
        note_fault(outlet->endpoint, strerror(ENOMEM));
        if (transfer)
            transfer->done(transfer, false);
        return;
    }
    piece->parts[1] = data;
    piece->transfer = transfer;
    bool waiting = !STAILQ_EMPTY(&outlet->queue);
    STAILQ_INSERT_TAIL(&outlet->queue, piece, link);
    if (!waiting)
        flush(outlet);
}

void xpd_outlets_release(xpd_stream_worker_t *worker)
{
    if (worker->holder)
        release(worker->holder, (struct iovec){0}, NULL);
}

static void hold(outlet_t *outlet, const void *header, size_t header_bytes, size_t bytes,
                 uint16_t lane)
{
    xpd_stream_worker_t *worker = outlet->worker;
    if (worker->holder != outlet)
        xpd_outlets_release(worker);
    const xpd_frame_t frame = {outlet->frames++, (uint32_t)bytes, (uint16_t)header_bytes, lane};
    memcpy(mempcpy(outlet->heads + outlet->held_bytes, &frame, sizeof frame), header, header_bytes);
    outlet->held_bytes += sizeof frame + header_bytes;
    outlet->held++;
    worker->holder = outlet;
}

void xpd_outlet_send(xpd_endpoint_t *endpoint, const void *header, size_t header_bytes,
                     const xpd_bytes_t *data, xpd_send_mode_t mode, xpd_completion_t *transfer)
{
    outlet_t *outlet = endpoint->connection;
    const struct iovec bytes = {data->at, data->bytes};
    bool aside = mode == XPD_SEND_BULK && outlet->lane_count && data->bytes >= XPD_LEAST_LANE_BYTES;
    uint16_t lane = aside ? choose_lane(outlet, data->bytes) : 0;
    xpd_piece_t *body = lane ? make_piece(0) : NULL;
    hold(outlet, header, header_bytes, data->bytes, body ? lane : 0);
    if (body) {
        body->parts[1] = bytes;
        body->transfer = transfer;
        xpd_lane_give(&outlet->lanes[lane - 1], body);
        outlet->worker->bulk_flows = true;
        if (outlet->held == MOST_HELD)
            xpd_outlets_release(outlet->worker);
    } else if (!data->bytes && outlet->worker->draining && outlet->held < MOST_HELD) {
        transfer->done(transfer, true);
    } else {
        release(outlet, bytes, transfer);
    }
}
