/* A group and its members. registry.h says which thread may change what. */
#ifndef XPD_SERVER_GROUPS_GROUP_H
#define XPD_SERVER_GROUPS_GROUP_H

#include "base/region.h"
#include "proto/layout.h"
#include "proto/message.h"

#include <stdatomic.h>

#define XPD_MEMBER_REGIONS (XPD_ROLE_MIRRORS + 1)

typedef enum {
    XPD_STAGE_GATHERING, /* Ranks are missing. */
    XPD_STAGE_BUILDING,  /* The last to come makes the memory. */
    XPD_STAGE_MAPPING,   /* Clients map it. */
    XPD_STAGE_RUNNING
} xpd_stage_t;

typedef struct xpd_group_state xpd_group_state_t;

typedef struct {
    xpd_group_state_t *group;
    uint32_t rank;
    bool present, ready;
    bool told;   /* Of the mismatch that ended the group. */
    int wake_fd; /* An eventfd, written when the group's stage changes or it ends. */

    bool mps;
    uint32_t sms, reach_count;
    xpd_uuid_t uuid, reach[XPD_MAX_GPUS];

    /* From MAPPING on. */
    const xpd_gpu_t *gpu;
    xpd_view_t view;
    int fds[XPD_MEMBER_REGIONS]; /* Open until every client has them. */
    atomic_bool blocked;         /* Its executor holds a job that waits for another rank. */
} xpd_member_t;

struct xpd_group_state {
    xpd_group_state_t *next;
    char name[XPD_MAX_NAME + 1];
    xpd_shape_t shape; /* As asked for; the members' views have the executor that was chosen. */
    int32_t placement[XPD_MAX_EXPERTS];
    xpd_stage_t stage;
    uint32_t present, ready;

    xpd_status_t ended; /* XPD_OK until then. */
    char cause[XPD_MESSAGE_BYTES];
    int64_t linger_until; /* Till then, ranks that come late hear of a mismatch too. */
    /* The daemon's own copy of the abort word. Released after `ended` and `cause`. */
    _Atomic uint64_t abort_from;

    xpd_memory_t memory[XPD_MEMBER_REGIONS]; /* As clients map it. */
    xpd_mapping_t mappings[XPD_MEMBER_REGIONS];
    char windows_reason[XPD_MESSAGE_BYTES];
    int image_fd;
    xpd_member_t members[];
};

static inline xpd_control_t *xpd_member_control(const xpd_member_t *member)
{
    return (xpd_control_t *)member->view.control;
}

/*
 * Marks the ranks that `member` is waiting for, or would be if it collected now. Returns whether
 * there is one. Needs the group's memory.
 */
bool xpd_member_awaits(const xpd_member_t *member, bool late[XPD_MAX_RANKS]);
/* Lists the marked ranks, and returns how many. */
uint32_t xpd_list_ranks(const bool *marked, uint32_t ranks, uint32_t list[XPD_MAX_RANKS]);

/* Fails with the first field in which `join` differs from the group that `other` is in. */
xpd_status_t xpd_group_compare(const xpd_member_t *other, const xpd_join_t *join);

#endif
