/* The methods that the daemon serves. */
#ifndef XPD_SERVER_RPC_HANDLERS_H
#define XPD_SERVER_RPC_HANDLERS_H

#include "server/rpc/call.h"
#include "server/rpc/server.h"

#include <expertd.pb-c.h>
#include <report.pb-c.h>

xpd_handler_t xpd_handle_health_check, xpd_handle_health_watch, xpd_handle_reflection;
xpd_handler_t xpd_handle_status, xpd_handle_stats, xpd_handle_records, xpd_handle_events;
xpd_handler_t xpd_handle_drain, xpd_handle_evict, xpd_handle_sync;
extern const xpd_work_t xpd_probes, xpd_inspections;

/* False once the daemon has begun to stop. */
bool xpd_rpc_is_serving(void);

/*
 * gather.c: adds the other nodes' parts of the groups in `own`. It waits until the request's time
 * is up or `abandoned` is set, so it is not for a handler.
 */
Expertd__V1__Report *xpd_gather(xpd_arena_t *arena, const Expertd__V1__NodeReport *own,
                                const Expertd__V1__ReportRequest *request,
                                const atomic_bool *abandoned);

/* status_groups.c */
typedef struct {
    xpd_arena_t arena;
    Expertd__V1__StatusResponse reply;
} xpd_status_report_t;

void xpd_status_add_groups(xpd_status_report_t *report);

#endif
