/* expertctl health */
#include "client/ctl/commands.h"
#include "client/ctl/rpc.h"

#include <grpc/health/v1/health.pb-c.h>

static int health_of(const ProtobufCMessage *reply)
{
    return (int)((const Grpc__Health__V1__HealthCheckResponse *)reply)->status;
}

static bool is_serving(const ProtobufCMessage *reply)
{
    return health_of(reply) == GRPC__HEALTH__V1__HEALTH_CHECK_RESPONSE__SERVING_STATUS__SERVING;
}

static void print(const ProtobufCMessage *reply)
{
    const ProtobufCEnumValue *value = protobuf_c_enum_descriptor_get_value(
        &grpc__health__v1__health_check_response__serving_status__descriptor, health_of(reply));
    puts(value ? value->name : "UNKNOWN");
}

int xpd_ctl_health(int argc, char **argv)
{
    Grpc__Health__V1__HealthCheckRequest request = GRPC__HEALTH__V1__HEALTH_CHECK_REQUEST__INIT;
    /* By name, so that another program's healthy server does not pass for a daemon. */
    request.service = XPD_CONTROL_SERVICE;
    const xpd_rpc_command_t command = {
        .about = "Asks a daemon whether it is ready: serving, and not draining. The exit status is "
                 "0 only\n"
                 "if it is.",
        .rpc = {XPD_HEALTH_CHECK_PATH, &request.base,
                &grpc__health__v1__health_check_response__descriptor},
        .print = print,
        .is_good = is_serving,
    };
    return xpd_ctl_run_rpc(&command, argc, argv);
}
