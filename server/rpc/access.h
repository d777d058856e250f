/* Who may call what, and how much each kind of caller may take. */
#ifndef XPD_SERVER_RPC_ACCESS_H
#define XPD_SERVER_RPC_ACCESS_H

#include "proto/rpc_tls.h"
#include "server/rpc/owner.h"

/* What a connection holds, from its start; and what a method needs. */
typedef enum {
    XPD_ACCESS_HEALTH,
    XPD_ACCESS_READ,
    XPD_ACCESS_ADMIN,
    XPD_ACCESS_PEER,
    XPD_ACCESS_FULL, /* Both of those. */
    XPD_ACCESSES
} xpd_access_t;

typedef struct {
    uint32_t connections, calls;
    int request_bytes;
    size_t memory_bytes; /* gRPC's own, for connections and what they have sent. */
} xpd_allowance_t;

/* For all callers with that access together. */
xpd_allowance_t xpd_access_allowance(xpd_access_t access);

typedef struct {
    xpd_tcp_end_t from, to;
    bool is_own_user; /* It was found to be root's or the daemon's user's. Finding that is slow. */
} xpd_client_t;

/* The error follows the method's name in a sentence. */
xpd_status_t xpd_access_check(xpd_access_t held, xpd_access_t needed, xpd_client_t *client);

/* Of a client whose certificate has been verified. */
xpd_access_t xpd_access_by_certificate(X509 *cert);
/* Of a plaintext client on --listen. IPv4 addresses come mapped. */
xpd_access_t xpd_access_by_address(const struct in6_addr *from, const struct in6_addr *to);

#endif
