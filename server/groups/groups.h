/* The daemon's groups, as its other parts see them. Any thread may call these. */
#ifndef XPD_SERVER_GROUPS_GROUPS_H
#define XPD_SERVER_GROUPS_GROUPS_H

#include "server/peers/peer.h"
#include "server/state/group.h"

/* registry.c and entering.c: groups, from their first rank to their last. */
/* The most mirrors of other ranks that a connection, or a group, holds a descriptor for. */
#define XPD_MOST_KEPT_MIRRORS 64

typedef struct {
    xpd_join_t join;  /* Checked, and admitted by the tenant. */
    int64_t deadline; /* When the join times out. */
    xpd_tenant_t *tenant;
    uint8_t digest[XPD_DIGEST_BYTES];
    bool secret_is_job; /* It gave no job, so `join.job` is made from the digest. */
    xpd_ticket_t ticket;
    int wake_fd;
    int fds[XPD_MEMBER_REGIONS]; /* The regions of a rank that resumes, or -1. */
    xpd_masks_t masks;           /* From its control page, if it resumes under the mask policy. */
    int mirrors[XPD_MAX_RANKS]; /* And by rank, those that it has kept for its neighbours, or -1. */
    uint32_t mirror_count;
    xpd_executor_t executor; /* At a readmit, the one that its graphs were captured for. */
    bool readmits; /* It is a survivor, which goes on in its group unless this succeeds. */
} xpd_applicant_t;

/*
 * Whether the group that holds the applicant's name may have ended on another node, unknown to this
 * one. The first call asks those nodes, and notes that in `*asked`, which starts as 0.
 */
bool xpd_group_is_in_doubt(const xpd_applicant_t *applicant, uint64_t *asked);

/* Admits it, and then takes its `fds`, and the `mirrors` that the group lacks. */
xpd_status_t xpd_group_enter(xpd_applicant_t *applicant, xpd_member_t **member);

/* True once the group is full. The member then tries its neighbours, and gives any fault found. */
bool xpd_member_must_try(xpd_member_t *member);
void xpd_member_tried(xpd_member_t *member, const char *fault);
/* True for one member, once all have. It builds the group, and then says how that went. */
bool xpd_member_must_build(xpd_member_t *member);
void xpd_group_built(xpd_group_state_t *group, xpd_status_t status);

/* Says that the member's client has mapped its regions. */
void xpd_member_ready(xpd_member_t *member);

/* Whether the group has reached `stage`, or fails with what stopped the member before that. */
xpd_status_t xpd_member_reached(xpd_member_t *member, xpd_stage_t stage, bool *reached);

/*
 * Ends a group that has not come to `stage`, naming the ranks that it lacks. If the member
 * `may_retry` and the group still gathers, only the member fails.
 */
xpd_status_t xpd_member_time_out(xpd_member_t *member, xpd_stage_t stage, uint32_t timeout_ms,
                                 bool may_retry);

/* For a running member's fault. Its group ends, or under the mask policy goes on without it. */
void xpd_member_drop(xpd_member_t *member, xpd_status_t status, const char *cause);
/* Masks another rank of the member's running group. */
xpd_status_t xpd_member_ask_mask(xpd_member_t *member, uint32_t rank);
/* Masks the rank that holds the member up, if it has waited `limit_ms` since then and any mask. */
void xpd_member_mask_silent(xpd_member_t *member, int64_t since, uint32_t limit_ms);

/* Reports the ranks that have exited, if the group has gone on without them or `will`. */
void xpd_member_look_for_exits(xpd_member_t *member, bool will);

/* Ends the member's group, and every wait in it from epoch `from` on. The first cause stays. */
void xpd_member_end_group(xpd_member_t *member, xpd_status_t status, const char *cause,
                          uint64_t from);

/* Ends a group for want of one of its nodes. `fate` follows the node's name in a sentence. */
void xpd_group_lose_node(xpd_group_state_t *group, xpd_node_t *node, const char *fate);

/*
 * A member leaves in two steps: the others learn of it at once, and its place is given up when
 * nothing uses the group's memory on its behalf. The first returns whether the second is needed;
 * from a group that is still gathering, a member just goes. The second returns whether it was the
 * last, which must then destroy the group. `status` is XPD_OK if it goes of its own accord, and
 * XPD_ERR_SYSTEM if its connection has closed with no goodbye.
 */
bool xpd_member_lose(xpd_member_t *member, xpd_status_t status, const char *cause);
bool xpd_member_release(xpd_member_t *member);
void xpd_group_destroy(xpd_group_state_t *group);

/*
 * A masked rank's process may outlast its group on this node, while other nodes go on with that.
 * The first keeps the share for the second to tell them by. It gives NULL unless the rank is
 * masked.
 */
struct xpd_share *xpd_member_hold_share(const xpd_member_t *member);
void xpd_rank_departed(struct xpd_share *share, uint32_t rank);

/* Calls `visit` on each group but those of pools, oldest first, under the lock. */
void xpd_groups_visit(void (*visit)(const xpd_group_state_t *, void *), void *context);

/* admin.c: draining the node, and evicting a rank. */
/* Returns whether that is a change. */
bool xpd_set_draining(bool draining);
bool xpd_is_draining(void);
/* Counts also those whose ranks have gone, but whose parcels have not all landed. */
uint32_t xpd_groups_left(void);

typedef struct {
    const char *group, *job; /* An empty job stands for the only one. */
    uint32_t rank;
} xpd_rank_name_t;

typedef enum {
    XPD_EVICTED,
    XPD_EVICT_ELSEWHERE,
    XPD_EVICT_UNKNOWN,
    XPD_EVICT_AMBIGUOUS
} xpd_eviction_t;

/* Has the rank's connection drop it. Otherwise the thread's error says why not. */
xpd_eviction_t xpd_evict(const xpd_rank_name_t *wanted);
/* For the connection of a rank that runs, each time that it wakes. Fails if it is evicted. */
xpd_status_t xpd_member_may_stay(const xpd_member_t *member);

/* membership.c: what daemons tell each other of their groups. */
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

/* Borrows the cards until the next call. */
void xpd_membership_advertise(Expertd__V1__PoolCard **pools, size_t count);

/* Tells peers from now on that this daemon stops. Running groups are left as they are. */
void xpd_membership_leave(void);
/* Frees what is left once every group has gone. */
void xpd_membership_clear(void);

/* memory.c: a group's memory on this node: the regions of each local member. */
/* With every rank present: finds the GPUs, and chooses the executor and where windows go. */
xpd_status_t xpd_group_choose(xpd_group_state_t *group);
/* Then, with `direct` set, makes the memory and the members' views. */
xpd_status_t xpd_group_make_memory(xpd_group_state_t *group);

/* For a running member. The first to ask makes the areas of the whole node. */
xpd_status_t xpd_member_reserve_area(xpd_member_t *member, uint64_t bytes);

/* Closes those that are open, and leaves -1 in each place. */
void xpd_close_all(int *fds, size_t count);
void xpd_group_close_descriptors(xpd_group_state_t *group);
/* Also after a build that failed, or none. */
void xpd_group_free_memory(xpd_group_state_t *group);

/* Whether ranks keep their regions of this role for the daemon's successor. */
bool xpd_role_is_kept(const xpd_group_state_t *group, xpd_role_t role);
/* Whether each keeps all of the node's, because its kernels go on using those of a masked rank. */
bool xpd_role_is_pooled(const xpd_group_state_t *group, xpd_role_t role);

#endif
