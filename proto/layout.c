#include "proto/layout.h"

#include "proto/collective.h"
#include "proto/lines.h"
#include "proto/plan.h"
#include "proto/record.h"

#include <assert.h>

/* Records for two of the daemon's looks at the fastest operations, if they fit. */
#define MOST_RECORDS 4096
#define MOST_RECORDS_ACROSS_NODES 1024
#define MOST_RECORD_BYTES (8 << 20)

/* Of one region from every source: the unfolded answers to 64 tokens of hidden 7168 and top-8. */
#define MOST_STRIPS (64 * 8 * 28)
/* Where a budget cuts parcels down, a region takes this part of what they hold. */
#define PARCELS_PER_REGION 24

static_assert(sizeof(xpd_view_t) <= sizeof(xpd_opaque_view_t) &&
                  offsetof(xpd_view_t, shape) == offsetof(xpd_opaque_view_t, geometry),
              "a client passes the view on without knowing it");
static_assert(offsetof(xpd_view_t, latest) == XPD_LATEST_VIEW * sizeof(uint64_t),
              "a client gives that address");
static_assert(sizeof(xpd_handle_head_t) <= XPD_LINE, "counterparts start at the second line");
static_assert(sizeof(xpd_handle_head_t) <= XPD_BARE_HANDLE_BYTES, "a collective uses the head");

uint32_t xpd_layout_homes(const xpd_shape_t *shape, const int32_t *placement, xpd_home_t *homes)
{
    uint16_t held[XPD_MAX_RANKS] = {0};
    uint32_t most = 0;
    for (uint32_t e = 0; e < shape->experts; e++) {
        homes[e] = (xpd_home_t){(uint16_t)placement[e], held[placement[e]]++};
        most = homes[e].local < most ? most : homes[e].local + 1U;
    }
    return most;
}

uint32_t xpd_whole_parcel_rows(const xpd_shape_t *shape)
{
    uint32_t tokens =
        (uint32_t)xpd_larger(shape->max_tokens, xpd_streams(shape) ? XPD_RING_CHUNKS : 0);
    return tokens * (shape->folded_only ? 1 : shape->top_k);
}

static void plan_rings(xpd_view_t *view)
{
    const xpd_shape_t *shape = &view->shape;
    uint64_t whole = xpd_whole_parcel_rows(shape);
    uint64_t rows = shape->round_rows ? XPD_RING_CHUNKS * shape->round_rows : whole;
    uint64_t tokens = xpd_smaller(rows, shape->folded_only ? whole : whole / shape->top_k);
    uint64_t plain = rows * xpd_row_stride(shape->hidden * xpd_dtype_bytes(shape->dtype), 0);
    uint64_t scaled = tokens * xpd_row_stride(shape->hidden, 4 * xpd_ceil_div(shape->hidden, 4));
    view->parcel_bytes =
        xpd_round_up(xpd_larger(xpd_larger(plain, scaled), shape->exchange_bytes), XPD_LINE);
    view->routes_bytes = (uint32_t)(tokens * (shape->top_k + 1) * sizeof(xpd_route_choice_t));
    /* As lines, a token's side data takes a strip, and its row may end within another. */
    uint64_t strips = view->parcel_bytes / XPD_STRIP_BYTES;
    strips = shape->round_rows ? strips / PARCELS_PER_REGION : strips + rows + tokens;
    view->lines.strips = (uint32_t)xpd_smaller(strips, MOST_STRIPS / shape->ranks);
}

void xpd_layout_plan(xpd_view_t *view, const xpd_shape_t *shape, const int32_t *placement,
                     uint32_t locals, uint32_t nodes)
{
    xpd_home_t homes[XPD_MAX_EXPERTS];
    uint64_t most_experts = xpd_layout_homes(shape, placement, homes), ranks = shape->ranks;
    *view = (xpd_view_t){.shape = *shape, .locals = locals, .nodes = nodes};
    plan_rings(view);

    view->slot_bytes = locals * view->parcel_bytes;
    view->mirror_stride = xpd_ceil_div(xpd_remotes(view), locals) * view->slot_bytes * shape->depth;
    /* A route has at least two entries, and a stamp takes half of one. */
    uint64_t stamps = xpd_round_up(view->routes_bytes / 4, XPD_LINE);
    if (shape->node_folding && locals > 1)
        view->partials_bytes = sizeof(xpd_partials_t) + stamps + view->parcel_bytes;
    view->window_stride =
        shape->depth * (view->slot_bytes + xpd_remotes(view) * view->partials_bytes);
    view->area_stride = shape->in_place_bytes;

    uint64_t counts = xpd_larger(most_experts, shape->node_folding ? ranks : 0);
    view->counts_bytes = (uint32_t)xpd_round_up(counts * sizeof(uint32_t), XPD_LINE);
    view->inbox_bytes =
        sizeof(xpd_inbox_t) + view->counts_bytes + xpd_round_up(view->routes_bytes, XPD_LINE);
    view->board_stride = shape->depth * ranks * view->inbox_bytes;

    view->record_bytes = (uint32_t)xpd_round_up(sizeof(xpd_record_t) + ranks * sizeof(uint64_t) +
                                                    (1 + most_experts) * sizeof(uint32_t),
                                                XPD_LINE);
    view->record_count = nodes > 1 ? MOST_RECORDS_ACROSS_NODES : MOST_RECORDS;
    while (view->record_count * view->record_bytes > MOST_RECORD_BYTES)
        view->record_count /= 2;
}

void xpd_layout_add_lines(xpd_view_t *view)
{
    const xpd_shape_t *shape = &view->shape;
    if (shape->device != XPD_DEVICE_CUDA || view->nodes > 1 || shape->ranks > XPD_MAX_LINED_RANKS)
        return;
    view->lines.offset = (uint32_t)view->inbox_bytes;
    view->inbox_bytes += 2 * xpd_region_bytes(view);
    view->board_stride = shape->depth * shape->ranks * view->inbox_bytes;
}

xpd_extents_t xpd_view_extents(const xpd_view_t *view)
{
    return (xpd_extents_t){view->shape, view->local_experts, view->routes_bytes,
                           view->parcel_bytes};
}
