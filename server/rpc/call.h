/*
 * Calls, whatever their method: reads requests, hands them to handlers and sends what those queue.
 * One lock covers every call and is held while a handler runs, so handlers must not wait.
 * One that has to starts a task: see handlers.h.
 */
#ifndef XPD_SERVER_RPC_CALL_H
#define XPD_SERVER_RPC_CALL_H

#include "server/rpc/access.h"

#include <stdatomic.h>
#include <stdbool.h>

typedef struct xpd_call xpd_call_t;

typedef enum {
    XPD_METHOD_UNARY,   /* One request; the call ends with its reply. */
    XPD_METHOD_WATCH,   /* One request, then replies until either side ends the call. */
    XPD_METHOD_FEED,    /* A watch whose handler runs after each reply is sent, and every 50 ms. */
    XPD_METHOD_DIALOGUE /* A reply to each request, until the client has no more. */
} xpd_method_kind_t;

typedef struct {
    const char *path;
    xpd_method_kind_t kind;
    xpd_access_t needs;
    const ProtobufCMessageDescriptor *request;
    /* Calls xpd_call_reply(), xpd_call_end() or xpd_task_start(). */
    void (*handle)(xpd_call_t *call, const ProtobufCMessage *request);
} xpd_method_t;

/* For handlers. A reply takes the place of one that a slow watcher has not yet been sent. */
void xpd_call_reply(xpd_call_t *call, const ProtobufCMessage *reply);
/* Where the call comes from. */
xpd_origin_t xpd_call_origin(const xpd_call_t *call);
/* A feed has, once its handler has run. */
bool xpd_call_has_replied(const xpd_call_t *call);
/* A number that a handler keeps for the call. At first 0. */
uint64_t *xpd_call_cursor(xpd_call_t *call);
void xpd_call_end(xpd_call_t *call, grpc_status_code code, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
/* As xpd_calls_refresh(), for the handler of another method. */
void xpd_calls_refresh_locked(const xpd_method_t *method);

/* Ties a unary call to the thread that will answer it. The call may end first. */
typedef struct {
    xpd_call_t *call;          /* Under the lock. NULL once it has ended. */
    ProtobufCMessage *request; /* Taken from the call. */
    atomic_bool abandoned;
} xpd_deferral_t;

/* For a handler. */
void xpd_call_defer(xpd_call_t *call, xpd_deferral_t *deferral);
/*
 * For that thread. Sends the reply, or with none the failure, and frees both reply and request.
 * It sets `done` before the client can have heard.
 */
void xpd_call_resume(xpd_deferral_t *deferral, grpc_byte_buffer *reply, grpc_status_code code,
                     const char *cause, atomic_bool *done);

/* Runs the handler again for each open call of a watch method. Not for handlers. */
void xpd_calls_refresh(const xpd_method_t *method);

/* Call it once the servers are open. `methods` ends with NULL. */
void xpd_calls_open(grpc_completion_queue *queue, const xpd_method_t *const *methods);
/* Handles the queue's events, until the servers have shut down and every call is freed. */
void xpd_calls_serve(void);
/* Ends every call and starts the servers' shutdown. Returns whether any call was open. */
bool xpd_calls_close(void);

#endif
