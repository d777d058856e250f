/* A combine's publish: each received token's rows, folded or not, into its source's parcel. */
#pragma once

#include "kernels/arrays.h"
#include "kernels/cuda/protocol.cuh"
#include "kernels/cuda/rows.cuh"

XPD_INLINE bool folds(const xpd_job_t &job)
{
    return !(job.flags & XPD_JOB_UNFOLDED) && job.layout != XPD_LAYOUT_BY_TOKEN;
}

/* Whether a source's collect reads this rank's input, so that it needs no rows in a parcel. */
XPD_INLINE bool reads_input(const xpd_view_t &view, const xpd_job_t &job, uint32_t rank)
{
    if (xpd_job_is_in_place(&job))
        return !xpd_is_remote(&view, xpd_seat(&view, rank));
    return rank == view.rank && (job.flags & XPD_JOB_WHOLE);
}

XPD_INLINE void prepare_combine(const xpd_view_t &view, const xpd_job_t &job, Turn &turn)
{
    uint32_t tokens = xpd_job_folds_nodes(&view, &job) ? 0 : first_tokens(view, job);
    turn.collecting.cut_bytes(tokens, xpd_row_bytes(&view.shape, XPD_FORMAT_PLAIN));
}

XPD_INLINE void divide_combine(const xpd_view_t &view, const xpd_job_t &job, Turn &turn)
{
    if (!(job.flags & XPD_JOB_WHOLE))
        turn.own_tokens = 0;
    uint32_t tokens = turn.received - turn.own_tokens;
    bool in_place = xpd_job_is_in_place(&job);
    turn.publishing.cut_bytes(in_place && !xpd_spans_nodes(&view) ? 0 : tokens,
                              xpd_row_bytes(&view.shape, XPD_FORMAT_PLAIN));
    turn.parts =
        xpd_job_folds_nodes(&view, &job) ? gridDim.x : parts_for(turn.publishing, gridDim.x);
    if (in_place)
        turn.parts =
            max(turn.parts,
                xpd_min(xpd_ceil_div(tokens * view.shape.top_k, XPD_CUDA_THREADS), gridDim.x));
}

/* The received token that is the `number`th of those that a publish answers. */
XPD_INLINE uint32_t answered(const Turn &turn, uint32_t number)
{
    return number < turn.own_first ? number : number + turn.own_tokens;
}

/* Where a token's `rows` go in its source's parcel, which starts with row `first_row`. */
XPD_INLINE char *answer_rows(const xpd_view_t &view, const xpd_job_t &job, uint32_t slot,
                             const xpd_received_t &received, uint32_t first_row, uint32_t rows)
{
    uint32_t row = job.flags & XPD_JOB_UNFOLDED ? received.unfolded_row : received.folded_row;
    return xpd_combine_rows(&view, xpd_parcel_to(&view, slot, xpd_seat(&view, received.source)),
                            row - first_row, rows);
}

/* where(received, rows) gives the place for the token's rows. */
template <class Type, class Where>
XPD_INLINE void answer_token(const xpd_view_t &view, const xpd_job_t &job, const Piece &piece,
                             Terms &terms, Where where)
{
    uint32_t k = lane_id();
    xpd_received_t received = load_record(xpd_received(&view, &job, piece.row));
    xpd_place_t place =
        load_record(xpd_places(&view, &job, piece.row) + xpd_min(k, view.shape.top_k - 1));
    if (reads_input(view, job, received.source))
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
    char *to = where(received, unfolded ? n : 1);
    if (folds(job))
        sum_rows<Type, From::CALLER>(terms, n, false, span, to);
    else
        copy_rows(terms, n, mask & ~present, span, to,
                  xpd_row_stride(&view.shape, XPD_FORMAT_PLAIN));
}

/* One warp. bytes_for(seat) is the size of a remote source's parcel. */
template <class BytesFor>
XPD_INLINE void head_answers(const xpd_view_t &view, const xpd_job_t &job, const Turn &turn,
                             BytesFor bytes_for)
{
    for_lanes(view.shape.ranks, [&](uint32_t seat) {
        xpd_parcel_t parcel = parcel_of(view, job, turn, 0);
        if (known_masked(view, xpd_seated(&view, seat))) /* Its node may not know yet. */
            parcel.signature = XPD_SIGNATURE_MASKED;
        xpd_head_parcel(&view, &job, turn.slot, seat, parcel, bytes_for(seat), false);
    });
}

XPD_INLINE void head_answers(const xpd_view_t &view, const xpd_job_t &job, const Turn &turn)
{
    head_answers(view, job, turn,
                 [&](uint32_t seat) { return xpd_answer_bytes(&view, &job, seat); });
}

/* All threads. */
XPD_INLINE void push_locators(const xpd_view_t &view, const xpd_job_t &job, const Turn &turn)
{
    uint32_t top_k = view.shape.top_k, choices = (turn.received - turn.own_tokens) * top_k;
#pragma unroll 1
    for (uint32_t i = turn.part * XPD_CUDA_THREADS + XPD_CUDA_THREADS - 1 - threadIdx.x;
         i < choices; i += turn.parts * XPD_CUDA_THREADS) {
        uint32_t index = answered(turn, i / top_k), k = i % top_k;
        xpd_received_t received = load_record(xpd_received(&view, &job, index));
        xpd_place_t place = load_record(xpd_places(&view, &job, index) + k);
        uint32_t seat = xpd_seat(&view, received.source);
        uint32_t before = __popc(received.mask & lanes_below(k));
        if ((received.mask >> k & 1) && !xpd_is_remote(&view, seat))
            store_record(xpd_locator(&view, xpd_inbox_to(&view, turn.slot, seat),
                                     received.unfolded_row + before),
                         xpd_locate(&view, &job, place, before == 0));
    }
}

template <class Type>
XPD_INLINE void publish_combine(const xpd_view_t &view, const xpd_job_t &job, const Turn &turn,
                                Terms &terms)
{
    if (turn.part == 0 && warp_id() == 0)
        head_answers(view, job, turn);
    if (xpd_job_is_in_place(&job))
        push_locators(view, job, turn);
    deal(turn.publishing.total, turn.part, turn.parts, [&](uint32_t i) {
        Piece piece = turn.publishing[i];
        piece.row = answered(turn, piece.row);
        if (!xpd_has_rounds(&view.shape) ||
            xpd_whence(&view, &job, piece.row)->token < xpd_round_tokens(&view.shape, &job))
            answer_token<Type>(view, job, piece, terms,
                               [&](const xpd_received_t &received, uint32_t rows) {
                                   return answer_rows(view, job, turn.slot, received, 0, rows);
                               });
    });
}
