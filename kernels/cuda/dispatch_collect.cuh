/* A dispatch's collect. Each block counts the arrivals, then copies its share of rows. */
#pragma once

#include "kernels/cuda/dispatch_take.cuh"
#include "kernels/cuda/protocol.cuh"

/* Copies a token's scales to the `to` of each lane in `targets`. */
XPD_INLINE void copy_scales(const xpd_job_t &job, char *from, uint32_t targets, uint32_t *to)
{
    auto *scales = (const uint32_t *)(from + xpd_scales_offset(&job));
    uint64_t step = job.scale_step;
#pragma unroll 1
    for (uint32_t base = 0; base < job.scale_words; base += 64) {
        uint32_t low = base + lane_id(), high = low + 32;
        uint32_t low_word = low < job.scale_words ? __ldcg(scales + low) : 0;
        uint32_t high_word = high < job.scale_words ? __ldcg(scales + high) : 0;
#pragma unroll 1
        for (uint32_t left = targets; left; left &= left - 1) {
            auto *target = (uint32_t *)__shfl_sync(ALL_LANES, (uint64_t)to, lowest_lane(left));
            if (low < job.scale_words)
                target[low * step] = low_word;
            if (high < job.scale_words)
                target[high * step] = high_word;
        }
    }
}

/* One warp. Copies a piece of a source's `number`th token, or all but its row, or both. */
XPD_INLINE void collect_token(const xpd_view_t &view, const xpd_job_t &job, Turn &turn,
                              const Arrivals &arrivals, uint32_t source, uint32_t number,
                              const Piece &piece, bool copies, bool describes)
{
    xpd_received_t *route = xpd_route(&view, xpd_inbox_from(&view, turn.slot, source), job.top_k,
                                      job.ring_tokens, number);
    xpd_received_t head = load_record(route);
    xpd_route_choice_t mine = load_record(xpd_choices(route) + xpd_min(lane_id(), job.top_k - 1));
    head.source = source;
    head.mask &= xpd_top_k_mask(&job);
    Arrival arrival = place_token(view, job, turn, arrivals, head, number, mine);
    if (is_early(view, turn))
        await_rows(view, turn, source, xpd_source_number(&view, source, &head) + 1);
    char *from = xpd_source_row(&view, &job, turn.slot, source, &head);
    uint64_t output = job.at[XPD_ARG_OUT_ROWS];
    if (copies)
        fan_out<From::WINDOW>(from, Range(piece, job.row_bytes, output), arrival.targets,
                              (char *)output + (uint64_t)arrival.row * job.row_bytes);
    if (!describes)
        return;
    copy_scales(job, from, arrival.targets, xpd_output_scales(&job, arrival.row, arrival.expert));
#pragma unroll 1
    for (uint32_t left = job.extra_bytes ? arrival.targets : 0; left; left &= left - 1) {
        uint64_t row = __shfl_sync(ALL_LANES, arrival.row, lowest_lane(left));
        copy_extra((char *)job.at[XPD_ARG_OUT_EXTRA] + row * job.extra_bytes,
                   from + xpd_extra_offset(&job), job.extra_bytes);
    }
    describe_token(job, arrival);
}

/*
 * One part of the tokens from sources that have sent chunks. In a small call, each is described by
 * one warp while others copy its pieces. In a large one, that would only take more trips.
 */
XPD_INLINE void collect_tokens(const xpd_view_t &view, const xpd_job_t &job, Turn &turn,
                               const Arrivals &arrivals, uint32_t lined, Part part)
{
    const Runs &routes = arrivals.routes;
    const Pieces &pieces = turn.collecting;
    bool copies = !xpd_pushes_rows(&view, &job);
    uint32_t ranks = view.shape.ranks, waves = XPD_WITH_WAVES ? routes.waves : 1;
    uint32_t tokens = XPD_WITH_WAVES ? routes.each : arrivals.tokens;
    uint32_t apart = waves > 1 && copies ? 0 : tokens; /* Descriptions that have their own warps. */
    uint32_t each = apart + (copies ? tokens << pieces.shift : 0);
#pragma unroll 1
    for (uint32_t i = first_dealt(part.number, part.count), wave = 0; wave < waves;
         wave++, i -= each) {
#pragma unroll 1
        for (; i < each; i += part.count * WARPS) {
            Piece piece = i < apart ? Piece{i, 0, 0} : pieces[i - apart];
            uint32_t source = XPD_WITH_WAVES ? routes.find(ranks, wave, piece.row)
                                             : source_of(arrivals.first, ranks, piece.row);
            if ((XPD_WITH_WAVES && source == XPD_NONE) || (lined >> source % 32 & 1))
                continue;
            collect_token(view, job, turn, arrivals, source,
                          piece.row - (XPD_WITH_WAVES ? 0 : arrivals.first[source]), piece,
                          i >= apart,
                          i < apart || (XPD_WITH_WAVES && !apart && pieces.is_chosen(piece)));
        }
    }
}

