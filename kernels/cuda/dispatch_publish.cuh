/*
 * A dispatch's publish. The first step's first parts route, and the next put each token's row in
 * the window. The last, if there are other nodes, pack those rows into their parcels.
 */
#pragma once

#include "kernels/cuda/quantise.cuh"
#include "kernels/cuda/route.cuh"

XPD_INLINE void cut_input(const xpd_view_t &view, const xpd_job_t &job, uint32_t tokens,
                          Pieces &pieces)
{
    uint32_t strips = xpd_ceil_div(job.hidden, STRIP_CHANNELS);
    if (job.traits & XPD_IS_PER_TOKEN) /* So that a block's warps take whole rows. */
        pieces.cut(tokens, strips, strips, 3);
    else if (job.traits & XPD_IS_QUANTISED)
        pieces.cut(tokens, strips, QUANTISE_STRIPS);
    else if (xpd_pushes_rows(&view, &job))
        pieces = {tokens, 0, 1};
    else
        pieces.cut_bytes(tokens, job.row_bytes);
}

XPD_INLINE char *window_row(const xpd_view_t &view, const xpd_job_t &job, uint32_t slot,
                            uint32_t token)
{
    return xpd_ring_row(&view, &job, xpd_shared_parcel(&view, slot, view.vrank), token);
}

XPD_INLINE void publish_extra(const xpd_job_t &job, const Piece &piece, char *row)
{
    if (job.extra_bytes && piece.first == 0 && piece.count)
        copy_extra(row + xpd_extra_offset(&job),
                   (const char *)job.at[XPD_ARG_EXTRA] + (uint64_t)piece.row * job.extra_bytes,
                   job.extra_bytes);
}

template <class Type>
XPD_INLINE void publish_token(const xpd_view_t &view, const xpd_job_t &job, uint32_t slot,
                              const Piece &piece)
{
    const char *input = (const char *)job.at[XPD_ARG_ROWS];
    uint64_t token = piece.row;
    char *row = window_row(view, job, slot, piece.row);
    auto *scales = (uint32_t *)(row + xpd_scales_offset(&job));
    publish_extra(job, piece, row);
    if (job.traits & XPD_IS_QUANTISED)
        return quantise<Type>(job, piece, row);
    if (!xpd_pushes_rows(&view, &job))
        fan_out<From::CALLER>(input + token * job.row_bytes,
                              Range(piece, job.row_bytes, (uint64_t)input), 1, row);
    const uint32_t *given =
        (const uint32_t *)job.at[XPD_ARG_SCALES] + token * job.scale_token_stride;
    for_lanes(piece.first == 0 ? job.scale_words : 0,
              [&](uint32_t w) { scales[w] = __ldcg(given + (uint64_t)w * job.scale_word_stride); });
}

/* All threads. Where a row has one scale, its pieces go to neighbouring warps, which share that. */
template <class Type>
XPD_COLD void publish_rows_together(const xpd_view_t &view, const xpd_job_t &job, Turn &turn,
                                    Part part)
{
    static_assert(WARPS % 8 == 0, "see cut_input()");
    const Pieces &pieces = turn.publishing;
    uint32_t shift = pieces.shift, tokens = pieces.total >> shift, nth = warp_id() >> shift;
#pragma unroll 1
    for (uint32_t first = part.number; first < tokens; first += part.count * (WARPS >> shift)) {
        Piece piece =
            pieces[(first + nth * part.count) << shift | (warp_id() & lanes_below(shift))];
        bool works = piece.row < tokens;
        __syncthreads(); /* The last round's have been read. */
        turn.largest[warp_id()] = works ? largest_in_piece<Type>(job, piece) : 0;
        __syncthreads();
        if (!works)
            continue;
        char *row = window_row(view, job, turn.slot, piece.row);
        publish_extra(job, piece, row);
        quantise_any<Type>(job, unquantised_row(job, piece.row), piece.first,
                           piece.first + piece.count, row,
                           largest_of_warps(turn, nth << shift, 1U << shift));
    }
}

