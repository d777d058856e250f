#include "rpc/client.h"

#include "base/options.h"
#include "base/wait.h"

#include <string.h>

#define LEAST_BACKOFF_MS 100
#define ROUNDING_NS (10 * XPD_MS) /* gRPC keeps time in whole milliseconds. */

/* Runs after gRPC's own checks, which would let a wildcard stand for the name. 0 accepts. */
static int check_daemon(const char *target, const char *pem, void *name)
{
    (void)target;
    BIO *from = BIO_new_mem_buf(pem, -1);
    X509 *cert = from ? PEM_read_bio_X509(from, NULL, NULL, NULL) : NULL;
    bool is_daemon = cert && xpd_tls_is_daemon(cert, name);
    X509_free(cert);
    BIO_free(from);
    return !is_daemon;
}

static grpc_channel_credentials *credentials_of(const xpd_tls_t *tls)
{
    if (!tls)
        return grpc_insecure_credentials_create();
    const grpc_ssl_verify_peer_options check = {check_daemon, (void *)tls->flags->name, NULL};
    return grpc_ssl_credentials_create_ex(
        tls->ca, &(grpc_ssl_pem_key_cert_pair){tls->key, tls->cert}, &check, NULL);
}

grpc_channel *xpd_rpc_channel(const char *address, const xpd_tls_t *tls, int most_reply_bytes,
                              int64_t connect_ns)
{
    /* gRPC waits for the longer of the two settings, and takes none under 100 ms. */
    int64_t connect_ms =
        connect_ns / XPD_MS < LEAST_BACKOFF_MS ? LEAST_BACKOFF_MS : connect_ns / XPD_MS;
    grpc_arg settings[] = {
        /* Or $http_proxy would be obeyed, even for loopback. */
        xpd_rpc_setting(GRPC_ARG_ENABLE_HTTP_PROXY, 0),
        xpd_rpc_setting(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1),
        xpd_rpc_setting(GRPC_ARG_MAX_RECEIVE_MESSAGE_LENGTH, most_reply_bytes),
        xpd_rpc_setting(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, LEAST_BACKOFF_MS),
        xpd_rpc_setting(GRPC_ARG_MIN_RECONNECT_BACKOFF_MS, (int)connect_ms),
        /* Last, because plaintext leaves it out. */
        {.type = GRPC_ARG_STRING,
         .key = GRPC_SSL_TARGET_NAME_OVERRIDE_ARG,
         .value.string = tls ? (char *)tls->flags->name : NULL},
    };
    const grpc_channel_args all = {sizeof settings / sizeof *settings - !tls, settings};
    /* Without a scheme, a host named "unix" would be taken for one. */
    char target[sizeof "dns:///" + XPD_ADDRESS_TEXT];
    snprintf(target, sizeof target, "dns:///%s", address);
    grpc_channel_credentials *credentials = credentials_of(tls);
    grpc_channel *channel = grpc_channel_create(target, credentials, &all);
    grpc_channel_credentials_release(credentials);
    return channel;
}

static grpc_op read_reply(xpd_rpc_exchange_t *exchange)
{
    return (grpc_op){.op = GRPC_OP_RECV_MESSAGE,
                     .data.recv_message.recv_message = &exchange->reply};
}

static grpc_op read_status(xpd_rpc_exchange_t *exchange)
{
    return (grpc_op){.op = GRPC_OP_RECV_STATUS_ON_CLIENT,
                     .data.recv_status_on_client = {.trailing_metadata = &exchange->trailers,
                                                    .status = &exchange->code,
                                                    .status_details = &exchange->cause}};
}

static void create(xpd_rpc_exchange_t *exchange, grpc_channel *channel,
                   grpc_completion_queue *queue, const char *path, gpr_timespec deadline)
{
    *exchange = (xpd_rpc_exchange_t){
        .call = grpc_channel_create_call(channel, NULL, GRPC_PROPAGATE_DEFAULTS, queue,
                                         grpc_slice_from_static_string(path), NULL, deadline, NULL),
        .cause = grpc_empty_slice()};
    grpc_metadata_array_init(&exchange->headers);
    grpc_metadata_array_init(&exchange->trailers);
}

/* Also reads the first reply, and the status if that reply is to be the only one. */
static void send_request(xpd_rpc_exchange_t *exchange, const ProtobufCMessage *request, bool unary)
{
    exchange->request = xpd_rpc_pack(request);
    const grpc_op ops[] = {
        {.op = GRPC_OP_SEND_INITIAL_METADATA},
        {.op = GRPC_OP_SEND_MESSAGE, .data.send_message.send_message = exchange->request},
        {.op = GRPC_OP_SEND_CLOSE_FROM_CLIENT},
        {.op = GRPC_OP_RECV_INITIAL_METADATA,
         .data.recv_initial_metadata.recv_initial_metadata = &exchange->headers},
        read_reply(exchange),
        read_status(exchange),
    };
    /* It refuses only a batch that is wrongly made. */
    grpc_call_start_batch(exchange->call, ops, sizeof ops / sizeof *ops - !unary, exchange, NULL);
}

