/* A combine's later rounds. Each parcel starts with its round's first row. */
#pragma once

#include "kernels/cuda/combine_by_node.cuh"
#include "kernels/cuda/combine_collect.cuh"
#include "kernels/cuda/sequel.cuh"

struct CombineShared {
    Terms terms[WARPS];
    union {
        ReceivedRuns runs;
        SentRows rows;
    };
};

template <class Type>
struct CombineRounds {
    using Shared = CombineShared;

    XPD_INLINE void publish(const xpd_view_t &view, const xpd_job_t &job, Turn &turn,
                            Shared &shared)
    {
        Terms &terms = shared.terms[warp_id()];
        ReceivedRuns &runs = shared.runs;
        if (xpd_job_folds_nodes(&view, &job)) {
            publish_by_node<Type, true>(view, job, turn, runs, terms);
            return;
        }
        runs.find(view, job, xpd_row_bytes(&view.shape, XPD_FORMAT_PLAIN));
        if (turn.part == 0 && warp_id() == 0)
            head_answers(view, job, turn);
        runs.deal_out(view, turn, [&](uint32_t source, const Piece &piece) {
            answer_token<Type>(
                view, job, piece, terms, [&](const xpd_received_t &received, uint32_t rows) {
                    return answer_rows(view, job, turn.slot, received,
                                       runs.first_answer(view, job, source, piece.row), rows);
                });
        });
    }

    XPD_INLINE void collect(const xpd_view_t &view, const xpd_job_t &job, Turn &turn,
                            Shared &shared)
    {
        xpd_run_t tokens =
            xpd_round_sent(&view, &job, job.round - xpd_job_folds_nodes(&view, &job));
        uint32_t bytes = xpd_row_bytes(&view.shape, XPD_FORMAT_PLAIN);
        if (threadIdx.x == 0)
            turn.collecting.cut_bytes(tokens.end - tokens.first, bytes);
        shared.rows.measure(view, job, tokens, [&](const xpd_sent_t &sent) {
            return make_uint2(xpd_min(sent.rank, view.shape.ranks - 1), answer_row(job, sent));
        });
        if (!await_round(view, job, turn))
            return;
        Terms &terms = shared.terms[warp_id()];
        deal(turn.collecting.total, turn.part, gridDim.x, [&](uint32_t i) {
            Piece piece = turn.collecting[i];
            piece.row += tokens.first;
            Listed listed = list_terms(view, job, turn, piece.row, shared.rows.first, terms);
            sum_piece<Type>(view, job, piece, terms, listed);
        });
    }
};
