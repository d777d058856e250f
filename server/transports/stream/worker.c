/* The stream transport: checked frames on TCP, under the daemons' TLS if they have it. */
#include "server/peers/peer.h"
#include "server/transports/stream/ends.h"

#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#define EVENTS 16

static xpd_stream_worker_t *own(xpd_worker_t *worker)
{
    return (xpd_stream_worker_t *)worker;
}

static void admit_newcomers(xpd_stream_worker_t *worker)
{
    for (xpd_newcomer_t *each = atomic_exchange(&worker->newcomers, NULL), *next; each;
         each = next) {
        next = each->next;
        xpd_inlets_admit(worker, each->socket, &each->hello);
        free(each);
    }
}

static void close_worker(xpd_worker_t *base)
{
    xpd_stream_worker_t *worker = own(base);
    admit_newcomers(worker);
    xpd_inlets_close(worker, 0);
    xpd_finished_drain(&worker->finished);
    pthread_mutex_destroy(&worker->finished.lock);
    close(worker->finished.wake_fd);
    close(worker->epoll);
    free(worker);
}

static xpd_status_t open_worker(const xpd_worker_options_t *options, xpd_worker_t **opened)
{
    xpd_stream_worker_t *worker = malloc(sizeof *worker);
    if (!worker)
        return xpd_fail(XPD_ERR_NO_MEMORY, "cannot allocate a worker");
    *worker = (xpd_stream_worker_t){.base = {.address = &worker->address,
                                             .address_bytes = sizeof worker->address,
                                             .lanes = options->streams > 1 ? options->streams : 0},
                                    .address = {.id = xpd_random_id(), .host = options->host},
                                    .epoll = epoll_create1(EPOLL_CLOEXEC),
                                    .finished.wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
    pthread_mutex_init(&worker->finished.lock, NULL);
    STAILQ_INIT(&worker->finished.pieces);
    if (epoll_ctl(worker->epoll, EPOLL_CTL_ADD, worker->finished.wake_fd,
                  &(struct epoll_event){EPOLLIN, {.ptr = NULL}}) != 0) {
        close_worker(&worker->base);
        return xpd_fail(XPD_ERR_SYSTEM, "cannot watch sockets, for want of descriptors or memory");
    }
    *opened = &worker->base;
    return XPD_OK;
}

static bool progress(xpd_worker_t *base)
{
    xpd_stream_worker_t *worker = own(base);
    struct epoll_event events[EVENTS];
    int count = epoll_wait(worker->epoll, events, EVENTS, 0);
    bool woken = false, had_more = worker->has_more;
    for (int i = 0; i < count; i++) {
        xpd_watched_t *end = events[i].data.ptr;
        if (end)
            end->serve(end, events[i].events);
        else
            woken = true;
    }
    /* Only now, because these free ends that the events may name. */
    if (woken) {
        eventfd_read(worker->finished.wake_fd, &(eventfd_t){0});
        admit_newcomers(worker);
        worker->draining = true;
        xpd_finished_drain(&worker->finished);
        worker->draining = false;
    }
    if (!worker->bulk_flows)
        xpd_outlets_release(worker);
    worker->bulk_flows = false;
    if (worker->unsettled)
        xpd_inlets_settle(worker);
    return count > 0 || had_more;
}

static int arm(xpd_worker_t *worker)
{
    return own(worker)->has_more || own(worker)->holder ? -1 : own(worker)->epoll;
}

static void pull(xpd_worker_t *worker, xpd_arrival_t *arrival, const xpd_bytes_t *to,
                 xpd_completion_t *transfer)
{
    (void)worker;
    xpd_piece_t *piece = arrival->data;
    piece->parts[1].iov_base = to->at;
    piece->transfer = transfer;
    arrival->pulled = true;
}

static void cut_off(xpd_worker_t *worker, const void *address, size_t bytes)
{
    xpd_stream_address_t from = {0};
    if (bytes == sizeof from)
        memcpy(&from, address, bytes);
    if (from.id)
        xpd_inlets_close(own(worker), from.id);
}

const xpd_transport_t xpd_stream_transport = {.open = open_worker,
                                              .close = close_worker,
                                              .progress = progress,
                                              .arm = arm,
                                              .pull = pull,
                                              .cut_off = cut_off,
                                              .connect = xpd_outlet_connect,
                                              .disconnect = xpd_outlet_disconnect,
                                              .send = xpd_outlet_send};

xpd_stream_address_t *xpd_stream_address(xpd_worker_t *worker)
{
    return &own(worker)->address;
}

xpd_status_t xpd_stream_adopt(xpd_worker_t *worker, int fd, SSL *ssl, const xpd_hello_t *hello)
{
    xpd_stream_worker_t *stream = own(worker);
    if (hello->magic != XPD_HELLO_MAGIC || hello->lanes > XPD_MAX_LANES ||
        hello->lane > hello->lanes)
        return xpd_fail(XPD_ERR_INVALID, "it does not begin as a daemon's would");
    if (hello->to != stream->address.id)
        return xpd_fail(XPD_ERR_INVALID, "it is meant for another daemon");
    xpd_newcomer_t *newcomer = malloc(sizeof *newcomer);
    if (!newcomer)
        return xpd_fail(XPD_ERR_NO_MEMORY, "there is no memory for it");
    *newcomer = (xpd_newcomer_t){stream->newcomers, xpd_socket_adopt(fd, ssl), *hello};
    /* Pairs with the exchange in admit_newcomers(), publishing the socket. */
    while (!atomic_compare_exchange_weak(&stream->newcomers, &newcomer->next, newcomer))
        continue;
    eventfd_write(stream->finished.wake_fd, 1);
    return XPD_OK;
}
