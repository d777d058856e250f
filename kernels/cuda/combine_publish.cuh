/* A combine's publish answers each received token. A relay then sums its node's answers. */
#pragma once

#include "kernels/cuda/combine_push.cuh"
#include "kernels/cuda/packed_sums.cuh"
#include "kernels/cuda/waves.cuh"

/* Whether the first step answers all tokens, straight into their parcels. */
XPD_INLINE bool answers_at_once(const xpd_view_t &view, const xpd_job_t &job, const Turn &turn)
{
    return !xpd_relays(&view, &job) && !own_last_chunk(view, job, turn);
}

/* In place, only rows for other nodes are copied, and side data. */
XPD_INLINE void cut_answers(const xpd_view_t &view, const xpd_job_t &job, uint32_t tokens,
                            Pieces &pieces)
{
    if (!xpd_job_is_in_place(&job) || xpd_spans_nodes(&view))
        pieces.cut_bytes(tokens, job.row_bytes);
    else
        pieces = {XPD_WITH_WAVES && job.extra_bytes ? tokens : 0, 0, 1};
}

XPD_INLINE void divide_answers(const xpd_view_t &view, const xpd_job_t &job, Turn &turn)
{
    if (!(job.flags & XPD_JOB_WHOLE))
        turn.own_tokens = 0;
    uint32_t tokens = turn.received - turn.own_tokens;
    cut_answers(view, job, tokens, turn.publishing);
    turn.parts = parts_for(turn.publishing, gridDim.x);
    if (lined_readers(view, turn))
        turn.parts = gridDim.x;
    else if (xpd_job_is_in_place(&job))
        turn.parts =
            max(turn.parts, xpd_min(xpd_ceil_div(tokens * job.top_k, XPD_CUDA_THREADS), gridDim.x));
}

/* A piece of the rows for the received token `piece.row`. */
template <class Type, bool STEPS>
XPD_INLINE void answer_token(const xpd_view_t &view, const xpd_job_t &job, const Turn &turn,
                             const Piece &piece, Terms &terms)
{
    uint32_t k = lane_id();
    xpd_received_t received = load_record(xpd_received(&job, piece.row));
    xpd_place_t place = load_record(xpd_places(&job, piece.row) + xpd_min(k, job.top_k - 1));
    if (xpd_reads_input(&view, &job, received.source) ||
        pushes_lines(view, turn, received.source) || (xpd_masks(&view.shape) && !received.mask))
        return;

    const char *row = xpd_input_row(&view, &job, place.row);
    uint32_t mask = received.mask & xpd_top_k_mask(&job);
    uint32_t present = __ballot_sync(ALL_LANES, row != nullptr) & mask;
    bool unfolded = job.flags & XPD_JOB_UNFOLDED, folds = folds_answers(job);
    if (!unfolded)
        mask = folds ? present : mask & -mask;
    __syncwarp(); /* The last piece's terms have been read. */
    if (mask >> k & 1)
        terms[__popc(mask & lanes_below(k))] = {row, folds || !packs<Type>(job) ? place.weight : 1};
    __syncwarp();

    uint32_t n = __popc(mask), vrank = xpd_vrank(&view, received.source);
    uint32_t first = STEPS      ? xpd_answer_rows(&view, &job, vrank, &received).first
                     : unfolded ? received.rows.unfolded
                                : received.rows.folded;
    if (STEPS && piece.first == 0 && k == 0)
        xpd_stamp_partial(&view, &job, turn.epoch, turn.slot, vrank, first);
    first = STEPS && xpd_streams(&view.shape) ? first % job.ring_rows
                                              : xpd_min(first, job.ring_rows - (unfolded ? n : 1));
    char *parcel = STEPS ? xpd_answer_parcel(&view, &job, turn.slot, vrank)
                         : xpd_parcel_to(&view, turn.slot, vrank);
    char *to = parcel + (uint64_t)first * job.stride + (STEPS ? job.row_offset : 0);
    Range range(piece, job.row_bytes, job.at[XPD_ARG_ROWS]);
    Rows rows = {to, job.stride, STEPS ? job.ring_rows - first : XPD_NONE,
                 (uint64_t)job.ring_rows * job.stride};
    if (packs<Type>(job)) {
#pragma unroll 1
        for (uint32_t r = 0; r < (folds ? 1 : n); r++) {
            uint32_t count = folds ? n : terms[r].row != nullptr;
            sum_packed(job, terms + r, {count, count, false, true}, range, rows[r]);
        }
    } else if (folds)
        sum_rows<Type, From::CALLER>(job.dtype, terms, n, 0, range, to);
    else if (std::is_same_v<Type, AnyTypeApart>)
        copy_apart(terms, n, mask & ~present, range, rows);
    else
        copy_rows(terms, n, mask & ~present, range, rows);
}

XPD_COLD void answer_side_data(const xpd_view_t &view, const Turn &turn, uint32_t index,
                               Terms &terms)
{
    answer_token<Fp32, true>(view, turn.side, turn, side_data_of(turn, index), terms);
}

