#include "server/process.h"

#include "server/ip.h"

#include <errno.h>
#include <netdb.h>
#include <unistd.h>

typedef struct {
    int32_t port;
    xpd_port_taker_t *take;
    void *context;
} binding_t;

/* Returns 0 or an errno. */
static int bind_one(const struct addrinfo *entry, binding_t *binding)
{
    xpd_ip_address_t address;
    socklen_t length = entry->ai_addrlen;
    memcpy(&address, entry->ai_addr, length);
    in_port_t *port = entry->ai_family == AF_INET6 ? &address.v6.sin6_port : &address.v4.sin_port;
    *port = htons((uint16_t)binding->port);
    int fd = socket(entry->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return errno;
    /* So that the last daemon's closed connections do not hold the port. */
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    /* So that [::] takes IPv4 too, whatever the node's default. */
    if (entry->ai_family == AF_INET6)
        setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &(int){0}, sizeof(int));
    if (bind(fd, &address.any, length) != 0 || getsockname(fd, &address.any, &length) != 0) {
        int error = errno;
        close(fd);
        return error;
    }
    int error = binding->take(fd, binding->context);
    if (!error)
        binding->port = ntohs(*port);
    return error;
}

/* A hosts file may list an address twice. */
static bool repeats(const struct addrinfo *list, const struct addrinfo *entry)
{
    for (; list != entry; list = list->ai_next)
        if (list->ai_addrlen == entry->ai_addrlen &&
            memcmp(list->ai_addr, entry->ai_addr, entry->ai_addrlen) == 0)
            return true;
    return false;
}

/* Returns 0 or an errno. */
static int bind_all(const struct addrinfo *list, binding_t *binding)
{
    int result = EADDRNOTAVAIL;
    for (const struct addrinfo *entry = list; entry; entry = entry->ai_next) {
        if (repeats(list, entry))
            continue;
        int error = bind_one(entry, binding);
        if (error == 0)
            result = 0;
        else if (error != EADDRNOTAVAIL && error != EAFNOSUPPORT) /* Such as ::1 without IPv6. */
            return error;
    }
    return result;
}

xpd_status_t xpd_port_bind(const char *flag, xpd_address_t *address, xpd_port_taker_t *take,
                           void *context)
{
    char text[XPD_ADDRESS_TEXT];
    xpd_address_text(address, text);
    struct addrinfo *list;
    int error =
        getaddrinfo(address->host, NULL, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &list);
    if (error)
        return xpd_fail(XPD_ERR_INVALID, "cannot listen on %s: %s", text, gai_strerror(error));
    binding_t binding = {address->port, take, context};
    error = bind_all(list, &binding);
    address->port = binding.port;
    freeaddrinfo(list);
    if (error == EADDRINUSE)
        return xpd_fail(XPD_ERR_BUSY,
                        "cannot listen on %s: the port is in use, perhaps by another daemon; "
                        "choose another with %s",
                        text, flag);
    if (error == EADDRNOTAVAIL)
        return xpd_fail(XPD_ERR_INVALID, "cannot listen on %s: this node has no such address",
                        text);
    if (error)
        return xpd_fail(XPD_ERR_SYSTEM, "cannot listen on %s: %s", text, strerror(error));
    return XPD_OK;
}

bool xpd_port_is_off_loopback(const xpd_address_t *address)
{
    struct addrinfo *list;
    if (getaddrinfo(address->host, NULL, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &list))
        return false;
    bool off = false;
    for (const struct addrinfo *entry = list; entry; entry = entry->ai_next) {
        struct in6_addr host = xpd_host_of(entry->ai_addr);
        off = off || !xpd_host_is_loopback(&host);
    }
    freeaddrinfo(list);
    return off;
}
