#include "server/transports/stream/ends.h"

#include "base/wait.h"
#include "server/process.h"
#include "server/settings.h"

#include <sched.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

/* Waking a lane takes as long as moving a piece, and a layer's next call comes within this. */
#define WATCH_NS XPD_MS

static atomic_uint watching; /* Orders no other memory. */

void xpd_piece_finish(xpd_finished_t *finished, xpd_piece_t *piece, bool ok)
{
    piece->ok = ok;
    pthread_mutex_lock(&finished->lock);
    bool first = STAILQ_EMPTY(&finished->pieces);
    STAILQ_INSERT_TAIL(&finished->pieces, piece, link);
    pthread_mutex_unlock(&finished->lock);
    if (first)
        eventfd_write(finished->wake_fd, 1);
}

void xpd_pieces_fail(xpd_finished_t *finished, xpd_pieces_t *pieces)
{
    for (xpd_piece_t *piece; (piece = STAILQ_FIRST(pieces));) {
        STAILQ_REMOVE_HEAD(pieces, link);
        xpd_piece_finish(finished, piece, false);
    }
}

bool xpd_finished_drain(xpd_finished_t *finished)
{
    pthread_mutex_lock(&finished->lock);
    xpd_piece_t *first = STAILQ_FIRST(&finished->pieces);
    STAILQ_INIT(&finished->pieces);
    pthread_mutex_unlock(&finished->lock);
    bool any = first;
    for (xpd_piece_t *piece = first, *next; piece; piece = next) {
        next = STAILQ_NEXT(piece, link);
        if (piece->transfer)
            piece->transfer->done(piece->transfer, piece->ok);
        free(piece);
    }
    return any;
}

/* Spins for a while, if it may. Returns whether it has seen the lane ready. */
static bool watch(xpd_lane_t *lane, bool (*is_ready)(const xpd_lane_t *lane))
{
    int64_t until = ++watching <= lane->watchers ? xpd_now_ns() + WATCH_NS : 0;
    bool ready = false;
    while (xpd_now_ns() < until && !(ready = is_ready(lane)))
        sched_yield();
    watching--;
    return ready;
}

static bool has_piece(const xpd_lane_t *lane)
{
    return lane->backlog;
}

static bool can_move(const xpd_lane_t *lane)
{
    return xpd_socket_await(&lane->socket, 0);
}

static xpd_piece_t *next_piece(xpd_lane_t *lane)
{
    watch(lane, has_piece);
    XPD_HOLD(&lane->lock);
    while (STAILQ_EMPTY(&lane->queue) && !lane->stopping)
        pthread_cond_wait(&lane->stirred, &lane->lock);
    xpd_piece_t *piece = lane->stopping ? NULL : STAILQ_FIRST(&lane->queue);
    if (piece)
        STAILQ_REMOVE_HEAD(&lane->queue, link);
    return piece;
}

static bool move(xpd_lane_t *lane, xpd_piece_t *piece)
{
    xpd_socket_t *socket = &lane->socket;
    while (lane->sends ? !xpd_socket_write(socket, piece->parts)
                       : !xpd_socket_fill(socket, &piece->parts[1])) {
        if (socket->fault) {
            shutdown(socket->fd, SHUT_RDWR); /* So that the other end fails too. */
            return false;
        }
        if (!watch(lane, can_move))
            xpd_socket_await(socket, -1);
    }
    return true;
}

static void *run(void *argument)
{
    xpd_lane_t *lane = argument;
    for (xpd_piece_t *piece; (piece = next_piece(lane));) {
        bool ok = move(lane, piece);
        lane->backlog--;
        xpd_piece_finish(lane->finished, piece, ok);
    }
    return NULL;
}

void xpd_lane_init(xpd_lane_t *lane, xpd_finished_t *finished, bool sends)
{
    *lane = (xpd_lane_t){.finished = finished, .sends = sends, .socket = XPD_NO_SOCKET};
    pthread_mutex_init(&lane->lock, NULL);
    pthread_cond_init(&lane->stirred, NULL);
    STAILQ_INIT(&lane->queue);
}

bool xpd_lane_start(xpd_lane_t *lane, xpd_socket_t socket)
{
    lane->socket = socket;
    lane->watchers = xpd_min(2 * xpd_settings.tcp_streams, xpd_core_count() / 2);
    lane->started =
        xpd_thread_start(&lane->thread, lane->sends ? "lane-out" : "lane-in", run, lane) == XPD_OK;
    return lane->started;
}

void xpd_lane_give(xpd_lane_t *lane, xpd_piece_t *piece)
{
    lane->backlog++;
    pthread_mutex_lock(&lane->lock);
    STAILQ_INSERT_TAIL(&lane->queue, piece, link);
    pthread_mutex_unlock(&lane->lock);
    pthread_cond_signal(&lane->stirred);
}

void xpd_lane_stop(xpd_lane_t *lane)
{
    pthread_mutex_lock(&lane->lock);
    lane->stopping = true;
    pthread_mutex_unlock(&lane->lock);
    pthread_cond_signal(&lane->stirred);
    if (lane->started) {
        shutdown(lane->socket.fd, SHUT_RDWR);
        pthread_join(lane->thread, NULL);
    }
    xpd_socket_close(&lane->socket);
    xpd_pieces_fail(lane->finished, &lane->queue);
    pthread_cond_destroy(&lane->stirred);
    pthread_mutex_destroy(&lane->lock);
}
