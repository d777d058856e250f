/* A combine's collect: each of this rank's tokens is summed from the terms that answer it. */
#pragma once

#include "kernels/cuda/combine_lines.cuh"
#include "kernels/cuda/packed_sums.cuh"
#include "kernels/cuda/waves.cuh"

/* A warp's list of terms, and how deep its partial sums go. */
struct Listed {
    uint32_t count, levels;
};

/* Only the kernel for lines is given a handle whose dispatch has sent them. */
template <class Type>
XPD_INLINE bool is_answered_in_lines(const xpd_view_t &view, const Turn &turn)
{
    return std::is_same_v<Type, AnyTypeApart> && pushes_lines(view, turn, view.rank);
}

/* Under node folding, a node takes the place of the lowest rank that the token has there. */
XPD_INLINE uint32_t lowest_on_node(const xpd_view_t &view, uint32_t rank, uint32_t counted,
                                   uint32_t &same_node)
{
    same_node = lanes_with(xpd_location(&view, rank).node, view.nodes, counted);
    uint32_t lowest = rank;
#pragma unroll 1
    for (uint32_t left = counted; left; left &= left - 1) {
        uint32_t other = __shfl_sync(ALL_LANES, rank, lowest_lane(left));
        lowest = same_node >> lowest_lane(left) & 1 ? xpd_min(lowest, other) : lowest;
    }
    return lowest;
}

/* Lists a token's terms in the order of the sum. Lane k brings choice k. */
template <class Type, bool STEPS>
XPD_INLINE Listed list_terms(const xpd_view_t &view, const xpd_job_t &job, const Turn &turn,
                             uint32_t token, Terms &terms)
{
    uint32_t k = xpd_min(lane_id(), job.top_k - 1), below = lanes_below(lane_id());
    bool unfolded = job.flags & XPD_JOB_UNFOLDED, by_node = STEPS && xpd_folds_nodes(&view.shape);
    xpd_sent_t sent = load_record(xpd_sent(&job, token) + k);
    const float *weights = (const float *)job.at[XPD_ARG_WEIGHTS];
    float given = unfolded ? __ldcg(weights + token * job.top_k + k) : 1;
    sent.rank = xpd_min(sent.rank, view.shape.ranks - 1);
    bool counts = k == lane_id() && sent.expert >= 0 && !lacks(view, turn, sent.rank);

    /* Unfolded terms go by choice. Folded ones go by rank first. */
    uint32_t same = __ballot_sync(ALL_LANES, counts), under = 0, same_node = 0;
    if (!unfolded) {
        uint32_t key = sent.rank, limit = view.shape.ranks;
        if (by_node) {
            key += lowest_on_node(view, sent.rank, same, same_node) * limit;
            limit *= limit;
        }
        under = lanes_under(key, limit, same);
        same = lanes_with(sent.rank, view.shape.ranks, same);
    }
    uint32_t earlier = under | (same & below);
    bool folds = false;
    Term term = {};
    if (STEPS && counts && is_answered_in_lines<Type>(view, turn) &&
        !(sent.rank == view.rank && (job.flags & XPD_JOB_WHOLE))) {
        uint32_t at = answers_at(view, job, unfolded ? sent.rows.unfolded : sent.rows.folded, 1);
        term = {unfolded || !(same & below) ? region_from(view, turn, sent.rank) + at : nullptr, 1};
    } else if (counts)
        term = xpd_term_of(&view, &job, turn.slot, turn.own_first, &sent, k, !(same & below),
                           !(earlier & same_node), &folds);
    if (__any_sync(ALL_LANES, sent.expert == XPD_BAD_EXPERT)) {
        __syncwarp(); /* The last piece's terms have been read. */
        if (lane_id() == 0)
            terms[0] = {xpd_nan_row(&view), 1};
        __syncwarp();
        return {1, 0};
    }
    uint32_t lanes = __ballot_sync(ALL_LANES, term.row != nullptr);
    term.weight = unfolded ? given : term.weight;
    term.ends = (same & lanes) >> lane_id() == 1;
    if (by_node && (same_node & lanes & ~earlier) == 1U << lane_id())
        term.ends = XPD_ENDS_NODE;

    __syncwarp(); /* The last piece's terms have been read. */
    uint32_t biases = 0;
#pragma unroll
    for (int arg = XPD_ARG_BIAS_0; arg <= XPD_ARG_BIAS_1; arg++) {
        if (job.at[arg] && lane_id() == 0)
            terms[biases] = {(const char *)job.at[arg] + (uint64_t)token * job.row_bytes, 1,
                             XPD_ENDS_NODE};
        biases += job.at[arg] != 0;
    }
    if (term.row)
        terms[biases + __popc(earlier & lanes)] = term;
    __syncwarp();
    uint32_t levels = by_node ? XPD_ENDS_NODE : !unfolded && __any_sync(ALL_LANES, folds);
    return {biases + __popc(lanes), levels};
}

