#include "server/groups/groups.h"

#include "kernels/backend.h"
#include "server/settings.h"

#include <inttypes.h>
#include <pthread.h>
#include <string.h>
#include <unistd.h>

static const char *const role_names[] = {"control page", "state",           "host board",
                                         "outbox",       "ring of records", "window",
                                         "board",        "set of mirrors",  "in-place area"};

static xpd_memory_t memory_for(const xpd_group_state_t *group, xpd_role_t role)
{
    return xpd_role_memory(&group->shape, role, group->memory.windows_reason[0],
                           group->network.direct);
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
    xpd_memory_t memory = group->memory.kinds[role] = memory_for(group, role);
    if (memory == XPD_MEMORY_PINNED && !daemon_runs)
        memory = XPD_MEMORY_HOST; /* No kernel of the daemon's will touch it. */
    xpd_mapping_t *mapping = &group->memory.mappings[role];
    bytes = xpd_region_size(memory, bytes);
    for (uint32_t vrank = 0; vrank < group->locals; vrank++) {
        xpd_member_t *member = xpd_member_at(group, vrank);
        int *fd = &member->fds[role];
        bool inherited = group->resumed && (!member->vacant || xpd_role_is_pooled(group, role)) &&
                         xpd_role_is_kept(group, role) &&
                         (*fd >= 0 || role != XPD_ROLE_AREA || group->shape.in_place_bytes);
        if (!inherited)
            xpd_close_all(fd, 1);
        XPD_TRY(inherited ? xpd_region_check(memory, bytes, role_names[role], *fd)
                          : xpd_region_create(memory, member->gpu, bytes, role_names[role], fd));
        if (vrank == 0)
            XPD_TRY(xpd_mapping_open(mapping, memory, member->gpu, bytes, group->locals));
        XPD_TRY(xpd_mapping_add(mapping, *fd, member->gpu, true));
        if (memory == XPD_MEMORY_GPU && !inherited)
            XPD_TRY(xpd_gpu_fill(member->gpu, mapping->base + vrank * bytes, 0, bytes));
    }
    for (uint32_t vrank = 0; daemon_runs && role >= XPD_ROLE_WINDOW && vrank < group->locals;
         vrank++)
        XPD_TRY(xpd_mapping_grant(mapping, xpd_member_at(group, vrank)->gpu));
    return XPD_OK;
}

static xpd_status_t make_images(xpd_group_state_t *group, const xpd_view_t *view)
{
    xpd_image_t images[XPD_IMAGES];
    xpd_cuda_images(view, images);
    for (int i = 0, *fd = group->memory.image_fds; i < XPD_IMAGES; i++, fd++) {
        size_t bytes = xpd_region_size(XPD_MEMORY_HOST, images[i].bytes);
        XPD_TRY(xpd_region_create(XPD_MEMORY_HOST, NULL, bytes, "kernel image", fd));
        if (write(*fd, images[i].data, images[i].bytes) != (ssize_t)images[i].bytes)
            return xpd_fail(XPD_ERR_NO_MEMORY, "cannot copy a kernel image: %m");
    }
    return XPD_OK;
}

static uint64_t region_of(const xpd_group_state_t *group, xpd_role_t role, uint32_t vrank)
{
    return (uint64_t)group->memory.mappings[role].base +
           vrank * group->memory.mappings[role].stride;
}

static xpd_status_t fill_state(const xpd_member_t *member)
{
    const xpd_tables_t *tables = &member->group->tables;
    xpd_state_t *state = (xpd_state_t *)member->view.state;
    if (member->gpu) {
        XPD_TRY(xpd_gpu_write(member->gpu, &state->tables, tables, sizeof *tables));
        return xpd_gpu_fill(member->gpu, state->nans, 0xff, sizeof state->nans);
    }
    state->tables = *tables;
    memset(state->nans, 0xff, sizeof state->nans);
    return XPD_OK;
}

static xpd_status_t make_views(xpd_group_state_t *group, xpd_view_t view)
{
    view.windows = region_of(group, XPD_ROLE_WINDOW, 0);
    view.boards = region_of(group, XPD_ROLE_BOARD, 0);
    view.mirrors = region_of(group, XPD_ROLE_MIRRORS, 0);
    view.areas = region_of(group, XPD_ROLE_AREA, 0);
    view.area_stride = group->memory.mappings[XPD_ROLE_AREA].stride;
    view.window_stride = group->memory.mappings[XPD_ROLE_WINDOW].stride;
    view.board_stride = group->memory.mappings[XPD_ROLE_BOARD].stride;
    view.mirror_stride = group->memory.mappings[XPD_ROLE_MIRRORS].stride;
    for (view.vrank = 0; view.vrank < group->locals; view.vrank++) {
        xpd_member_t *member = xpd_member_at(group, view.vrank);
        view.rank = member->rank;
        view.control = region_of(group, XPD_ROLE_CONTROL, view.vrank);
        view.state = region_of(group, XPD_ROLE_STATE, view.vrank);
        view.host_board = region_of(group, XPD_ROLE_HOST_BOARD, view.vrank);
        view.outbox = region_of(group, XPD_ROLE_OUTBOX, view.vrank);
        view.records = region_of(group, XPD_ROLE_RECORDS, view.vrank);
        member->view = view;
        if (!member->gpu || !group->resumed)
            XPD_TRY(fill_state(member));
    }
    for (uint32_t e = 0; e < view.shape.experts; e++)
        group->members[group->placement[e]].view.local_experts++;
    return XPD_OK;
}

