/* Taking a TCP port on every address that a host stands for. */
#ifndef XPD_SERVER_PORT_H
#define XPD_SERVER_PORT_H

#include "base/options.h"

/* Takes over a bound socket, and serves there. Returns 0 or an errno. */
typedef int xpd_port_taker_t(int socket, void *context);

/* Replaces port 0 with the one picked. `flag` is for the advice in errors. */
xpd_status_t xpd_port_bind(const char *flag, xpd_address_t *address, xpd_port_taker_t *take,
                           void *context);

/* Whether its host stands for any address that is not loopback. An unknown one does not. */
bool xpd_port_is_off_loopback(const xpd_address_t *address);

#endif
