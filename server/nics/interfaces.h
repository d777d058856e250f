/* IP interfaces, and which of them the listen address means. */
#ifndef XPD_SERVER_NICS_INTERFACES_H
#define XPD_SERVER_NICS_INTERFACES_H

#include "base/error.h"
#include "server/nics/list.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/in.h>
#include <stdbool.h>

typedef struct {
    struct in6_addr address; /* IPv4 is mapped, as in a GID. Zero for a wildcard, or if unknown. */
    bool loopback;
    char interface[IF_NAMESIZE];
    char problem[XPD_MESSAGE_BYTES]; /* Why `interface` is empty. */
} xpd_listen_place_t;

typedef enum { XPD_INTERFACE_ABSENT, XPD_INTERFACE_IDLE, XPD_INTERFACE_READY } xpd_interface_t;

/* Does not fail, as --net-devices may make the answer needless. `root` goes before /proc. */
void xpd_interfaces_place(const struct ifaddrs *all, const char *root, const char *host,
                          xpd_listen_place_t *place);

/* An idle interface is down, or has no IP address. */
xpd_interface_t xpd_interfaces_find(const struct ifaddrs *all, const char *name);

/* The listen address if the interface has it, else its first for IPv4, else a routable one. */
bool xpd_interfaces_address(const struct ifaddrs *all, const char *name,
                            const xpd_listen_place_t *place, struct in6_addr *address);

const char *xpd_interfaces_text(const struct ifaddrs *all, char text[XPD_LIST_TEXT]);

#endif
