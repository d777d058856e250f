/* The daemon's sockets, and a thread for each rank that connects. */
#ifndef XPD_SERVER_CONNECTIONS_CONNECTIONS_H
#define XPD_SERVER_CONNECTIONS_CONNECTIONS_H

#include "base/error.h"
#include "server/tenants/tenant.h"

#include <stdbool.h>

/* acceptor.c: the tenants' sockets, and the loop that turns their clients into connections. */
/* Opens all, or none. */
xpd_status_t xpd_sockets_open(void);
/* Starts a connection for each client, until `stop` is readable. */
void xpd_accept_until(int stop);
/* Turns clients away, but keeps other daemons out until the sockets are closed. */
void xpd_sockets_refuse(void);
/* Tells clients for how long a successor is expected, or with 0 that none is. */
void xpd_sockets_announce(int64_t ns);
void xpd_sockets_close(void);

/* connection.c: each has a thread of its own, so a slow client holds up nobody else. */
#define XPD_MAX_CONNECTIONS 4096

/* Takes an accepted, blocking socket and serves it. A refused socket stays the caller's. */
xpd_status_t xpd_connection_start(int socket, xpd_tenant_t *tenant);

/* Ends every connection, and returns when all that they held is freed. */
void xpd_connections_stop(void);
int xpd_connection_count(void);

#endif
