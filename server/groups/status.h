/* What the daemon tells of its groups. */
#ifndef XPD_SERVER_GROUPS_STATUS_H
#define XPD_SERVER_GROUPS_STATUS_H

#include "base/gpu.h"
#include "proto/shape.h"

typedef struct {
    uint32_t rank;
    uint64_t epoch;
    char gpu[XPD_UUID_TEXT]; /* Empty on the CPU. */
} xpd_member_status_t;

/* The fields of expertd.v1.Group. Text is valid UTF-8. */
typedef struct xpd_group_status {
    struct xpd_group_status *next;
    char name[XPD_MAX_NAME + 1];
    const char *state, *windows;
    char cause[XPD_MESSAGE_BYTES], windows_reason[XPD_MESSAGE_BYTES];
    xpd_shape_t shape;
    uint64_t window_bytes, epoch;
    uint32_t waiting_count, member_count;
    uint32_t waiting_for[XPD_MAX_RANKS];
    xpd_member_status_t members[]; /* By ascending rank. */
} xpd_group_status_t;

/* Gives a list of every group, oldest first; NULL if there is none. Any thread may call it. */
xpd_status_t xpd_groups_status(xpd_group_status_t **list);
void xpd_groups_status_free(xpd_group_status_t *list);

#endif