/* All threads. One part of this rank's own tokens in a chunk, each to the ranks that it is for. */
XPD_COLD void push_rows(const xpd_view_t &view, const xpd_job_t &job, const Turn &turn,
                        uint32_t chunk, Part part)
{
    uint32_t ranks = view.shape.ranks, k = xpd_min(lane_id(), job.top_k - 1);
    xpd_portion_t portion = xpd_portion_of(&view, &job, turn.slot, xpd_min(lane_id(), ranks - 1));
    xpd_run_t tokens = xpd_chunk_tokens(&view.shape, &job, job.tokens, chunk);
    uint64_t input = job.at[XPD_ARG_ROWS];
    Pieces pieces;
    pieces.cut_bytes(tokens.end - tokens.first, job.row_bytes);
    deal(pieces.total, part.number, part.count, [&](uint32_t i) {
        Piece piece = pieces[i];
        uint64_t token = tokens.first + piece.row;
        xpd_sent_t sent = load_record(xpd_sent(&job, token) + k);
        uint64_t first = __shfl_sync(ALL_LANES, (uint64_t)portion.first, sent.rank);
        uint64_t row = sent.rows.folded;
        bool goes = (row < __shfl_sync(ALL_LANES, portion.room, sent.rank)) & (sent.expert >= 0);
        uint32_t same = lanes_with(sent.rank, ranks, __ballot_sync(ALL_LANES, goes));
        fan_out<From::CALLER>((const char *)input + token * job.row_bytes,
                              Range(piece, job.row_bytes, input),
                              __ballot_sync(ALL_LANES, goes && !(same & lanes_below(lane_id()))),
                              (char *)first + row * job.row_bytes);
    });
}

/* All threads. A source may be lost before its later chunks have come. */
XPD_INLINE void void_promised(const xpd_view_t &view, const xpd_job_t &job, const Turn &turn,
                              const Arrivals &arrivals, Part part)
{
    uint32_t experts = xpd_local_experts(&view, &job), ranks = view.shape.ranks;
    deal(ranks * experts, part.number, part.count, [&](uint32_t i) {
        uint32_t source = i / experts, expert = i % experts, first = arrivals.first[source];
        uint32_t tokens =
            (source + 1 < ranks ? arrivals.first[source + 1] : arrivals.tokens) - first;
        if (xpd_chunk_routes(&view, turn.slot, source, 0, tokens).end == tokens)
            return;
        bool by_token = xpd_layout_is(job.layout, XPD_IS_BY_TOKEN);
#pragma unroll 1
        for (uint32_t number = expert * 32 + lane_id(); number < tokens; number += experts * 32) {
            xpd_received(&job, first + number)->mask = 0;
            if (by_token)
                xpd_output_void(&job, xpd_output_row(&job, first + number, 0, 0, 0));
        }
        if (by_token)
            return;
        uint32_t count = rows_from(view, job, turn, arrivals, source, expert);
        uint32_t earlier = rows_from_lower_ranks(view, job, turn, arrivals, source, expert);
        for_lanes(xpd_min(count, job.capacity), [&](uint32_t number) {
            xpd_output_void(
                &job, xpd_output_row(&job, 0, expert, arrivals.starts[expert], earlier + number));
        });
    });
}

/* All threads. */
XPD_COLD void report_shares(const xpd_view_t &view, const xpd_job_t &job, Turn &turn,
                            uint32_t lined)
{
    for_threads(turn.arrived ? xpd_count_shares(&view) : 0, [&](uint32_t i) {
        uint32_t source = small_div(i, view.shape.ranks), rank = i - source * view.shape.ranks;
        uint32_t share = 0;
        if (lined >> source & 1)
            share = await_count(view, turn, source,
                                region_from(view, turn, source) + LinedHeader::share_at(rank), {});
        else if (!lacks(view, turn, source))
            share = __ldcg(&xpd_inbox_from(&view, turn.slot, source)->header.shares[rank]);
        xpd_output_word(&job, XPD_ARG_OUT_ALL_COUNTS, i, share);
    });
}

/* All threads. Does one part. Without STEPS, the first chunk has all the tokens. */
template <bool STEPS>
XPD_INLINE void collect_chunk(const xpd_view_t &view, const xpd_job_t &job, Turn &turn,
                              Arrivals &arrivals, uint32_t chunk, Part part)
{
    bool keeps = part.number == part.count - 1, reports = keeps && !chunk;
    bool packs = xpd_layout_is(job.layout, XPD_IS_PACKED);
    uint32_t lined = xpd_has_lines(&view) ? turn.lines.sources : 0;
    if (lined && !chunk)
        land_counts(view, job, turn);
    if (warp_id() == WARPS - 1)
        count_tokens<STEPS>(view, job, turn, arrivals, chunk, keeps);
    if (reports || !xpd_layout_is(job.layout, XPD_IS_BY_TOKEN))
        count_rows(view, job, turn, arrivals, chunk, reports);
    if (keeps)
        report_lacking(view, job, turn);
    if (reports && job.at[XPD_ARG_OUT_ALL_COUNTS])
        report_shares(view, job, turn, lined);
    __syncthreads();
    if (warp_id() == 0) {
        uint32_t packed_rows = packs ? pack_experts(view, job, turn, arrivals, reports) : 0;
        if (reports && job.phases != XPD_PHASE_COUNT)
            close_report(view, job, turn, arrivals, packed_rows);
    }
    if (job.phases == XPD_PHASE_COUNT)
        return;
    if (packs)
        __syncthreads();

    /* A rank that is in another call has offered no outlet. */
    if (xpd_pushes_rows(&view, &job) && turn.arrived && !turn.spoiled)
        push_rows(view, job, turn, chunk, part);
    collect_tokens(view, job, turn, arrivals, lined, part);
    if (lined && !chunk)
        take_lines(view, job, turn, arrivals, part);
    if (STEPS && xpd_masks(&view.shape) && !chunk)
        void_promised(view, job, turn, arrivals, part);
    if (xpd_layout_is(job.layout, XPD_IS_BY_TOKEN) && !chunk)
        clear_spare_ids(job, arrivals.tokens, part);
}
