/* Taking a TCP port on every address that a host stands for. */
#ifndef XPD_SERVER_PORT_H
#define XPD_SERVER_PORT_H

#include "base/options.h"

/*
 * Takes over a socket that is bound to `numeric`, and serves there. If it binds one of its own
 * instead, it sets the port that that got. Returns 0 or an errno.
 */
typedef int xpd_port_taker_t(int socket, xpd_address_t *numeric, void *context);

/* Replaces port 0 with the one picked. `flag` is for the advice in errors. */
xpd_status_t xpd_port_bind(const char *flag, xpd_address_t *address, xpd_port_taker_t *take,
                           void *context);

#endif
