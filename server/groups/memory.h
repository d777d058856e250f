/* A group's memory: each member's control page, state, window and board. */
#ifndef XPD_SERVER_GROUPS_MEMORY_H
#define XPD_SERVER_GROUPS_MEMORY_H

#include "server/groups/group.h"

/* With every rank present: chooses the executor and where windows go, and makes the memory. */
xpd_status_t xpd_group_build(xpd_group_state_t *group, bool host_windows);

void xpd_group_close_descriptors(xpd_group_state_t *group);
/* Also after a build that failed, or none. */
void xpd_group_free_memory(xpd_group_state_t *group);

#endif
