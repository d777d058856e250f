/* The default route, read from the kernel's tables so that nothing is sent. */
#ifndef XPD_SERVER_NICS_ROUTES_H
#define XPD_SERVER_NICS_ROUTES_H

#include <net/if.h>
#include <stdbool.h>

/* Takes the lowest metric for IPv4, or else for IPv6. `root` goes before /proc. */
bool xpd_default_route(const char *root, char interface[IF_NAMESIZE]);

#endif
