/* The bytes of one connection, between its client's socket and gRPC's. Nothing here waits. */
#ifndef XPD_SERVER_RPC_RELAY_H
#define XPD_SERVER_RPC_RELAY_H

#include "proto/rpc_tls.h"

typedef struct {
    size_t from, to;
    char bytes[SSL3_RT_MAX_PLAIN_LENGTH]; /* A whole record, so none is left unseen in OpenSSL. */
} xpd_flow_t;

typedef struct {
    int outer, inner; /* The client's socket, and one whose other end gRPC has, or -1. */
    SSL *ssl;         /* NULL for plaintext. */
    uint32_t outer_events, inner_events; /* For epoll: what the last step waits for. */
    xpd_flow_t in, out;
} xpd_relay_t;

/* A step of the handshake. Fails with the bare reason, which is empty if the client just left. */
xpd_status_t xpd_relay_shake(xpd_relay_t *relay, bool *done);

/* Reads until `in` holds that many bytes, and no further. Returns false if the connection is over.
 */
bool xpd_relay_gather(xpd_relay_t *relay, size_t bytes);

/* Moves up to a buffer each way. Returns false once the connection is over. */
bool xpd_relay_pump(xpd_relay_t *relay);

void xpd_relay_close(xpd_relay_t *relay);

#endif
