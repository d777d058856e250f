/* The UCX transport: active messages, and on RDMA puts. */
#include "base/error.h"
#include "server/ip.h"
#include "server/transports/transport.h"
#include "server/transports/ucx/library.h"

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucp/api/ucp.h>

#define MESSAGE_ID 1
#define RENDEZVOUS_BYTES (32U << 10)

/* What peers are told in place of the worker's address. */
typedef struct {
    char tag[8];
    xpd_ip_address_t at;
} reception_address_t;

/*
 * Where a TCP worker is connected to. An endpoint made from a worker's own address would share its
 * socket with the peer's, which then outlives it. After a partition UCX takes such a dead socket
 * for a new endpoint and aborts (1.13), or frees it while it still writes (1.22).
 */
typedef struct {
    ucp_worker_h worker;
    ucp_listener_h ucx; /* NULL if there is none. */
    reception_address_t address;
    struct guest *guests; /* The endpoints that peers have made to it. */
    bool any_failed;
} reception_t;

typedef struct {
    xpd_worker_t base;
    ucp_context_h context;
    ucp_worker_h worker;
    ucp_address_t *address;
    reception_t reception;
    bool rdma;
    int fd;
} worker_t;

static worker_t *own(xpd_worker_t *worker)
{
    return (worker_t *)worker;
}

static const char tag[8] = "listener";

typedef struct guest {
    struct guest *next;
    reception_t *reception;
    ucp_ep_h endpoint;
    bool failed;
} guest_t;

/* Does not wait for the peer. */
static void close_at_once(ucp_ep_h endpoint)
{
    const ucp_request_param_t params = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                        .flags = UCP_EP_CLOSE_FLAG_FORCE};
    void *request = ucp_ep_close_nbx(endpoint, &params);
    if (UCS_PTR_IS_PTR(request))
        ucp_request_free(request); /* It goes on by itself. */
}

static void on_guest_failure(void *context, ucp_ep_h endpoint, ucs_status_t status)
{
    (void)endpoint, (void)status;
    guest_t *guest = context;
    guest->failed = guest->reception->any_failed = true;
}

static void on_request(ucp_conn_request_h request, void *context)
{
    reception_t *reception = context;
    guest_t *guest = malloc(sizeof *guest);
    if (!guest) {
        ucp_listener_reject(reception->ucx, request);
        return;
    }
    *guest = (guest_t){reception->guests, reception, NULL, false};
    const ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST |
                                                  UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                                                  UCP_EP_PARAM_FIELD_ERR_HANDLER,
                                    .conn_request = request,
                                    .err_mode = UCP_ERR_HANDLING_MODE_PEER,
                                    .err_handler = {on_guest_failure, guest}};
    if (ucp_ep_create(reception->worker, &params, &guest->endpoint) == UCS_OK)
        reception->guests = guest;
    else
        free(guest);
}

/* Listens at its address. */
static xpd_status_t open_reception(reception_t *reception, ucp_worker_h worker)
{
    xpd_ip_address_t *address = &reception->address.at;
    reception->worker = worker;
    memcpy(reception->address.tag, tag, sizeof tag);
    const ucp_listener_params_t params = {.field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR |
                                                        UCP_LISTENER_PARAM_FIELD_CONN_HANDLER,
                                          .sockaddr = {&address->any, sizeof address->v6},
                                          .conn_handler = {on_request, reception}};
    ucs_status_t status = ucp_listener_create(worker, &params, &reception->ucx);
    ucp_listener_attr_t bound = {.field_mask = UCP_LISTENER_ATTR_FIELD_SOCKADDR};
    if (status != UCS_OK)
        reception->ucx = NULL;
    else
        status = ucp_listener_query(reception->ucx, &bound);
    if (status != UCS_OK)
        return xpd_fail(XPD_ERR_SYSTEM, "cannot listen: %s", ucs_status_string(status));
    memcpy(&address->v6, &bound.sockaddr, sizeof address->v6);
    return XPD_OK;
}