template <class Type, bool STEPS>
XPD_INLINE void sum_listed(const xpd_view_t &view, const xpd_job_t &job, Turn &turn,
                           const Piece &piece, const Terms &terms, const Listed &listed)
{
    uint64_t output = job.at[XPD_ARG_OUT_ROWS];
    Range range(piece, job.row_bytes,
                output | job.at[XPD_ARG_ROWS] | job.at[XPD_ARG_BIAS_0] | job.at[XPD_ARG_BIAS_1]);
    char *to = (char *)output + (uint64_t)piece.row * job.row_bytes;
    uint32_t biases = !!job.at[XPD_ARG_BIAS_0] + !!job.at[XPD_ARG_BIAS_1];
    if (packs<Type>(job))
        sum_packed(job, terms, {listed.count, biases, listed.levels == XPD_ENDS_NODE, false}, range,
                   to);
    else if (STEPS && is_answered_in_lines<Type>(view, turn))
        sum_any_lines(view, turn, job.dtype, terms, listed.count, listed.levels, range, to);
    else
        sum_rows<Type, From::WINDOW>(job.dtype, terms, listed.count, listed.levels, range, to);
}

/* The rows that a term needs of its source, for has_rows(). */
struct Needed {
    uint32_t source, rows;
};

/* Lane k has choice k. A neighbour's waves count the tokens that it answers. */
XPD_INLINE Needed needed_for(const xpd_view_t &view, const xpd_job_t &job, uint32_t token)
{
    xpd_sent_t sent = load_record(xpd_sent(&job, token) + xpd_min(lane_id(), job.top_k - 1));
    uint32_t source = xpd_min(sent.rank, view.shape.ranks - 1);
    if (sent.expert < 0 || xpd_reads_input(&view, &job, source))
        return {source, 0};
    bool remote = xpd_is_remote(&view, xpd_vrank(&view, source));
    if (remote && xpd_folds_nodes(&view.shape))
        return {xpd_their_relay(&view, &job, source), (uint32_t)sent.rows.node + 1};
    bool by_choice = remote && (job.flags & XPD_JOB_UNFOLDED);
    return {source, (uint32_t)(by_choice ? sent.rows.unfolded : sent.rows.folded) + 1};
}

/* One warp. Once all flags are known to be up, this reads nothing of the handle. */
XPD_INLINE void await_terms(const xpd_view_t &view, const xpd_job_t &job, Turn &turn,
                            uint32_t token)
{
    if (!is_early(view, turn) || has_rows(turn, lane_id(), ALL_ROWS))
        return;
    Needed needed = needed_for(view, job, token);
    await_rows(view, turn, needed.source, needed.rows);
}

XPD_COLD void sum_side_data(const xpd_view_t &view, Turn &turn, uint32_t token, Terms &terms)
{
    sum_listed<Fp32, true>(view, turn.side, turn, side_data_of(turn, token), terms,
                           list_terms<Fp32, true>(view, turn.side, turn, token, terms));
}

template <class Type, bool STEPS>
XPD_INLINE void sum_piece(const xpd_view_t &view, const xpd_job_t &job, Turn &turn,
                          const Pieces &pieces, const Piece &piece, Terms &terms,
                          const Listed &listed)
{
    sum_listed<Type, STEPS>(view, job, turn, piece, terms, listed);
    if (has_side_data(job, pieces, piece))
        sum_side_data(view, turn, piece.row, terms);
}