/* Lane k brings choice k. The first choice on each other node takes the copy. */
XPD_INLINE void pack_token(const xpd_view_t &view, const xpd_job_t &job, uint32_t slot,
                           const Piece &piece)
{
    uint32_t k = xpd_min(lane_id(), job.top_k - 1);
    xpd_sent_t sent = load_record(xpd_sent(&job, piece.row) + k);
    uint32_t node = xpd_location(&view, sent.rank).node;
    bool leaves = k == lane_id() && sent.expert >= 0 && node != 0;
    uint32_t same = lanes_with(node, view.nodes, __ballot_sync(ALL_LANES, leaves));
    uint32_t targets = __ballot_sync(ALL_LANES, leaves && !(same & lanes_below(lane_id())));
    char *parcel = xpd_parcel_to(&view, slot, xpd_first_vrank(&view, node));
    if (targets)
        fan_out<From::WINDOW>(window_row(view, job, slot, piece.row), Range(piece, job.stride, 0),
                              targets, xpd_ring_row(&view, &job, parcel, sent.rows.node));
}

/* One warp. A node that none of the last 32 choices is for keeps its earlier promise. */
XPD_INLINE void promise_tokens(const xpd_view_t &view, const xpd_job_t &job, const Turn &turn,
                               uint32_t tokens)
{
    xpd_sent_t sent =
        load_record(xpd_sent(&job, tokens) - xpd_min(lane_id() + 1, tokens * job.top_k));
    uint32_t node = xpd_location(&view, sent.rank).node;
    bool leaves = sent.expert >= 0 && node != 0;
    uint32_t same = lanes_with(node, view.nodes, __ballot_sync(ALL_LANES, leaves));
    if (leaves && !(same & lanes_below(lane_id())))
        promise_rows(view, turn, xpd_first_vrank(&view, node), sent.rows.node + 1);
}

template <class Type>
XPD_INLINE void publish_dispatch(const xpd_view_t &view, const xpd_job_t &job, Turn &turn,
                                 uint32_t *table)
{
    uint32_t parts = xpd_spans_nodes(&view) ? turn.first_packing : turn.parts;
    if (xpd_spans_nodes(&view) && turn.part >= parts) {
        await_parts(view, turn, parts);
        deal_in_waves(
            view, turn, xpd_chunk_tokens(&view.shape, &job, job.tokens, 0).end, turn.packing,
            {turn.part - parts, turn.parts - parts},
            [&](const Piece &piece) { pack_token(view, job, turn.slot, piece); },
            [&](uint32_t tokens) { promise_tokens(view, job, turn, tokens); });
        return;
    }
    bool alone = parts == 1;
    uint32_t routers = turn.routing.routers;
    Part part = alone ? Part{0, 1} : Part{turn.part - routers, parts - routers};
    const Pieces &pieces = turn.publishing;
    uint32_t waves = count_waves(view, turn, part.count);
    uint32_t tokens = xpd_ceil_div(job.tokens, waves);
    auto work = [&](uint32_t wave, uint32_t i) {
        i += wave * tokens << pieces.shift;
        if (!XPD_WITH_WAVES || i < pieces.total)
            publish_token<Type>(view, job, turn.slot, pieces[i]);
    };
    auto rows = [&](uint32_t wave) { return (wave + 1) * tokens; };
    bool fills = alone || turn.part >= routers;
    if (fills && waves > 1)
        fill_waves(view, turn, waves, tokens << pieces.shift, part, work, rows);
    else if (fills && (job.traits & XPD_IS_PER_TOKEN) && pieces.shift)
        publish_rows_together<Type>(view, job, turn, part);
    else if (fills)
        deal(pieces.total, part.number, part.count, [&](uint32_t i) { work(0, i); });
    if (turn.part >= routers)
        return;
    route(view, job, turn, table);
#pragma unroll 1
    for (uint32_t wave = 0; wave + 1 < waves; wave++)
        end_wave(view, turn, wave, rows(wave));
}

