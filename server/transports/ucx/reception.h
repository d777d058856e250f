/*
 * Where a TCP worker is connected to. An endpoint made from a worker's own address would share its
 * socket with the peer's, which then outlives it. After a partition UCX takes such a dead socket
 * for a new endpoint and aborts (1.13), or frees it while it still writes (1.22).
 */
#ifndef XPD_SERVER_TRANSPORTS_UCX_RECEPTION_H
#define XPD_SERVER_TRANSPORTS_UCX_RECEPTION_H

#include "base/error.h"
#include "server/ip.h"

#include <stdbool.h>
#include <ucp/api/ucp.h>

/* What peers are told in place of the worker's address. */
typedef struct {
    char tag[8];
    xpd_ip_address_t at;
} xpd_reception_address_t;

typedef struct {
    ucp_worker_h worker;
    ucp_listener_h ucx; /* NULL if there is none. */
    xpd_reception_address_t address;
    struct xpd_guest *guests; /* The endpoints that peers have made to it. */
    bool any_failed;
} xpd_reception_t;

/* Listens at its address. */
xpd_status_t xpd_reception_open(xpd_reception_t *reception, ucp_worker_h worker);
/* Closes the guests that have failed. Not from one of UCX's callbacks. */
void xpd_reception_tend(xpd_reception_t *reception);
/* Does nothing to a zeroed struct. */
void xpd_reception_close(xpd_reception_t *reception);

/* Returns whether a peer's address is a listener's, and then copies it. */
bool xpd_reception_address_read(const void *given, size_t bytes, xpd_reception_address_t *address);

/* Does not wait for the peer. */
void xpd_close_at_once(ucp_ep_h endpoint);

#endif
