/* What the flags at the daemon say of a running group. Any thread may read them. */
#ifndef XPD_SERVER_STATE_PROGRESS_H
#define XPD_SERVER_STATE_PROGRESS_H

#include "server/state/group.h"

/* A local vrank's position in a slot, or how far a remote one's chunks have landed. */
uint64_t xpd_vrank_position(const xpd_group_state_t *group, uint32_t vrank, uint32_t slot);

/* The epoch up to which a vrank has published, or a remote one's headers have all landed. */
uint64_t xpd_vrank_epoch(const xpd_group_state_t *group, uint32_t vrank);

/* The first epoch that would lack a vrank if it were lost now. */
uint64_t xpd_first_owed(const xpd_group_state_t *group, uint32_t vrank);
uint64_t xpd_first_owed_by_node(const xpd_group_state_t *group, const xpd_node_t *node);

/* The newest epoch that any of this node's ranks has published. */
uint64_t xpd_newest_published(const xpd_group_state_t *group);

/* The only epoch that can begin to land next in a remote member's slot. */
uint64_t xpd_next_landing(const xpd_member_t *member, uint32_t slot);

/*
 * The first vrank that a step must still wait for, or XPD_NONE. Among readers, the first remote
 * vrank stands for them all.
 */
uint32_t xpd_first_behind(const xpd_group_state_t *group, xpd_need_t need);

/*
 * If an epoch's first collect lacks only rows that are landing, gives a number that changes as they
 * do. Otherwise 0.
 */
uint64_t xpd_arrival_mark(const xpd_group_state_t *group, uint64_t epoch);

/* Whether the member's own parcel of `epoch` is the only one that is not here. */
bool xpd_member_is_last(const xpd_member_t *member, uint64_t epoch);

/* Notes the time at which a member's flag came up, for the records of its readers. */
void xpd_note_raised(xpd_member_t *member, uint64_t epoch);

/* Call it after a step that meets such a need. If it was the last, it wakes those who wait. */
void xpd_wake_blocked(const xpd_group_state_t *group, xpd_need_t met);

/* Marks the ranks that `member` waits for, or would if it collected now. Gives the epoch or 0. */
uint64_t xpd_member_awaits(const xpd_member_t *member, bool late[XPD_MAX_RANKS]);
/*
 * Of those, the ones furthest behind. The others may only be waiting for them. In the middle of an
 * operation, only a node itself can tell its ranks apart, so others are left to it unless
 * `overdue`.
 */
void xpd_member_culprits(const xpd_member_t *member, bool overdue, bool culprits[XPD_MAX_RANKS]);
/* Whether another rank has come further in an operation that this one has yet to finish. */
bool xpd_member_trails(const xpd_member_t *member);
/* Lists the marked ranks, and returns how many. */
uint32_t xpd_list_ranks(const bool *marked, uint32_t ranks, uint32_t list[XPD_MAX_RANKS]);

#endif
