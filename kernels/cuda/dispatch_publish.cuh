/* A dispatch's publish. The first parts route, and the others put the rows in the window. */
#pragma once

#include "kernels/cuda/quantise.cuh"
#include "kernels/cuda/route.cuh"

XPD_INLINE void prepare_dispatch(const xpd_view_t &view, const xpd_job_t &job, Turn &turn)
{
    if (xpd_format_quantises(job.format))
        turn.publishing.cut(job.tokens, xpd_ceil_div(view.shape.hidden, STRIP_CHANNELS),
                            QUANTISE_STRIPS);
    else
        turn.publishing.cut(
            job.tokens, xpd_ceil_div(xpd_row_bytes(&view.shape, job.format), STRIP_BYTES), LOADS);
    prepare_route(view, job, turn);
    /* What one block can do while its first warp routes is not worth a count of parts. */
    uint32_t routers = turn.routing.routers;
    if (turn.publishing.total < WARPS && routers == 1)
        turn.parts = 1;
    else
        turn.parts = routers + parts_for(turn.publishing, gridDim.x - (routers == 1));
}

template <class Type>
XPD_INLINE void publish_token(const xpd_view_t &view, const xpd_job_t &job, uint32_t slot,
                              const Piece &piece)
{
    const char *input = (const char *)job.at[XPD_ARG_ROWS];
    uint32_t token = piece.row, hidden = view.shape.hidden;
    char *row = xpd_token_row(&view, &job, view.rank, slot, token);
    uint32_t *scales = xpd_token_scales(&view, &job, view.rank, slot, token);
    if (xpd_format_quantises(job.format)) {
        quantise<Type>(input + (uint64_t)token * hidden * sizeof(typename Type::Element), piece,
                       hidden, job.format, row, scales);
        return;
    }
    uint32_t bytes = xpd_row_bytes(&view.shape, job.format);
    fan_out<From::CALLER>(input + (uint64_t)token * bytes, Span(piece, bytes, (uint64_t)input), 1,
                          row);
    const uint32_t *given =
        (const uint32_t *)job.at[XPD_ARG_SCALES] + (uint64_t)token * job.scale_token_stride;
    for_lanes(piece.first == 0 ? job.scale_words : 0,
              [&](uint32_t w) { scales[w] = __ldg(given + (uint64_t)w * job.scale_word_stride); });
}

template <class Type>
XPD_INLINE void publish_dispatch(const xpd_view_t &view, const xpd_job_t &job, const Turn &turn,
                                 uint32_t *table)
{
    bool alone = turn.parts == 1;
    uint32_t routers = turn.routing.routers;
    if (alone || turn.part >= routers)
        deal(turn.publishing.total, alone ? 0 : turn.part - routers,
             alone ? 1 : turn.parts - routers,
             [&](uint32_t i) { publish_token<Type>(view, job, turn.slot, turn.publishing[i]); });
    if (turn.part < routers)
        route(view, job, turn, table);
}