/* One warp. The rank's own header may not be written yet. */
XPD_INLINE void check_answers(const xpd_view_t &view, const xpd_job_t &job, Turn &turn)
{
    bool dropped_own = __ldcg(&xpd_counterpart(&job, view.rank)->dropped);
    for_lanes(view.shape.ranks, [&](uint32_t source) {
        if (source == view.rank
                ? dropped_own
                : check_header(view, job, turn, source, turn.handle_origin).details.flags &
                      XPD_PARCEL_DROPPED)
            report_skipped(view, turn.epoch, XPD_FAULT_DROPPED, source, 0, 0);
    });
}

/* The warp's next piece, after those that it has summed during the publish. */
XPD_INLINE uint32_t next_to_sum(const xpd_view_t &view, const Turn &turn)
{
    uint32_t summed = reads_early(view) ? turn.waves.summed[warp_id()] : 0;
    return first_dealt(collector(), gridDim.x) + summed * gridDim.x * WARPS;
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
    for (uint32_t i = next_to_sum(view, turn); !awaited || i < turn.collecting.total;) {
        bool lists = i < turn.collecting.total && (awaited || !needs_flags);
        Piece piece = turn.collecting[i];
        Listed listed =
            lists ? list_terms<Type, false>(view, job, turn, piece.row, terms) : Listed{};
        if (!awaited) {
            if (xpd_masks(&view.shape)) /* The wait changes what the lists have read. */
                __syncthreads();
            await_flags(view, job, turn, !(job.flags & XPD_JOB_WHOLE));
            if (!turn.arrived || (xpd_streams(&view.shape) && turn.last_chunk))
                return;
            /* The rows need not wait for this: whatever the parcels hold, reading them is safe. */
            if (warp_id() == 1)
                check_answers(view, job, turn);
            if (blockIdx.x == 0)
                report_lacking(view, job, turn);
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
        await_terms(view, job, turn, piece.row);
        sum_piece<Type, false>(view, job, turn, turn.collecting, piece, terms, listed);
        i += gridDim.x * WARPS;
    }
}

/* All threads. Under node folding, another node's relay says whose terms its sums have. */
XPD_INLINE void hear_relays(const xpd_view_t &view, const xpd_job_t &job, Turn &turn)
{
    if (!xpd_masks(&view.shape) || !xpd_folds_nodes(&view.shape))
        return;
#pragma unroll 1
    for (uint32_t rank = threadIdx.x; rank - lane_id() < view.shape.ranks;
         rank += XPD_CUDA_THREADS) {
        bool lacking = lacks(view, turn, rank);
        if (rank < view.shape.ranks && xpd_is_remote(&view, xpd_vrank(&view, rank))) {
            uint32_t relay = xpd_their_relay(&view, &job, rank);
            lacking = xpd_relay_lacks(&view, turn.slot, rank, relay, lacks(view, turn, relay));
        }
        turn.fetched[rank / 32] = __ballot_sync(ALL_LANES, lacking);
    }
    __syncthreads();
    for_threads(xpd_ceil_div(view.shape.ranks, 32),
                [&](uint32_t word) { turn.lacking[word] = turn.fetched[word]; });
    __syncthreads();
}

/* All threads. One part of a chunk's sums. */
template <class Type>
XPD_INLINE void sum_chunk(const xpd_view_t &view, const xpd_job_t &job, Turn &turn, uint32_t chunk,
                          Part part, Terms &terms)
{
    xpd_run_t tokens = xpd_chunk_tokens(&view.shape, &job, job.tokens, chunk);
    Pieces pieces;
    pieces.cut_bytes(tokens.end - tokens.first, job.row_bytes);
    deal(pieces.total, part.number, part.count, [&](uint32_t i) {
        Piece piece = pieces[i];
        piece.row += tokens.first;
        await_terms(view, job, turn, piece.row);
        sum_piece<Type, true>(view, job, turn, pieces, piece, terms,
                              list_terms<Type, true>(view, job, turn, piece.row, terms));
    });
}
