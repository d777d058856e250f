#include "server/rpc/server.h"

#include "server/log.h"
#include "server/peers/self.h"
#include "server/rpc/gate.h"
#include "server/rpc/handlers.h"
#include "server/rpc/task.h"
#include "server/settings.h"
#include "server/thread.h"

#include <grpc/support/log.h>
#include <time.h>

#define FAREWELL_SECONDS 1

static const xpd_offer_t offers[] = {
    {&xpd_health_check, XPD_ACCESS_HEALTH},
    {&xpd_health_watch, XPD_ACCESS_HEALTH},
    {&xpd_reflection_v1, XPD_ACCESS_READ},
    {&xpd_reflection_v1alpha, XPD_ACCESS_READ},
    {&xpd_status_method, XPD_ACCESS_READ},
    {&xpd_inspect_method, XPD_ACCESS_READ},
    {&xpd_stats_method, XPD_ACCESS_READ},
    {&xpd_records_method, XPD_ACCESS_READ},
    {&xpd_events_method, XPD_ACCESS_READ},
    {&xpd_probe_method, XPD_ACCESS_ADMIN}, /* It takes bandwidth from running groups. */
    {&xpd_drain_method, XPD_ACCESS_ADMIN},
    {&xpd_evict_method, XPD_ACCESS_ADMIN},
    {&xpd_sync_method, XPD_ACCESS_PEER},
    {.method = NULL},
};

static grpc_completion_queue *queue;
static pthread_t thread;
static xpd_gate_t *main_gate, *health_gate;

static void *serve(void *unused)
{
    xpd_calls_serve();
    return unused;
}

static void capture_line(gpr_log_func_args *line)
{
    xpd_log("gRPC %s: %s", gpr_log_severity_string(line->severity), line->message);
}

static xpd_status_t open_gates(xpd_address_t *address)
{
    XPD_TRY(xpd_gate_open(address, false, &main_gate));
    xpd_self_listens(address);
    if (!xpd_settings.serves_health)
        return XPD_OK;
    xpd_address_t health = xpd_settings.health_listen;
    char text[XPD_ADDRESS_TEXT];
    XPD_TRY(xpd_gate_open(&health, true, &health_gate));
    xpd_log("health: gRPC %s", xpd_address_text(&health, text));
    return XPD_OK;
}

/* Returns whether any call was open. */
static bool close_calls(void)
{
    xpd_gate_shut(main_gate);
    xpd_gate_shut(health_gate);
    return xpd_calls_close();
}

static void destroy(void)
{
    xpd_tasks_join();
    xpd_gate_free(main_gate);
    xpd_gate_free(health_gate);
    xpd_doors_destroy();
    grpc_completion_queue_shutdown(queue);
    grpc_completion_queue_destroy(queue);
    grpc_shutdown_blocking();
}

xpd_status_t xpd_rpc_start(xpd_address_t *address)
{
    if (xpd_settings.log_format == XPD_LOG_JSON)
        gpr_set_log_function(capture_line);
    xpd_rpc_init();
    queue = grpc_completion_queue_create_for_next(NULL);
    xpd_doors_open(queue);
    xpd_calls_open(queue, offers);
    xpd_status_t status = open_gates(address);
    if (status == XPD_OK)
        status = xpd_thread_start(&thread, "xpd-rpc", serve, NULL);
    if (status != XPD_OK) {
        char cause[XPD_MESSAGE_BYTES]; /* A handler may yet run on this thread. */
        snprintf(cause, sizeof cause, "%s", xpd_last_error());
        close_calls();
        xpd_doors_cancel_calls();
        xpd_calls_serve();
        destroy();
        xpd_set_error("%s", cause);
    }
    return status;
}

void xpd_rpc_stop(void)
{
    /* Clients of open calls get a moment to read their last messages. */
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += close_calls() ? FAREWELL_SECONDS : 0;
    if (pthread_timedjoin_np(thread, NULL, &deadline) != 0) {
        xpd_doors_cancel_calls();
        pthread_join(thread, NULL);
    }
    destroy();
}
