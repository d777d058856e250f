/* A combine's publish: each received token's rows, folded or not, into its source's parcel. */
#pragma once

#include "kernels/arrays.h"
#include "kernels/cuda/protocol.cuh"
#include "kernels/cuda/rows.cuh"

XPD_INLINE bool folds(const xpd_job_t &job)
{
    return !(job.flags & XPD_JOB_UNFOLDED) && job.layout != XPD_LAYOUT_BY_TOKEN;
}

/* Rows that a publish would only copy for this rank itself are read from the input instead. */
XPD_INLINE bool skips_own_parcel(const xpd_job_t &job)
{
    return (job.flags & XPD_JOB_WHOLE) && !folds(job);
}

XPD_INLINE void prepare_combine(const xpd_view_t &view, const xpd_job_t &job, Turn &turn)
{
    uint32_t bytes = xpd_row_bytes(&view.shape, XPD_FORMAT_PLAIN);
    turn.collecting.cut_bytes(first_tokens(view, job), bytes);
    turn.publishing.cut_bytes(turn.received, bytes);
    turn.parts = parts_for(turn.publishing, gridDim.x);
}

/* The parcel starts with row `first_row`. */
template <class Type>
XPD_INLINE void answer_token(const xpd_view_t &view, const xpd_job_t &job, uint32_t slot,
                             const Piece &piece, uint32_t first_row, Terms &terms)
{
    uint32_t k = lane_id();
    xpd_received_t received = load_record(xpd_received(&view, &job, piece.row));
    xpd_place_t place =
        load_record(xpd_places(&view, &job, piece.row) + xpd_min(k, view.shape.top_k - 1));
    if (received.source == view.rank && skips_own_parcel(job))
        return;

    const char *row = xpd_input_row(&view, &job, place.row);
    uint32_t mask = received.mask & xpd_top_k_mask(&view);
    uint32_t present = __ballot_sync(ALL_LANES, row != nullptr) & mask;
    bool unfolded = job.flags & XPD_JOB_UNFOLDED;
    if (!unfolded)
        mask = folds(job) ? present : mask & -mask;
    __syncwarp(); /* The last piece's terms have been read. */
    if (mask >> k & 1)
        terms[__popc(mask & lanes_below(k))] = {row, place.weight};
    __syncwarp();

    uint32_t n = __popc(mask);
    Span span(piece, xpd_row_bytes(&view.shape, XPD_FORMAT_PLAIN), job.at[XPD_ARG_ROWS]);
    char *to = xpd_combine_rows(
        &view, xpd_parcel_to(&view, slot, xpd_seat(&view, received.source)),
        (unfolded ? received.unfolded_row : received.folded_row) - first_row, unfolded ? n : 1);
    if (folds(job))
        sum_rows<Type, From::CALLER>(terms, n, span, to);
    else
        copy_rows(terms, n, mask & ~present, span, to,
                  xpd_row_stride(&view.shape, XPD_FORMAT_PLAIN));
}

/* One warp. */
XPD_INLINE void head_answers(const xpd_view_t &view, const xpd_job_t &job, const Turn &turn)
{
    for_lanes(view.shape.ranks, [&](uint32_t seat) {
        xpd_parcel_t parcel = parcel_of(view, job, turn, 0);
        if (known_masked(view, xpd_seated(&view, seat))) /* Its node may not know yet. */
            parcel.signature = XPD_SIGNATURE_MASKED;
        xpd_head_parcel(&view, &job, turn.slot, seat, parcel, xpd_answer_bytes(&view, &job, seat),
                        false);
    });
}

template <class Type>
XPD_INLINE void publish_combine(const xpd_view_t &view, const xpd_job_t &job, const Turn &turn,
                                Terms &terms)
{
    if (turn.part == 0 && warp_id() == 0)
        head_answers(view, job, turn);
    deal(turn.publishing.total, turn.part, turn.parts, [&](uint32_t i) {
        Piece piece = turn.publishing[i];
        if (!xpd_has_rounds(&view.shape) ||
            xpd_whence(&view, &job, piece.row)->token < xpd_round_tokens(&view.shape, &job))
            answer_token<Type>(view, job, turn.slot, piece, 0, terms);
    });
}
