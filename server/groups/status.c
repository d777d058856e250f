#include "server/groups/status.h"

#include "base/wait.h"
#include "server/groups/registry.h"

#include <stdlib.h>
#include <string.h>

static void describe_memory(const xpd_group_state_t *group, xpd_group_status_t *status)
{
    static const char *const places[] = {
        [XPD_MEMORY_HOST] = "host", [XPD_MEMORY_PINNED] = "pinned_host", [XPD_MEMORY_GPU] = "gpu"};
    status->shape = group->members[0].view.shape;
    status->windows = places[group->memory[XPD_ROLE_WINDOW]];
    status->window_bytes = group->members[0].view.window_stride;
    memcpy(status->windows_reason, group->windows_reason, sizeof status->windows_reason);
}

static void describe_members(const xpd_group_state_t *group, xpd_group_status_t *status)
{
    bool late[XPD_MAX_RANKS] = {false};
    for (uint32_t r = 0; r < group->shape.ranks; r++) {
        const xpd_member_t *member = &group->members[r];
        uint64_t epoch = 0;
        if (group->stage == XPD_STAGE_RUNNING) {
            epoch = xpd_acquire(&xpd_member_control(member)->published);
            xpd_member_awaits(member, late);
        } else {
            late[r] = !member->present || (group->stage == XPD_STAGE_MAPPING && !member->ready);
        }
        status->epoch = epoch > status->epoch ? epoch : status->epoch;
        if (!member->present)
            continue;
        xpd_member_status_t *shown = &status->members[status->member_count++];
        *shown = (xpd_member_status_t){.rank = r, .epoch = epoch};
        if (group->shape.device == XPD_DEVICE_CUDA)
            xpd_uuid_text(&member->uuid, shown->gpu);
    }
    if (!group->ended)
        status->waiting_count = xpd_list_ranks(late, group->shape.ranks, status->waiting_for);
}

static xpd_status_t append(const xpd_group_state_t *group, void *context)
{
    xpd_group_status_t ***tail = context;
    xpd_group_status_t *status =
        calloc(1, sizeof *status + group->present * sizeof *status->members);
    if (!status)
        return xpd_fail(XPD_ERR_NO_MEMORY, "cannot allocate a group's status");
    memcpy(status->name, group->name, sizeof status->name);
    memcpy(status->cause, group->cause, sizeof status->cause);
    status->state = group->stage == XPD_STAGE_RUNNING ? "running" : "joining";
    if (group->ended)
        status->state = "ended";
    status->shape = group->shape;
    status->windows = "";
    if (group->stage >= XPD_STAGE_MAPPING)
        describe_memory(group, status);
    describe_members(group, status);
    **tail = status;
    *tail = &status->next;
    return XPD_OK;
}

xpd_status_t xpd_groups_status(xpd_group_status_t **list)
{
    xpd_group_status_t **tail = list;
    *list = NULL;
    xpd_status_t status = xpd_groups_visit(append, (void *)&tail);
    if (status != XPD_OK) {
        xpd_groups_status_free(*list);
        *list = NULL;
    }
    return status;
}

void xpd_groups_status_free(xpd_group_status_t *list)
{
    while (list) {
        xpd_group_status_t *next = list->next;
        free(list);
        list = next;
    }
}
