/* A unary call whose reply takes time, so that it is made on a thread of its own. */
#ifndef XPD_SERVER_RPC_TASK_H
#define XPD_SERVER_RPC_TASK_H

#include "server/arena.h"
#include "server/rpc/call.h"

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
