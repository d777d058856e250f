/* grpc.health.v1.Health */
#include "server/rpc/handlers.h"

#include <grpc/health/v1/health.pb-c.h>
#include <stdatomic.h>
#include <string.h>

#define HEALTH(status) GRPC__HEALTH__V1__HEALTH_CHECK_RESPONSE__SERVING_STATUS__##status

static atomic_bool is_serving = true;

static const char *service_of(const ProtobufCMessage *request)
{
    return ((const Grpc__Health__V1__HealthCheckRequest *)request)->service;
}

static bool is_known(const char *service)
{
    return !*service || strcmp(service, XPD_CONTROL_SERVICE) == 0;
}

static void report(xpd_call_t *call, const ProtobufCMessage *request)
{
    Grpc__Health__V1__HealthCheckResponse reply = GRPC__HEALTH__V1__HEALTH_CHECK_RESPONSE__INIT;
    if (is_known(service_of(request)))
        reply.status = is_serving ? HEALTH(SERVING) : HEALTH(NOT_SERVING);
    else
        reply.status = HEALTH(SERVICE_UNKNOWN);
    xpd_call_reply(call, &reply.base);
}

static void check(xpd_call_t *call, const ProtobufCMessage *request)
{
    if (is_known(service_of(request)))
        report(call, request);
    else
        xpd_call_end(call, GRPC_STATUS_NOT_FOUND,
                     "unknown service \"%.128s\"; there are \"\" and \"" XPD_CONTROL_SERVICE "\"",
                     service_of(request));
}

static void watch(xpd_call_t *call, const ProtobufCMessage *request)
{
    /* An unknown service stays unknown, so its watcher is told once. */
    if (is_known(service_of(request)) || !xpd_call_has_replied(call))
        report(call, request);
}

void xpd_rpc_set_serving(bool serving)
{
    if (atomic_exchange(&is_serving, serving) != serving)
        xpd_calls_refresh(&xpd_health_watch);
}

const xpd_method_t xpd_health_check = {XPD_HEALTH_CHECK_PATH, XPD_METHOD_UNARY,
                                       &grpc__health__v1__health_check_request__descriptor, check};
const xpd_method_t xpd_health_watch = {"/grpc.health.v1.Health/Watch", XPD_METHOD_WATCH,
                                       &grpc__health__v1__health_check_request__descriptor, watch};
