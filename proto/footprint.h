/* The memory that a group takes for each rank, and how a budget cuts that down. */
#ifndef XPD_PROTO_FOOTPRINT_H
#define XPD_PROTO_FOOTPRINT_H

#include "base/region.h"
#include "proto/layout.h"
#include "proto/message.h"

#define XPD_MEMBER_REGIONS (XPD_ROLE_AREA + 1)

/* The least that a rank's region must hold; 0 if it has none of that role. */
uint64_t xpd_role_bytes(const xpd_view_t *view, xpd_role_t role);
/* The two flags matter only on a GPU. */
xpd_memory_t xpd_role_memory(const xpd_shape_t *shape, xpd_role_t role, bool host_windows,
                             bool direct);

/* A buffer of handles, as the library asks for it. */
typedef struct {
    uint64_t sent, received; /* Where a handle has those arrays, for the group's own shape. */
    uint64_t stride, count;
    uint64_t bytes; /* The first one ends with the collectives' bare handle, and a view. */
} xpd_handle_arena_t;

/* The next for a rank that has `held` handles. Its count is 0 at the limit. */
xpd_handle_arena_t xpd_handle_arena(const xpd_shape_t *shape, uint32_t held);

/* What a join charges each rank of a node with `locals`, with all that may be on a GPU there. */
uint64_t xpd_footprint(const xpd_shape_t *shape, const int32_t *placement, uint32_t locals);

/* Sets `round_rows` so that such a node keeps within the budget. It never raises it. */
xpd_status_t xpd_fit_budget(xpd_shape_t *shape, const int32_t *placement, uint32_t locals);

#endif
