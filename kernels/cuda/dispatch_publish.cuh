/*
 * A dispatch's publish. The first parts route, and the next put each token's row in the window.
 * The last, if there are other nodes, pack those rows into their parcels.
 */
#pragma once

#include "kernels/cuda/quantise.cuh"
#include "kernels/cuda/route.cuh"
#include "kernels/cuda/runs.cuh"

XPD_INLINE void cut_input(const xpd_view_t &view, const xpd_job_t &job, uint32_t tokens,
                          Pieces &pieces)
{
    if (xpd_format_quantises(job.format))
        pieces.cut(tokens, xpd_ceil_div(view.shape.hidden, STRIP_CHANNELS), QUANTISE_STRIPS);
    else
        pieces.cut_bytes(tokens, xpd_row_bytes(&view.shape, job.format));
}

XPD_INLINE void prepare_dispatch(const xpd_view_t &view, const xpd_job_t &job, Turn &turn)
{
    uint32_t tokens = first_tokens(view, job);
    cut_input(view, job, tokens, turn.publishing);
    prepare_route(view, job, turn);
    /* What one block can do while its first warp routes is not worth a count of parts. */
    uint32_t routers = turn.routing.routers;
    if (turn.publishing.total < WARPS && routers == 1)
        turn.parts = 1;
    else
        turn.parts = routers + parts_for(turn.publishing,
                                         gridDim.x - (routers <= gridDim.x / 4 ? routers : 0));
    if (!xpd_spans_nodes(&view))
        return;
    turn.packing.cut_bytes(tokens, token_stride(view, job));
    turn.first_packing = turn.parts;
    turn.parts += parts_for(turn.packing, gridDim.x);
}

template <class Type>
XPD_INLINE void publish_token(const xpd_view_t &view, const xpd_job_t &job, uint32_t slot,
                              const Piece &piece)
{
    const char *input = (const char *)job.at[XPD_ARG_ROWS];
    uint32_t token = piece.row, hidden = view.shape.hidden;
    char *row = xpd_token_row(&view, &job, xpd_shared_parcel(&view, slot, view.seat),
                              window_row(view, token));
    uint32_t *scales = xpd_token_scales(&view, &job, row);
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
              [&](uint32_t w) { scales[w] = __ldcg(given + (uint64_t)w * job.scale_word_stride); });
}

/* Lane k brings choice k. The first choice on each other node takes the copy. */
XPD_INLINE void pack_token(const xpd_view_t &view, const xpd_job_t &job, uint32_t slot,
                           const Piece &piece)
{
    uint32_t k = xpd_min(lane_id(), view.shape.top_k - 1);
    xpd_sent_t sent = load_record(xpd_sent(&view, &job, piece.row) + k);
    uint32_t node = xpd_whereabouts(&view, sent.rank).node;
    bool leaves = k == lane_id() && sent.expert >= 0 && node != 0;
    uint32_t same = lanes_with(node, view.nodes, __ballot_sync(ALL_LANES, leaves));
    uint32_t targets = __ballot_sync(ALL_LANES, leaves && !(same & lanes_below(lane_id())));
    char *parcel = xpd_parcel_to(&view, slot, xpd_first_seat(&view, node));
    if (targets)
        fan_out<From::WINDOW>(xpd_token_row(&view, &job, xpd_shared_parcel(&view, slot, view.seat),
                                            window_row(view, piece.row)),
                              Span(piece, token_stride(view, job), 0), targets,
                              xpd_token_row(&view, &job, parcel, sent.node_row));
}

/*
 * All threads. Routers number a node's rows through the whole call, but each round's parcel starts
 * at row 0. This mends the handle and the routes for a later round, and the labels for the first.
 */
XPD_INLINE void fit_round(const xpd_view_t &view, const xpd_job_t &job, uint32_t slot,
                          uint32_t round, SentRows &rows)
{
    xpd_run_t tokens = xpd_round_sent(&view, &job, round);
    rows.measure_by_node(view, job, tokens);
    for_threads(round ? 0 : view.shape.ranks, [&](uint32_t rank) {
        xpd_whereabouts_t reader = xpd_whereabouts(&view, rank);
        if (reader.node)
            xpd_inbox_to(&view, slot, reader.seat)->label.bytes =
                (uint64_t)rows.end[reader.node] * token_stride(view, job);
    });
    for_threads(round ? (tokens.end - tokens.first) * view.shape.top_k : 0, [&](uint32_t i) {
        xpd_sent_t *kept = xpd_sent(&view, &job, tokens.first) + i, sent = load_record(kept);
        xpd_whereabouts_t reader = xpd_whereabouts(&view, sent.rank);
        if (sent.expert < 0 || !reader.node)
            return;
        uint32_t row = sent.node_row - rows.first[reader.node];
        kept->node_row = (uint16_t)row;
        xpd_route(&view, xpd_inbox_to(&view, slot, reader.seat),
                  xpd_min(sent.folded_row, view.shape.max_tokens - 1))
            ->head.row = row;
    });
}

/* `table` and `rows` may be the same memory: a block claims no router after it has packed. */
template <class Type>
XPD_INLINE void publish_dispatch(const xpd_view_t &view, const xpd_job_t &job, const Turn &turn,
                                 uint32_t *table, SentRows &rows)
{
    uint32_t parts = xpd_spans_nodes(&view) ? turn.first_packing : turn.parts;
    if (xpd_spans_nodes(&view) && turn.part >= parts) {
        await_parts(view, turn, parts);
        deal(turn.packing.total, turn.part - parts, turn.parts - parts,
             [&](uint32_t i) { pack_token(view, job, turn.slot, turn.packing[i]); });
#pragma unroll 1
        for (uint32_t round = turn.part - parts;
             xpd_has_rounds(&view.shape) &&
             round <= xpd_later_rounds(&view.shape, &job, job.tokens);
             round += turn.parts - parts)
            fit_round(view, job, turn.slot, round, rows);
        return;
    }
    bool alone = parts == 1;
    uint32_t routers = turn.routing.routers;
    if (alone || turn.part >= routers)
        deal(turn.publishing.total, alone ? 0 : turn.part - routers, alone ? 1 : parts - routers,
             [&](uint32_t i) { publish_token<Type>(view, job, turn.slot, turn.publishing[i]); });
    if (turn.part < routers)
        route(view, job, turn, table);
}