template <class Type, bool STEPS>
XPD_INLINE void answer_piece(const xpd_view_t &view, const xpd_job_t &job, const Turn &turn,
                             const Pieces &pieces, const Piece &piece, Terms &terms)
{
    answer_token<Type, STEPS>(view, job, turn, piece, terms);
    if (has_side_data(job, pieces, piece))
        answer_side_data(view, turn, piece.row, terms);
}

XPD_INLINE void push_locator(const xpd_view_t &view, const xpd_job_t &job, const Turn &turn,
                             uint32_t index, uint32_t k)
{
    xpd_received_t received = load_record(xpd_received(&job, index));
    xpd_push_locator(&view, &job, turn.slot, &received, k,
                     load_record(xpd_places(&job, index) + k));
}

/* One part of the first step, if it answers_at_once(). A rank's own tokens are passed over. */
template <class Type>
XPD_INLINE void publish_answers(const xpd_view_t &view, const xpd_job_t &job, const Turn &turn,
                                Terms &terms)
{
    auto answered = [&](uint32_t number) {
        return number < turn.own_first ? number : number + turn.own_tokens;
    };
    if (turn.part == 0 && warp_id() == 0)
        for_lanes(view.shape.ranks, [&](uint32_t vrank) {
            xpd_head_combine(&view, &job, turn.slot, turn.handle_origin, 0, vrank);
        });
    uint32_t choices =
        xpd_job_is_in_place(&job) ? (turn.received - turn.own_tokens) * job.top_k : 0;
#pragma unroll 1
    for (uint32_t i = turn.part * XPD_CUDA_THREADS + XPD_CUDA_THREADS - 1 - threadIdx.x;
         i < choices; i += turn.parts * XPD_CUDA_THREADS)
        push_locator(view, job, turn, answered(i / job.top_k), i % job.top_k);
    deal(turn.publishing.total, turn.part, turn.parts, [&](uint32_t i) {
        Piece piece = turn.publishing[i];
        piece.row = answered(piece.row);
        answer_piece<Type, false>(view, job, turn, turn.publishing, piece, terms);
    });
}

/* One warp. The first of a source's received tokens that is not before its token `token`. */
XPD_INLINE uint32_t find_token(const xpd_job_t &job, const xpd_intake_t &owed, uint32_t token)
{
    uint32_t low = owed.first, count = token ? owed.tokens : 0;
    if (token >= owed.dispatched)
        return low + count;
#pragma unroll 1
    while (count) { /* Each lane looks at the last of its slice. */
        uint32_t slice = xpd_ceil_div(count, 32), at = (lane_id() + 1) * slice - 1;
        bool before = at < count && load_record(xpd_received(&job, low + at)).token < token;
        uint32_t passed = __popc(__ballot_sync(ALL_LANES, before)) * slice;
        low += passed;
        count = xpd_min(count - passed, slice - 1);
    }
    return low;
}

/* All threads. Finds each source's received tokens in a chunk. */
XPD_INLINE void find_runs(const xpd_view_t &view, const xpd_job_t &job, uint32_t chunk,
                          bool with_own, Runs &runs)
{
    deal(2 * view.shape.ranks, 0, 1, [&](uint32_t i) {
        xpd_intake_t owed = xpd_owed(&job, i / 2);
        xpd_run_t tokens = xpd_chunk_tokens(&view.shape, &job, owed.dispatched, chunk);
        bool none = tokens.first == tokens.end || (i / 2 == view.rank && !with_own);
        (i % 2 ? runs.end : runs.first)[i / 2] =
            none ? 0 : find_token(job, owed, i % 2 ? tokens.end : tokens.first);
    });
    __syncthreads();
}

/* All threads. Likewise, those to answer. The first part also labels them. */
XPD_INLINE void find_answered(const xpd_view_t &view, const xpd_job_t &job, const Turn &turn,
                              uint32_t chunk, Part part, Runs &runs)
{
    find_runs(view, job, chunk, !(job.flags & XPD_JOB_WHOLE), runs);
    for_threads(part.number == 0 ? view.shape.ranks : 0, [&](uint32_t vrank) {
        uint32_t source = xpd_rank_at(&view, vrank);
        if (!chunk)
            xpd_head_combine(&view, &job, turn.slot, turn.handle_origin,
                             own_last_chunk(view, job, turn), vrank);
        if (xpd_is_remote(&view, vrank))
            xpd_label_answers(&view, &job, turn.slot, chunk, vrank,
                              {runs.first[source], runs.end[source]});
    });
}

/*
 * All threads. As deal_in_waves(), with work(rank, piece) for the runs' items. The ranks after this
 * node's go first, so that the wire starts soon, and towards another node from each. end_of(vrank,
 * item) is the row after an item's.
 */
