/*
 * A lane: one connection and a thread, which sends or receives the data of large messages in the
 * order that it is given them. One core's copies, or its encryption, cannot fill a fast link.
 */
#ifndef XPD_SERVER_TRANSPORTS_STREAM_LANE_H
#define XPD_SERVER_TRANSPORTS_STREAM_LANE_H

#include "server/transports/stream/socket.h"
#include "server/transports/transport.h"

#include <pthread.h>
#include <stdatomic.h>
#include <sys/queue.h>

/* Bytes to send or to receive, on any connection. */
typedef struct xpd_piece {
    STAILQ_ENTRY(xpd_piece) link;
    struct iovec parts[2];      /* `head`, and then the data. One that is received has no head. */
    xpd_completion_t *transfer; /* Or NULL. */
    bool ok;
    char head[];
} xpd_piece_t;

typedef STAILQ_HEAD(, xpd_piece) xpd_pieces_t;

/* Pieces that are over, whose callbacks the worker's thread has yet to run. */
typedef struct {
    pthread_mutex_t lock;
    xpd_pieces_t pieces;
    int wake_fd;
} xpd_finished_t;

typedef struct {
    xpd_finished_t *finished;
    bool sends, started;
    xpd_socket_t socket; /* The thread's, until it is joined. Its descriptor never changes. */
    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t stirred;
    xpd_pieces_t queue;
    bool stopping;
    atomic_uint backlog; /* Pieces given and not finished. Orders no other memory. */
} xpd_lane_t;

/* Any thread. */
void xpd_piece_finish(xpd_finished_t *finished, xpd_piece_t *piece, bool ok);
void xpd_pieces_fail(xpd_finished_t *finished, xpd_pieces_t *pieces);
/* Runs the callbacks. Returns whether there were any pieces. */
bool xpd_finished_drain(xpd_finished_t *finished);

/* From then on it takes pieces, which wait until it has started. */
void xpd_lane_init(xpd_lane_t *lane, xpd_finished_t *finished, bool sends);
/* Takes the socket, even if it returns false for want of a thread. */
bool xpd_lane_start(xpd_lane_t *lane, xpd_socket_t socket);
void xpd_lane_give(xpd_lane_t *lane, xpd_piece_t *piece);
/* Fails what is left. No piece's memory is touched after this. */
void xpd_lane_stop(xpd_lane_t *lane);

#endif
