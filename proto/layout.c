#include "proto/layout.h"

#include "proto/collective.h"
#include "proto/folding.h"
#include "proto/plan.h"
#include "proto/record.h"

#include <assert.h>

/* Records for two of the daemon's looks at the fastest operations, if they fit. */
#define MOST_RECORDS 4096
#define MOST_RECORDS_ACROSS_NODES 1024
#define MOST_RECORD_BYTES (8 << 20)

static_assert(sizeof(xpd_view_t) <= sizeof(xpd_opaque_view_t) &&
                  offsetof(xpd_view_t, shape) == offsetof(xpd_opaque_view_t, geometry),
              "a client passes the view on without knowing it");
static_assert(offsetof(xpd_view_t, latest) == XPD_LATEST_VIEW * sizeof(uint64_t),
              "a client gives that address");
static_assert(sizeof(xpd_handle_head_t) <= XPD_LINE, "sent choices start at the second line");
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

static uint64_t parcel_bytes(const xpd_shape_t *shape)
{
    uint64_t combine = (uint64_t)xpd_parcel_rows(shape) * xpd_row_stride(shape, XPD_FORMAT_PLAIN);
    uint64_t token =
        xpd_token_stride(shape, XPD_FORMAT_PREQUANTISED, xpd_ceil_div(shape->hidden, 4));
    /* A combine's also covers a plain dispatch. */
    uint64_t rows = xpd_larger(combine, xpd_parcel_tokens(shape) * token);
    return xpd_round_up(xpd_larger(rows, shape->exchange_bytes), XPD_LINE);
}

void xpd_layout_plan(xpd_view_t *view, const xpd_shape_t *shape, const int32_t *placement,
                     uint32_t locals, uint32_t nodes)
{
    xpd_home_t homes[XPD_MAX_EXPERTS];
    uint64_t most_experts = xpd_layout_homes(shape, placement, homes);
    uint64_t ranks = shape->ranks, tokens = shape->max_tokens, top_k = shape->top_k;
    *view = (xpd_view_t){.shape = *shape, .locals = locals, .nodes = nodes};

    view->parcel_bytes = parcel_bytes(shape);
    view->slot_bytes = locals * view->parcel_bytes;
    view->window_stride = shape->depth * view->slot_bytes;
    view->mirror_stride = xpd_ceil_div(xpd_remotes(view), locals) * view->window_stride;
    view->window_stride += xpd_tray_bytes(shape) * xpd_tray_sets(view) * xpd_remotes(view);
    view->window_stride += xpd_in_place_bytes(shape);

    view->routes_offset = xpd_round_up(most_experts * sizeof(uint32_t), XPD_LINE);
    view->inbox_bytes = sizeof(xpd_flag_t) + view->routes_offset +
                        xpd_round_up(tokens * (top_k + 1) * sizeof(xpd_route_t), XPD_LINE);
    view->board_stride = shape->depth * ((uint64_t)locals * XPD_LINE + ranks * view->inbox_bytes);

    view->received_offset = XPD_LINE + tokens * top_k * sizeof(xpd_sent_t);
    view->places_offset = view->received_offset + ranks * tokens * sizeof(xpd_received_t);
    view->owed_offset = view->places_offset + ranks * tokens * top_k * sizeof(xpd_place_t);
    uint64_t whence = xpd_calls_go_on(shape) ? ranks * tokens * sizeof(xpd_whence_t) : 0;
    /* Handles outlive a readmit, which may change how many ranks are remote. */
    uint64_t owed = (xpd_masks(shape) ? ranks : xpd_remotes(view)) * sizeof(xpd_owed_t);
    view->dropped_offset = view->owed_offset + owed + whence;
    view->handle_bytes = xpd_round_up(view->dropped_offset + ranks, XPD_LINE);

    view->record_bytes = (uint32_t)xpd_round_up(sizeof(xpd_record_t) + ranks * sizeof(uint64_t) +
                                                    most_experts * sizeof(uint32_t),
                                                XPD_LINE);
    view->record_count = nodes > 1 ? MOST_RECORDS_ACROSS_NODES : MOST_RECORDS;
    while (view->record_count * view->record_bytes > MOST_RECORD_BYTES)
        view->record_count /= 2;
}

uint64_t xpd_outbox_bytes(const xpd_view_t *view)
{
    return view->parcel_bytes * view->shape.depth * xpd_remotes(view);
}

uint64_t xpd_host_board_bytes(const xpd_view_t *view)
{
    return XPD_LINE + 2 * view->inbox_bytes * view->shape.depth * xpd_remotes(view);
}
