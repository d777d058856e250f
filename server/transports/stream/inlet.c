/* The receiving end. It checks each frame, and the receiver alone says where data may go. */
#include "base/wait.h"
#include "server/process.h"
#include "server/transports/stream/ends.h"

#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>

#define BUFFER_BYTES (48U << 10) /* A small parcel comes in one read. */
#define MOST_BACKLOG 65536       /* More than any --in-flight lets a sender queue. */
#define MOST_INLETS 2048
#define ORPHAN_NS (60 * XPD_SECOND)

typedef struct xpd_inlet {
    xpd_watched_t watched;
    struct xpd_inlet *next;
    xpd_stream_worker_t *worker;
    xpd_hello_t hello;
    int64_t came_at;
    xpd_socket_t socket; /* With a fault, the inlet lasts until its lanes have finished. */
    bool broken;         /* Or not even that. */
    uint64_t frames;
    xpd_piece_t *piece; /* The data that the main connection is in the middle of. */
    bool after_large;   /* So the next data may be too, and is better not read into the buffer. */
    size_t filled;
    xpd_lane_t lanes[XPD_MAX_LANES];
    char buffer[BUFFER_BYTES];
} inlet_t;

static const char *check_frame(const inlet_t *inlet, const xpd_frame_t *frame)
{
    if (frame->number != inlet->frames)
        return "a frame is out of order";
    if (frame->header_bytes > XPD_MOST_HEADER_BYTES || frame->bytes > XPD_FRAME_DATA_BYTES)
        return "a frame is too long";
    if (frame->lane > inlet->hello.lanes)
        return "a frame names no lane of its endpoint";
    if (frame->lane && inlet->lanes[frame->lane - 1].backlog >= MOST_BACKLOG)
        return "too many frames wait for their data";
    return NULL;
}

static void break_off(inlet_t *inlet, const char *fault)
{
    xpd_log("dropped a peer's TCP connection: %s", fault);
    inlet->broken = true;
}

/* `have` bytes follow the header in the buffer. Returns how many of them were the frame's. */
static size_t deliver(inlet_t *inlet, const xpd_frame_t *frame, char *header, size_t have)
{
    const xpd_worker_t *worker = &inlet->worker->base;
    char *data = header + frame->header_bytes;
    xpd_arrival_t arrival = {header, frame->header_bytes, data, frame->bytes,
                             .rendezvous = frame->lane || have < frame->bytes};
    if (!arrival.rendezvous) {
        worker->receiver(worker->context, &arrival);
        return frame->bytes;
    }
    xpd_piece_t *piece = arrival.data = calloc(1, sizeof *piece);
    if (!piece) {
        break_off(inlet, "there is no memory for a frame");
        return 0;
    }
    worker->receiver(worker->context, &arrival);
    struct iovec *rest = &piece->parts[1];
    rest->iov_len = frame->bytes;
    if (frame->lane) {
        xpd_lane_give(&inlet->lanes[frame->lane - 1], piece);
        return 0;
    }
    if (rest->iov_base)
        rest->iov_base = mempcpy(rest->iov_base, data, have);
    rest->iov_len -= have;
    inlet->piece = piece;
    return have;
}

/* Leaves less than one head in the buffer. */
static void take_frames(inlet_t *inlet)
{
    char *at = inlet->buffer, *end = at + inlet->filled;
    for (xpd_frame_t frame; !inlet->broken && (size_t)(end - at) >= sizeof frame;) {
        memcpy(&frame, at, sizeof frame);
        const char *fault = check_frame(inlet, &frame);
        if (fault)
            break_off(inlet, fault);
        if (fault || (size_t)(end - at) < sizeof frame + frame.header_bytes)
            break;
        char *header = at + sizeof frame;
        inlet->frames++;
        inlet->after_large = !frame.lane && frame.bytes > BUFFER_BYTES;
        at = header + frame.header_bytes;
        at += deliver(inlet, &frame, header, (size_t)(end - at));
    }
    inlet->filled = (size_t)(end - at);
    memmove(inlet->buffer, at, inlet->filled);
}

/* At most one large message, so that the rail sends in between. Returns whether more may wait. */
static bool receive(inlet_t *inlet)
{
    if (!inlet->piece) {
        size_t room = (inlet->after_large ? XPD_MOST_HEAD_BYTES : BUFFER_BYTES) - inlet->filled;
        size_t came = xpd_socket_read(&inlet->socket, inlet->buffer + inlet->filled, room);
        if (!came)
            return false;
        inlet->filled += came;
        take_frames(inlet);
    }
    xpd_piece_t *piece = inlet->piece;
    if (!piece)
        return true;
    if (!xpd_socket_fill(&inlet->socket, &piece->parts[1]))
        return false;
    inlet->piece = NULL;
    if (piece->transfer)
        piece->transfer->done(piece->transfer, true);
    free(piece);
    return true;
}

