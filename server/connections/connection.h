/* Connections: each has a thread of its own, so a slow client holds up nobody else. */
#ifndef XPD_SERVER_CONNECTIONS_CONNECTION_H
#define XPD_SERVER_CONNECTIONS_CONNECTION_H

#include "server/tenants/tenant.h"

#define XPD_MAX_CONNECTIONS 4096

/* Takes an accepted, blocking socket and serves it. A refused socket stays the caller's. */
xpd_status_t xpd_connection_start(int socket, xpd_tenant_t *tenant);

/* Ends every connection, and returns when all that they held is freed. */
void xpd_connections_stop(void);
int xpd_connection_count(void);

#endif