static void close_guests(reception_t *reception, bool all)
{
    reception->any_failed = false;
    for (guest_t **link = &reception->guests, *guest; (guest = *link);) {
        if (!all && !guest->failed) {
            link = &guest->next;
            continue;
        }
        *link = guest->next;
        close_at_once(guest->endpoint);
        free(guest);
    }
}

/* Does nothing to a zeroed struct. */
static void close_reception(reception_t *reception)
{
    if (!reception->ucx)
        return;
    ucp_listener_destroy(reception->ucx);
    close_guests(reception, true);
    while (ucp_worker_progress(reception->worker))
        continue;
}

#define UCX(call, ...) translate(call(__VA_ARGS__), #call)

static xpd_status_t translate(ucs_status_t status, const char *call)
{
    if (status == UCS_OK)
        return XPD_OK;
    return xpd_fail(status == UCS_ERR_NO_MEMORY ? XPD_ERR_NO_MEMORY : XPD_ERR_SYSTEM, "%s: %s",
                    call, ucs_status_string(status));
}

static void set_number(const char *variable, int32_t number)
{
    char text[16];
    snprintf(text, sizeof text, "%d", number);
    if (number >= 0)
        setenv(variable, text, 1);
}

/* Each worker has one device and one kind of transport, so UCX cannot fall back to another. */
static xpd_status_t open_context(const xpd_worker_options_t *options, worker_t *worker)
{
    if (options->rdma) {
        set_number("UCX_IB_GID_INDEX", options->gid_index);
        set_number("UCX_IB_TRAFFIC_CLASS", options->traffic_class);
        set_number("UCX_IB_SL", options->service_level);
    }
    /* Without hooks on CUDA's calls, it would keep a registration whose address has been reused. */
    if (options->gpus)
        setenv("UCX_RCACHE_ENABLE", "n", 0);
    char transports[32];
    const char *rdma = options->efa ? "srd" : "rc";
    snprintf(transports, sizeof transports, "%s%s", options->rdma ? rdma : "tcp",
             options->gpus ? ",cuda_copy" : "");
    /* Over TCP a put is not checked against its key, and EFA keeps no order. */
    const char *fence = options->rdma && !options->efa ? xpd_ucx_fence_mode() : NULL;
    worker->base.puts = fence;
    const ucp_params_t params = {.field_mask =
                                     UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED,
                                 .features = UCP_FEATURE_AM | (fence ? UCP_FEATURE_RMA : 0) |
                                             (worker->base.polled ? 0 : UCP_FEATURE_WAKEUP),
                                 .mt_workers_shared = 1};
    ucp_config_t *config;
    XPD_TRY(UCX(ucp_config_read, NULL, NULL, &config));
    xpd_status_t status = UCX(ucp_config_modify, config, "NET_DEVICES", options->device);
    if (status == XPD_OK)
        status = UCX(ucp_config_modify, config, "TLS", transports);
    if (status == XPD_OK)
        status = UCX(ucp_config_modify, config, "SOCKADDR_TLS_PRIORITY", "tcp");
    /*
     * Links have their own pings. UCX's would keep datagrams going, and it aborts if it cannot
     * send one, or (1.13) if such an endpoint is closed while it connects. Without them only a
     * read notices a dead sender, so the receiver always drives a rendezvous.
     */
    if (status == XPD_OK && options->rdma)
        status = UCX(ucp_config_modify, config, "KEEPALIVE_INTERVAL", "inf");
    if (status == XPD_OK && options->rdma && !options->efa)
        status = UCX(ucp_config_modify, config, "RNDV_SCHEME", "get_zcopy");
    if (status == XPD_OK && fence && fence[0])
        status = UCX(ucp_config_modify, config, "FENCE_MODE", fence);
    if (status == XPD_OK)
        status = UCX(ucp_init, &params, config, &worker->context);
    ucp_config_release(config);
    return status;
}

static ucs_status_t on_message(void *context, const void *header, size_t header_bytes, void *data,
                               size_t bytes, const ucp_am_recv_param_t *about)
{
    const xpd_worker_t *worker = context;
    xpd_arrival_t arrival = {header, header_bytes, data, bytes,
                             .rendezvous = about->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV};
    worker->receiver(worker->context, &arrival);
    return arrival.pulled ? UCS_INPROGRESS : UCS_OK;
}

