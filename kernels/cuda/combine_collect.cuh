/* A combine's collect: each of this rank's tokens is summed from the parcels that answer it. */
#pragma once

#include "kernels/cuda/combine_publish.cuh"

XPD_INLINE uint32_t answer_row(const xpd_job_t &job, const xpd_sent_t &sent)
{
    return job.flags & XPD_JOB_UNFOLDED ? sent.unfolded_row : sent.folded_row;
}

/* A warp's list of terms. */
struct Listed {
    uint32_t count;
    bool has_folds;
};

/* A term in some rank's input. Its row is NULL if it adds nothing. */
XPD_INLINE Term input_term(const xpd_view_t &view, const xpd_job_t &job, const Turn &turn,
                           const xpd_sent_t &sent, uint32_t k, bool first, bool &folds)
{
    if (sent.rank != view.rank) {
        xpd_flag_t *inbox = xpd_inbox_from(&view, turn.slot, sent.rank);
        xpd_locator_t locator = load_record(xpd_locator(&view, inbox, sent.unfolded_row));
        folds = locator.folds;
        return {xpd_located_row(&view, xpd_seat(&view, sent.rank), locator.offset), locator.weight};
    }
    uint32_t index = xpd_min(turn.own_first + sent.folded_row, xpd_max_received(&view) - 1);
    folds = job.layout != XPD_LAYOUT_BY_TOKEN;
    if (!folds)
        return {first ? xpd_input_row(&view, &job, index) : nullptr, 1};
    xpd_place_t place = load_record(xpd_places(&view, &job, index) + k);
    return {xpd_input_row(&view, &job, place.row), place.weight};
}

XPD_INLINE const char *parcel_row(const xpd_view_t &view, const Turn &turn, uint32_t seat,
                                  uint32_t row)
{
    return xpd_combine_rows(&view, xpd_parcel_from(&view, turn.slot, seat), row, 1);
}

/*
 * Lists a token's terms in the order of the sum. Lane k brings choice k. In a later round,
 * `first_rows` has the row with which each rank's parcel starts.
 */
XPD_INLINE Listed list_terms(const xpd_view_t &view, const xpd_job_t &job, const Turn &turn,
                             uint32_t token, const uint32_t *first_rows, Terms &terms)
{
    uint32_t k = xpd_min(lane_id(), view.shape.top_k - 1), below = lanes_below(lane_id());
    bool unfolded = job.flags & XPD_JOB_UNFOLDED;
    xpd_sent_t sent = load_record(xpd_sent(&view, &job, token) + k);
    const float *weights = (const float *)job.at[XPD_ARG_WEIGHTS];
    float given = unfolded ? __ldcg(weights + token * view.shape.top_k + k) : 1;
    sent.rank = xpd_min(sent.rank, view.shape.ranks - 1);
    bool counts = k == lane_id() && sent.expert >= 0 && !lacks(view, turn, sent.rank);

    /* Unfolded terms go by choice. Folded ones go by rank first. */
    uint32_t same = __ballot_sync(ALL_LANES, counts), under = 0;
    if (!unfolded) {
        under = lanes_under(sent.rank, view.shape.ranks, same);
        same = lanes_with(sent.rank, view.shape.ranks, same);
    }
    bool first = !(same & below), from_input = counts && reads_input(view, job, sent.rank);
    /* Another node's sum takes the place of the lowest rank that the token has there. */
    uint32_t node = xpd_job_folds_nodes(&view, &job) ? xpd_whereabouts(&view, sent.rank).node : 0;
    uint32_t same_node =
        xpd_job_folds_nodes(&view, &job) ? lanes_with(node, view.nodes, ALL_LANES) : 0;
    bool by_node = counts && node, folds = false;
    Term term = {};
    if (from_input)
        term = input_term(view, job, turn, sent, k, first, folds);
    else if (by_node && first && !(under & same_node))
        term = {parcel_row(view, turn, xpd_relay(&view, view.seat, node), sent.node_row), 1};
    else if (counts && !by_node && (unfolded || first))
        term = {parcel_row(view, turn, xpd_seat(&view, sent.rank),
                           answer_row(job, sent) - (first_rows ? first_rows[sent.rank] : 0)),
                1};
    if (__any_sync(ALL_LANES, sent.expert == XPD_BAD_EXPERT)) {
        __syncwarp(); /* The last piece's terms have been read. */
        if (lane_id() == 0)
            terms[0] = {xpd_nan_row(&view), 1, true};
        __syncwarp();
        return {1, false};
    }
    uint32_t lanes = __ballot_sync(ALL_LANES, term.row != nullptr);
    term.weight = unfolded ? given : term.weight;
    term.closes = (same & lanes) >> lane_id() == 1;

    __syncwarp(); /* The last piece's terms have been read. */
    uint32_t biases = 0;
    uint64_t offset = (uint64_t)token * xpd_row_bytes(&view.shape, XPD_FORMAT_PLAIN);
#pragma unroll
    for (int arg = XPD_ARG_BIAS_0; arg <= XPD_ARG_BIAS_1; arg++) {
        if (job.at[arg] && lane_id() == 0)
            terms[biases] = {(const char *)job.at[arg] + offset, 1, true};
        biases += job.at[arg] != 0;
    }
    if (term.row)
        terms[biases + __popc((under | (same & below)) & lanes)] = term;
    __syncwarp();
    return {biases + __popc(lanes), !unfolded && __any_sync(ALL_LANES, folds)};
}

