#include "client/ctl/rpc.h"

#include "base/wait.h"
#include "proto/rpc_client.h"

/* The status of many large groups passes gRPC's default of 4 MiB. */
#define MOST_REPLY_BYTES (256 << 20)

static xpd_status_t explain(grpc_status_code code, const char *address, double timeout_s)
{
    switch (code) {
    case GRPC_STATUS_OK:
        return xpd_fail(XPD_ERR_SYSTEM, "the call to %s failed: %s", address, xpd_last_error());
    case GRPC_STATUS_UNAVAILABLE:
        return xpd_fail(XPD_ERR_NO_DAEMON,
                        "no daemon answers at %s (%s); start expertd, or give its --listen address "
                        "with --addr",
                        address, xpd_last_error());
    case GRPC_STATUS_DEADLINE_EXCEEDED:
        return xpd_fail(XPD_ERR_TIMEOUT, "no daemon answered at %s within %g s (see --timeout)",
                        address, timeout_s);
    case GRPC_STATUS_UNIMPLEMENTED:
        return xpd_fail(XPD_ERR_UNSUPPORTED,
                        "the server at %s lacks this call, so it may not be expertd: %s", address,
                        xpd_last_error());
    default:
        return xpd_fail(XPD_ERR_SYSTEM, "the call to %s failed with gRPC status %d: %s", address,
                        code, xpd_last_error());
    }
}

xpd_status_t xpd_ctl_call(const xpd_address_t *address, double timeout_s, const xpd_rpc_t *rpc,
                          ProtobufCMessage **reply)
{
    char text[XPD_ADDRESS_TEXT];
    xpd_rpc_init();
    grpc_channel *channel = xpd_rpc_channel(xpd_address_text(address, text), MOST_REPLY_BYTES);
    grpc_completion_queue *queue = grpc_completion_queue_create_for_next(NULL);
    xpd_rpc_exchange_t exchange;
    xpd_rpc_exchange_start(&exchange, channel, queue, rpc->path, rpc->request,
                           (int64_t)(timeout_s * XPD_SECOND));
    /* The call's own deadline bounds the wait. */
    grpc_completion_queue_next(queue, gpr_inf_future(GPR_CLOCK_MONOTONIC), NULL);
    xpd_status_t status = xpd_rpc_exchange_finish(&exchange, rpc->reply_type, reply);
    if (status != XPD_OK)
        status = explain(exchange.code, text, timeout_s);
    grpc_completion_queue_shutdown(queue);
    grpc_completion_queue_destroy(queue);
    grpc_channel_destroy(channel);
    grpc_shutdown_blocking();
    return status;
}
