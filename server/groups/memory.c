#include "server/groups/memory.h"

#include "kernels/backend.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

static const char *const role_names[] = {"control page", "state",  "host board",
                                         "outbox",       "window", "board"};

static bool reaches(const xpd_member_t *from, const xpd_member_t *to)
{
    for (uint32_t i = 0; i < from->reach_count; i++)
        if (xpd_uuid_equal(&from->reach[i], &to->uuid))
            return true;
    return false;
}

/* Finds each member's GPU and its share of the SMs, and any GPU that a member cannot map. */
static xpd_status_t survey_gpus(xpd_group_state_t *group, bool *all_mps)
{
    if (xpd_cuda_image(false).bytes == 0)
        return xpd_fail(XPD_ERR_UNSUPPORTED, "the daemon was built without nvcc, so for CPU only");
    for (uint32_t r = 0; r < group->shape.ranks; r++) {
        xpd_member_t *member = &group->members[r];
        xpd_status_t status = xpd_gpu_find(&member->uuid, &member->gpu);
        if (status != XPD_OK)
            return xpd_fail(status, "the daemon cannot use rank %u's GPU: %s", r, xpd_last_error());
        *all_mps = *all_mps && member->mps && member->gpu->mps;
        uint32_t sharers = 1;
        for (uint32_t other = 0; other < group->shape.ranks; other++) {
            const xpd_member_t *neighbour = &group->members[other];
            char uuid[XPD_UUID_TEXT];
            sharers += other != r && xpd_uuid_equal(&member->uuid, &neighbour->uuid);
            if (!group->windows_reason[0] && !reaches(member, neighbour))
                snprintf(group->windows_reason, sizeof group->windows_reason,
                         "rank %u cannot map rank %u's GPU, %s", r, other,
                         xpd_uuid_text(&neighbour->uuid, uuid));
        }
        /* With more, waiting kernels could fill the GPU and shut out the one they wait for. */
        uint32_t share = (uint32_t)member->gpu->sms / sharers;
        if (share == 0)
            return xpd_fail(XPD_ERR_INVALID, "%u ranks share a GPU that has only %d SMs", sharers,
                            member->gpu->sms);
        member->sms = member->sms ? xpd_min(member->sms, share) : share;
    }
    return XPD_OK;
}

static xpd_status_t choose(xpd_group_state_t *group, bool host_windows, xpd_shape_t *shape)
{
    *shape = group->shape;
    if (shape->device == XPD_DEVICE_CPU) {
        shape->executor = XPD_EXECUTOR_DAEMON;
        return XPD_OK;
    }
    if (host_windows)
        strcpy(group->windows_reason, "the daemon runs with --gpu-windows host");
    bool all_mps = true;
    XPD_TRY(survey_gpus(group, &all_mps));
    if (shape->executor == XPD_EXECUTOR_AUTO)
        shape->executor = all_mps ? XPD_EXECUTOR_DAEMON : XPD_EXECUTOR_INLINE;
    group->memory[XPD_ROLE_CONTROL] = XPD_MEMORY_PINNED;
    group->memory[XPD_ROLE_STATE] = XPD_MEMORY_GPU;
    group->memory[XPD_ROLE_WINDOW] = group->memory[XPD_ROLE_BOARD] =
        group->windows_reason[0] ? XPD_MEMORY_PINNED : XPD_MEMORY_GPU;
    return XPD_OK;
}

static xpd_status_t make_regions(xpd_group_state_t *group, xpd_role_t role, size_t bytes,
                                 bool daemon_runs)
{
    xpd_memory_t memory = group->memory[role];
    if (memory == XPD_MEMORY_PINNED && !daemon_runs)
        memory = XPD_MEMORY_HOST; /* No kernel of the daemon's will touch it. */
    xpd_mapping_t *mapping = &group->mappings[role];
    uint32_t ranks = group->shape.ranks;
    bytes = xpd_region_size(memory, bytes);
    for (uint32_t r = 0; r < ranks; r++) {
        xpd_member_t *member = &group->members[r];
        int *fd = &member->fds[role];
        XPD_TRY(xpd_region_create(memory, member->gpu, bytes, role_names[role], fd));
        if (r == 0)
            XPD_TRY(xpd_mapping_open(mapping, memory, member->gpu, bytes, ranks));
        XPD_TRY(xpd_mapping_add(mapping, *fd, member->gpu, true));
        if (memory == XPD_MEMORY_GPU)
            XPD_TRY(xpd_gpu_write(member->gpu, mapping->base + r * bytes, NULL, bytes));
        if (!member->gpu && role != XPD_ROLE_CONTROL) { /* A CPU client maps nothing else. */
            close(*fd);
            *fd = -1;
        }
    }
    for (uint32_t r = 0; daemon_runs && role >= XPD_ROLE_WINDOW && r < ranks; r++)
        XPD_TRY(xpd_mapping_grant(mapping, group->members[r].gpu));
    return XPD_OK;
}