template <class Type>
XPD_INLINE void sum_piece(const xpd_view_t &view, const xpd_job_t &job, const Piece &piece,
                          const Terms &terms, const Listed &listed)
{
    uint32_t bytes = xpd_row_bytes(&view.shape, XPD_FORMAT_PLAIN);
    uint64_t output = job.at[XPD_ARG_OUT_ROWS];
    Span span(piece, bytes,
              output | job.at[XPD_ARG_ROWS] | job.at[XPD_ARG_BIAS_0] | job.at[XPD_ARG_BIAS_1]);
    sum_rows<Type, From::WINDOW>(terms, listed.count, listed.has_folds, span,
                                 (char *)output + (uint64_t)piece.row * bytes);
}

/*
 * Where terms need only the handle, a warp lists its first while the flags travel. The wait is
 * inside the loop, so that all that the compiler moves out of that comes before it too.
 */
template <class Type>
XPD_INLINE void collect_combine(const xpd_view_t &view, const xpd_job_t &job, Turn &turn,
                                Terms &terms)
{
    bool needs_flags = xpd_job_is_in_place(&job), awaited = false;
#pragma unroll 1
    for (uint32_t i = first_dealt(collector(), gridDim.x); !awaited || i < turn.collecting.total;) {
        bool lists = i < turn.collecting.total && (awaited || !needs_flags);
        Piece piece = turn.collecting[i];
        Listed listed = lists ? list_terms(view, job, turn, piece.row, nullptr, terms) : Listed{};
        if (!awaited) {
            await_flags(view, job, turn,
                        !(job.flags & XPD_JOB_WHOLE) || xpd_calls_go_on(&view.shape));
            if (!turn.arrived)
                return;
            /* The rows need not wait for this: whatever the parcels hold, reading them is safe. */
            if (warp_id() == 1)
                check_parcels(view, job, turn);
            /* But a ring kernel lets the caller go on as soon as it sees the failure. */
            if (view.shape.executor == XPD_EXECUTOR_DAEMON) {
                __syncthreads();
                if (turn.spoiled)
                    return;
            }
            awaited = true;
            if (xpd_masks(&view.shape) && turn.lacks_any) /* It listed them as present. */
                continue;
        }
        if (!lists)
            continue;
        sum_piece<Type>(view, job, piece, terms, listed);
        i += gridDim.x * WARPS;
    }
}
