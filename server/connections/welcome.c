#include "server/connections/client.h"

#include "base/wait.h"
#include "kernels/backend.h"
#include "server/settings.h"

#include <assert.h>
#include <stdio.h>
#include <string.h>

static xpd_status_t send_regions(int socket, const xpd_member_t *member, xpd_role_t role,
                                 uint32_t count)
{
    const xpd_group_state_t *group = member->group;
    for (uint32_t i = 0; i < count; i++) {
        const xpd_member_t *owner = role >= XPD_ROLE_WINDOW ? xpd_member_at(group, i) : member;
        /* Only where no rank can be masked does a dispatch write to others' areas. */
        bool guarded =
            role == XPD_ROLE_WINDOW || (role == XPD_ROLE_AREA && xpd_masks(&group->shape));
        bool writable = guarded ? owner == member : role != XPD_ROLE_MIRRORS;
        const xpd_region_t region = {.role = role,
                                     .memory = group->memory.kinds[role],
                                     .index = i,
                                     .count = count,
                                     .writable = writable,
                                     .bytes = group->memory.mappings[role].stride};
        XPD_TRY(xpd_send(socket, XPD_MESSAGE_REGION, &region, sizeof region, owner->fds[role]));
    }
    return XPD_OK;
}

/* A client gets what its own kernels use: on the CPU there are none. */
static uint32_t regions_for(const xpd_group_state_t *group, xpd_role_t role)
{
    if (role == XPD_ROLE_CONTROL || role == XPD_ROLE_STATE)
        return role == XPD_ROLE_CONTROL || group->shape.device == XPD_DEVICE_CUDA;
    if (group->executor != XPD_EXECUTOR_INLINE || !group->memory.mappings[role].base)
        return 0;
    return role >= XPD_ROLE_WINDOW ? group->locals : 1;
}

static uint32_t kept_for(const xpd_group_state_t *group, xpd_role_t role)
{
    if (!group->memory.mappings[role].base || !xpd_role_is_kept(group, role))
        return 0;
    return xpd_role_is_pooled(group, role) ? group->locals : 1;
}

/* The member's own comes first. */
static xpd_status_t send_kept(int socket, const xpd_member_t *member, xpd_role_t role)
{
    const xpd_group_state_t *group = member->group;
    for (uint32_t i = 0; i < kept_for(group, role); i++) {
        const xpd_member_t *owner = xpd_member_at(group, (member->view.vrank + i) % group->locals);
        const xpd_region_t kept = {.role = role, .index = i ? owner->rank + 1 : 0, .kept = true};
        XPD_TRY(xpd_send(socket, XPD_MESSAGE_REGION, &kept, sizeof kept, owner->fds[role]));
    }
    return XPD_OK;
}

/* With the regions of roles from `first` on, and a promise of `more`. */
static xpd_status_t send_welcome(int socket, const xpd_member_t *member, xpd_role_t first,
                                 uint32_t more)
{
    const xpd_group_state_t *group = member->group;
    xpd_welcome_t reply = {.regions = more,
                           .spins = xpd_group_spins(group),
                           .threads = xpd_group_threads(group),
                           .extents = xpd_view_extents(&member->view),
                           .window_memory = group->memory.kinds[XPD_ROLE_WINDOW]};
    for (xpd_role_t role = first; role < XPD_MEMBER_REGIONS; role++)
        reply.regions += regions_for(group, role) + kept_for(group, role);
    if (group->memory.windows_reason[0] && xpd_settings.gpu_windows == XPD_WINDOWS_AUTO)
        snprintf(
            reply.warning, sizeof reply.warning,
            "rows pass through host memory, which is several times slower, as %.280s. Run a "
            "node's ranks in one container that has all of their GPUs, and see expertctl doctor",
            group->memory.windows_reason);
    if (member->gpu) {
        reply.sms = member->sms;
        xpd_cuda_plan(&member->view, member->sms, &reply.plan);
        reply.plan.line_bytes = (uint64_t)xpd_settings.line_bytes;
    }
    XPD_TRY(xpd_send(socket, XPD_MESSAGE_WELCOME, &reply, sizeof reply, -1));
    for (xpd_role_t role = first; role < XPD_MEMBER_REGIONS; role++) {
        XPD_TRY(send_regions(socket, member, role, regions_for(group, role)));
        XPD_TRY(send_kept(socket, member, role));
    }
    return XPD_OK;
}

xpd_status_t xpd_send_areas(int socket, const xpd_member_t *member)
{
    return send_welcome(socket, member, XPD_ROLE_AREA, 0);
}

xpd_status_t xpd_send_welcome(int socket, const xpd_member_t *member)
{
    uint32_t count = member->gpu ? XPD_IMAGES : 0;
    xpd_image_t images[XPD_IMAGES];
    xpd_cuda_images(&member->view, images);
    XPD_TRY(send_welcome(socket, member, 0, count));
    for (uint32_t i = 0; i < count; i++) {
        const xpd_region_t image = {.role = XPD_ROLE_IMAGE + i,
                                    .count = 1,
                                    .bytes = xpd_region_size(XPD_MEMORY_HOST, images[i].bytes)};
        XPD_TRY(xpd_send(socket, XPD_MESSAGE_REGION, &image, sizeof image,
                         member->group->memory.image_fds[i]));
    }
    return XPD_OK;
}

xpd_status_t xpd_send_ready(int socket, const xpd_group_state_t *group)
{
    const xpd_ticket_t ticket = {.given = true,
                                 .executor = group->executor,
                                 .host_windows = group->memory.windows_reason[0] != '\0',
                                 .direct = group->network.direct,
                                 .share = group->nodes->share,
                                 .revision = group->nodes->revision,
                                 .key = group->key};
    xpd_ready_t ready = {.grace_ms = (uint32_t)(xpd_settings.grace_ns / XPD_MS)};
    static_assert(sizeof ticket <= sizeof ready.ticket, "clients keep only this much");
    memcpy(ready.ticket, &ticket, sizeof ticket);
    return xpd_send(socket, XPD_MESSAGE_READY, &ready, sizeof ready, -1);
}
