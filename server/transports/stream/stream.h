/* The stream transport, as whoever accepts its connections sees it. */
#ifndef XPD_SERVER_TRANSPORTS_STREAM_STREAM_H
#define XPD_SERVER_TRANSPORTS_STREAM_STREAM_H

#include "server/transports/transport.h"

#include <netinet/in.h>
#include <openssl/ssl.h>
#include <stdint.h>
#include <sys/uio.h>

/*
 * What crosses the stream transport's connections, little-endian.
 *
 * An endpoint is a main connection and up to XPD_MAX_LANES others, all one way. Each begins with a
 * hello. The main one then carries frames: a prefix, a header and the data. If the prefix names a
 * lane, the data comes on that connection instead, which carries nothing else.
 */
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

/* socket.c: moves bytes on one TCP connection, under TLS or not. Only xpd_socket_await() waits. */
typedef struct {
    int fd;            /* -1 while it is closed. */
    SSL *ssl;          /* NULL for plaintext. */
    bool shaking;      /* The peer has not yet shown a daemon's certificate. */
    bool wants_room;   /* The last step waits to write, and not to read. */
    const char *fault; /* Static text. Nothing moves once it is set. */
} xpd_socket_t;

#define XPD_NO_SOCKET ((xpd_socket_t){.fd = -1})

/* Begins to connect. Close it even if it has a fault. */
xpd_socket_t xpd_socket_connect(const struct in6_addr *from, const xpd_stream_address_t *to);
/* Takes over a connection whose handshake is done. */
xpd_socket_t xpd_socket_adopt(int fd, SSL *ssl);
void xpd_socket_close(xpd_socket_t *socket);

/* Advances the parts past what has gone. Returns whether all has. */
bool xpd_socket_write(xpd_socket_t *socket, struct iovec parts[2]);
/* Returns how many bytes came, which is 0 if it would have to wait. */
size_t xpd_socket_read(xpd_socket_t *socket, void *to, size_t room);
/* Advances the part as it fills, or drops the bytes if it has no place. True once it is full. */
bool xpd_socket_fill(xpd_socket_t *socket, struct iovec *part);
/* Whether TLS holds bytes that no event will announce. */
bool xpd_socket_has_more(const xpd_socket_t *socket);
/* Waits, as poll() does, until the last step can go on or the descriptor is shut down. */
bool xpd_socket_await(const xpd_socket_t *socket, int ms);

/* worker.c */

/* Set its port before peers are told of it. */
xpd_stream_address_t *xpd_stream_address(xpd_worker_t *worker);

/*
 * Any thread. Takes over a connection from a peer, of which just the hello has been read. If it
 * fails, with the bare reason, they stay the caller's.
 */
xpd_status_t xpd_stream_adopt(xpd_worker_t *worker, int fd, SSL *ssl, const xpd_hello_t *hello);

#endif
