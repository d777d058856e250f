/*
 * Weights that come only with a combine, under node folding. An operation of their own takes them
 * to every node, as rows that lie by token. Each rank writes those of its received tokens into its
 * handle, and the combine that follows is a folded one. CPU and CUDA kernels share this.
 */
#ifndef XPD_KERNELS_WEIGHTS_H
#define XPD_KERNELS_WEIGHTS_H

#include "kernels/terms.h"

/* Tells a vrank of one chunk, and in the first of the operation. */
XPD_INLINE void xpd_label_weights(const xpd_view_t *view, const xpd_job_t *job, uint32_t slot,
                                  uint64_t origin, uint32_t last_chunk, uint32_t chunk,
                                  uint32_t vrank)
{
    xpd_contents_t contents = {origin, 0, last_chunk};
    xpd_details_t details = {XPD_PARCEL_SHARED, 0, 0};
    xpd_label_t label = {{0, 0}, xpd_chunk_tokens(&view->shape, job, job->tokens, chunk)};
    if (!chunk)
        xpd_head_parcel(view, job, slot, vrank, contents, details, 0, 0);
    if (xpd_is_remote(view, vrank))
        *xpd_label(xpd_inbox_to(view, slot, vrank), chunk) = label;
}

XPD_INLINE float *xpd_weights_to(const xpd_view_t *view, const xpd_job_t *job, uint32_t slot,
                                 uint32_t node, uint32_t token)
{
    return (float *)xpd_ring_row(view, job, xpd_parcel_to(view, slot, xpd_first_vrank(view, node)),
                                 token);
}

/* Of the `index`th received token. */
XPD_INLINE const float *xpd_weights_from(const xpd_view_t *view, const xpd_job_t *job,
                                         uint32_t slot, uint32_t source, uint32_t index)
{
    uint32_t token = XPD_LOAD(xpd_received_t, xpd_received(job, index)).token;
    return (const float *)xpd_ring_row(
        view, job, xpd_shared_parcel(view, slot, xpd_vrank(view, source)), token);
}

#endif
