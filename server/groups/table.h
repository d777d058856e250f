/*
 * What the files of this folder share: the groups and the peers, under one lock. It guards stages,
 * membership and endings. It is never held over a kernel, a socket or the making of memory.
 */
#ifndef XPD_SERVER_GROUPS_TABLE_H
#define XPD_SERVER_GROUPS_TABLE_H

#include "server/state/group.h"

#include <pthread.h>

#define XPD_SHARED_SIZES 3

/* What peers are told of a group. It outlives the group, until they have heard how that ended. */
typedef struct xpd_share {
    struct xpd_share *next;
    Expertd__V1__Share message;
    uint64_t serial;                       /* Of its last change. */
    uint64_t revised_serial, ready_serial; /* When its ranks last changed, and it became READY. */
    bool is_private;      /* It is of a pool's client or server, and no peer is told of it. */
    uint32_t holders;     /* Masked ranks whose processes are still connected. */
    int64_t linger_until; /* Till then, ranks that come late hear of its mismatch too. */
    int64_t finished_at;
    char name[XPD_MAX_NAME + 1], job[XPD_MAX_NAME + 1], cause[XPD_MESSAGE_BYTES];
    uint8_t digest[XPD_DIGEST_BYTES];
    xpd_shape_t shape;
    uint64_t sizes[XPD_SHARED_SIZES];
    uint64_t lists[];
} xpd_share_t;

typedef struct {
    pthread_mutex_t lock;
    xpd_group_state_t *groups; /* Oldest first. */
    xpd_share_t *shares;       /* The last changed first. */
    xpd_peer_t *peers;         /* Those not lost, the last heard first. */
    bool stopping;
} xpd_table_t;

extern xpd_table_t xpd_table;

/* Everything below needs the lock. */

/* Whether a rank that is lost now is masked. While ranks join, any loss ends the group. */
static inline bool xpd_group_masks(const xpd_group_state_t *group)
{
    return xpd_masks(&group->shape) && group->stage == XPD_STAGE_RUNNING;
}

/* Whether its ranks have begun their work, under this daemon or an earlier one. */
static inline bool xpd_group_has_run(const xpd_group_state_t *group)
{
    return group->stage == XPD_STAGE_RUNNING || group->resumed;
}

/* ending.c */
/* Ends the group, and every wait in it from epoch `from` on. The first cause stays. */
void xpd_group_end(xpd_group_state_t *group, xpd_status_t status, const char *cause, uint64_t from);
/* The same, where reports should give another status than the ranks get. */
void xpd_group_end_with(xpd_group_state_t *group, xpd_status_t status, xpd_status_t verdict,
                        const char *cause, uint64_t from);

/* Sets a running member's `exited_at`, unless some rank has come to that epoch already. */
void xpd_exit_note(xpd_member_t *member, uint64_t epoch);
/* Sets it in any case, for an exit that another node tells of. */
void xpd_exit_adopt(xpd_member_t *member, uint64_t epoch);
bool xpd_share_has_exit(const Expertd__V1__Share *share, uint32_t rank);
/* Reports the exits that an operation has run into, or all if they are known to be `missed`. */
void xpd_exits_judge(xpd_group_state_t *group, bool missed);

/* share.c */
void xpd_group_wake(const xpd_group_state_t *group);
xpd_status_t xpd_share_create(xpd_group_state_t *group);
/* What each daemon works out for itself as it builds the group, and all must have alike. */
extern const char *const xpd_shared_size_names[XPD_SHARED_SIZES];
void xpd_group_sizes(const xpd_group_state_t *group, uint64_t sizes[XPD_SHARED_SIZES]);
bool xpd_share_has_digest(const Expertd__V1__Share *share, const xpd_group_state_t *group);
/* Call it after any change of the group that its peers should hear of. */
void xpd_share_update(const xpd_group_state_t *group);
/* The same, after a rank has come or gone. */
void xpd_share_revise(const xpd_group_state_t *group);
/* Notes that the ranks present, and `also` unless it is XPD_NONE, have heard of a mismatch. */
void xpd_share_linger(const xpd_group_state_t *group, uint32_t also);
/* For a share whose group has gone from this node, but may go on elsewhere. */
void xpd_share_note_departure(xpd_share_t *share, uint32_t rank);
void xpd_share_finish(const xpd_group_state_t *group);
/* Drops the finished shares that nobody needs, or all. */
void xpd_shares_expire(bool all);

/* entering.c */
xpd_status_t xpd_refuse_rank(const xpd_group_state_t *group, uint32_t rank, const char *refusal);

/* gathering.c: looks for the group's other ranks, and forms it once all are there. */
void xpd_group_gather(xpd_group_state_t *group);

/* masking.c. These are for a group that runs under the mask policy. */
extern const char xpd_left_out[]; /* The refusal of a rank that a readmit leaves absent. */
/* Tells the ranks that a masked member will not join again by itself. */
void xpd_member_depart(xpd_member_t *member);
/* Tells the ranks of the masks that it starts with. */
void xpd_masks_start(xpd_group_state_t *group);
/*
 * Goes on without the member from epoch `from`, or from its first that is not here if that is
 * later. If it is still connected here, it fails with `cause`, unless `verdict` is XPD_OK: it is
 * leaving. Returns whether it had not been masked before.
 */
bool xpd_member_mask(xpd_member_t *member, uint64_t from, xpd_status_t verdict, const char *cause);
/* Returns whether any of its ranks was not masked yet. */
bool xpd_node_mask(xpd_group_state_t *group, const xpd_node_t *node, uint64_t from);
bool xpd_has_given_up(const Expertd__V1__Share *share, const xpd_node_t *node);
/* Under the fail policy, this ends the group. */
void xpd_group_give_up_on(xpd_group_state_t *group, xpd_node_t *node, const char *fate);
/* Takes on the masks that the node tells of. */
void xpd_masks_follow(xpd_group_state_t *group, xpd_node_t *node);
/* Fails this node's ranks if a larger part of the group has readmitted apart from them. */
void xpd_masks_meet_rivals(xpd_group_state_t *group);

/* following.c: brings a formed group up to date with its other nodes, and starts it. */
void xpd_group_follow(xpd_group_state_t *group);

#endif
