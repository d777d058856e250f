#include "server/transports/transport.h"

xpd_status_t xpd_worker_open(const xpd_transport_t *transport, const xpd_worker_options_t *options,
                             xpd_worker_t **opened)
{
    XPD_TRY(transport->open(options, opened));
    (*opened)->transport = transport;
    (*opened)->receiver = options->receiver;
    (*opened)->context = options->context;
    return XPD_OK;
}

xpd_status_t xpd_worker_register(xpd_worker_t *worker, xpd_bytes_t *memory)
{
    const xpd_transport_t *transport = worker->transport;
    return transport->register_memory ? transport->register_memory(worker, memory) : XPD_OK;
}

void xpd_worker_unregister(xpd_worker_t *worker, xpd_bytes_t *memory)
{
    if (memory->registration)
        worker->transport->unregister_memory(worker, memory);
    memory->registration = NULL;
}

void xpd_endpoint_open(xpd_endpoint_t *endpoint, xpd_worker_t *worker, const void *address,
                       size_t bytes)
{
    *endpoint = (xpd_endpoint_t){.worker = worker};
    worker->transport->connect(endpoint, address, bytes);
}

void xpd_endpoint_close(xpd_endpoint_t *endpoint)
{
    if (endpoint->connection)
        endpoint->worker->transport->disconnect(endpoint);
    *endpoint = (xpd_endpoint_t){0};
}

void xpd_endpoint_send(xpd_endpoint_t *endpoint, const void *header, size_t header_bytes,
                       const xpd_bytes_t *data, xpd_send_mode_t mode, xpd_completion_t *transfer)
{
    endpoint->worker->transport->send(endpoint, header, header_bytes, data, mode, transfer);
}
