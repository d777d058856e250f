#include "server/groups/memory.h"

#include "kernels/backend.h"
#include "server/settings.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

static const char *const role_names[] = {"control page", "state",           "host board",
                                         "outbox",       "ring of records", "window",
                                         "board",        "set of mirrors"};

static bool reaches(const xpd_member_t *from, const xpd_member_t *to)
{
    for (uint32_t i = 0; i < from->reach_count; i++)
        if (xpd_uuid_equal(&from->reach[i], &to->uuid))
            return true;
    return false;
}

/* A vacant seat's regions go on the GPU of one that is taken. */
static void lend_gpus(xpd_group_state_t *group)
{
    const xpd_member_t *lender = xpd_member_at(group, 0);
    for (uint32_t seat = 1; lender->vacant && seat < group->locals; seat++)
        lender = xpd_member_at(group, seat);
    for (uint32_t seat = 0; seat < group->locals; seat++)
        if (xpd_member_at(group, seat)->vacant)
            xpd_member_at(group, seat)->uuid = lender->uuid;
}

/* Finds each member's GPU and its share of the SMs, and any GPU that a member cannot map. */
static xpd_status_t survey_gpus(xpd_group_state_t *group, bool *all_mps)
{
    if (!xpd_has_cuda_kernels())
        return xpd_fail(XPD_ERR_UNSUPPORTED, "the daemon was built without nvcc, so for CPU only");
    lend_gpus(group);
    for (uint32_t seat = 0; seat < group->locals; seat++) {
        xpd_member_t *member = xpd_member_at(group, seat);
        uint32_t r = member->rank;
        xpd_status_t status = xpd_gpu_find(&member->uuid, &member->gpu);
        if (status != XPD_OK)
            return xpd_fail(status, "the daemon cannot use rank %u's GPU: %s", r, xpd_last_error());
        if (member->vacant)
            continue;
        *all_mps = *all_mps && member->mps && member->gpu->mps;
        uint32_t sharers = 1;
        for (uint32_t other = 0; other < group->locals; other++) {
            const xpd_member_t *neighbour = xpd_member_at(group, other);
            char uuid[XPD_UUID_TEXT];
            sharers += other != seat && !neighbour->vacant &&
                       xpd_uuid_equal(&member->uuid, &neighbour->uuid);
            if (!group->windows_reason[0] && !reaches(member, neighbour))
                snprintf(group->windows_reason, sizeof group->windows_reason,
                         "rank %u cannot map rank %u's GPU, %s", r, neighbour->rank,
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

xpd_status_t xpd_group_choose(xpd_group_state_t *group)
{
    if (group->executor == XPD_EXECUTOR_AUTO)
        group->executor = group->shape.executor;
    if (group->shape.device == XPD_DEVICE_CPU)
        return XPD_OK;
    if (xpd_settings.gpu_windows == XPD_WINDOWS_HOST)
        strcpy(group->windows_reason, "the daemon runs with --gpu-windows host");
    bool all_mps = true;
    XPD_TRY(survey_gpus(group, &all_mps));
    if (group->executor == XPD_EXECUTOR_AUTO)
        group->executor = all_mps ? XPD_EXECUTOR_DAEMON : XPD_EXECUTOR_INLINE;
    if (!group->resumed)
        return XPD_OK;
    group->executor =
        group->ticket.executor == XPD_EXECUTOR_INLINE ? XPD_EXECUTOR_INLINE : XPD_EXECUTOR_DAEMON;
    if (!group->ticket.host_windows)
        group->windows_reason[0] = '\0';
    else if (!group->windows_reason[0])
        strcpy(group->windows_reason, "an earlier daemon put them there");
    return XPD_OK;
}

static xpd_memory_t memory_for(const xpd_group_state_t *group, xpd_role_t role)
{
    return xpd_role_memory(&group->shape, role, group->windows_reason[0], group->direct);
}

void xpd_close_all(int *fds, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        if (fds[i] >= 0)
            close(fds[i]);
        fds[i] = -1;
    }
}

bool xpd_role_is_kept(const xpd_group_state_t *group, xpd_role_t role)
{
    /* The CPU kernels run in the daemon and trust their tables, so no client may hold those. */
    return role != XPD_ROLE_STATE || group->shape.device == XPD_DEVICE_CUDA;
}

bool xpd_role_is_pooled(const xpd_group_state_t *group, xpd_role_t role)
{
    return role == XPD_ROLE_MIRRORS && group->executor == XPD_EXECUTOR_INLINE &&
           xpd_masks(&group->shape);
}

static xpd_status_t make_regions(xpd_group_state_t *group, xpd_role_t role, size_t bytes)
{
    bool daemon_runs = group->executor == XPD_EXECUTOR_DAEMON;
    xpd_memory_t memory = group->memory[role] = memory_for(group, role);
    if (memory == XPD_MEMORY_PINNED && !daemon_runs)
        memory = XPD_MEMORY_HOST; /* No kernel of the daemon's will touch it. */
    xpd_mapping_t *mapping = &group->mappings[role];
    bytes = xpd_region_size(memory, bytes);
    for (uint32_t seat = 0; seat < group->locals; seat++) {
        xpd_member_t *member = xpd_member_at(group, seat);
        int *fd = &member->fds[role];
        bool inherited = group->resumed && (!member->vacant || xpd_role_is_pooled(group, role)) &&
                         xpd_role_is_kept(group, role);
        if (!inherited)
            xpd_close_all(fd, 1);
        XPD_TRY(inherited ? xpd_region_check(memory, bytes, role_names[role], *fd)
                          : xpd_region_create(memory, member->gpu, bytes, role_names[role], fd));
        if (seat == 0)
            XPD_TRY(xpd_mapping_open(mapping, memory, member->gpu, bytes, group->locals));
        XPD_TRY(xpd_mapping_add(mapping, *fd, member->gpu, true));
        if (memory == XPD_MEMORY_GPU && !inherited)
            XPD_TRY(xpd_gpu_write(member->gpu, mapping->base + seat * bytes, NULL, bytes));
    }
    for (uint32_t seat = 0; daemon_runs && role >= XPD_ROLE_WINDOW && seat < group->locals; seat++)
        XPD_TRY(xpd_mapping_grant(mapping, xpd_member_at(group, seat)->gpu));
    return XPD_OK;
}

static xpd_status_t make_image(xpd_group_state_t *group, const xpd_view_t *view)
{
    xpd_image_t image = xpd_cuda_image(view);
    size_t bytes = xpd_region_size(XPD_MEMORY_HOST, image.bytes);
    XPD_TRY(xpd_region_create(XPD_MEMORY_HOST, NULL, bytes, "kernel image", &group->image_fd));
    if (write(group->image_fd, image.data, image.bytes) != (ssize_t)image.bytes)
        return xpd_fail(XPD_ERR_NO_MEMORY, "cannot copy the kernel image: %m");
    return XPD_OK;
}

static uint64_t region_of(const xpd_group_state_t *group, xpd_role_t role, uint32_t seat)
{
    return (uint64_t)group->mappings[role].base + seat * group->mappings[role].stride;
}

static xpd_status_t make_views(xpd_group_state_t *group, xpd_view_t view)
{
    view.windows = region_of(group, XPD_ROLE_WINDOW, 0);
    view.boards = region_of(group, XPD_ROLE_BOARD, 0);
    view.mirrors = region_of(group, XPD_ROLE_MIRRORS, 0);
    view.window_stride = group->mappings[XPD_ROLE_WINDOW].stride;
    view.board_stride = group->mappings[XPD_ROLE_BOARD].stride;
    view.mirror_stride = group->mappings[XPD_ROLE_MIRRORS].stride;
    for (view.seat = 0; view.seat < group->locals; view.seat++) {
        xpd_member_t *member = xpd_member_at(group, view.seat);
        view.rank = member->rank;
        view.control = region_of(group, XPD_ROLE_CONTROL, view.seat);
        view.state = region_of(group, XPD_ROLE_STATE, view.seat);
        view.host_board = region_of(group, XPD_ROLE_HOST_BOARD, view.seat);
        view.outbox = region_of(group, XPD_ROLE_OUTBOX, view.seat);
        view.records = region_of(group, XPD_ROLE_RECORDS, view.seat);
        member->view = view;
        void *tables = (char *)view.state + offsetof(xpd_state_t, tables);
        if (!member->gpu)
            memcpy(tables, &group->tables, sizeof group->tables);
        else if (!group->resumed)
            XPD_TRY(xpd_gpu_write(member->gpu, tables, &group->tables, sizeof group->tables));
    }
    for (uint32_t e = 0; e < view.shape.experts; e++)
        group->members[group->placement[e]].view.local_experts++;
    return XPD_OK;
}

static xpd_status_t make_all_regions(xpd_group_state_t *group, const xpd_view_t *view)
{
    uint64_t sizes[XPD_MEMBER_REGIONS], total = 0;
    for (xpd_role_t role = 0; role < XPD_MEMBER_REGIONS; role++) {
        sizes[role] = xpd_role_bytes(view, role);
        if (sizes[role])
            total += group->locals * xpd_region_size(memory_for(group, role), sizes[role]);
    }
    XPD_TRY(xpd_quota_take(group->tenant, XPD_QUOTA_MEMORY, total, "a group"));
    group->charged_bytes = total;
    XPD_TRY(
        make_regions(group, XPD_ROLE_WINDOW, sizes[XPD_ROLE_WINDOW])); /* The likeliest to fail. */
    for (xpd_role_t role = 0; role < XPD_MEMBER_REGIONS; role++)
        if (sizes[role] && role != XPD_ROLE_WINDOW)
            XPD_TRY(make_regions(group, role, sizes[role]));
    return XPD_OK;
}

/* Parcels have one size everywhere, so each daemon fits every node, smallest first. */
static xpd_status_t fit_budget(const xpd_group_state_t *group, xpd_shape_t *shape)
{
    bool sizes[XPD_MAX_RANKS + 1] = {false};
    for (uint32_t node = 0; node < group->node_count; node++)
        sizes[group->nodes[node].count] = true;
    shape->round_rows = 0;
    /* Twice, because rounds make handles larger on the nodes that had no need of them. */
    for (int pass = 0; pass < 2; pass++)
        for (uint32_t locals = 1; locals <= shape->ranks; locals++)
            if (sizes[locals])
                XPD_TRY(xpd_fit_budget(shape, group->placement, locals));
    return xpd_check_rounds(shape);
}

xpd_status_t xpd_group_make_memory(xpd_group_state_t *group)
{
    xpd_view_t view;
    xpd_shape_t shape = group->shape;
    shape.executor = group->executor;
    if (xpd_settings.priorities == XPD_PRIORITIES_OFF) /* Kernels and shippers go by the view. */
        shape.priority = XPD_PRIORITY_NORMAL;
    XPD_TRY(fit_budget(group, &shape));
    xpd_layout_plan(&view, &shape, group->placement, group->locals, group->node_count);

    xpd_status_t status = make_all_regions(group, &view);
    if (status == XPD_ERR_NO_MEMORY)
        return xpd_fail(status, "%s; lower max_tokens or depth, or set %smemory_budget",
                        xpd_last_error(), shape.folded_only ? "" : "folded_only or ");
    XPD_TRY(status);
    if (shape.device == XPD_DEVICE_CUDA && !group->resumed)
        XPD_TRY(make_image(group, &view));
    return make_views(group, view);
}

void xpd_member_close_descriptors(xpd_member_t *member)
{
    xpd_close_all(member->fds, XPD_MEMBER_REGIONS);
}

void xpd_group_close_descriptors(xpd_group_state_t *group)
{
    xpd_close_all(&group->image_fd, 1);
    for (uint32_t r = 0; r < group->shape.ranks; r++)
        xpd_member_close_descriptors(&group->members[r]);
}

void xpd_group_free_memory(xpd_group_state_t *group)
{
    xpd_group_close_descriptors(group);
    for (int role = 0; role < XPD_MEMBER_REGIONS; role++)
        xpd_mapping_close(&group->mappings[role]);
    xpd_quota_return(group->tenant, XPD_QUOTA_MEMORY, group->charged_bytes);
}
