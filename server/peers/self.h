/* This daemon, as it presents itself to its peers. */
#ifndef XPD_SERVER_PEERS_SELF_H
#define XPD_SERVER_PEERS_SELF_H

#include "base/options.h"
#include "server/nics/nics.h"

#include <peer.pb-c.h>

#define XPD_MAX_RAILS (XPD_MAX_NICS + 1)

/* Filled in while the shippers start. RDMA rails come first, and then one for TCP. */
extern Expertd__V1__PeerState xpd_self;

/* Why it uses no RDMA port though it has one, or NULL. */
extern const char *xpd_idle_rdma;

/* Borrows the texts for good. */
void xpd_self_begin(const char *tcp_transport, const char *idle_rdma);
/* For the caller to fill in. */
Expertd__V1__RailCard *xpd_self_add_rail(void);
/* Takes the address of its gRPC server, before that serves. */
void xpd_self_listens(const xpd_address_t *address);

/* The index of a daemon's TCP rail, or -1. */
int xpd_tcp_rail(const Expertd__V1__PeerState *daemon);

/* As status and reports spell it. It is not const, because protobuf-c's strings are not. */
static inline char *xpd_transport_name(bool rdma)
{
    return rdma ? "rdma" : "tcp";
}

/* Never 0. */
uint64_t xpd_random_id(void);

/* The serial of this daemon's state. Raising it wakes xpd_self_await_change(). */
uint64_t xpd_self_serial(void);
uint64_t xpd_self_changed(void);
/* Sleeps for at most `ns`, unless there has been a change or a nudge since it last returned. */
void xpd_self_await_change(int64_t ns);
void xpd_self_nudge(void);

#endif
