/* Another daemon, from its handshake until it is given up. */
#ifndef XPD_SERVER_PEERS_PEER_H
#define XPD_SERVER_PEERS_PEER_H

#include "base/options.h"
#include "server/nics/nics.h"

#include <peer.pb-c.h>
#include <stdatomic.h>

/* self.c: this daemon, as it presents itself to its peers. */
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

/* peer.c */
typedef struct xpd_peer {
    atomic_uint references;
    /* These never change. */
    Expertd__V1__PeerState *card; /* Its first state: who it is, and its rails. */
    int64_t found_at;
    bool refused, rdma;
    char reason[XPD_MESSAGE_BYTES]; /* Why it is refused, or reached by TCP. */

    atomic_bool lost;             /* For good. If it comes back, it is a new peer. */
    _Atomic int64_t silent_since; /* Over gRPC. */
    _Atomic uint64_t own_resets, its_resets;
    _Atomic uint64_t bytes_sent, bytes_received;
    _Atomic int64_t round_trip_ns; /* Of the link that was last heard from. */
    /* 0 while the pipe to it is down. It changes whenever messages either way may have been lost.
     */
    _Atomic uint64_t pipe;

    /* Under the groups' lock. */
    struct xpd_peer *next;
    Expertd__V1__PeerState *state; /* The latest, with all its shares. */
    int64_t patience_ns;           /* For its successor, if that is longer than the grace period. */
    uint64_t heard;                /* The newest of our serials that `state` answers. */
    uint64_t resets_before;        /* Added to `own_resets` when it is told. */
    bool called;                   /* It has answered at `address`. */
    bool replaced;                 /* Another daemon has since answered there. */
    bool superseded;               /* Another daemon has taken a group of its over. */
    char address[XPD_ADDRESS_TEXT];
    char fate[64]; /* Why it was lost, such as "was stopped". */
} xpd_peer_t;

/* Checks a state's form, and gives a copy with its text printable and its shares in order of id. */
xpd_status_t xpd_peer_state_copy(const Expertd__V1__PeerState *state,
                                 Expertd__V1__PeerState **copy);

/* Moves the shares that a copy has left out to it, from the state before. */
xpd_status_t xpd_peer_state_complete(Expertd__V1__PeerState *state, Expertd__V1__PeerState *before);
/* NULL if the copy has none with that id. */
const Expertd__V1__Share *xpd_share_in(const Expertd__V1__PeerState *state, uint64_t id);

/* Does the handshake with a checked state. A peer that fails it is made too, as `refused`. */
xpd_status_t xpd_peer_create(const Expertd__V1__PeerState *state, const char *address,
                             xpd_peer_t **created);
xpd_peer_t *xpd_peer_hold(xpd_peer_t *peer);
void xpd_peer_release(xpd_peer_t *peer);

/* Says that messages to or from it may have been lost, so that both sides ship theirs again. */
void xpd_peer_reset(xpd_peer_t *peer);

/* contacts.c: the addresses that --peers stands for, kept up to date as its names change. */
#define XPD_MAX_CONTACTS 1024

typedef struct {
    char address[XPD_ADDRESS_TEXT]; /* Numeric; or, with a fault, the entry as it was given. */
    const char *fault;              /* Why its name has no address. */
} xpd_contact_t;

/* Takes HOST[:PORT] entries, split by commas or spaces. */
xpd_status_t xpd_contacts_parse(const char *peers);

/*
 * Looks the names up on a thread, because that can block for seconds. An entry without a port gets
 * `port`. The thread calls `changed` with the whole list, each time that it differs.
 */
xpd_status_t xpd_contacts_watch(int32_t port, void (*changed)(const xpd_contact_t *, size_t count));
/* Asks for the next look-up to come early. */
void xpd_contacts_hurry(void);
/* After this, `changed` is not called. */
void xpd_contacts_stop(void);

#endif
