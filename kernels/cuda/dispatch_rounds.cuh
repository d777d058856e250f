/* A dispatch's later rounds. The first has left every token's places in the handle. */
#pragma once

#include "kernels/cuda/dispatch_collect.cuh"
#include "kernels/cuda/dispatch_publish.cuh"
#include "kernels/cuda/sequel.cuh"

template <class Type>
struct DispatchRounds {
    union Shared {
        SentRows rows;
        ReceivedRuns runs;
    };

    /* A part takes whole tokens, so that a barrier is enough between writing and packing them. */
    template <class Work>
    XPD_INLINE void deal_tokens(const Pieces &pieces, xpd_run_t tokens, uint32_t part, Work work)
    {
        uint32_t count = tokens.end - tokens.first, each = xpd_ceil_div(count, gridDim.x);
        uint32_t first = xpd_min(part * each, count);
        deal(xpd_min(each, count - first) << pieces.shift, 0, 1, [&](uint32_t i) {
            Piece piece = pieces[i];
            piece.row += tokens.first + first;
            work(piece);
        });
    }

    XPD_INLINE void publish(const xpd_view_t &view, const xpd_job_t &job, Turn &turn,
                            Shared &shared)
    {
        xpd_run_t tokens = xpd_round_sent(&view, &job, job.round);
        uint32_t count = tokens.end - tokens.first, stride = token_stride(view, job);
        if (threadIdx.x == 0) {
            cut_input(view, job, count, turn.publishing);
            turn.packing.cut_bytes(count, stride);
        }
        __syncthreads();
        deal_tokens(turn.publishing, tokens, turn.part,
                    [&](const Piece &piece) { publish_token<Type>(view, job, turn.slot, piece); });
        if (xpd_spans_nodes(&view)) {
            __syncthreads();
            deal_tokens(turn.packing, tokens, turn.part,
                        [&](const Piece &piece) { pack_token(view, job, turn.slot, piece); });
        }
        if (turn.part != 0)
            return;
        if (xpd_spans_nodes(&view))
            shared.rows.measure_by_node(view, job, tokens);
        for_threads(view.shape.ranks, [&](uint32_t rank) {
            xpd_whereabouts_t reader = xpd_whereabouts(&view, rank);
            uint64_t rows = reader.node ? shared.rows.end[reader.node] : 0;
            xpd_head_parcel(&view, &job, turn.slot, reader.seat, parcel_of(view, job, turn, 0),
                            rows * stride, true);
        });
    }

    XPD_INLINE void collect(const xpd_view_t &view, const xpd_job_t &job, Turn &turn,
                            Shared &shared)
    {
        uint32_t bytes = xpd_row_bytes(&view.shape, job.format), top_k = view.shape.top_k;
        shared.runs.find(view, job, bytes);
        if (!await_round(view, job, turn))
            return;
        /* The first round's record has the whole call's rows. */
        for_threads(STAMPS && turn.part == 0 ? view.local_experts : 0, [&](uint32_t expert) {
            xpd_expert_rows(&view, xpd_record(&view, turn.epoch))[expert] = 0;
        });
        shared.runs.deal_out(view, turn, [&](uint32_t source, const Piece &piece) {
            char *from =
                source_row(view, job, turn, source, xpd_whence(&view, &job, piece.row)->row);
            uint32_t row =
                load_record(xpd_places(&view, &job, piece.row) + xpd_min(lane_id(), top_k - 1)).row;
            uint32_t targets =
                targets_of(job, lane_id() < top_k && row < xpd_job_rows(&job, view.local_experts));
            if (!targets)
                return;
            uint64_t output = job.at[XPD_ARG_OUT_ROWS];
            fan_out<From::WINDOW>(from, Span(piece, bytes, output), targets,
                                  (char *)output + (uint64_t)row * bytes);
            if (piece.first == 0)
                copy_scales(view, job, from, targets,
                            xpd_output_scales(&job, row, row / job.capacity));
        });
    }
};
