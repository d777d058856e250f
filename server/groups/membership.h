/* What daemons tell each other of their groups. The gRPC side calls this, from any thread. */
#ifndef XPD_SERVER_GROUPS_MEMBERSHIP_H
#define XPD_SERVER_GROUPS_MEMBERSHIP_H

#include "server/peers/peer.h"

#define XPD_MAX_PEERS 1024

/* Passes this daemon's state to `take`, under the groups' lock. `addressee` may be 0. */
xpd_status_t xpd_membership_tell(uint64_t addressee,
                                 void (*take)(const Expertd__V1__PeerState *, void *),
                                 void *context);

/* Acts on a peer's state. `called` says that `address` is where it listens. */
xpd_status_t xpd_membership_hear(const Expertd__V1__PeerState *state, const char *address,
                                 bool called);

/* Gives up on peers that have been silent too long. Call it at least once a heartbeat. */
void xpd_membership_tick(void);

/* Whether the daemon is a peer still, and has ranks of a group that is here. */
bool xpd_membership_depends_on(uint64_t daemon);

/* Calls `visit` on each peer, under the lock. */
void xpd_membership_visit(void (*visit)(const xpd_peer_t *, void *), void *context);

/* Tells peers from now on that this daemon stops. Running groups are left as they are. */
void xpd_membership_leave(void);
/* Frees what is left once every group has gone. */
void xpd_membership_clear(void);

#endif
