/* A combine's publish under node folding, as proto/folding.h has it. A relay has a tray too. */
#pragma once

#include "kernels/cuda/combine_publish.cuh"
#include "kernels/cuda/runs.cuh"

XPD_INLINE uint32_t node_row(const xpd_view_t &view, const xpd_job_t &job, uint32_t index)
{
    return xpd_min(xpd_whence(&view, &job, index)->row, xpd_parcel_rows(&view.shape) - 1);
}

/* A node's only rank has nothing to sum, and answers as it does the node's own sources. */
XPD_INLINE bool goes_by_tray(const xpd_view_t &view, uint32_t source)
{
    return view.locals > 1 && xpd_is_remote(&view, xpd_seat(&view, source));
}

XPD_INLINE xpd_tray_t *own_tray(const xpd_view_t &view, const xpd_job_t &job, uint32_t source)
{
    return xpd_tray(&view, view.seat, job.round, max(xpd_seat(&view, source), view.locals));
}

/* All threads. Each token marks its row, and clears those between it and the one before. */
XPD_INLINE void mark_trays(const xpd_view_t &view, const xpd_job_t &job, const Turn &turn,
                           const ReceivedRuns &runs)
{
    deal(view.shape.ranks, turn.part, gridDim.x, [&](uint32_t source) {
        if (!goes_by_tray(view, source))
            return;
        xpd_tray_t *tray = own_tray(view, job, source);
        uint32_t first = runs.first[source], count = runs.length(source);
        if (lane_id() == 0)
            tray->rows = count ? node_row(view, job, first + count - 1) + 1 : 0;
        for_lanes(count, [&](uint32_t i) {
            uint32_t last = node_row(view, job, first + i);
#pragma unroll 1
            for (uint32_t row = i ? node_row(view, job, first + i - 1) + 1 : 0; row <= last; row++)
                tray->present[row] = row == last;
        });
    });
}

/* One warp. Each remote source's parcel has as many rows as its run. */
XPD_INLINE void head_runs(const xpd_view_t &view, const xpd_job_t &job, const Turn &turn,
                          const ReceivedRuns &runs)
{
    head_answers(view, job, turn, [&](uint32_t seat) {
        uint64_t rows = job.round ? runs.length(xpd_seated(&view, seat)) : 0;
        return rows * xpd_row_stride(&view.shape, XPD_FORMAT_PLAIN);
    });
}

/* The rows of the last round that this rank sums for a source: none, unless it is its relay. */
XPD_INLINE xpd_run_t relayed_rows(const xpd_view_t &view, const xpd_job_t &job, uint32_t source)
{
    uint32_t seat = xpd_seat(&view, source), rows = 0;
    bool relays = xpd_is_remote(&view, seat) && xpd_relay(&view, seat, 0) == view.seat;
#pragma unroll 1
    for (uint32_t local = 0; relays && local < view.locals; local++)
        rows = max(rows, __ldcg(&xpd_tray(&view, local, job.round - 1, seat)->rows));
    return {0, xpd_min(rows, xpd_parcel_rows(&view.shape))};
}

template <class Type>
XPD_INLINE void relay(const xpd_view_t &view, const xpd_job_t &job, const Turn &turn, uint32_t seat,
                      const Piece &piece, Terms &terms)
{
    uint32_t n = 0;
    __syncwarp(); /* The last piece's terms have been read. */
#pragma unroll 1
    for (uint32_t local = lane_id(); local - lane_id() < view.locals; local += 32) {
        xpd_tray_t *tray = xpd_tray(&view, xpd_min(local, view.locals - 1), job.round - 1, seat);
        bool present = local < view.locals && piece.row < __ldcg(&tray->rows) &&
                       __ldcg(&tray->present[piece.row]);
        uint32_t lanes = __ballot_sync(ALL_LANES, present);
        uint32_t place = n + __popc(lanes & lanes_below(lane_id()));
        if (present && place < XPD_MAX_TOP_K) /* Only a client that cheats can make more. */
            terms[place] = {xpd_tray_row(&view, tray, piece.row), 1};
        n = xpd_min(n + __popc(lanes), XPD_MAX_TOP_K);
    }
    __syncwarp();
    sum_rows<Type, From::WINDOW>(
        terms, n, false, Span(piece, xpd_row_bytes(&view.shape, XPD_FORMAT_PLAIN), 0),
        xpd_combine_rows(&view, xpd_parcel_to(&view, turn.slot, seat), piece.row, 1));
}

/* All threads. Returns once this node's trays of the last round are filled, unless it gives up. */
XPD_INLINE bool await_trays(const xpd_view_t &view, const Turn &turn)
{
    uint64_t last = turn.epoch - 1;
    bool filled = true;
    for_threads(view.locals, [&](uint32_t seat) {
        const xpd_flag_t *inbox =
            xpd_inbox_from(&view, slot_of(last, view.shape.depth), xpd_seated(&view, seat));
        filled = filled && await(view, turn.epoch, &inbox->epoch, last, XPD_NONE);
    });
    return __syncthreads_and(filled);
}

/* All threads. Answers one round's tokens: in trays if that is this round, else in parcels. */
template <class Type>
XPD_INLINE void answer_round(const xpd_view_t &view, const xpd_job_t &job, const Turn &turn,
                             uint32_t round, ReceivedRuns &runs, Terms &terms)
{
    bool to_trays = round == job.round;
    runs.find(view, job, round, xpd_row_bytes(&view.shape, XPD_FORMAT_PLAIN),
              [&](uint32_t source) { return goes_by_tray(view, source) == to_trays; });
    if (to_trays)
        mark_trays(view, job, turn, runs);
    runs.deal_out(view, turn, [&](uint32_t source, const Piece &piece) {
        answer_token<Type>(view, job, piece, terms, [&](const xpd_received_t &received, uint32_t) {
            if (to_trays)
                return xpd_tray_row(&view, own_tray(view, job, source),
                                    node_row(view, job, piece.row));
            return answer_rows(view, job, turn.slot, received,
                               runs.first_answer(view, job, source, piece.row), 1);
        });
    });
}

/* One part, of as many as there are blocks. LATER is whether the round is past the first. */
template <class Type, bool LATER>
XPD_INLINE void publish_by_node(const xpd_view_t &view, const xpd_job_t &job, Turn &turn,
                                ReceivedRuns &runs, Terms &terms)
{
    if (LATER && !await_trays(view, turn)) {
        turn.arrived = false;
        return;
    }
    /* Without rounds there is one set of trays, which the second operation reads. */
    bool sums = view.locals > 1, fills = sums && (!LATER || xpd_has_rounds(&view.shape));
#pragma unroll 1
    for (uint32_t round = job.round - LATER; round < job.round + fills; round++)
        answer_round<Type>(view, job, turn, round, runs, terms);
    if (LATER && sums) {
        runs.take(view, xpd_row_bytes(&view.shape, XPD_FORMAT_PLAIN),
                  [&](uint32_t source) { return relayed_rows(view, job, source); });
        runs.deal_out(view, turn, [&](uint32_t source, const Piece &piece) {
            relay<Type>(view, job, turn, max(xpd_seat(&view, source), view.locals), piece, terms);
        });
    }
    if (turn.part == 0 && warp_id() == 0)
        head_runs(view, job, turn, runs);
}
