#include "server/rpc/server.h"

#include "base/wait.h"
#include "server/peers/peer.h"
#include "server/process.h"
#include "server/rpc/access.h"
#include "server/rpc/handlers.h"
#include "server/settings.h"
#include "server/shippers/shippers.h"
#include "server/transports/stream/stream.h"

#include <grpc/health/v1/health.pb-c.h>
#include <grpc/reflection/v1/reflection.pb-c.h>
#include <grpc/support/log.h>
#include <netdb.h>

#define FAREWELL_SECONDS 1

#define HEALTH_REQUEST &grpc__health__v1__health_check_request__descriptor
#define REFLECTION_REQUEST &grpc__reflection__v1__server_reflection_request__descriptor
#define OWN(type) &expertd__v1__##type##__descriptor

static const xpd_method_t methods[] = {
    {XPD_HEALTH_CHECK_PATH, XPD_METHOD_UNARY, XPD_ACCESS_HEALTH, HEALTH_REQUEST,
     .handle = xpd_handle_health_check},
    {"/grpc.health.v1.Health/Watch", XPD_METHOD_WATCH, XPD_ACCESS_HEALTH, HEALTH_REQUEST,
     .handle = xpd_handle_health_watch},
    {"/grpc.reflection.v1.ServerReflection/ServerReflectionInfo", XPD_METHOD_DIALOGUE,
     XPD_ACCESS_READ, REFLECTION_REQUEST, .handle = xpd_handle_reflection},
    {"/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo", XPD_METHOD_DIALOGUE,
     XPD_ACCESS_READ, REFLECTION_REQUEST, .handle = xpd_handle_reflection},
    {XPD_STATUS_PATH, XPD_METHOD_UNARY, XPD_ACCESS_READ, OWN(status_request),
     .handle = xpd_handle_status},
    {XPD_INSPECT_PATH, XPD_METHOD_UNARY, XPD_ACCESS_READ, OWN(inspect_request),
     .work = &xpd_inspections},
    {XPD_STATS_PATH, XPD_METHOD_UNARY, XPD_ACCESS_READ, OWN(report_request),
     .handle = xpd_handle_stats},
    {XPD_RECORDS_PATH, XPD_METHOD_UNARY, XPD_ACCESS_READ, OWN(report_request),
     .handle = xpd_handle_records},
    {XPD_EVENTS_PATH, XPD_METHOD_FEED, XPD_ACCESS_READ, OWN(events_request),
     .handle = xpd_handle_events},
    /* For admins, because it takes bandwidth from running groups. */
    {XPD_PROBE_PATH, XPD_METHOD_UNARY, XPD_ACCESS_ADMIN, OWN(probe_request), .work = &xpd_probes},
    {XPD_DRAIN_PATH, XPD_METHOD_UNARY, XPD_ACCESS_ADMIN, OWN(drain_request),
     .handle = xpd_handle_drain},
    {XPD_EVICT_PATH, XPD_METHOD_UNARY, XPD_ACCESS_ADMIN, OWN(evict_request),
     .handle = xpd_handle_evict},
    {XPD_SYNC_PATH, XPD_METHOD_UNARY, XPD_ACCESS_PEER, OWN(peer_state), .handle = xpd_handle_sync},
    {.path = NULL}};

static grpc_completion_queue *queue;
static pthread_t thread;
static xpd_gate_t *gates[XPD_GATES];

static void *serve(void *unused)
{
    xpd_calls_serve();
    return unused;
}

#ifdef XPD_GRPC_TAKES_LOGGER
static void capture_line(gpr_log_func_args *line)
{
    xpd_log("gRPC %s: %s", gpr_log_severity_string(line->severity), line->message);
}
#endif

static xpd_status_t open_stream_gate(xpd_stream_address_t *own)
{
    xpd_address_t address = {.port = xpd_settings.tcp_port};
    xpd_ip_address_t host = xpd_ip_address(&own->host, 0);
    getnameinfo(&host.any, sizeof host, address.host, sizeof address.host, NULL, 0, NI_NUMERICHOST);
    XPD_TRY(xpd_gate_open(&address, XPD_GATE_STREAM, &gates[XPD_GATE_STREAM]));
    own->port = (uint16_t)address.port;
    char text[XPD_ADDRESS_TEXT];
    xpd_log("parcels: TCP %s", xpd_address_text(&address, text));
    return XPD_OK;
}

static xpd_status_t open_gates(xpd_address_t *address)
{
    XPD_TRY(xpd_gate_open(address, XPD_GATE_MAIN, &gates[XPD_GATE_MAIN]));
    if (xpd_shippers_stream())
        XPD_TRY(open_stream_gate(xpd_stream_address(xpd_shippers_stream())));
    xpd_self_listens(address);
    if (!xpd_settings.serves_health)
        return XPD_OK;
    xpd_address_t health = xpd_settings.health_listen;
    char text[XPD_ADDRESS_TEXT];
    XPD_TRY(xpd_gate_open(&health, XPD_GATE_HEALTH, &gates[XPD_GATE_HEALTH]));
    xpd_log("health: gRPC %s", xpd_address_text(&health, text));
    return XPD_OK;
}

/* Returns whether any call was open. */
static bool close_calls(void)
{
    for (int kind = 0; kind < XPD_GATES; kind++)
        xpd_gate_shut(gates[kind]);
    return xpd_calls_close();
}

static void destroy(void)
{
    xpd_tasks_join();
    for (int kind = 0; kind < XPD_GATES; kind++)
        xpd_gate_free(gates[kind]);
    xpd_servers_destroy();
    grpc_completion_queue_shutdown(queue);
    grpc_completion_queue_destroy(queue);
    grpc_shutdown_blocking();
}

xpd_status_t xpd_rpc_start(xpd_address_t *address)
{
#ifdef XPD_GRPC_TAKES_LOGGER
    if (xpd_settings.log_format == XPD_LOG_JSON)
        gpr_set_log_function(capture_line);
#endif
    xpd_rpc_init();
    queue = grpc_completion_queue_create_for_next(NULL);
    xpd_servers_open(queue);
    xpd_calls_open(queue, methods);
    xpd_status_t status = open_gates(address);
    if (status == XPD_OK)
        status = xpd_thread_start(&thread, "xpd-rpc", serve, NULL);
    if (status != XPD_OK) {
        char cause[XPD_MESSAGE_BYTES]; /* A handler may yet run on this thread. */
        snprintf(cause, sizeof cause, "%s", xpd_last_error());
        close_calls();
        xpd_servers_cancel_calls();
        xpd_calls_serve();
        destroy();
        xpd_set_error("%s", cause);
    }
    return status;
}

void xpd_rpc_stop(void)
{
    /* Clients of open calls get a moment to read their last messages. */
    struct timespec deadline = xpd_deadline(close_calls() ? FAREWELL_SECONDS * XPD_SECOND : 0);
    if (pthread_timedjoin_np(thread, NULL, &deadline) != 0) {
        xpd_servers_cancel_calls();
        pthread_join(thread, NULL);
    }
    destroy();
}
