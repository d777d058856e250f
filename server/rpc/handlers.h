/* The methods that the daemon serves. */
#ifndef XPD_SERVER_RPC_HANDLERS_H
#define XPD_SERVER_RPC_HANDLERS_H

#include "base/error.h"
#include "rpc/tls.h"
#include "server/arena.h"
#include "server/rpc/call.h"
#include "server/rpc/server.h"

#include <report.pb-c.h>
#include <rpc_descriptor.pb-c.h>
#include <stdatomic.h>
#include <stdbool.h>

extern const xpd_method_t xpd_health_check, xpd_health_watch;
extern const xpd_method_t xpd_reflection_v1, xpd_reflection_v1alpha;
extern const xpd_method_t xpd_probe_method, xpd_inspect_method;
extern const xpd_method_t xpd_status_method, xpd_sync_method;
extern const xpd_method_t xpd_stats_method, xpd_records_method;
extern const xpd_method_t xpd_events_method;
extern const xpd_method_t xpd_drain_method, xpd_evict_method;

/* False once the daemon has begun to stop. */
bool xpd_rpc_is_serving(void);

/* gather.c: the report of whole groups: this node's part, and those of the other nodes that they
 * span. */
/*
 * Adds the other parts of the groups in `own`; with no `records` in the request, only statistics.
 * It waits until the request's time is up or `abandoned` is set, so it is not for a handler.
 */
Expertd__V1__Report *xpd_gather(xpd_arena_t *arena, const Expertd__V1__NodeReport *own,
                                const Expertd__V1__ReportRequest *request,
                                const atomic_bool *abandoned);

/* relay.c: the bytes of one connection, between its client's socket and gRPC's. Nothing here waits.
 */
typedef struct {
    size_t from, to;
    char bytes[SSL3_RT_MAX_PLAIN_LENGTH]; /* A whole record, so none is left unseen in OpenSSL. */
} xpd_flow_t;

typedef struct {
    int outer, inner; /* The client's socket, and one whose other end gRPC has, or -1. */
    SSL *ssl;         /* NULL for plaintext. */
    uint32_t outer_events, inner_events; /* For epoll: what the last step waits for. */
    xpd_flow_t in, out;
} xpd_relay_t;

/* A step of the handshake. Fails with the bare reason, which is empty if the client just left. */
xpd_status_t xpd_relay_shake(xpd_relay_t *relay, bool *done);

/* Reads until `in` holds that many bytes, and no further. Returns false if the connection is over.
 */
bool xpd_relay_gather(xpd_relay_t *relay, size_t bytes);

/* Moves up to a buffer each way. Returns false once the connection is over. */
bool xpd_relay_pump(xpd_relay_t *relay);

void xpd_relay_close(xpd_relay_t *relay);

/* schema.c: the .proto files that the daemon serves, as protoc described them, and what each
 * defines. */
typedef struct {
    Descriptor__Set *encoded; /* Each file as a FileDescriptorProto. */
    Descriptor__File **files; /* In the same order. */
    size_t count;
} xpd_schema_t;

xpd_status_t xpd_schema_load(xpd_schema_t *schema);
void xpd_schema_free(xpd_schema_t *schema);

/* Both return a file's index, or -1. A symbol is a full name, such as "pkg.Service.Method". */
int xpd_schema_find_file(const xpd_schema_t *schema, const char *name);
int xpd_schema_find_symbol(const xpd_schema_t *schema, const char *symbol);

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
