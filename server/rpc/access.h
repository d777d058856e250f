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

bool xpd_access_allows(xpd_access_t held, xpd_access_t needed);
/* Why one that lacks it is refused. It follows the method's name in a sentence. */
const char *xpd_access_refusal(xpd_access_t held, xpd_access_t needed);

/* Of a client whose certificate has been verified. */
xpd_access_t xpd_access_by_certificate(X509 *cert);
/* Of a plaintext client on --listen. IPv4 addresses come mapped. */
xpd_access_t xpd_access_by_address(const struct in6_addr *from, const struct in6_addr *to);
/* Without TLS, an admin's call needs this too. The error follows the method's name. */
xpd_status_t xpd_access_check_user(const xpd_tcp_end_t *from, const xpd_tcp_end_t *to);

#endif
