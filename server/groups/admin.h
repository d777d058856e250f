/* What admins do to groups: drain the node, and evict a rank. Any thread may call these. */
#ifndef XPD_SERVER_GROUPS_ADMIN_H
#define XPD_SERVER_GROUPS_ADMIN_H

#include "server/groups/group.h"

/* Returns whether that is a change. */
bool xpd_set_draining(bool draining);
bool xpd_is_draining(void);
/* Fails during a drain. Ask under the groups' lock, before making a group. */
xpd_status_t xpd_admit_group(const char *name);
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

#endif
