/* The two ends of an endpoint. The worker's thread serves their main connections itself. */
#ifndef XPD_SERVER_TRANSPORTS_STREAM_ENDS_H
#define XPD_SERVER_TRANSPORTS_STREAM_ENDS_H

#include "server/transports/stream/lane.h"

/* A frame before its data. */
#define XPD_MOST_HEAD_BYTES (sizeof(xpd_frame_t) + XPD_MOST_HEADER_BYTES)

/* What epoll gives for a main connection. Each end starts with one. */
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
    uint32_t lanes;  /* Of each endpoint that it opens. */
    uint64_t serial; /* Of the last. */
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
