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

void xpd_worker_close(xpd_worker_t *worker)
{
    worker->transport->close(worker);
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

bool xpd_worker_progress(xpd_worker_t *worker)
{
    return worker->transport->progress(worker);
}

int xpd_worker_arm(xpd_worker_t *worker)
{
    return worker->transport->arm(worker);
}

void xpd_worker_pull(xpd_worker_t *worker, xpd_arrival_t *arrival, const xpd_bytes_t *to,
                     xpd_completion_t *transfer)
{
    worker->transport->pull(worker, arrival, to, transfer);
}

void xpd_worker_cut_off(xpd_worker_t *worker, const void *address, size_t bytes)
{
    if (worker->transport->cut_off)
        worker->transport->cut_off(worker, address, bytes);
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
