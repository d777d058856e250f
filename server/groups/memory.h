/* A group's memory on this node: the regions of each local member. */
#ifndef XPD_SERVER_GROUPS_MEMORY_H
#define XPD_SERVER_GROUPS_MEMORY_H

#include "server/groups/group.h"

/* With every rank seated: finds the GPUs, and chooses the executor and where windows go. */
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
void xpd_member_close_descriptors(xpd_member_t *member);

/* Whether ranks keep their regions of this role for the daemon's successor. */
bool xpd_role_is_kept(const xpd_group_state_t *group, xpd_role_t role);
/* Whether each keeps all of the node's, because its kernels go on using those of a masked rank. */
bool xpd_role_is_pooled(const xpd_group_state_t *group, xpd_role_t role);

#endif
