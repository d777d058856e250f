/* A combine's later rounds. Each parcel starts with its round's first row. */
#pragma once

#include "kernels/cuda/combine_collect.cuh"
#include "kernels/cuda/runs.cuh"
#include "kernels/cuda/sequel.cuh"

template <class Type>
struct CombineRounds {
    struct Shared {
        Terms terms[WARPS];
        union {
            ReceivedRuns runs;
            SentRows rows;
        };
    };

    XPD_INLINE void publish(const xpd_view_t &view, const xpd_job_t &job, Turn &turn,
                            Shared &shared)
    {
        shared.runs.find(view, job, xpd_row_bytes(&view.shape, XPD_FORMAT_PLAIN));
        if (turn.part == 0 && warp_id() == 0)
            head_answers(view, job, turn);
        shared.runs.deal_out(view, turn, [&](uint32_t source, const Piece &piece) {
            uint32_t unused, first = xpd_min(shared.runs.first[source], piece.row);
            answer_token<Type>(view, job, turn.slot, piece,
                               xpd_answer_rows(&view, &job, first, &unused).first,
                               shared.terms[warp_id()]);
        });
    }

    XPD_INLINE void collect(const xpd_view_t &view, const xpd_job_t &job, Turn &turn,
                            Shared &shared)
    {
        xpd_run_t tokens = xpd_round_sent(&view, &job, job.round);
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
            uint32_t n = list_terms(view, job, turn, piece.row, shared.rows.first, terms);
            sum_piece<Type>(view, job, piece, terms, n);
        });
    }
};
