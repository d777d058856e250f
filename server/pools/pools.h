/*
 * Pools, as the rest of the daemon sees them. A proxy stands in for the ranks that a client or
 * server believes it has (proto/pool.h), and passes copies of its parcels through the broker. So
 * no client or server maps another's memory, or learns who is at the other end.
 */
#ifndef XPD_SERVER_POOLS_POOLS_H
#define XPD_SERVER_POOLS_POOLS_H

#include "server/arena.h"
#include "server/state/group.h"

#include <pool.pb-c.h>

/* upkeep.c */
/* Before the shippers start. */
void xpd_pools_listen(void);
/* Once every proxy has closed. */
void xpd_pools_stop(void);

/* registry.c: of the pool with that name on any node, or 0. */
uint32_t xpd_pool_shards(const char *name);

/* proxy.c: one thread, the member's executor, owns a proxy. */
typedef struct xpd_proxy xpd_proxy_t;

/* Admits the member to its pool. In a group that has resumed, it goes on from its regions. */
xpd_status_t xpd_proxy_open(xpd_member_t *member, xpd_proxy_t **opened);
/* Returns whether it did anything. It may give the longest that the doorbell can be waited for. */
bool xpd_proxy_poll(xpd_proxy_t *proxy, int64_t *most_ns);
/* NULL is ignored. */
void xpd_proxy_close(xpd_proxy_t *proxy);

/* report.c: the pool of that name, or all if it is empty, and perhaps their servers' batches. */
Expertd__V1__Pool **xpd_pools_report(xpd_arena_t *arena, const char *name, bool batches,
                                     size_t *count);

#endif