static xpd_status_t make_all_regions(xpd_group_state_t *group, const xpd_view_t *view)
{
    uint64_t sizes[XPD_MEMBER_REGIONS];
    xpd_charge_t charge = {0};
    for (xpd_role_t role = 0; role < XPD_MEMBER_REGIONS; role++) {
        sizes[role] = xpd_role_bytes(view, role);
        xpd_memory_t memory = memory_for(group, role);
        uint64_t bytes = sizes[role] ? group->locals * xpd_region_size(memory, sizes[role]) : 0;
        charge.bytes += bytes;
        charge.host_bytes += memory == XPD_MEMORY_GPU ? 0 : bytes;
    }
    XPD_TRY(xpd_memory_take(group->tenant, charge, group->resumed, "a group"));
    group->memory.charge = charge;
    /* Windows first, as the likeliest to fail. */
    XPD_TRY(make_regions(group, XPD_ROLE_WINDOW, sizes[XPD_ROLE_WINDOW]));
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
    for (uint32_t locals = 1; locals <= shape->ranks; locals++)
        if (sizes[locals])
            XPD_TRY(xpd_fit_budget(shape, group->placement, locals));
    return XPD_OK;
}

xpd_status_t xpd_group_make_memory(xpd_group_state_t *group)
{
    xpd_view_t view;
    xpd_shape_t shape = group->shape;
    shape.executor = group->executor;
    if (xpd_settings.priorities == XPD_PRIORITIES_OFF) /* Kernels and shippers go by the view. */
        shape.priority = XPD_PRIORITY_NORMAL;
    XPD_TRY(fit_budget(group, &shape));
    shape.in_place_bytes += group->memory.area_bytes;
    xpd_layout_plan(&view, &shape, group->placement, group->locals,
                    group->pool.role ? shape.ranks : group->node_count);
    if (shape.executor == XPD_EXECUTOR_INLINE && !group->memory.windows_reason[0])
        xpd_layout_add_lines(&view);

    xpd_status_t status = make_all_regions(group, &view);
    if (status == XPD_ERR_NO_MEMORY)
        return xpd_fail(status, "%s; lower max_tokens or depth, or set %smemory_budget",
                        xpd_last_error(), shape.folded_only ? "" : "folded_only or ");
    XPD_TRY(status);
    if (shape.device == XPD_DEVICE_CUDA && !group->resumed)
        XPD_TRY(make_images(group, &view));
    return make_views(group, view);
}

/* Their descriptors stay open, for the members that have yet to ask. */
static xpd_status_t make_late_areas(xpd_group_state_t *group, uint64_t bytes)
{
    xpd_memory_t memory = memory_for(group, XPD_ROLE_AREA);
    xpd_charge_t charge = {.bytes = group->locals * xpd_region_size(memory, bytes)};
    charge.host_bytes = memory == XPD_MEMORY_GPU ? 0 : charge.bytes;
    XPD_TRY(xpd_memory_take(group->tenant, charge, false, "in-place areas"));
    xpd_status_t status = make_regions(group, XPD_ROLE_AREA, bytes);
    if (status != XPD_OK) {
        xpd_mapping_close(&group->memory.mappings[XPD_ROLE_AREA]);
        xpd_group_close_descriptors(group);
        xpd_memory_return(group->tenant, charge);
        return status;
    }
    group->memory.area_bytes = bytes;
    group->memory.charge.bytes += charge.bytes;
    group->memory.charge.host_bytes += charge.host_bytes;
    return XPD_OK;
}

xpd_status_t xpd_member_reserve_area(xpd_member_t *member, uint64_t bytes)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    xpd_group_state_t *group = member->group;
    XPD_TRY(xpd_check_late_area(&group->shape, bytes));
    pthread_mutex_lock(&lock);
    xpd_status_t status = group->memory.area_bytes ? XPD_OK : make_late_areas(group, bytes);
    pthread_mutex_unlock(&lock);
    XPD_TRY(status);
    if (member->fds[XPD_ROLE_AREA] < 0)
        return xpd_fail(XPD_ERR_UNSUPPORTED,
                        "the daemon was replaced while the node's ranks reserved their areas");
    if (bytes != group->memory.area_bytes)
        return xpd_fail(XPD_ERR_INVALID,
                        "rank %u reserves %" PRIu64 " bytes in place, but another rank %" PRIu64,
                        member->rank, bytes, group->memory.area_bytes);
    member->view.areas = region_of(group, XPD_ROLE_AREA, 0);
    member->view.area_stride = group->memory.mappings[XPD_ROLE_AREA].stride;
    member->view.shape.in_place_bytes = bytes;
    return XPD_OK;
}

void xpd_group_close_descriptors(xpd_group_state_t *group)
{
    xpd_close_all(group->memory.image_fds, XPD_IMAGES);
    for (uint32_t r = 0; r < group->shape.ranks; r++)
        xpd_close_all(group->members[r].fds, XPD_MEMBER_REGIONS);
}

void xpd_group_free_memory(xpd_group_state_t *group)
{
    xpd_group_close_descriptors(group);
    for (int role = 0; role < XPD_MEMBER_REGIONS; role++)
        xpd_mapping_close(&group->memory.mappings[role]);
    xpd_memory_return(group->tenant, group->memory.charge);
}
