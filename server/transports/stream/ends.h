/* What the stream transport's files share. */
#ifndef XPD_SERVER_TRANSPORTS_STREAM_ENDS_H
#define XPD_SERVER_TRANSPORTS_STREAM_ENDS_H

#include "server/transports/stream/stream.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <sys/queue.h>

/*
 * lane.c: one connection and a thread, which sends or receives the data of large messages in the
 * order that it is given them. One core's copies, or its encryption, cannot fill a fast link.
 */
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
    uint32_t watchers;   /* The most lanes that spin at once: one peer's, on half of the cores. */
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

/* A frame before its data. */
#define XPD_MOST_HEAD_BYTES (sizeof(xpd_frame_t) + XPD_MOST_HEADER_BYTES)

/* The worker's thread serves main connections itself. Each end starts with this, for epoll. */
typedef struct xpd_watched {
    void (*serve)(struct xpd_watched *end, uint32_t events);
} xpd_watched_t;

/* A connection that has said its hello. */
typedef struct xpd_newcomer {
    struct xpd_newcomer *next;
    xpd_socket_t socket;
    xpd_hello_t hello;
} xpd_newcomer_t;

typedef struct {
    xpd_worker_t base;
    xpd_stream_address_t address;
    uint64_t serial; /* Of the last endpoint that it has opened. */
    int epoll;
    xpd_finished_t finished;
    _Atomic(xpd_newcomer_t *) newcomers;
    struct xpd_inlet *inlets;
    struct xpd_outlet *holder; /* The one that holds frames back, if any. */
    bool bulk_flows;           /* A lane has been given data since the last progress. */
    bool draining;             /* The lanes' callbacks are running. */
    bool unsettled;            /* An inlet needs a look that no event will ask for. */
    bool has_more;             /* And at once. */
} xpd_stream_worker_t;

/* outlet.c: the transport's functions of these names. */
void xpd_outlet_connect(xpd_endpoint_t *endpoint, const void *address, size_t bytes);
void xpd_outlet_disconnect(xpd_endpoint_t *endpoint);
void xpd_outlet_send(xpd_endpoint_t *endpoint, const void *header, size_t header_bytes,
                     const xpd_bytes_t *data, xpd_send_mode_t mode, xpd_completion_t *transfer);
/* Sends the frames that are held back. */
void xpd_outlets_release(xpd_stream_worker_t *worker);

/* inlet.c */
/* Takes the socket. */
void xpd_inlets_admit(xpd_stream_worker_t *worker, xpd_socket_t socket, const xpd_hello_t *hello);
/* Reads what TLS holds back, and closes those that have ended. Not from a callback. */
void xpd_inlets_settle(xpd_stream_worker_t *worker);
/* Those from the worker with that id, or all for 0. */
void xpd_inlets_close(xpd_stream_worker_t *worker, uint64_t from);

#endif
