/* What the stream transport needs of whoever accepts its connections. */
#ifndef XPD_SERVER_TRANSPORTS_STREAM_STREAM_H
#define XPD_SERVER_TRANSPORTS_STREAM_STREAM_H

#include "server/transports/stream/frames.h"
#include "server/transports/transport.h"

#include <openssl/ssl.h>

/* Set its port before peers are told of it. */
xpd_stream_address_t *xpd_stream_address(xpd_worker_t *worker);

/*
 * Any thread. Takes over a connection from a peer, of which just the hello has been read. If it
 * fails, with the bare reason, they stay the caller's.
 */
xpd_status_t xpd_stream_adopt(xpd_worker_t *worker, int fd, SSL *ssl, const xpd_hello_t *hello);

#endif