static xpd_status_t start(const xpd_worker_options_t *options, worker_t *worker)
{
    XPD_TRY(open_context(options, worker));
    /* Not SINGLE: it is made on one thread and used on another. */
    const ucp_worker_params_t params = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                        .thread_mode = UCS_THREAD_MODE_SERIALIZED};
    XPD_TRY(UCX(ucp_worker_create, worker->context, &params, &worker->worker));
    const ucp_am_handler_param_t handler = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS |
                      UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG,
        .id = MESSAGE_ID,
        .flags = UCP_AM_FLAG_WHOLE_MSG,
        .cb = on_message,
        .arg = worker};
    XPD_TRY(UCX(ucp_worker_set_am_recv_handler, worker->worker, &handler));
    if (!worker->base.polled)
        XPD_TRY(UCX(ucp_worker_get_efd, worker->worker, &worker->fd));
    ucp_context_attr_t about = {.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES};
    XPD_TRY(UCX(ucp_context_query, worker->context, &about));
    xpd_worker_t *base = &worker->base;
    base->takes_gpu_memory = about.memory_types >> UCS_MEMORY_TYPE_CUDA & 1;
    /* Also without a listener of its own, since it may connect to one. */
    worker->reception.address.at = xpd_ip_address(&options->host, 0);
    if (!options->rdma && !options->gpus) {
        base->address = &worker->reception.address;
        base->address_bytes = sizeof worker->reception.address;
        return open_reception(&worker->reception, worker->worker);
    }
    XPD_TRY(UCX(ucp_worker_get_address, worker->worker, &worker->address, &base->address_bytes));
    base->address = worker->address;
    return XPD_OK;
}

static void close_worker(xpd_worker_t *base)
{
    worker_t *worker = own(base);
    close_reception(&worker->reception);
    if (worker->address)
        ucp_worker_release_address(worker->worker, worker->address);
    if (worker->worker)
        ucp_worker_destroy(worker->worker);
    if (worker->context)
        ucp_cleanup(worker->context);
    free(worker);
}

static xpd_status_t open_worker(const xpd_worker_options_t *options, xpd_worker_t **opened)
{
    worker_t *worker = calloc(1, sizeof *worker);
    if (!worker)
        return xpd_fail(XPD_ERR_NO_MEMORY, "cannot allocate a UCX worker");
    worker->rdma = options->rdma;
    worker->base.polled = options->efa; /* Its transport has no events. */
    xpd_status_t status = start(options, worker);
    if (status == XPD_OK)
        *opened = &worker->base;
    else
        close_worker(&worker->base);
    return status;
}

static ucs_memory_type_t type_of(const xpd_bytes_t *memory)
{
    return memory->on_gpu ? UCS_MEMORY_TYPE_CUDA : UCS_MEMORY_TYPE_HOST;
}

static xpd_status_t register_memory(xpd_worker_t *worker, xpd_bytes_t *memory)
{
    const ucp_mem_map_params_t params = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS |
                                                       UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                                                       UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
                                         .address = memory->at,
                                         .length = memory->bytes,
                                         .memory_type = type_of(memory)};
    ucp_mem_h registration;
    XPD_TRY(UCX(ucp_mem_map, own(worker)->context, &params, &registration));
    memory->registration = registration;
    return XPD_OK;
}

static void unregister_memory(xpd_worker_t *worker, xpd_bytes_t *memory)
{
    ucp_mem_unmap(own(worker)->context, memory->registration);
}

static bool progress(xpd_worker_t *worker)
{
    bool progressed = ucp_worker_progress(own(worker)->worker) != 0;
    if (own(worker)->reception.any_failed) /* Here, because UCX's callbacks may close nothing. */
        close_guests(&own(worker)->reception, false);
    return progressed;
}

static int arm(xpd_worker_t *worker)
{
    return ucp_worker_arm(own(worker)->worker) == UCS_OK ? own(worker)->fd : -1;
}

