/* Which tokens a round moves, and where their rows lie in its parcels. */
#pragma once

#include "kernels/cuda/turn.cuh"

/* The rows that a round's tokens have in each parcel, by rank or by node. */
struct SentRows {
    uint32_t first[XPD_MAX_RANKS], end[XPD_MAX_RANKS];

    /* All threads. `row_of` gives a choice's parcel and its row there. */
    template <class RowOf>
    __device__ __forceinline__ void measure(const xpd_view_t &view, const xpd_job_t &job,
                                            xpd_run_t tokens, RowOf row_of)
    {
        __syncthreads();
        for_threads(view.shape.ranks, [&](uint32_t i) {
            first[i] = XPD_NONE;
            end[i] = 0;
        });
        __syncthreads();
        for_threads((tokens.end - tokens.first) * view.shape.top_k, [&](uint32_t i) {
            xpd_sent_t sent = load_record(xpd_sent(&view, &job, tokens.first) + i);
            if (sent.expert < 0)
                return;
            uint2 at = row_of(sent);
            atomicMin(&first[at.x], at.y);
            atomicMax(&end[at.x], at.y + 1);
        });
        __syncthreads();
    }

    __device__ __forceinline__ void measure_by_node(const xpd_view_t &view, const xpd_job_t &job,
                                                    xpd_run_t tokens)
    {
        measure(view, job, tokens, [&](const xpd_sent_t &sent) {
            return make_uint2(xpd_whereabouts(&view, sent.rank).node, sent.node_row);
        });
    }
};

/* One warp. The last of `ranks` ascending sums that is at most `index`. The first is 0. */
XPD_INLINE uint32_t source_of(const uint32_t *before, uint32_t ranks, uint32_t index)
{
    uint32_t count = 0;
#pragma unroll 1
    for (uint32_t base = 0; base < ranks; base += 32) {
        uint32_t s = base + lane_id();
        count += __popc(__ballot_sync(ALL_LANES, s < ranks && before[s] <= index));
    }
    return count - 1;
}

/* The received tokens of a later round: a run in the handle for each source. */
struct ReceivedRuns {
    uint32_t first[XPD_MAX_RANKS], end[XPD_MAX_RANKS], before[XPD_MAX_RANKS];
    Pieces pieces;

    __device__ uint32_t length(uint32_t source) const
    {
        return end[source] > first[source] ? end[source] - first[source] : 0;
    }

    /* All threads. `run_of` gives a source's run. */
    template <class RunOf>
    __device__ __forceinline__ void take(const xpd_view_t &view, uint32_t row_bytes, RunOf run_of)
    {
        uint32_t ranks = view.shape.ranks, total = 0;
        __syncthreads(); /* The last runs have been dealt out. */
        for_threads(ranks, [&](uint32_t source) {
            xpd_run_t run = run_of(source);
            first[source] = run.first;
            end[source] = run.end;
        });
        __syncthreads();
#pragma unroll 1
        for (uint32_t s = lane_id(); warp_id() == 0 && s - lane_id() < ranks; s += 32)
            before[s] = scan(s < ranks ? length(s) : 0, total);
        if (threadIdx.x == 0)
            pieces.cut_bytes(xpd_min(total, xpd_max_received(&view)), row_bytes);
        __syncthreads();
    }

    /* All threads. Takes a round's tokens from the sources that it `wants`. */
    template <class Wants>
    __device__ __forceinline__ void find(const xpd_view_t &view, const xpd_job_t &job,
                                         uint32_t round, uint32_t row_bytes, Wants wants)
    {
        take(view, row_bytes, [&](uint32_t source) {
            return wants(source) ? xpd_run_t{xpd_received_before(&view, &job, source, round),
                                             xpd_received_before(&view, &job, source, round + 1)}
                                 : xpd_run_t{};
        });
    }

    __device__ __forceinline__ void find(const xpd_view_t &view, const xpd_job_t &job,
                                         uint32_t row_bytes)
    {
        find(view, job, job.round, row_bytes, [](uint32_t) { return true; });
    }

    /* The row with which the answer to a source's run starts. `token` is one of the run. */
    __device__ uint32_t first_answer(const xpd_view_t &view, const xpd_job_t &job, uint32_t source,
                                     uint32_t token) const
    {
        uint32_t unused;
        return xpd_answer_rows(&view, &job, xpd_min(first[source], token), &unused).first;
    }

    /* Calls work(source, piece) for this warp's share. A piece's row is its token in the handle. */
    template <class Work>
    __device__ __forceinline__ void deal_out(const xpd_view_t &view, const Turn &turn,
                                             Work work) const
    {
        deal(pieces.total, turn.part, gridDim.x, [&](uint32_t i) {
            Piece piece = pieces[i];
            uint32_t source = source_of(before, view.shape.ranks, piece.row);
            piece.row =
                xpd_min(first[source] + piece.row - before[source], xpd_max_received(&view) - 1);
            work(source, piece);
        });
    }
};
