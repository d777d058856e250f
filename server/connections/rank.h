/* What is said on one connection: the join, then buffers until the rank goes. */
#ifndef XPD_SERVER_CONNECTIONS_RANK_H
#define XPD_SERVER_CONNECTIONS_RANK_H

#include "server/tenants/tenant.h"

/*
 * Returns when the socket has closed and all that the client held is freed. If `stopping` is set
 * by then, the other ranks are told that the daemon went, not this rank.
 */
void xpd_serve_rank(int socket, xpd_tenant_t *tenant, const atomic_bool *stopping);

#endif
