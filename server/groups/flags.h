/* What the flags at the daemon say of a running group. Any thread may read them. */
#ifndef XPD_SERVER_GROUPS_FLAGS_H
#define XPD_SERVER_GROUPS_FLAGS_H

#include "server/groups/group.h"

/* The epoch up to which a seat has published, or a remote one's parcels have all landed. */
uint64_t xpd_seat_epoch(const xpd_group_state_t *group, uint32_t seat);

/* The newest epoch that any of this node's ranks has published. */
uint64_t xpd_newest_published(const xpd_group_state_t *group);

/* The only epoch that can land next in a remote member's slot. */
uint64_t xpd_next_landing(const xpd_member_t *member, uint32_t slot);

/*
 * The first seat whose parcel of `epoch` is not here, or which has not collected it; else XPD_NONE.
 * For collects, the first remote seat stands for them all. Masked ranks are not waited for.
 */
uint32_t xpd_first_behind(const xpd_group_state_t *group, uint64_t epoch, bool collected);

/* Whether the member's own parcel of `epoch` is the only one that is not here. */
bool xpd_member_is_last(const xpd_member_t *member, uint64_t epoch);

/* Whether each of this node's ranks has collected `epoch`, or is lost. */
bool xpd_node_has_read(const xpd_group_state_t *group, uint64_t epoch);

/* Notes the time at which a member's flag came up, for the records of its readers. */
void xpd_note_raised(xpd_member_t *member, uint64_t epoch);

/* Call it after raising a flag. If that was the last, it wakes the executors that wait for it. */
void xpd_wake_blocked(const xpd_group_state_t *group, uint64_t epoch, bool collected);

/* Marks the ranks that `member` waits for, or would if it collected now. Gives the epoch or 0. */
uint64_t xpd_member_awaits(const xpd_member_t *member, bool late[XPD_MAX_RANKS]);
/* Of those, the ones furthest behind. The others may only be waiting for them. */
void xpd_member_culprits(const xpd_member_t *member, bool culprits[XPD_MAX_RANKS]);
/* Lists the marked ranks, and returns how many. */
uint32_t xpd_list_ranks(const bool *marked, uint32_t ranks, uint32_t list[XPD_MAX_RANKS]);

#endif
