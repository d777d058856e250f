/*
 * A port: a thread that accepts connections, does their TLS, and relays each to the door of its
 * access, or gives it to the stream transport. gRPC 1.51 could do the first two, but it cannot
 * limit connections, never accepts again once it has run out of descriptors, and keeps a client
 * whose certificate has lapsed.
 */
#ifndef XPD_SERVER_RPC_GATE_H
#define XPD_SERVER_RPC_GATE_H

#include "base/options.h"

typedef struct xpd_gate xpd_gate_t;

typedef enum { XPD_GATE_MAIN, XPD_GATE_HEALTH, XPD_GATE_STREAM, XPD_GATES } xpd_gate_kind_t;

/* Replaces port 0 with the one picked. Free the gate even after a failure. */
xpd_status_t xpd_gate_open(xpd_address_t *address, xpd_gate_kind_t kind, xpd_gate_t **opened);

/* These take NULL too. After the first, no more connections are handed to gRPC. */
void xpd_gate_shut(xpd_gate_t *gate);
/* Passes on what gRPC has left to say, as far as that needs no wait, and closes every socket. */
void xpd_gate_free(xpd_gate_t *gate);

#endif