/* One warp. Pushes a token's routes from the handle. Lane k brings choice k. */
XPD_INLINE void push_routes(const xpd_view_t &view, const xpd_job_t &job, uint32_t slot,
                            uint32_t token)
{
    uint32_t k = xpd_min(lane_id(), job.top_k - 1), number = __ldcg(xpd_numbers(&job, token) + k);
    xpd_sent_t sent = load_record(xpd_sent(&job, token) + k);
    bool valid = k == lane_id() && (uint32_t)sent.expert < job.experts;
    uint32_t mask = lanes_with(sent.rank, view.shape.ranks, __ballot_sync(ALL_LANES, valid));
    if (valid)
        xpd_push_route(&view, &job, slot, xpd_vrank(&view, sent.rank), token, k, mask, sent.rows,
                       {home_word(view, job, sent.expert) >> 16, number, sent.weight});
}

/* What a later chunk has of each rank's routes, and of each node's rows. */
struct Labels {
    xpd_run_t routes[XPD_MAX_RANKS], rows[XPD_MAX_RANKS];
};

/* Reading first spares nearly all the atomics, which would queue on a few words. */
XPD_INLINE void widen_run(xpd_run_t &run, uint32_t row)
{
    if (row < load_relaxed(&run.first))
        atomicMin(&run.first, row);
    if (row >= load_relaxed(&run.end))
        atomicMax(&run.end, row + 1);
}

/* All threads. The choices are read from both ends, where the answers mostly are. */
XPD_INLINE void label_chunk(const xpd_view_t &view, const xpd_job_t &job, uint32_t slot,
                            uint32_t chunk, xpd_run_t tokens, Labels &labels)
{
    for_threads(view.shape.ranks, [&](uint32_t i) {
        labels.routes[i] = labels.rows[i] = {XPD_NONE, 0};
    });
    __syncthreads();
    uint32_t choices = (tokens.end - tokens.first) * job.top_k;
    for_threads((choices + 1) / 2, [&](uint32_t i) {
        const xpd_sent_t *first = xpd_sent(&job, tokens.first);
        const xpd_sent_t both[] = {load_record(first + i), load_record(first + choices - 1 - i)};
        for (const xpd_sent_t &sent : both) {
            if (sent.expert < 0)
                continue;
            widen_run(labels.routes[xpd_min(sent.rank, view.shape.ranks - 1)], sent.rows.folded);
            if (xpd_spans_nodes(&view))
                widen_run(labels.rows[xpd_location(&view, sent.rank).node], sent.rows.node);
        }
    });
    __syncthreads();
    for_threads(view.shape.ranks, [&](uint32_t rank) {
        xpd_location_t reader = xpd_location(&view, rank);
        xpd_run_t routes = labels.routes[rank], rows = labels.rows[reader.node];
        store_record(xpd_label(xpd_inbox_to(&view, slot, reader.vrank), chunk),
                     {{xpd_min(routes.first, routes.end), routes.end},
                      {xpd_min(rows.first, rows.end), rows.end}});
    });
}

/*
 * One part of a later chunk. The first labels it. The others take whole tokens, so that a barrier
 * is enough between writing and packing them.
 */
template <class Type>
XPD_INLINE void publish_chunk(const xpd_view_t &view, const xpd_job_t &job, Turn &turn,
                              uint32_t chunk, Part part, Labels &labels)
{
    xpd_run_t tokens = xpd_chunk_tokens(&view.shape, &job, job.tokens, chunk);
    uint32_t count = tokens.end - tokens.first, spared = part.count >= 8;
    if (part.number == 0 && count)
        label_chunk(view, job, turn.slot, chunk, tokens, labels);
    if (part.number < spared)
        return;
    uint32_t each = xpd_ceil_div(count, part.count - spared);
    uint32_t first = xpd_min(tokens.first + (part.number - spared) * each, tokens.end);
    each = xpd_min(each, tokens.end - first);
    Pieces pieces;
    auto piece_at = [&](uint32_t i) {
        Piece piece = pieces[i];
        piece.row += first;
        return piece;
    };
    cut_input(view, job, count, pieces);
    deal(each + (each << pieces.shift), 0, 1, [&](uint32_t i) {
        if (i < each)
            push_routes(view, job, turn.slot, first + i);
        else
            publish_token<Type>(view, job, turn.slot, piece_at(i - each));
    });
    if (!xpd_spans_nodes(&view))
        return;
    __syncthreads();
    pieces.cut_bytes(count, job.stride);
    deal(each << pieces.shift, 0, 1,
         [&](uint32_t i) { pack_token(view, job, turn.slot, piece_at(i)); });
}