static void serve(xpd_watched_t *watched, uint32_t events)
{
    (void)events;
    inlet_t *inlet = (inlet_t *)watched;
    bool more = !inlet->broken && receive(inlet) && xpd_socket_has_more(&inlet->socket);
    if (inlet->socket.fault)
        xpd_socket_close(&inlet->socket);
    inlet->worker->has_more |= more;
    inlet->worker->unsettled |= more || inlet->broken || inlet->socket.fault;
}

static void close_inlet(inlet_t **place)
{
    inlet_t *inlet = *place;
    *place = inlet->next;
    xpd_socket_close(&inlet->socket);
    if (inlet->piece)
        xpd_piece_finish(&inlet->worker->finished, inlet->piece, false);
    for (uint32_t i = 0; i < inlet->hello.lanes; i++)
        xpd_lane_stop(&inlet->lanes[i]);
    free(inlet);
}

static bool has_ended(const inlet_t *inlet)
{
    bool ended = inlet->socket.fault;
    for (uint32_t i = 0; ended && i < inlet->hello.lanes; i++)
        ended = !inlet->lanes[i].backlog;
    return ended || inlet->broken;
}

void xpd_inlets_settle(xpd_stream_worker_t *worker)
{
    worker->unsettled = worker->has_more = false;
    for (inlet_t **place = &worker->inlets, *inlet; (inlet = *place);) {
        if (inlet->socket.fault || xpd_socket_has_more(&inlet->socket))
            serve(&inlet->watched, EPOLLIN);
        if (has_ended(inlet))
            close_inlet(place);
        else
            place = &inlet->next;
    }
}

void xpd_inlets_close(xpd_stream_worker_t *worker, uint64_t from)
{
    for (inlet_t **place = &worker->inlets, *inlet; (inlet = *place);) {
        if (!from || inlet->hello.from == from)
            close_inlet(place);
        else
            place = &inlet->next;
    }
}

/*
 * The sender's earlier inlet goes: after a partition it may wait for ever in the middle of a piece
 * that is about to come again. NULL if the hello is itself the earlier, or there is no room.
 */
static inlet_t *inlet_for(xpd_stream_worker_t *worker, const xpd_hello_t *hello)
{
    int64_t now = xpd_now_ns();
    uint32_t count = 0;
    for (inlet_t **place = &worker->inlets, *inlet; (inlet = *place);) {
        bool same = inlet->hello.from == hello->from;
        if (same && inlet->hello.serial >= hello->serial)
            return inlet->hello.serial == hello->serial && inlet->hello.lanes == hello->lanes
                       ? inlet
                       : NULL;
        if (same || (inlet->socket.fd < 0 && now - inlet->came_at > ORPHAN_NS && !inlet->frames)) {
            close_inlet(place);
        } else {
            place = &inlet->next;
            count++;
        }
    }
    inlet_t *inlet = count < MOST_INLETS ? malloc(sizeof *inlet) : NULL;
    if (!inlet)
        return NULL;
    *inlet = (inlet_t){{serve}, worker->inlets, worker, *hello, now, .socket = XPD_NO_SOCKET};
    for (uint32_t i = 0; i < hello->lanes; i++)
        xpd_lane_init(&inlet->lanes[i], &worker->finished, false);
    return worker->inlets = inlet;
}

void xpd_inlets_admit(xpd_stream_worker_t *worker, xpd_socket_t socket, const xpd_hello_t *hello)
{
    inlet_t *inlet = inlet_for(worker, hello);
    xpd_lane_t *lane = inlet && hello->lane ? &inlet->lanes[hello->lane - 1] : NULL;
    if (!inlet || inlet->broken ||
        (lane ? lane->started : inlet->socket.fd >= 0 || inlet->socket.fault)) {
        xpd_socket_close(&socket);
        return;
    }
    if (!lane)
        inlet->socket = socket;
    worker->unsettled = true; /* Frames may have come in the hello's TLS record. */
    if (lane ? !xpd_lane_start(lane, socket)
             : epoll_ctl(worker->epoll, EPOLL_CTL_ADD, socket.fd,
                         &(struct epoll_event){EPOLLIN, {.ptr = inlet}}) != 0)
        break_off(inlet, "the daemon is out of threads or memory");
}
