/* grpc.health.v1.Health */
#include "server/devices.h"
#include "server/groups/groups.h"
#include "server/rpc/handlers.h"

#include <grpc/health/v1/health.pb-c.h>
#include <stdatomic.h>
#include <string.h>

#define HEALTH(status) GRPC__HEALTH__V1__HEALTH_CHECK_RESPONSE__SERVING_STATUS__##status
#define LIVENESS "liveness"
#define READINESS "readiness"

static atomic_bool is_serving = true;

static const char *service_of(const ProtobufCMessage *request)
{
    return ((const Grpc__Health__V1__HealthCheckRequest *)request)->service;
}

static bool means_readiness(const char *service)
{
    return !*service || strcmp(service, READINESS) == 0 ||
           strcmp(service, XPD_CONTROL_SERVICE) == 0;
}

static bool is_known(const char *service)
{
    return means_readiness(service) || strcmp(service, LIVENESS) == 0;
}

static bool is_ready(void)
{
    return is_serving && !xpd_is_draining() && xpd_devices_status() == XPD_OK;
}

grpc_status_code xpd_handle_health_watch(xpd_call_t *call, const ProtobufCMessage *request)
{
    Grpc__Health__V1__HealthCheckResponse reply = GRPC__HEALTH__V1__HEALTH_CHECK_RESPONSE__INIT;
    if (means_readiness(service_of(request)))
        reply.status = is_ready() ? HEALTH(SERVING) : HEALTH(NOT_SERVING);
    else
        reply.status = is_known(service_of(request)) ? HEALTH(SERVING) : HEALTH(SERVICE_UNKNOWN);
    /* A watcher hears only of changes. */
    uint64_t *told = xpd_call_cursor(call);
    if (*told != reply.status)
        xpd_call_reply(call, &reply.base);
    *told = reply.status;
    return GRPC_STATUS_OK;
}

grpc_status_code xpd_handle_health_check(xpd_call_t *call, const ProtobufCMessage *request)
{
    /* NOT_SERVING has no room for a cause. kubelet puts that of an error in the pod's events. */
    if (means_readiness(service_of(request)) && xpd_devices_status() != XPD_OK)
        return xpd_call_fail(GRPC_STATUS_FAILED_PRECONDITION, "not ready: %s", xpd_last_error());
    if (is_known(service_of(request)))
        return xpd_handle_health_watch(call, request);

    return xpd_call_fail(GRPC_STATUS_NOT_FOUND,
                         "unknown service \"%.128s\"; there are \"" LIVENESS "\", \"" READINESS
                         "\", \"\" and \"" XPD_CONTROL_SERVICE "\"",
                         service_of(request));
}

bool xpd_rpc_is_serving(void)
{
    return is_serving;
}

void xpd_rpc_turn_unready(void)
{
    is_serving = false;
    xpd_rpc_tell_health();
}
