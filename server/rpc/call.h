/*
 * Calls, whatever their method: reads requests, hands them to handlers and sends what those queue.
 * One lock covers every call and is held while a handler runs, so handlers must not wait.
 * One that has to starts a task.
 */
#ifndef XPD_SERVER_RPC_CALL_H
#define XPD_SERVER_RPC_CALL_H

#include "server/arena.h"
#include "server/rpc/access.h"

#include <stdatomic.h>
#include <stdbool.h>

typedef struct xpd_call xpd_call_t;

/* A unary call whose reply takes time, so that it is made on a thread of its own. */
typedef struct {
    ProtobufCMessage *request;
    const ProtobufCMessage *reply;
    xpd_arena_t arena; /* Freed once the reply is packed. */
    /* The client has gone, or the daemon is stopping and waits for the task. Look at it often. */
    atomic_bool abandoned;
} xpd_task_t;

/* One kind of task. */
typedef struct {
    const char *name; /* Plural, such as "reports". */
    uint32_t most;    /* Under way at once. A call past that gets RESOURCE_EXHAUSTED. */
    /* Holds no lock. Sets the reply, or fails as a handler does. */
    grpc_status_code (*run)(xpd_task_t *task);
} xpd_work_t;

typedef enum {
    XPD_METHOD_UNARY,   /* One request; the call ends with its reply. */
    XPD_METHOD_WATCH,   /* One request, then replies until either side ends the call. */
    XPD_METHOD_FEED,    /* A watch whose handler runs after each reply is sent, and every 50 ms. */
    XPD_METHOD_DIALOGUE /* A reply to each request, until the client has no more. */
} xpd_method_kind_t;

/* Replies or starts a task. Any code but OK ends the call, with the thread's error. */
typedef grpc_status_code xpd_handler_t(xpd_call_t *call, const ProtobufCMessage *request);
#define xpd_call_fail(code, ...) (xpd_set_error(__VA_ARGS__), (code))

typedef struct {
    const char *path;
    xpd_method_kind_t kind;
    xpd_access_t needs;
    const ProtobufCMessageDescriptor *request;
    xpd_handler_t *handle;
    const xpd_work_t *work; /* In place of a handler that would only start this task. */
} xpd_method_t;

/* For handlers. Gives OK. It takes the place of one that a slow watcher has not yet been sent. */
grpc_status_code xpd_call_reply(xpd_call_t *call, const ProtobufCMessage *reply);
/* Where the call comes from. */
xpd_origin_t xpd_call_origin(const xpd_call_t *call);
/* A feed has, once its handler has run. */
bool xpd_call_has_replied(const xpd_call_t *call);
/* A number that a handler keeps for the call. At first 0. */
uint64_t *xpd_call_cursor(xpd_call_t *call);
void xpd_call_end(xpd_call_t *call, grpc_status_code code, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
/* In place of a reply. */
grpc_status_code xpd_task_start(xpd_call_t *call, const xpd_work_t *work);
/* As xpd_rpc_tell_health(), for the handler of another method. */
void xpd_calls_refresh_watches(void);

/* Call it once the servers are open. `methods` ends with one that has no path. */
void xpd_calls_open(grpc_completion_queue *queue, const xpd_method_t *methods);
/* Handles the queue's events, until the servers have shut down and every call is freed. */
void xpd_calls_serve(void);
/* Ends every call and starts the servers' shutdown. Returns whether any call was open. */
bool xpd_calls_close(void);
/* Waits for every task. Call it once all calls have ended. */
void xpd_tasks_join(void);

#endif
