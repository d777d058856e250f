#include "client/ctl/rpc.h"

#include "base/wait.h"
#include "rpc/client.h"

#define CONNECT_NS (20 * XPD_SECOND) /* As gRPC would have it. */
/* The status of many large groups passes gRPC's default of 4 MiB. */
#define MOST_REPLY_BYTES (256 << 20)

xpd_tls_flags_t xpd_ctl_tls;

xpd_status_t xpd_ctl_check_target(const char *addr, xpd_address_t *address)
{
    XPD_TRY(xpd_address_parse("--addr", addr, address));
    XPD_TRY(xpd_check_range("the port of --addr", address->port, 1, UINT16_MAX));
    return xpd_tls_flags_check(&xpd_ctl_tls);
}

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
    case GRPC_STATUS_PERMISSION_DENIED:
        return xpd_fail(XPD_ERR_DENIED, "the daemon at %s refuses: %s", address, xpd_last_error());
    case GRPC_STATUS_FAILED_PRECONDITION:
    case GRPC_STATUS_INVALID_ARGUMENT:
    case GRPC_STATUS_NOT_FOUND:
    case GRPC_STATUS_RESOURCE_EXHAUSTED:
        return xpd_fail(XPD_ERR_SYSTEM, "the daemon at %s answers: %s", address, xpd_last_error());
    default:
        return xpd_fail(XPD_ERR_SYSTEM, "the call to %s failed with gRPC status %d: %s", address,
                        code, xpd_last_error());
    }
}

typedef struct {
    char address[XPD_ADDRESS_TEXT];
    xpd_tls_t files;
    const xpd_tls_t *tls; /* NULL for plaintext. */
    grpc_channel *channel;
} line_t;

/* Hang up even after a failure. */
static xpd_status_t dial(line_t *line, const xpd_address_t *address)
{
    *line = (line_t){0};
    if (xpd_ctl_tls.cert) {
        XPD_TRY(xpd_tls_read(&xpd_ctl_tls, &line->files));
        XPD_TRY(xpd_tls_parse(&line->files));
        line->tls = &line->files;
    }
    xpd_rpc_init();
    line->channel = xpd_rpc_channel(xpd_address_text(address, line->address), line->tls,
                                    MOST_REPLY_BYTES, CONNECT_NS);
    return XPD_OK;
}

static void hang_up(line_t *line)
{
    xpd_tls_free(&line->files);
    if (!line->channel)
        return;
    grpc_channel_destroy(line->channel);
    grpc_shutdown_blocking();
}

static xpd_status_t call(const line_t *line, const xpd_address_t *address, double timeout_s,
                         const xpd_rpc_t *rpc, ProtobufCMessage **reply)
{
    grpc_completion_queue *queue = grpc_completion_queue_create_for_next(NULL);
    xpd_rpc_exchange_t exchange;
    xpd_rpc_exchange_start(&exchange, line->channel, queue, rpc->path, rpc->request,
                           (int64_t)(timeout_s * XPD_SECOND));
    /* The call's own deadline bounds the wait. */
    grpc_completion_queue_next(queue, gpr_inf_future(GPR_CLOCK_MONOTONIC), NULL);
    xpd_status_t status = xpd_rpc_exchange_finish(&exchange, rpc->reply_type, reply);
    grpc_completion_queue_shutdown(queue);
    grpc_completion_queue_destroy(queue);
    if (exchange.code == GRPC_STATUS_UNAVAILABLE)
        XPD_TRY(xpd_ctl_blame_tls(address, line->tls, timeout_s));
    return status == XPD_OK ? XPD_OK : explain(exchange.code, line->address, timeout_s);
}

xpd_status_t xpd_ctl_call(const xpd_address_t *address, double timeout_s, const xpd_rpc_t *rpc,
                          ProtobufCMessage **reply)
{
    line_t line;
    xpd_status_t status = dial(&line, address);
    if (status == XPD_OK)
        status = call(&line, address, timeout_s, rpc, reply);
    hang_up(&line);
    return status;
}

xpd_status_t xpd_ctl_stream(const xpd_address_t *address, const xpd_rpc_t *rpc,
                            xpd_status_t (*take)(const ProtobufCMessage *reply))
{
    line_t line;
    xpd_status_t status = dial(&line, address);
    if (status == XPD_OK)
        status = xpd_rpc_stream(line.channel, rpc->path, rpc->request, rpc->reply_type, take);
    hang_up(&line);
    return status;
}
