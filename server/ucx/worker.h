/*
 * Active messages through one network device. One thread owns a worker and its endpoints, and its
 * callbacks run on that thread. Only registering memory is open to other threads.
 */
#ifndef XPD_SERVER_UCX_WORKER_H
#define XPD_SERVER_UCX_WORKER_H

#include "base/error.h"

#include <stdbool.h>

typedef struct xpd_worker xpd_worker_t;

typedef struct {
    const char *device;
    bool rdma, gpus;
    int32_t gid_index, traffic_class, service_level; /* -1 leaves it to UCX. */
} xpd_worker_options_t;

typedef struct {
    const void *header;
    size_t header_bytes;
    void *data;
    size_t bytes;
    bool rendezvous; /* `data` is only a token for xpd_worker_pull(). */
    bool pulled;
} xpd_arrival_t;

typedef void xpd_receiver_t(void *context, xpd_arrival_t *arrival);

typedef struct {
    void *at;
    size_t bytes;
    void *registration; /* May be NULL for host memory. */
    bool on_gpu;
} xpd_bytes_t;

/* A send or a pull. `done` is called once, perhaps before the call that starts it returns. */
typedef struct xpd_completion {
    void (*done)(struct xpd_completion *transfer, bool ok);
} xpd_completion_t;

typedef struct {
    void *ucx;
    const char *fault; /* Set when it has failed. It must then be closed. */
} xpd_endpoint_t;

typedef enum { XPD_SEND_AUTO, XPD_SEND_EAGER, XPD_SEND_RENDEZVOUS } xpd_send_mode_t;

/* Changes the environment, so no other thread of the daemon's may exist yet. */
xpd_status_t xpd_worker_open(const xpd_worker_options_t *options, xpd_receiver_t *receiver,
                             void *context, xpd_worker_t **opened);
void xpd_worker_close(xpd_worker_t *worker);
void *xpd_worker_address(const xpd_worker_t *worker, size_t *bytes);
bool xpd_worker_takes_gpu_memory(const xpd_worker_t *worker);

xpd_status_t xpd_worker_register(xpd_worker_t *worker, xpd_bytes_t *memory);
void xpd_worker_unregister(xpd_worker_t *worker, xpd_bytes_t *memory);

/* Returns whether anything happened. */
bool xpd_worker_progress(xpd_worker_t *worker);
/* Gives a descriptor to sleep on, or -1 if there is work to do first. */
int xpd_worker_arm(xpd_worker_t *worker);

/* From the receiver, for a rendezvous. One that is not pulled is dropped. */
void xpd_worker_pull(xpd_worker_t *worker, xpd_arrival_t *arrival, const xpd_bytes_t *to,
                     xpd_completion_t *transfer);

/* Does not wait for the connection. The endpoint must stay at its address. */
void xpd_endpoint_open(xpd_endpoint_t *endpoint, xpd_worker_t *worker, const void *address,
                       size_t bytes);
/* Fails the sends that are under way. */
void xpd_endpoint_close(xpd_endpoint_t *endpoint);
/* The header and the data must last until it is done. */
void xpd_endpoint_send(xpd_endpoint_t *endpoint, const void *header, size_t header_bytes,
                       const xpd_bytes_t *data, xpd_send_mode_t mode, xpd_completion_t *transfer);

#endif