static xpd_status_t make_image(xpd_group_state_t *group)
{
    xpd_image_t image = xpd_cuda_image(false);
    size_t bytes = xpd_region_size(XPD_MEMORY_HOST, image.bytes);
    XPD_TRY(xpd_region_create(XPD_MEMORY_HOST, NULL, bytes, "kernel image", &group->image_fd));
    if (write(group->image_fd, image.data, image.bytes) != (ssize_t)image.bytes)
        return xpd_fail(XPD_ERR_NO_MEMORY, "cannot copy the kernel image: %m");
    return XPD_OK;
}

static xpd_status_t make_views(xpd_group_state_t *group, xpd_view_t view)
{
    const xpd_mapping_t *mappings = group->mappings;
    view.windows = (uint64_t)mappings[XPD_ROLE_WINDOW].base;
    view.window_stride = mappings[XPD_ROLE_WINDOW].stride;
    view.boards = (uint64_t)mappings[XPD_ROLE_BOARD].base;
    view.board_stride = mappings[XPD_ROLE_BOARD].stride;

    xpd_home_t homes[XPD_MAX_EXPERTS];
    size_t homes_bytes = view.shape.experts * sizeof *homes;
    xpd_layout_homes(&view.shape, group->placement, homes);
    for (uint32_t r = 0; r < view.shape.ranks; r++) {
        xpd_member_t *member = &group->members[r];
        view.rank = view.seat = r;
        view.state = (uint64_t)mappings[XPD_ROLE_STATE].base + r * mappings[XPD_ROLE_STATE].stride;
        view.control =
            (uint64_t)mappings[XPD_ROLE_CONTROL].base + r * mappings[XPD_ROLE_CONTROL].stride;
        member->view = view;
        void *table = (char *)view.state + offsetof(xpd_state_t, tables);
        if (member->gpu)
            XPD_TRY(xpd_gpu_write(member->gpu, table, homes, homes_bytes));
        else
            memcpy(table, homes, homes_bytes);
    }
    for (uint32_t e = 0; e < view.shape.experts; e++)
        group->members[group->placement[e]].view.local_experts++;
    return XPD_OK;
}

xpd_status_t xpd_group_build(xpd_group_state_t *group, bool host_windows)
{
    xpd_shape_t shape;
    xpd_view_t view;
    XPD_TRY(choose(group, host_windows, &shape));
    xpd_layout_plan(&view, &shape, group->placement, shape.ranks, 1);
    bool daemon_runs = shape.executor == XPD_EXECUTOR_DAEMON;

    xpd_status_t status = make_regions(group, XPD_ROLE_WINDOW, view.window_stride, daemon_runs);
    if (status == XPD_ERR_NO_MEMORY)
        return xpd_fail(status, "%s; lower max_tokens or depth%s", xpd_last_error(),
                        shape.folded_only ? "" : ", or set folded_only");
    XPD_TRY(status);
    XPD_TRY(make_regions(group, XPD_ROLE_BOARD, view.board_stride, daemon_runs));
    XPD_TRY(make_regions(group, XPD_ROLE_STATE, sizeof(xpd_state_t), daemon_runs));
    XPD_TRY(make_regions(group, XPD_ROLE_CONTROL, sizeof(xpd_control_t), daemon_runs));
    if (shape.device == XPD_DEVICE_CUDA)
        XPD_TRY(make_image(group));
    return make_views(group, view);
}

static void close_once(int *fd)
{
    if (*fd >= 0)
        close(*fd);
    *fd = -1;
}

void xpd_group_close_descriptors(xpd_group_state_t *group)
{
    close_once(&group->image_fd);
    for (uint32_t r = 0; r < group->shape.ranks; r++)
        for (int role = 0; role < XPD_MEMBER_REGIONS; role++)
            close_once(&group->members[r].fds[role]);
}

void xpd_group_free_memory(xpd_group_state_t *group)
{
    xpd_group_close_descriptors(group);
    for (int role = 0; role < XPD_MEMBER_REGIONS; role++)
        xpd_mapping_close(&group->mappings[role]);
}
