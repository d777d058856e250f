/* The stream transport, as whoever accepts its connections sees it. */
#ifndef XPD_SERVER_TRANSPORTS_STREAM_STREAM_H
#define XPD_SERVER_TRANSPORTS_STREAM_STREAM_H

#include "server/transports/transport.h"

#include <netinet/in.h>
#include <openssl/ssl.h>
#include <stdint.h>

/*
 * What crosses the stream transport's connections, little-endian.
 *
 * An endpoint is a main connection and up to XPD_MAX_LANES others, all one way. Each begins with a
 * hello. The main one then carries frames: a prefix, a header and the data. If the prefix names a
 * lane, the data comes on that connection instead, which carries nothing else.
 */
#define XPD_MAX_LANES 16
#define XPD_FRAME_DATA_BYTES (1U << 20)    /* At most. */
#define XPD_HELLO_MAGIC 0x316d727473647078 /* "xpdstrm1" */

/* A worker's, as its rail's card has it. */
typedef struct {
    uint64_t id; /* Random, so a port that another daemon has since taken refuses the hello. */
    struct in6_addr host;
    uint16_t port, unused[3];
} xpd_stream_address_t;

typedef struct {
    uint64_t magic, from, to;
    uint64_t serial;      /* A worker's later endpoint replaces its earlier one. */
    uint32_t lane, lanes; /* Lanes count from 1, and 0 is the main connection. */
} xpd_hello_t;

typedef struct {
    uint64_t number; /* From 0 on each endpoint, so a stream that has slipped is noticed. */
    uint32_t bytes;
    uint16_t header_bytes, lane;
} xpd_frame_t;

/* Set its port before peers are told of it. */
xpd_stream_address_t *xpd_stream_address(xpd_worker_t *worker);

/*
 * Any thread. Takes over a connection from a peer, of which just the hello has been read. If it
 * fails, with the bare reason, they stay the caller's.
 */
xpd_status_t xpd_stream_adopt(xpd_worker_t *worker, int fd, SSL *ssl, const xpd_hello_t *hello);

#endif
