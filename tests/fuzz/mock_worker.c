#include "tests/fuzz/mock_worker.h"

#include "server/ucx/library.h"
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

void xpd_endpoint_send(xpd_endpoint_t *endpoint, const void *header, size_t header_bytes,
                       const xpd_bytes_t *data, xpd_send_mode_t mode, xpd_completion_t *transfer)
{
    (void)mode;
    sent_t *sent = calloc(1, sizeof *sent + data->bytes);
    REQUIRE(sent && endpoint->ucx && header_bytes == sizeof sent->header);
    memcpy(&sent->header, header, header_bytes);
    sent->bytes = data->bytes;
    if (data->bytes)
        memcpy(sent->data, data->at, data->bytes);
    *find(UINT32_MAX) = sent;
    transfer->done(transfer, !mock_transfers_fail);
}

void xpd_worker_pull(xpd_worker_t *worker, xpd_arrival_t *arrival, const xpd_bytes_t *to,
                     xpd_completion_t *transfer)
{
    (void)worker;
    REQUIRE(arrival->rendezvous && to->bytes == arrival->bytes);
    arrival->pulled = true;
    memcpy(to->at, arrival->data, to->bytes);
    transfer->done(transfer, !mock_transfers_fail);
}

bool xpd_worker_progress(xpd_worker_t *worker)
{
    (void)worker;
    return mock_progress && mock_progress();
}

void xpd_endpoint_open(xpd_endpoint_t *endpoint, xpd_worker_t *worker, const void *address,
                       size_t bytes)
{
    (void)worker, (void)bytes;
    *endpoint = (xpd_endpoint_t){.ucx = (void *)address};
}

void xpd_endpoint_close(xpd_endpoint_t *endpoint)
{
    *endpoint = (xpd_endpoint_t){0};
}

xpd_status_t xpd_worker_open(const xpd_worker_options_t *options, xpd_receiver_t *receiver,
                             void *context, xpd_worker_t **opened)
{
    (void)options, (void)receiver, (void)context, (void)opened;
    return xpd_fail(XPD_ERR_UNSUPPORTED, "a fuzzer has no network");
}

void xpd_worker_close(xpd_worker_t *worker)
{
    (void)worker;
}

void *xpd_worker_address(const xpd_worker_t *worker, size_t *bytes)
{
    (void)worker;
    *bytes = 0;
    return NULL;
}

bool xpd_worker_takes_gpu_memory(const xpd_worker_t *worker)
{
    (void)worker;
    return false;
}

xpd_status_t xpd_worker_register(xpd_worker_t *worker, xpd_bytes_t *memory)
{
    (void)worker, (void)memory;
    return XPD_OK;
}

void xpd_worker_unregister(xpd_worker_t *worker, xpd_bytes_t *memory)
{
    (void)worker, (void)memory;
}

int xpd_worker_arm(xpd_worker_t *worker)
{
    (void)worker;
    return -1;
}

const char *xpd_ucx_configure(bool gpus)
{
    (void)gpus;
    return "";
}

const char *xpd_ucx_version(void)
{
    return "";
}

bool xpd_ucx_takes_gpus(void)
{
    return false;
}
