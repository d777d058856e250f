/* IP hosts of both families in one type: IPv4 is mapped into IPv6, as in a GID. */
#ifndef XPD_SERVER_IP_H
#define XPD_SERVER_IP_H

#include <netinet/in.h>
#include <stdbool.h>
#include <string.h>

/* Takes an address of either family. */
static inline struct in6_addr xpd_host_of(const struct sockaddr *address)
{
    if (address->sa_family == AF_INET6)
        return ((const struct sockaddr_in6 *)address)->sin6_addr;
    struct in6_addr host = {.s6_addr = {[10] = 0xff, 0xff}};
    memcpy(&host.s6_addr[12], &((const struct sockaddr_in *)address)->sin_addr, 4);
    return host;
}

static inline bool xpd_host_is_loopback(const struct in6_addr *host)
{
    return IN6_IS_ADDR_LOOPBACK(host) ||
           (IN6_IS_ADDR_V4MAPPED(host) && host->s6_addr[12] == IN_LOOPBACKNET);
}

#endif
