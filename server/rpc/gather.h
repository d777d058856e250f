/* The report of whole groups: this node's part, and those of the other nodes that they span. */
#ifndef XPD_SERVER_RPC_GATHER_H
#define XPD_SERVER_RPC_GATHER_H

#include "server/arena.h"

#include <report.pb-c.h>
#include <stdatomic.h>

/*
 * Adds the other parts of the groups in `own`; with no `records` in the request, only statistics.
 * It waits until the request's time is up or `abandoned` is set, so it is not for a handler.
 */
Expertd__V1__Report *xpd_gather(xpd_arena_t *arena, const Expertd__V1__NodeReport *own,
                                const Expertd__V1__ReportRequest *request,
                                const atomic_bool *abandoned);

#endif
