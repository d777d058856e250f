/* Moves bytes on one TCP connection, under TLS or not. Only xpd_socket_await() waits. */
#ifndef XPD_SERVER_TRANSPORTS_STREAM_SOCKET_H
#define XPD_SERVER_TRANSPORTS_STREAM_SOCKET_H

#include "server/transports/stream/frames.h"

#include <openssl/ssl.h>
#include <stdbool.h>
#include <sys/uio.h>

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
/* Advances the part as it fills, or drops the bytes if it has no place. Returns whether it is full.
 */
bool xpd_socket_fill(xpd_socket_t *socket, struct iovec *part);
/* Whether TLS holds bytes that no event will announce. */
bool xpd_socket_has_more(const xpd_socket_t *socket);
/* Sleeps until the last step can go on, or another thread shuts the descriptor down. */
void xpd_socket_await(const xpd_socket_t *socket);

#endif