/* Fails with the bare cause, unless the call's status is OK. */
static xpd_status_t destroy(xpd_rpc_exchange_t *exchange)
{
    char cause[XPD_MESSAGE_BYTES];
    xpd_rpc_slice_text(exchange->cause, cause, sizeof cause);
    if (exchange->reply)
        grpc_byte_buffer_destroy(exchange->reply);
    grpc_byte_buffer_destroy(exchange->request);
    grpc_slice_unref(exchange->cause);
    grpc_metadata_array_destroy(&exchange->trailers);
    grpc_metadata_array_destroy(&exchange->headers);
    grpc_call_unref(exchange->call);
    exchange->call = NULL;
    if (exchange->code == GRPC_STATUS_OK)
        return XPD_OK;
    /* gRPC ends a chain of causes with the system's, which is the one that helps. */
    const char *last = exchange->code == GRPC_STATUS_UNAVAILABLE ? strrchr(cause, ':') : NULL;
    return xpd_fail(XPD_ERR_SYSTEM, "%s", last && last[1] == ' ' ? last + 2 : cause);
}

static xpd_status_t unpack(const xpd_rpc_exchange_t *exchange,
                           const ProtobufCMessageDescriptor *type, ProtobufCMessage **reply)
{
    *reply = exchange->reply ? xpd_rpc_unpack(type, exchange->reply) : NULL;
    return *reply ? XPD_OK : xpd_fail(XPD_ERR_SYSTEM, "the reply is not a valid %s", type->name);
}

void xpd_rpc_exchange_start(xpd_rpc_exchange_t *exchange, grpc_channel *channel,
                            grpc_completion_queue *queue, const char *path,
                            const ProtobufCMessage *request, int64_t timeout_ns)
{
    create(exchange, channel, queue, path, xpd_rpc_after(timeout_ns));
    exchange->deadline = xpd_now_ns() + timeout_ns;
    send_request(exchange, request, true);
}

xpd_status_t xpd_rpc_exchange_finish(xpd_rpc_exchange_t *exchange,
                                     const ProtobufCMessageDescriptor *type,
                                     ProtobufCMessage **reply)
{
    *reply = NULL;
    /* An attempt to connect may end with the call, and gRPC then reports either first. */
    if (exchange->code == GRPC_STATUS_UNAVAILABLE &&
        xpd_now_ns() >= exchange->deadline - ROUNDING_NS) {
        exchange->code = GRPC_STATUS_DEADLINE_EXCEEDED;
        grpc_slice_unref(exchange->cause);
        exchange->cause = grpc_slice_from_static_string("Deadline Exceeded");
    }
    if (exchange->code != GRPC_STATUS_OK)
        return destroy(exchange);
    xpd_status_t status = unpack(exchange, type, reply);
    destroy(exchange);
    return status;
}

static void run_op(xpd_rpc_exchange_t *exchange, grpc_completion_queue *queue, grpc_op op)
{
    grpc_call_start_batch(exchange->call, &op, 1, exchange, NULL);
    grpc_completion_queue_next(queue, gpr_inf_future(GPR_CLOCK_MONOTONIC), NULL);
}

xpd_status_t xpd_rpc_stream(grpc_channel *channel, const char *path,
                            const ProtobufCMessage *request, const ProtobufCMessageDescriptor *type,
                            xpd_status_t (*take)(const ProtobufCMessage *reply))
{
    grpc_completion_queue *queue = grpc_completion_queue_create_for_next(NULL);
    xpd_rpc_exchange_t exchange;
    create(&exchange, channel, queue, path, gpr_inf_future(GPR_CLOCK_MONOTONIC));
    send_request(&exchange, request, false);
    grpc_completion_queue_next(queue, gpr_inf_future(GPR_CLOCK_MONOTONIC), NULL);
    xpd_status_t status = XPD_OK;
    while (exchange.reply) {
        ProtobufCMessage *reply;
        status = unpack(&exchange, type, &reply);
        if (status == XPD_OK)
            status = take(reply);
        protobuf_c_message_free_unpacked(reply, NULL);
        if (status != XPD_OK)
            break;
        grpc_byte_buffer_destroy(exchange.reply);
        exchange.reply = NULL;
        run_op(&exchange, queue, read_reply(&exchange));
    }
    if (status == XPD_OK)
        run_op(&exchange, queue, read_status(&exchange));
    xpd_status_t ending = destroy(&exchange); /* Which cancels a call that has not ended. */
    grpc_completion_queue_shutdown(queue);
    grpc_completion_queue_destroy(queue);
    return status == XPD_OK ? ending : status;
}
