/* Which user is at the far end of a TCP connection within this node. */
#ifndef XPD_SERVER_RPC_OWNER_H
#define XPD_SERVER_RPC_OWNER_H

#include "base/error.h"

#include <netinet/in.h>
#include <sys/types.h>

typedef struct {
    struct in6_addr host; /* IPv4 comes mapped. */
    uint16_t port;
} xpd_tcp_end_t;

/* Fails unless a process holds a socket that is connected from the one end to the other. */
xpd_status_t xpd_socket_owner(const xpd_tcp_end_t *from, const xpd_tcp_end_t *to, uid_t *user);

#endif
