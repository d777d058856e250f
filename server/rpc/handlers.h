/* The methods that the daemon serves. */
#ifndef XPD_SERVER_RPC_HANDLERS_H
#define XPD_SERVER_RPC_HANDLERS_H

#include "server/arena.h"
#include "server/rpc/call.h"
#include "server/rpc/server.h"

#include <expertd.pb-c.h>
#include <report.pb-c.h>

extern const xpd_method_t xpd_health_check, xpd_health_watch;
extern const xpd_method_t xpd_reflection_v1, xpd_reflection_v1alpha;
extern const xpd_method_t xpd_probe_method, xpd_inspect_method;
extern const xpd_method_t xpd_status_method, xpd_sync_method;
extern const xpd_method_t xpd_stats_method, xpd_records_method;
extern const xpd_method_t xpd_events_method;
extern const xpd_method_t xpd_drain_method, xpd_evict_method;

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

/* task.c: a unary call whose reply takes time, so that it is made on a thread of its own. */
typedef struct {
    const ProtobufCMessage *request;
    xpd_arena_t arena; /* Freed once the reply is packed. */
    /* The client has gone, or the daemon is stopping and waits for the task. Look at it often. */
    const atomic_bool *abandoned;
    grpc_status_code code; /* For a failure. At first INTERNAL. */
} xpd_task_t;

/* One kind of task. */
typedef struct {
    const char *name; /* Plural, such as "reports". */
    uint32_t most;    /* Under way at once. A call past that gets RESOURCE_EXHAUSTED. */
    /* Holds no lock. Returns the reply, or NULL to fail with `code` and the thread's error. */
    const ProtobufCMessage *(*run)(xpd_task_t *task);
} xpd_work_t;

/* For a handler, in place of a reply. */
void xpd_task_start(xpd_call_t *call, const xpd_work_t *work);

/* For `run` to return. */
#define xpd_task_fail(task, grpc_code, ...)                                                        \
    (xpd_set_error(__VA_ARGS__), (task)->code = (grpc_code), (const ProtobufCMessage *)NULL)

/* Waits for every task. Call it once all calls have ended. */
void xpd_tasks_join(void);

#endif