template <class Work, class End>
XPD_INLINE void deal_runs(const xpd_view_t &view, Turn &turn, const Runs &runs,
                          const Pieces &pieces, Part part, Work work, End end_of)
{
    uint32_t ranks = view.shape.ranks, next = xpd_rank_at(&view, view.locals - 1) + 1;
    uint32_t start = xpd_spans_nodes(&view) && next < ranks ? runs.end[next] : 0;
    deal_in_waves(
        view, turn, runs.each, pieces, part,
        [&](Piece piece) {
            piece.row += piece.row + start < runs.each ? start : start - runs.each;
            uint32_t rank = runs.find(ranks, 0, piece.row);
            work(rank, piece);
        },
        [&](uint32_t items) {
            for_lanes(xpd_remotes(&view), [&](uint32_t remote) {
                uint32_t vrank = view.locals + remote, rank = xpd_rank_at(&view, vrank);
                uint32_t before = runs.end[rank] - start + (runs.end[rank] < start ? runs.each : 0);
                uint32_t done = xpd_min(items - xpd_min(before, items), runs.slice(ranks, rank));
                if (done)
                    promise_rows(view, turn, vrank, end_of(vrank, runs.first[rank] + done - 1));
            });
        });
}

template <class Type>
XPD_INLINE void answer_runs(const xpd_view_t &view, const xpd_job_t &job, Turn &turn,
                            uint32_t chunk, const Runs &runs, Part part, Terms &terms)
{
    deal(xpd_job_is_in_place(&job) ? runs.each : 0, part.number, part.count, [&](uint32_t index) {
        runs.find(view.shape.ranks, 0, index);
        if (lane_id() < job.top_k)
            push_locator(view, job, turn, index, lane_id());
    });
    Pieces pieces;
    bool whole = chunk || xpd_relays(&view, &job);
    cut_answers(view, job, whole ? runs.each : rows_in_wave(view, job, runs.each), pieces);
    deal_runs(
        view, turn, runs, pieces, part,
        [&](uint32_t, const Piece &piece) {
            answer_piece<Type, true>(view, job, turn, pieces, piece, terms);
        },
        [&](uint32_t vrank, uint32_t index) {
            xpd_received_t received = load_record(xpd_received(&job, index));
            return xpd_answer_rows(&view, &job, vrank, &received).end;
        });
}

/* All threads. Finds the rows that this rank sums for each source. The first part labels them. */
XPD_INLINE void find_relayed(const xpd_view_t &view, const xpd_job_t &job, const Turn &turn,
                             uint32_t chunk, Part part, Runs &runs)
{
    for_threads(view.shape.ranks, [&](uint32_t source) {
        uint32_t vrank = xpd_vrank(&view, source);
        xpd_run_t rows = {};
        if (xpd_goes_by_relay(&view, &job, vrank))
            rows = xpd_relayed_rows(&view, &job, turn.slot, chunk, vrank, turn.lacking,
                                    part.number == 0);
        runs.first[source] = rows.first;
        runs.end[source] = rows.end;
    });
}

template <class Type>
XPD_INLINE void relay_row(const xpd_view_t &view, const xpd_job_t &job, const Turn &turn,
                          uint32_t source, const Piece &piece, Terms &terms)
{
    uint32_t vrank = xpd_vrank(&view, source), n = 0;
    __syncwarp(); /* The last piece's terms have been read. */
#pragma unroll 1
    for (uint32_t local = lane_id(); local - lane_id() < view.locals; local += 32) {
        const char *row = local < view.locals
                              ? xpd_partials_row(&view, &job, turn.epoch, turn.slot, local, vrank,
                                                 piece.row, turn.lacking)
                              : nullptr;
        uint32_t lanes = __ballot_sync(ALL_LANES, row != nullptr);
        uint32_t place = n + __popc(lanes & lanes_below(lane_id()));
        if (row && place < XPD_MAX_TOP_K) /* Only a client that cheats can make more. */
            terms[place] = {row, 1};
        n = xpd_min(n + __popc(lanes), XPD_MAX_TOP_K);
    }
    __syncwarp();
    Range range(piece, job.row_bytes, 0);
    char *to = xpd_ring_row(&view, &job, xpd_parcel_to(&view, turn.slot, vrank), piece.row);
    if (packs<Type>(job))
        sum_packed(job, terms, {n, 0, false, true}, range, to);
    else
        sum_rows<Type, From::WINDOW>(job.dtype, terms, n, 0, range, to);
}

XPD_COLD void relay_side_data(const xpd_view_t &view, const Turn &turn, uint32_t source,
                              uint32_t row, Terms &terms)
{
    relay_row<Fp32>(view, turn.side, turn, source, side_data_of(turn, row), terms);
}

template <class Type>
XPD_INLINE void relay_runs(const xpd_view_t &view, const xpd_job_t &job, Turn &turn, uint32_t chunk,
                           const Runs &runs, Part part, Terms &terms)
{
    Pieces pieces;
    pieces.cut_bytes(chunk ? runs.each : rows_in_wave(view, job, runs.each), job.row_bytes);
    deal_runs(
        view, turn, runs, pieces, part,
        [&](uint32_t source, const Piece &piece) {
            relay_row<Type>(view, job, turn, source, piece, terms);
            if (has_side_data(job, pieces, piece))
                relay_side_data(view, turn, source, piece.row, terms);
        },
        [](uint32_t, uint32_t row) { return row + 1; });
}
