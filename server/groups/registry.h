/*
 * The daemon's groups, from their first rank to their last. One lock guards stages, membership
 * and endings. It is never held over a kernel, a socket or the making of memory.
 */
#ifndef XPD_SERVER_GROUPS_REGISTRY_H
#define XPD_SERVER_GROUPS_REGISTRY_H

#include "server/groups/group.h"

/* Seats a checked request. The rank that fills the group also builds it. */
xpd_status_t xpd_group_enter(const xpd_join_t *join, int wake_fd, bool host_windows,
                             xpd_member_t **member);

/* Says that the member's client has mapped its regions. */
void xpd_member_ready(xpd_member_t *member);

/* Tells whether the group has come to `stage`, or fails with what ended it before that. */
xpd_status_t xpd_member_reached(xpd_member_t *member, xpd_stage_t stage, bool *reached);

/* Ends a group that has not come to `stage`, naming the ranks that it lacks. */
void xpd_member_time_out(xpd_member_t *member, xpd_stage_t stage, uint32_t timeout_ms);

/* Ends the member's group, and every wait in it from epoch `from` on. The first cause stays. */
void xpd_member_end_group(xpd_member_t *member, xpd_status_t status, const char *cause,
                          uint64_t from);

/*
 * A member leaves in two steps: the others learn of it at once, and its seat is given up when
 * nothing uses the group's memory on its behalf. The first returns whether the second is needed;
 * from a group that is still gathering, a member just goes.
 */
bool xpd_member_lose(xpd_member_t *member, xpd_status_t status, const char *cause);
void xpd_member_release(xpd_member_t *member);

/* Calls `visit` on each group, oldest first, under the lock, until it fails. */
xpd_status_t xpd_groups_visit(xpd_status_t (*visit)(const xpd_group_state_t *, void *),
                              void *context);

/* Frees what is left once every member has gone. */
void xpd_groups_clear(void);

#endif
