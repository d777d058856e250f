#include "tests/fuzz/mock_worker.h"

#include "server/transports/ucx/library.h"
#include "tests/fuzz/fuzz.h"

#include <stdlib.h>
#include <string.h>

bool (*mock_progress)(void);
bool mock_transfers_fail;

static sent_t *oldest;

static sent_t **find(uint32_t skip)
{
    sent_t **link = &oldest;
    for (; *link && skip; skip--)
        link = &(*link)->next;
    return link;
}

sent_t *mock_take_sent(uint32_t skip)
{
    sent_t **link = find(skip), *sent = *link;
    if (sent)
        *link = sent->next;
    return sent;
}

static void send_message(xpd_endpoint_t *endpoint, const void *header, size_t header_bytes,
                         const xpd_bytes_t *data, xpd_send_mode_t mode, xpd_completion_t *transfer)
{
    (void)mode;
    sent_t *sent = calloc(1, sizeof *sent + data->bytes);
    REQUIRE(sent && endpoint->connection && header_bytes == sizeof sent->header);
    memcpy(&sent->header, header, header_bytes);
    sent->bytes = data->bytes;
    if (data->bytes)
        memcpy(sent->data, data->at, data->bytes);
    *find(UINT32_MAX) = sent;
    transfer->done(transfer, !mock_transfers_fail);
}

static void pull(xpd_worker_t *worker, xpd_arrival_t *arrival, const xpd_bytes_t *to,
                 xpd_completion_t *transfer)
{
    (void)worker;
    REQUIRE(arrival->rendezvous && to->bytes == arrival->bytes);
    arrival->pulled = true;
    memcpy(to->at, arrival->data, to->bytes);
    transfer->done(transfer, !mock_transfers_fail);
}

static bool progress(xpd_worker_t *worker)
{
    (void)worker;
    return mock_progress && mock_progress();
}

static void connect_to(xpd_endpoint_t *endpoint, const void *address, size_t bytes)
{
    (void)bytes;
    endpoint->connection = (void *)address;
}

static void disconnect(xpd_endpoint_t *endpoint)
{
    (void)endpoint;
}

static void close_worker(xpd_worker_t *worker)
{
    (void)worker;
}

static int arm(xpd_worker_t *worker)
{
    (void)worker;
    return -1;
}

const xpd_transport_t xpd_ucx_transport = {.close = close_worker,
                                           .progress = progress,
                                           .arm = arm,
                                           .pull = pull,
                                           .connect = connect_to,
                                           .disconnect = disconnect,
                                           .send = send_message};
xpd_worker_t mock_worker = {.transport = &xpd_ucx_transport};

const char *xpd_ucx_configure(void)
{
    return "";
}

void xpd_ucx_leave_cuda_alone(void)
{
}

xpd_ucx_device_t xpd_ucx_ask(const char *port)
{
    (void)port;
    return (xpd_ucx_device_t){0};
}

const char *xpd_ucx_version(void)
{
    return "";
}

bool xpd_ucx_takes_gpus(void)
{
    return false;
}
