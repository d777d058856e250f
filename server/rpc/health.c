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

static void report(xpd_call_t *call, const ProtobufCMessage *request)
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
}

static void check(xpd_call_t *call, const ProtobufCMessage *request)
{
    /* NOT_SERVING has no room for a cause. kubelet puts that of an error in the pod's events. */
    if (means_readiness(service_of(request)) && xpd_devices_status() != XPD_OK)
        xpd_call_end(call, GRPC_STATUS_FAILED_PRECONDITION, "not ready: %s", xpd_last_error());
    else if (is_known(service_of(request)))
        report(call, request);
    else
        xpd_call_end(call, GRPC_STATUS_NOT_FOUND,
                     "unknown service \"%.128s\"; there are \"" LIVENESS "\", \"" READINESS
                     "\", \"\" and \"" XPD_CONTROL_SERVICE "\"",
                     service_of(request));
}

bool xpd_rpc_is_serving(void)
{
    return is_serving;
}

void xpd_rpc_tell_health(void)
{
    xpd_calls_refresh(&xpd_health_watch);
}

void xpd_rpc_turn_unready(void)
{
    is_serving = false;
    xpd_rpc_tell_health();
}

const xpd_method_t xpd_health_check = {XPD_HEALTH_CHECK_PATH, XPD_METHOD_UNARY, XPD_ACCESS_HEALTH,
                                       &grpc__health__v1__health_check_request__descriptor, check};
const xpd_method_t xpd_health_watch = {"/grpc.health.v1.Health/Watch", XPD_METHOD_WATCH,
                                       XPD_ACCESS_HEALTH,
                                       &grpc__health__v1__health_check_request__descriptor, report};
