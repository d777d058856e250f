/*
 * Messages through one network device, by whichever transport. One thread owns a worker and its
 * endpoints, and its callbacks run on that thread. Only registering memory is open to others.
 */
#ifndef XPD_SERVER_TRANSPORTS_TRANSPORT_H
#define XPD_SERVER_TRANSPORTS_TRANSPORT_H

#include "base/error.h"
#include "proto/wire.h"
#include "server/ip.h"

#include <stdbool.h>

#define XPD_MOST_HEADER_BYTES 512
#define XPD_MAX_LANES 16
#define XPD_LEAST_LANE_BYTES (16U << 10) /* Copying less takes no longer than handing it over. */

typedef struct xpd_transport xpd_transport_t;

typedef struct {
    const void *header;
    size_t header_bytes;
    void *data;
    size_t bytes;
    bool rendezvous; /* `data` is only a token for the transport's `pull`. */
    bool pulled;
} xpd_arrival_t;

typedef void xpd_receiver_t(void *context, xpd_arrival_t *arrival);

typedef struct {
    const char *device;
    bool rdma, efa, gpus;
    int32_t gid_index, traffic_class, service_level; /* For RDMA. -1 leaves it to UCX. */
    struct in6_addr host;                            /* For TCP: the device's address. */
    uint32_t streams;                                /* For TCP: at once, to one peer. */
    xpd_receiver_t *receiver;
    void *context;
} xpd_worker_options_t;

/* The start of each transport's own struct. */
typedef struct {
    const xpd_transport_t *transport;
    xpd_receiver_t *receiver;
    void *context;
    void *address; /* For peers. */
    size_t address_bytes;
    uint32_t lanes; /* Threads that copy an endpoint's bulk messages side by side, or 0. */
    bool takes_gpu_memory;
    bool puts;   /* The transport's `offer` and `put` work. */
    bool polled; /* Nothing can wake its thread, so it cannot be armed. */
} xpd_worker_t;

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
    xpd_worker_t *worker;
    void *connection;  /* The transport's. NULL while it is closed. */
    const char *fault; /* Static text, set when it has failed. It must then be closed. */
} xpd_endpoint_t;

typedef enum {
    XPD_SEND_AUTO,
    XPD_SEND_BULK, /* More follows, so the rate counts for more than this message's delay. */
    XPD_SEND_EAGER,
    XPD_SEND_RENDEZVOUS
} xpd_send_mode_t;

/* Data for `offset` in a place, and a value for the flag that must not land before it. */
typedef struct {
    const xpd_wire_place_t *place, *flag;
    uint64_t offset, value;
} xpd_put_t;

/* `cut_off` and those for memory may be NULL. The functions below call those without a comment. */
struct xpd_transport {
    xpd_status_t (*open)(const xpd_worker_options_t *options, xpd_worker_t **opened);
    xpd_status_t (*register_memory)(xpd_worker_t *worker, xpd_bytes_t *memory);
    void (*unregister_memory)(xpd_worker_t *worker, xpd_bytes_t *memory);
    /* Frees it. Callbacks may still run meanwhile. */
    void (*close)(xpd_worker_t *worker);
    /* Returns whether anything happened. */
    bool (*progress)(xpd_worker_t *worker);
    /* Gives a descriptor to sleep on, or -1 if there is work to do first. */
    int (*arm)(xpd_worker_t *worker);
    /* From the receiver, for a rendezvous, which is otherwise dropped. Pulls end in any order. */
    void (*pull)(xpd_worker_t *worker, xpd_arrival_t *arrival, const xpd_bytes_t *to,
                 xpd_completion_t *transfer);
    /* Fails the pulls from the worker with that address. Not from a callback. */
    void (*cut_off)(xpd_worker_t *worker, const void *address, size_t bytes);
    void (*connect)(xpd_endpoint_t *endpoint, const void *address, size_t bytes);
    void (*disconnect)(xpd_endpoint_t *endpoint);
    void (*send)(xpd_endpoint_t *endpoint, const void *header, size_t header_bytes,
                 const xpd_bytes_t *data, xpd_send_mode_t mode, xpd_completion_t *transfer);
    /* Gives the key to registered memory. Returns false if it cannot. */
    bool (*offer)(xpd_worker_t *worker, const xpd_bytes_t *memory, xpd_wire_place_t *place);
    /* As `send`, but the data is put. The header may overtake it, so the flag tells. */
    void (*put)(xpd_endpoint_t *endpoint, const void *header, size_t header_bytes,
                const xpd_bytes_t *data, const xpd_put_t *put, xpd_completion_t *transfer);
};

extern const xpd_transport_t xpd_stream_transport, xpd_ucx_transport;

/* UCX's changes the environment, so no other thread of the daemon's may exist yet. */
xpd_status_t xpd_worker_open(const xpd_transport_t *transport, const xpd_worker_options_t *options,
                             xpd_worker_t **opened);

xpd_status_t xpd_worker_register(xpd_worker_t *worker, xpd_bytes_t *memory);
void xpd_worker_unregister(xpd_worker_t *worker, xpd_bytes_t *memory);

/* Does not wait for the connection. The endpoint must stay at its address. */
void xpd_endpoint_open(xpd_endpoint_t *endpoint, xpd_worker_t *worker, const void *address,
                       size_t bytes);
/* Fails the sends that are under way. */
void xpd_endpoint_close(xpd_endpoint_t *endpoint);
/* The header and the data must last until it is done. Headers arrive in order. */
void xpd_endpoint_send(xpd_endpoint_t *endpoint, const void *header, size_t header_bytes,
                       const xpd_bytes_t *data, xpd_send_mode_t mode, xpd_completion_t *transfer);

#endif