static void on_sent(void *request, ucs_status_t status, void *context)
{
    xpd_completion_t *transfer = context;
    ucp_request_free(request);
    transfer->done(transfer, status == UCS_OK);
}

static void on_pulled(void *request, ucs_status_t status, size_t bytes, void *context)
{
    (void)bytes;
    on_sent(request, status, context);
}

static ucp_request_param_t request_for(const xpd_bytes_t *memory, xpd_completion_t *transfer)
{
    return (ucp_request_param_t){.op_attr_mask =
                                     UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA |
                                     UCP_OP_ATTR_FIELD_MEMORY_TYPE |
                                     (memory->registration ? UCP_OP_ATTR_FIELD_MEMH : 0),
                                 .user_data = transfer,
                                 .memory_type = type_of(memory),
                                 .memh = memory->registration};
}

static void pull(xpd_worker_t *worker, xpd_arrival_t *arrival, const xpd_bytes_t *to,
                 xpd_completion_t *transfer)
{
    ucp_request_param_t request = request_for(to, transfer);
    request.cb.recv_am = on_pulled;
    void *started =
        ucp_am_recv_data_nbx(own(worker)->worker, arrival->data, to->at, to->bytes, &request);
    arrival->pulled = !UCS_PTR_IS_ERR(started);
    if (!UCS_PTR_IS_PTR(started))
        transfer->done(transfer, arrival->pulled);
}

static void on_failure(void *context, ucp_ep_h ucx, ucs_status_t status)
{
    (void)ucx;
    ((xpd_endpoint_t *)context)->fault = ucs_status_string(status);
}

static void connect_to(xpd_endpoint_t *endpoint, const void *address, size_t bytes)
{
    const worker_t *worker = own(endpoint->worker);
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                                            UCP_EP_PARAM_FIELD_ERR_HANDLER,
                              .err_mode = UCP_ERR_HANDLING_MODE_PEER,
                              .err_handler = {on_failure, endpoint}};
    reception_address_t listener, source = worker->reception.address;
    if (!worker->rdma && bytes == sizeof listener && memcmp(address, tag, sizeof tag) == 0) {
        memcpy(&listener, address, bytes);
        params.field_mask |= UCP_EP_PARAM_FIELD_SOCK_ADDR | UCP_EP_PARAM_FIELD_FLAGS;
        params.sockaddr = (ucs_sock_addr_t){&listener.at.any, sizeof listener.at.v6};
        params.flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER;
        /* UCX takes the device that has the source address, which a route may put on another. */
        source.at.v4.sin_port = 0;
        params.local_sockaddr = (ucs_sock_addr_t){&source.at.any, sizeof source.at.v6};
        if (source.at.any.sa_family == listener.at.any.sa_family)
            params.field_mask |= UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR;
    } else {
        params.field_mask |= UCP_EP_PARAM_FIELD_REMOTE_ADDRESS;
        params.address = address;
    }
    ucp_ep_h ucx;
    ucs_status_t status = ucp_ep_create(worker->worker, &params, &ucx);
    if (status == UCS_OK)
        endpoint->connection = ucx;
    else
        endpoint->fault = ucs_status_string(status);
}

static void disconnect(xpd_endpoint_t *endpoint)
{
    close_at_once(endpoint->connection);
}

static void send_message(xpd_endpoint_t *endpoint, const void *header, size_t header_bytes,
                         const xpd_bytes_t *data, xpd_send_mode_t mode, xpd_completion_t *transfer)
{
    /* Over TCP a rendezvous would add a round trip and spare no copy. */
    if (mode != XPD_SEND_RENDEZVOUS && !own(endpoint->worker)->rdma)
        mode = XPD_SEND_EAGER;
    /* UCX's own threshold prices a registration in, and so would have every piece copied thrice. */
    if (mode != XPD_SEND_EAGER && data->registration && data->bytes >= RENDEZVOUS_BYTES)
        mode = XPD_SEND_RENDEZVOUS;
    static const uint32_t flags[] = {
        [XPD_SEND_EAGER] = UCP_AM_SEND_FLAG_EAGER, [XPD_SEND_RENDEZVOUS] = UCP_AM_SEND_FLAG_RNDV};
    ucp_request_param_t request = request_for(data, transfer);
    request.op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS;
    request.flags = flags[mode];
    request.cb.send = on_sent;
    void *started = ucp_am_send_nbx(endpoint->connection, MESSAGE_ID, header, header_bytes,
                                    data->at, data->bytes, &request);
    if (UCS_PTR_IS_ERR(started))
        endpoint->fault = ucs_status_string(UCS_PTR_STATUS(started));
    if (!UCS_PTR_IS_PTR(started))
        transfer->done(transfer, !started);
}

