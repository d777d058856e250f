#include "proto/layout.h"

#include "proto/plan.h"

#include <assert.h>

static_assert(sizeof(xpd_view_t) <= sizeof(xpd_opaque_view_t) &&
                  offsetof(xpd_view_t, shape) == offsetof(xpd_opaque_view_t, geometry),
              "a client passes the view on without knowing it");
static_assert(sizeof(xpd_handle_head_t) <= XPD_LINE, "sent choices start at the second line");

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

void xpd_layout_plan(xpd_view_t *view, const xpd_shape_t *shape, const int32_t *placement)
{
    xpd_home_t homes[XPD_MAX_EXPERTS];
    uint64_t most_experts = xpd_layout_homes(shape, placement, homes);
    uint64_t ranks = shape->ranks, tokens = shape->max_tokens, top_k = shape->top_k;
    *view = (xpd_view_t){.shape = *shape};

    uint64_t plain_row = xpd_row_stride(shape, XPD_FORMAT_PLAIN);
    view->parcel_bytes = xpd_round_up(xpd_parcel_rows(shape) * plain_row, XPD_LINE);
    uint64_t combine = ranks * view->parcel_bytes; /* Also covers a plain dispatch. */
    uint64_t dispatch =
        tokens * (xpd_row_stride(shape, XPD_FORMAT_PREQUANTISED) + xpd_round_up(shape->hidden, 4));
    view->slot_bytes = xpd_round_up(combine > dispatch ? combine : dispatch, XPD_LINE);
    view->window_stride = shape->depth * view->slot_bytes;

    view->routes_offset = xpd_round_up(most_experts * sizeof(uint32_t), XPD_LINE);
    view->inbox_bytes =
        xpd_round_up(view->routes_offset + tokens * (top_k + 1) * sizeof(xpd_route_t), XPD_LINE);
    view->board_stride = shape->depth * ranks * (2 * sizeof(xpd_flag_t) + view->inbox_bytes);

    view->received_offset = XPD_LINE + tokens * top_k * sizeof(xpd_sent_t);
    view->places_offset = view->received_offset + ranks * tokens * sizeof(xpd_received_t);
    view->handle_bytes =
        xpd_round_up(view->places_offset + ranks * tokens * top_k * sizeof(xpd_place_t), XPD_LINE);
}
