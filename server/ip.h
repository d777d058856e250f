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

typedef union {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
} xpd_ip_address_t;

/* In the host's own family. */
static inline xpd_ip_address_t xpd_ip_address(const struct in6_addr *host, uint16_t port)
{
    xpd_ip_address_t address = {.v6 = {.sin6_family = AF_INET6, .sin6_port = htons(port)}};
    if (IN6_IS_ADDR_V4MAPPED(host)) {
        address.v4.sin_family = AF_INET; /* Both have the port in one place. */
        address.v4.sin_addr.s_addr = host->s6_addr32[3];
    } else {
        address.v6.sin6_addr = *host;
    }
    return address;
}

static inline bool xpd_host_is_loopback(const struct in6_addr *host)
{
    return IN6_IS_ADDR_LOOPBACK(host) ||
           (IN6_IS_ADDR_V4MAPPED(host) && host->s6_addr[12] == IN_LOOPBACKNET);
}

#endif
