/* The report of whole groups: this node's part, and those of the other nodes that they span. */
#ifndef XPD_SERVER_RPC_GATHER_H
#define XPD_SERVER_RPC_GATHER_H

#include "server/arena.h"

#include <report.pb-c.h>
#include <stdatomic.h>

/*
 * With no `records` in the request, only statistics. It waits for the other nodes until the
 * request's time is up or `abandoned` is set, so it is not for a handler. gRPC must be running.
 */
Expertd__V1__Report *xpd_gather(xpd_arena_t *arena, const Expertd__V1__ReportRequest *request,
                                const atomic_bool *abandoned);

#endif
