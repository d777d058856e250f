/* Connections: each has a thread of its own, so a slow client holds up nobody else. */
#ifndef XPD_SERVER_CONNECTIONS_CONNECTION_H
#define XPD_SERVER_CONNECTIONS_CONNECTION_H

#include <stdbool.h>

#define XPD_MAX_CONNECTIONS 4096

/*
 * Takes an accepted, blocking socket and serves it, or refuses it past the limit. With
 * `host_windows`, a GPU group that it completes gets its windows in pinned host memory.
 */
void xpd_connection_start(int socket, bool host_windows);

/* Ends every connection, and returns when all that they held is freed. */
void xpd_connections_stop(void);

#endif
