/* A combine's collect: each of this rank's tokens is summed from the parcels that answer it. */
#pragma once

#include "kernels/cuda/combine_publish.cuh"

XPD_INLINE uint32_t answer_row(const xpd_job_t &job, const xpd_sent_t &sent)
{
    return job.flags & XPD_JOB_UNFOLDED ? sent.unfolded_row : sent.folded_row;
}

/*
 * Lists a token's terms in the order of the sum. Lane k brings choice k. In a later round,
 * `first_rows` has the row with which each rank's parcel starts.
 */
XPD_INLINE uint32_t list_terms(const xpd_view_t &view, const xpd_job_t &job, const Turn &turn,
                               uint32_t token, const uint32_t *first_rows, Terms &terms)
{
    uint32_t k = xpd_min(lane_id(), view.shape.top_k - 1);
    bool unfolded = job.flags & XPD_JOB_UNFOLDED;
    xpd_sent_t sent = load_record(xpd_sent(&view, &job, token) + k);
    uint32_t first_row = first_rows ? first_rows[xpd_min(sent.rank, view.shape.ranks - 1)] : 0;
    Term term = {xpd_combine_rows(&view,
                                  xpd_parcel_from(&view, turn.slot, xpd_seat(&view, sent.rank)),
                                  answer_row(job, sent) - first_row, 1),
                 1};
    if (unfolded)
        term.weight = __ldg((const float *)job.at[XPD_ARG_WEIGHTS] + token * view.shape.top_k + k);
    bool counts = k == lane_id() && sent.expert >= 0 && !lacks(view, turn, sent.rank);
    if (counts && sent.rank == view.rank && skips_own_parcel(job)) {
        uint32_t index = xpd_min(turn.own_first + sent.folded_row, xpd_max_received(&view) - 1);
        uint32_t row = unfolded ? load_record(xpd_places(&view, &job, index) + k).row : index;
        term.row = xpd_input_row(&view, &job, row);
        counts = term.row;
    }

    uint32_t lanes, position = 0;
    if (unfolded) {
        lanes = __ballot_sync(ALL_LANES, counts);
        position = __popc(lanes & lanes_below(lane_id()));
    } else { /* One term for each rank, ascending. */
        uint32_t rank = counts ? sent.rank : XPD_NONE;
        counts &= !(__match_any_sync(ALL_LANES, rank) & lanes_below(lane_id()));
        lanes = __ballot_sync(ALL_LANES, counts);
#pragma unroll 1
        for (uint32_t left = lanes; left; left &= left - 1)
            position += __shfl_sync(ALL_LANES, rank, lowest_lane(left)) < rank;
    }

    __syncwarp(); /* The last piece's terms have been read. */
    uint32_t biases = 0;
    uint64_t offset = (uint64_t)token * xpd_row_bytes(&view.shape, XPD_FORMAT_PLAIN);
#pragma unroll
    for (int arg = XPD_ARG_BIAS_0; arg <= XPD_ARG_BIAS_1; arg++) {
        if (job.at[arg] && lane_id() == 0)
            terms[biases] = {(const char *)job.at[arg] + offset, 1};
        biases += job.at[arg] != 0;
    }
    if (counts)
        terms[biases + position] = term;
    __syncwarp();
    return biases + __popc(lanes);
}

template <class Type>
XPD_INLINE void sum_piece(const xpd_view_t &view, const xpd_job_t &job, const Piece &piece,
                          const Terms &terms, uint32_t n)
{
    uint32_t bytes = xpd_row_bytes(&view.shape, XPD_FORMAT_PLAIN);
    uint64_t output = job.at[XPD_ARG_OUT_ROWS];
    Span span(piece, bytes,
              output | job.at[XPD_ARG_ROWS] | job.at[XPD_ARG_BIAS_0] | job.at[XPD_ARG_BIAS_1]);
    sum_rows<Type, From::WINDOW>(terms, n, span, (char *)output + (uint64_t)piece.row * bytes);
}

template <class Type>
XPD_INLINE void collect_combine(const xpd_view_t &view, const xpd_job_t &job, Turn &turn,
                                Terms &terms)
{
    /* Without masks, terms need only the handle, so the first are listed while flags travel. */
    uint32_t first = xpd_masks(&view.shape) ? XPD_NONE : first_dealt(blockIdx.x, gridDim.x), n = 0;
    if (first < turn.collecting.total)
        n = list_terms(view, job, turn, turn.collecting[first].row, nullptr, terms);
    await_flags(view, job, turn);
    if (!turn.arrived)
        return;
    /* The rows need not wait for this: whatever the parcels hold, reading them is safe. */
    if (blockIdx.x == gridDim.x - 1 && warp_id() == 0)
        check_parcels(view, job, turn);

    deal(turn.collecting.total, blockIdx.x, gridDim.x, [&](uint32_t i) {
        Piece piece = turn.collecting[i];
        if (i != first)
            n = list_terms(view, job, turn, piece.row, nullptr, terms);
        sum_piece<Type>(view, job, piece, terms, n);
    });
}