static bool offer(xpd_worker_t *worker, const xpd_bytes_t *memory, xpd_wire_place_t *place)
{
    void *key;
    size_t bytes;
    if (ucp_rkey_pack(own(worker)->context, memory->registration, &key, &bytes) != UCS_OK)
        return false;
    bool fits = bytes <= sizeof place->key;
    memcpy(place->key, key, fits ? bytes : 0);
    place->address = (uint64_t)memory->at;
    ucp_rkey_buffer_release(key);
    return fits;
}

/* A put, its flag and its header. Keys belong to an endpoint, so each put unpacks its own. */
typedef struct {
    xpd_completion_t part;
    xpd_completion_t *transfer;
    uint32_t left;
    bool ok;
    ucp_rkey_h keys[2];
    uint64_t value;
} putting_t;

static void on_part(xpd_completion_t *part, bool ok)
{
    putting_t *putting = (putting_t *)part;
    putting->ok &= ok;
    if (--putting->left)
        return;
    for (int i = 0; i < 2; i++)
        if (putting->keys[i])
            ucp_rkey_destroy(putting->keys[i]);
    putting->transfer->done(putting->transfer, putting->ok);
    free(putting);
}

/* Returns false if it has failed at once. */
static bool put_part(xpd_endpoint_t *endpoint, putting_t *putting, const xpd_bytes_t *data,
                     const xpd_wire_place_t *place, uint64_t offset, ucp_rkey_h *key)
{
    if (ucp_ep_rkey_unpack(endpoint->connection, place->key, key) != UCS_OK) {
        *key = NULL;
        return false;
    }
    ucp_request_param_t request = request_for(data, &putting->part);
    request.cb.send = on_sent;
    void *started = ucp_put_nbx(endpoint->connection, data->at, data->bytes,
                                place->address + offset, *key, &request);
    putting->left += UCS_PTR_IS_PTR(started);
    return !UCS_PTR_IS_ERR(started);
}

static void put_message(xpd_endpoint_t *endpoint, const void *header, size_t header_bytes,
                        const xpd_bytes_t *data, const xpd_put_t *put, xpd_completion_t *transfer)
{
    putting_t *putting = malloc(sizeof *putting);
    if (!putting) {
        transfer->done(transfer, false);
        return;
    }
    *putting = (putting_t){{on_part}, transfer, 1, true, .value = put->value};
    const xpd_bytes_t flag = {.at = &putting->value, .bytes = sizeof putting->value};
    if (put_part(endpoint, putting, data, put->place, put->offset, &putting->keys[0]) &&
        ucp_worker_fence(own(endpoint->worker)->worker) == UCS_OK &&
        put_part(endpoint, putting, &flag, put->flag, 0, &putting->keys[1]))
        send_message(endpoint, header, header_bytes, &(xpd_bytes_t){0}, XPD_SEND_EAGER,
                     &putting->part);
    else
        on_part(&putting->part, false);
}

const xpd_transport_t xpd_ucx_transport = {.open = open_worker,
                                           .close = close_worker,
                                           .register_memory = register_memory,
                                           .unregister_memory = unregister_memory,
                                           .progress = progress,
                                           .arm = arm,
                                           .pull = pull,
                                           .connect = connect_to,
                                           .disconnect = disconnect,
                                           .send = send_message,
                                           .offer = offer,
                                           .put = put_message};
