#include "server/rpc/server.h"

#include "server/log.h"
#include "server/peers/self.h"
#include "server/rpc/caller.h"
#include "server/rpc/handlers.h"
#include "server/rpc/port.h"
#include "server/rpc/task.h"
#include "server/settings.h"
#include "server/thread.h"

#include <grpc/support/log.h>
#include <time.h>

#define MAX_REQUEST_BYTES (64 << 10)
#define MAX_CALLS_PER_CLIENT 1024
#define FAREWELL_SECONDS 1

static const xpd_method_t *const methods[] = {
    &xpd_events_method, &xpd_probe_method,  &xpd_inspect_method, &xpd_health_check,
    &xpd_health_watch,  &xpd_reflection_v1, &xpd_status_method,  &xpd_reflection_v1alpha,
    &xpd_sync_method,   &xpd_stats_method,  &xpd_records_method, NULL,
};

static grpc_server *server;
static grpc_completion_queue *queue;
static pthread_t thread;

static void *serve(void *unused)
{
    xpd_calls_serve();
    return unused;
}

static void capture_line(gpr_log_func_args *line)
{
    xpd_log("gRPC %s: %s", gpr_log_severity_string(line->severity), line->message);
}

static void create(void)
{
    if (xpd_settings.log_format == XPD_LOG_JSON)
        gpr_set_log_function(capture_line);
    grpc_arg settings[] = {
        /* Or two daemons would share one port without a word. */
        xpd_rpc_setting(GRPC_ARG_ALLOW_REUSEPORT, 0),
        xpd_rpc_setting(GRPC_ARG_MAX_RECEIVE_MESSAGE_LENGTH,
                        xpd_settings.peers ? XPD_MAX_STATE_BYTES : MAX_REQUEST_BYTES),
        xpd_rpc_setting(GRPC_ARG_MAX_CONCURRENT_STREAMS, MAX_CALLS_PER_CLIENT),
    };
    xpd_rpc_init();
    queue = grpc_completion_queue_create_for_next(NULL);
    server = grpc_server_create(&(grpc_channel_args){sizeof settings / sizeof *settings, settings},
                                NULL);
    grpc_server_register_completion_queue(server, queue, NULL);
}

static void destroy(void)
{
    xpd_tasks_join();
    grpc_server_destroy(server);
    grpc_completion_queue_shutdown(queue);
    grpc_completion_queue_destroy(queue);
    grpc_shutdown_blocking();
}

xpd_status_t xpd_rpc_start(xpd_address_t *address)
{
    create();
    xpd_status_t status = xpd_rpc_bind(server, address);
    xpd_self_listens(address);
    /* Even after a failure: only a server that has started can release its ports. */
    grpc_server_start(server);
    xpd_calls_open(server, queue, methods);
    if (status == XPD_OK)
        status = xpd_thread_start(&thread, "xpd-rpc", serve, NULL);
    if (status != XPD_OK) {
        xpd_calls_close();
        grpc_server_cancel_all_calls(server);
        xpd_calls_serve();
        destroy();
    }
    return status;
}

void xpd_rpc_stop(void)
{
    /* Clients of open calls get a moment to read their last messages. */
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += xpd_calls_close() ? FAREWELL_SECONDS : 0;
    if (pthread_timedjoin_np(thread, NULL, &deadline) != 0) {
        grpc_server_cancel_all_calls(server);
        pthread_join(thread, NULL);
    }
    destroy();
}
