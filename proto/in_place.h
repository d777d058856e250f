/*
 * In-place combines. The experts' output lies in an area of the rank's window, where the node's
 * other ranks read it. So for them a publish moves no row: it pushes a locator for each choice, in
 * the place of a dispatch's routes. The call ends once they have all acknowledged.
 *
 *   window    after the slots: the area
 *   inbox     flag, counts, locators[the reader's choices on this rank]
 */
#ifndef XPD_PROTO_IN_PLACE_H
#define XPD_PROTO_IN_PLACE_H

#include "proto/layout.h"

typedef struct {
    alignas(16) uint64_t offset; /* In the area. Past its end if the choice adds nothing. */
    float weight;
    uint32_t folds; /* 0 if the row is its token's sum on that rank already. */
} xpd_locator_t;

#define XPD_DROPPED_OFFSET (UINT64_MAX - 1)

XPD_INLINE uint64_t xpd_in_place_offset(const xpd_view_t *view)
{
    return view->shape.depth * view->slot_bytes;
}

XPD_INLINE char *xpd_area_of(const xpd_view_t *view, uint32_t local_seat)
{
    return xpd_shared_parcel(view, 0, local_seat) + xpd_in_place_offset(view);
}

/* `number` counts the reader's choices on the inbox's source, as an unfolded combine's rows do. */
XPD_INLINE xpd_locator_t *xpd_locator(const xpd_view_t *view, xpd_flag_t *inbox, uint32_t number)
{
    return (xpd_locator_t *)xpd_route(view, inbox, 0) +
           xpd_min(number, view->shape.max_tokens * view->shape.top_k - 1);
}

/* For a choice of a received token. By token, only its `first` on this rank has a row. */
XPD_INLINE xpd_locator_t xpd_locate(const xpd_view_t *view, const xpd_job_t *job, xpd_place_t place,
                                    bool first)
{
    bool folds = job->layout != XPD_LAYOUT_BY_TOKEN;
    xpd_locator_t locator = {UINT64_MAX, folds ? place.weight : 1, folds};
    if ((folds || first) && place.row < xpd_job_rows(job, view->local_experts))
        locator.offset =
            job->area_offset + (uint64_t)place.row * xpd_row_bytes(&view->shape, XPD_FORMAT_PLAIN);
    if (place.row == XPD_DROPPED)
        locator.offset = XPD_DROPPED_OFFSET;
    return locator;
}

/* The row, kept within the area and as aligned as an honest one; or NULL. */
XPD_INLINE const char *xpd_located_row(const xpd_view_t *view, uint32_t local_seat, uint64_t offset)
{
    uint64_t bytes = xpd_row_bytes(&view->shape, XPD_FORMAT_PLAIN);
    uint64_t size = xpd_in_place_bytes(&view->shape);
    if (offset > size || offset + bytes > size)
        return offset == XPD_DROPPED_OFFSET ? xpd_nan_row(view) : NULL;
    uint64_t alignment = bytes % 16 ? xpd_dtype_bytes(view->shape.dtype) : 16;
    return xpd_area_of(view, local_seat) + (offset & -alignment);
}

#endif
