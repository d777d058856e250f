#include "server/process.h"

#include "server/ip.h"

#include <errno.h>
#include <netdb.h>
#include <unistd.h>

/* Returns 0 or an errno. */
static int listen_on(const struct addrinfo *entry, int32_t *wanted, xpd_listeners_t *listeners)
{
    xpd_ip_address_t address;
    socklen_t length = entry->ai_addrlen;
    memcpy(&address, entry->ai_addr, length);
    in_port_t *port = entry->ai_family == AF_INET6 ? &address.v6.sin6_port : &address.v4.sin_port;
    *port = htons((uint16_t)*wanted);
    int fd = socket(entry->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return errno;
    /* So that the last daemon's closed connections do not hold the port. */
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    /* So that [::] takes IPv4 too, whatever the node's default. */
    if (entry->ai_family == AF_INET6)
        setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &(int){0}, sizeof(int));
    bool failed = bind(fd, &address.any, length) != 0 ||
                  getsockname(fd, &address.any, &length) != 0 || listen(fd, SOMAXCONN) != 0;
    if (failed || listeners->count == XPD_MAX_LISTENERS) {
        int error = failed ? errno : E2BIG;
        close(fd);
        return error;
    }
    listeners->fds[listeners->count++] = fd;
    *wanted = ntohs(*port);
    return 0;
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
static int listen_on_all(const struct addrinfo *list, int32_t *port, xpd_listeners_t *listeners)
{
    for (const struct addrinfo *entry = list; entry; entry = entry->ai_next) {
        int error = repeats(list, entry) ? 0 : listen_on(entry, port, listeners);
        /* An address may be missing here, such as ::1 without IPv6. */
        if (error && error != EADDRNOTAVAIL && error != EAFNOSUPPORT)
            return error;
    }
    return listeners->count ? 0 : EADDRNOTAVAIL;
}

xpd_status_t xpd_port_listen(const char *flag, xpd_address_t *address, xpd_listeners_t *listeners)
{
    char text[XPD_ADDRESS_TEXT];
    xpd_address_text(address, text);
    struct addrinfo *list;
    int error =
        getaddrinfo(address->host, NULL, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &list);
    if (error)
        return xpd_fail(XPD_ERR_INVALID, "cannot listen on %s: %s", text, gai_strerror(error));
    error = listen_on_all(list, &address->port, listeners);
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
