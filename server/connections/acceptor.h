/* The tenants' sockets, and the loop that turns their clients into connections. */
#ifndef XPD_SERVER_CONNECTIONS_ACCEPTOR_H
#define XPD_SERVER_CONNECTIONS_ACCEPTOR_H

#include "base/error.h"

/* Opens all, or none. */
xpd_status_t xpd_sockets_open(void);
/* Starts a connection for each client, until `stop` is readable. */
void xpd_accept_until(int stop);
/* Turns clients away, but keeps other daemons out until the sockets are closed. */
void xpd_sockets_refuse(void);
/* Tells clients for how long a successor is expected, or with 0 that none is. */
void xpd_sockets_announce(int64_t ns);
void xpd_sockets_close(void);

#endif
