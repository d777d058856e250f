#include "proto/footprint.h"

#include "proto/collective.h"

#include <inttypes.h>

#define LEAST_ARENA_BYTES (2 << 20)
#define LARGEST_ARENA_BYTES (64 << 20)

uint64_t xpd_role_bytes(const xpd_view_t *view, xpd_role_t role)
{
    uint64_t far = (uint64_t)view->shape.depth * xpd_remotes(view);
    const uint64_t sizes[XPD_MEMBER_REGIONS] = {
        [XPD_ROLE_CONTROL] = sizeof(xpd_control_t),
        [XPD_ROLE_STATE] = sizeof(xpd_state_t),
        [XPD_ROLE_HOST_BOARD] = far ? XPD_LINE + 2 * far * view->inbox_bytes : 0,
        [XPD_ROLE_OUTBOX] = far * view->parcel_bytes,
        [XPD_ROLE_RECORDS] = (uint64_t)view->record_count * view->record_bytes,
        [XPD_ROLE_WINDOW] = view->window_stride,
        [XPD_ROLE_BOARD] = view->board_stride,
        [XPD_ROLE_MIRRORS] = view->mirror_stride,
        [XPD_ROLE_AREA] = view->area_stride};
    return sizes[role];
}

xpd_memory_t xpd_role_memory(const xpd_shape_t *shape, xpd_role_t role, bool host_windows,
                             bool direct)
{
    if (shape->device == XPD_DEVICE_CPU)
        return XPD_MEMORY_HOST;
    bool on_gpu = role == XPD_ROLE_STATE;
    if (role == XPD_ROLE_WINDOW || role == XPD_ROLE_BOARD || role == XPD_ROLE_AREA)
        on_gpu = !host_windows;
    if (role == XPD_ROLE_OUTBOX || role == XPD_ROLE_MIRRORS)
        on_gpu = direct;
    return on_gpu ? XPD_MEMORY_GPU : XPD_MEMORY_PINNED;
}

xpd_handle_arena_t xpd_handle_arena(const xpd_shape_t *shape, uint32_t held)
{
    /* Counts or runs follow the head, with room for every expert, so that any placement will do. */
    uint64_t counts = (2 * shape->experts + shape->ranks) * sizeof(int32_t);
    uint64_t sent = xpd_round_up(xpd_handle_bytes(shape->ranks) + counts, XPD_LINE);
    uint64_t received = sent + xpd_sent_bytes(shape->max_tokens, shape->top_k);
    uint64_t stride = xpd_round_up(
        received + xpd_received_bytes((uint64_t)shape->ranks * shape->max_tokens, shape->top_k),
        XPD_LINE);
    /* Enough at first for a steady loop, and then doubling. */
    uint64_t bytes = xpd_smaller(xpd_larger(held * stride, LEAST_ARENA_BYTES), LARGEST_ARENA_BYTES);
    uint64_t bare = held ? 0 : XPD_BARE_HANDLE_BYTES + sizeof(xpd_opaque_view_t);
    uint64_t count =
        xpd_smaller(xpd_larger((bytes - bare) / stride, shape->depth + 1), XPD_MAX_HANDLES - held);
    return (xpd_handle_arena_t){sent, received, stride, count,
                                xpd_larger(count * stride + bare, bytes)};
}

uint64_t xpd_footprint(const xpd_shape_t *shape, const int32_t *placement, uint32_t locals)
{
    xpd_view_t view;
    xpd_layout_plan(&view, shape, placement, locals, locals < shape->ranks ? 2 : 1);
    xpd_layout_add_lines(&view);
    uint64_t total =
        xpd_region_size(shape->device == XPD_DEVICE_CPU ? XPD_MEMORY_HOST : XPD_MEMORY_GPU,
                        xpd_handle_arena(shape, 0).bytes);
    for (xpd_role_t role = 0; role < XPD_MEMBER_REGIONS; role++)
        if (xpd_role_bytes(&view, role))
            total += xpd_region_size(xpd_role_memory(shape, role, false, true),
                                     xpd_role_bytes(&view, role));
    return total;
}

static xpd_status_t fit_node(xpd_shape_t *shape, const int32_t *placement, uint32_t locals)
{
    uint64_t budget = shape->memory_budget, least = xpd_footprint(shape, placement, locals);
    if (!budget || least <= budget)
        return XPD_OK;
    /* A chunk holds all of a token's rows, so that its sum is made at once. */
    uint64_t fits = shape->folded_only ? 1 : shape->top_k, too_many = shape->round_rows;
    too_many = too_many ? too_many : xpd_ceil_div(xpd_whole_parcel_rows(shape), XPD_RING_CHUNKS);
    xpd_shape_t tried = *shape;
    tried.round_rows = fits;
    least = xpd_smaller(least, xpd_footprint(&tried, placement, locals));
    if (least > budget)
        return xpd_fail(
            XPD_ERR_NO_MEMORY,
            "memory_budget is %" PRIu64 " bytes, but with %u of %u ranks on a node, each "
            "needs at least %" PRIu64 "; raise it, or lower max_tokens or exchange_bytes",
            budget, locals, shape->ranks, least);
    while (fits + 1 < too_many) {
        tried.round_rows = fits + (too_many - fits) / 2;
        *(xpd_footprint(&tried, placement, locals) <= budget ? &fits : &too_many) =
            tried.round_rows;
    }
    shape->round_rows = fits;
    return XPD_OK;
}

xpd_status_t xpd_fit_budget(xpd_shape_t *shape, const int32_t *placement, uint32_t locals)
{
    if (!xpd_masks(shape) || !shape->memory_budget)
        return fit_node(shape, placement, locals);
    /* Graphs keep their chunks through a readmit, so those must suit any nodes and placement. */
    static const int32_t all_on_one[XPD_MAX_EXPERTS];
    for (locals = 1; locals <= shape->ranks; locals++)
        XPD_TRY(fit_node(shape, all_on_one, locals));
    return XPD_OK;
}
