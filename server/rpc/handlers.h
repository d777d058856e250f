/* The methods that the daemon serves. */
#ifndef XPD_SERVER_RPC_HANDLERS_H
#define XPD_SERVER_RPC_HANDLERS_H

#include "server/rpc/call.h"
#include "server/rpc/server.h"

extern const xpd_method_t xpd_health_check, xpd_health_watch;
extern const xpd_method_t xpd_reflection_v1, xpd_reflection_v1alpha;
extern const xpd_method_t xpd_probe_method, xpd_inspect_method;
extern const xpd_method_t xpd_status_method, xpd_sync_method;
extern const xpd_method_t xpd_stats_method, xpd_records_method;
extern const xpd_method_t xpd_events_method;
extern const xpd_method_t xpd_drain_method, xpd_evict_method;

/* False once the daemon has begun to stop. */
bool xpd_rpc_is_serving(void);

#endif
