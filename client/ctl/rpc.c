#include "client/ctl/rpc.h"

#include <grpc/grpc_security.h>
#include <string.h>

typedef struct {
    grpc_status_code code;
    char cause[XPD_MESSAGE_BYTES];
    grpc_byte_buffer *reply;
} outcome_t;

static grpc_channel *open_channel(const char *address)
{
    grpc_arg settings[] = {
        /* Or $http_proxy would be obeyed, even for loopback. */
        xpd_rpc_setting(GRPC_ARG_ENABLE_HTTP_PROXY, 0),
        /* The status of many large groups passes the default of 4 MiB. */
        xpd_rpc_setting(GRPC_ARG_MAX_RECEIVE_MESSAGE_LENGTH, 256 << 20),
    };
    /* Without a scheme, a host named "unix" would be taken for one. */
    char target[sizeof "dns:///" + XPD_ADDRESS_TEXT];
    snprintf(target, sizeof target, "dns:///%s", address);
    grpc_channel_credentials *plaintext = grpc_insecure_credentials_create();
    grpc_channel *channel = grpc_channel_create(
        target, plaintext, &(grpc_channel_args){sizeof settings / sizeof *settings, settings});
    grpc_channel_credentials_release(plaintext);
    return channel;
}

static void exchange(grpc_call *call, grpc_completion_queue *queue, const ProtobufCMessage *request,
                     outcome_t *outcome)
{
    grpc_metadata_array headers, trailers;
    grpc_metadata_array_init(&headers);
    grpc_metadata_array_init(&trailers);
    grpc_slice cause = grpc_empty_slice();
    grpc_byte_buffer *packed = xpd_rpc_pack(request);
    const grpc_op ops[] = {
        {.op = GRPC_OP_SEND_INITIAL_METADATA},
        {.op = GRPC_OP_SEND_MESSAGE, .data.send_message.send_message = packed},
        {.op = GRPC_OP_SEND_CLOSE_FROM_CLIENT},
        {.op = GRPC_OP_RECV_INITIAL_METADATA,
         .data.recv_initial_metadata.recv_initial_metadata = &headers},
        {.op = GRPC_OP_RECV_MESSAGE, .data.recv_message.recv_message = &outcome->reply},
        {.op = GRPC_OP_RECV_STATUS_ON_CLIENT,
         .data.recv_status_on_client = {.trailing_metadata = &trailers,
                                        .status = &outcome->code,
                                        .status_details = &cause}},
    };
    /* The call's own deadline bounds the wait. */
    if (grpc_call_start_batch(call, ops, sizeof ops / sizeof *ops, outcome, NULL) == GRPC_CALL_OK)
        grpc_completion_queue_next(queue, gpr_inf_future(GPR_CLOCK_MONOTONIC), NULL);
    xpd_rpc_slice_text(cause, outcome->cause, sizeof outcome->cause);
    grpc_byte_buffer_destroy(packed);
    grpc_slice_unref(cause);
    grpc_metadata_array_destroy(&trailers);
    grpc_metadata_array_destroy(&headers);
}

static xpd_status_t explain(const outcome_t *outcome, const char *address, double timeout_s)
{
    /* gRPC ends a chain of causes with the system's, which is the one that helps. */
    const char *last = strrchr(outcome->cause, ':');
    switch (outcome->code) {
    case GRPC_STATUS_UNAVAILABLE:
        return xpd_fail(XPD_ERR_NO_DAEMON,
                        "no daemon answers at %s (%s); start expertd, or give its --listen address "
                        "with --addr",
                        address, last && last[1] == ' ' ? last + 2 : outcome->cause);
    case GRPC_STATUS_DEADLINE_EXCEEDED:
        return xpd_fail(XPD_ERR_TIMEOUT, "no daemon answered at %s within %g s (see --timeout)",
                        address, timeout_s);
    case GRPC_STATUS_UNIMPLEMENTED:
        return xpd_fail(XPD_ERR_UNSUPPORTED,
                        "the server at %s lacks this call, so it may not be expertd: %s", address,
                        outcome->cause);
    default:
        return xpd_fail(XPD_ERR_SYSTEM, "the call to %s failed with gRPC status %d: %s", address,
                        outcome->code, outcome->cause);
    }
}

xpd_status_t xpd_ctl_call(const xpd_address_t *address, double timeout_s, const xpd_rpc_t *rpc,
                          ProtobufCMessage **reply)
{
    char text[XPD_ADDRESS_TEXT];
    xpd_rpc_init();
    grpc_channel *channel = open_channel(xpd_address_text(address, text));
    grpc_completion_queue *queue = grpc_completion_queue_create_for_next(NULL);
    gpr_timespec deadline =
        gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC),
                     gpr_time_from_micros((int64_t)(timeout_s * 1e6), GPR_TIMESPAN));
    grpc_call *call =
        grpc_channel_create_call(channel, NULL, GRPC_PROPAGATE_DEFAULTS, queue,
                                 grpc_slice_from_static_string(rpc->path), NULL, deadline, NULL);
    outcome_t outcome = {.code = GRPC_STATUS_INTERNAL};
    exchange(call, queue, rpc->request, &outcome);

    xpd_status_t status = XPD_OK;
    *reply = NULL;
    if (outcome.code != GRPC_STATUS_OK)
        status = explain(&outcome, text, timeout_s);
    else if (outcome.reply)
        *reply = xpd_rpc_unpack(rpc->reply_type, outcome.reply);
    if (status == XPD_OK && !*reply)
        status = xpd_fail(XPD_ERR_SYSTEM, "the reply from %s is not a valid %s", text,
                          rpc->reply_type->name);

    if (outcome.reply)
        grpc_byte_buffer_destroy(outcome.reply);
    grpc_call_unref(call);
    grpc_completion_queue_shutdown(queue);
    grpc_completion_queue_destroy(queue);
    grpc_channel_destroy(channel);
    grpc_shutdown_blocking();
    return status;
}
