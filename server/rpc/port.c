/*
 * Given a name, gRPC is content with any one of its addresses, so a second daemon would take
 * localhost's IPv6 port beside the first one's IPv4 port. Nor does it tell why a bind failed. So
 * names are resolved here, and each address is tried before gRPC gets it.
 */
#include "server/rpc/port.h"

#include <errno.h>
#include <grpc/grpc_security.h>
#include <netdb.h>
#include <netinet/in.h>
#include <string.h>
#include <unistd.h>

/* Returns 0 or an errno. */
static int try_bind(const struct addrinfo *entry, int32_t port)
{
    union {
        struct sockaddr any;
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
    } address;
    memcpy(&address, entry->ai_addr, entry->ai_addrlen);
    if (entry->ai_family == AF_INET6)
        address.v6.sin6_port = htons((uint16_t)port);
    else
        address.v4.sin_port = htons((uint16_t)port);
    int probe = socket(entry->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (probe < 0)
        return errno;
    /* As gRPC does, so that the last daemon's closed connections do not hold the port. */
    setsockopt(probe, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    int error = bind(probe, &address.any, entry->ai_addrlen) ? errno : 0;
    close(probe);
    return error;
}

/* Returns 0 or an errno. */
static int bind_one(grpc_server *server, const struct addrinfo *entry, int32_t *port)
{
    xpd_address_t numeric = {.port = *port};
    if (getnameinfo(entry->ai_addr, entry->ai_addrlen, numeric.host, sizeof numeric.host, NULL, 0,
                    NI_NUMERICHOST) != 0)
        return EAFNOSUPPORT;
    int error = try_bind(entry, *port);
    if (error)
        return error;

    char text[XPD_ADDRESS_TEXT];
    grpc_server_credentials *plaintext = grpc_insecure_server_credentials_create();
    int bound = grpc_server_add_http2_port(server, xpd_address_text(&numeric, text), plaintext);
    grpc_server_credentials_release(plaintext);
    if (bound == 0)
        return EADDRINUSE; /* It was free a moment ago, so another process has just taken it. */
    *port = bound;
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
static int bind_all(grpc_server *server, const struct addrinfo *list, int32_t *port)
{
    int result = EADDRNOTAVAIL;
    for (const struct addrinfo *entry = list; entry; entry = entry->ai_next) {
        if (repeats(list, entry))
            continue;
        int error = bind_one(server, entry, port);
        if (error == 0)
            result = 0;
        else if (error != EADDRNOTAVAIL && error != EAFNOSUPPORT) /* Such as ::1 without IPv6. */
            return error;
    }
    return result;
}

xpd_status_t xpd_rpc_bind(grpc_server *server, xpd_address_t *address)
{
    char text[XPD_ADDRESS_TEXT];
    xpd_address_text(address, text);
    struct addrinfo *list;
    int error =
        getaddrinfo(address->host, NULL, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &list);
    if (error)
        return xpd_fail(XPD_ERR_INVALID, "cannot listen on %s: %s", text, gai_strerror(error));
    error = bind_all(server, list, &address->port);
    freeaddrinfo(list);
    if (error == EADDRINUSE)
        return xpd_fail(XPD_ERR_BUSY,
                        "cannot listen on %s: the port is in use, perhaps by another daemon; "
                        "choose another with --listen",
                        text);
    if (error == EADDRNOTAVAIL)
        return xpd_fail(XPD_ERR_INVALID, "cannot listen on %s: this node has no such address",
                        text);
    if (error)
        return xpd_fail(XPD_ERR_SYSTEM, "cannot listen on %s: %s", text, strerror(error));
    return XPD_OK;
}
