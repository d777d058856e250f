/* How rows are dealt to warps. */
#pragma once

#include "kernels/cuda/warp.cuh"
#include "proto/lines.h"

constexpr uint32_t STRIP_BYTES = XPD_STRIP_BYTES;

/* Vectors that a lane holds at once. */
constexpr int LOADS = 8;

/* With so many pieces for each warp, it matters little that some have one more. */
constexpr uint32_t ROUNDS = 6;

/* Strips [first, first + count) of one row. */
struct Piece {
    uint32_t row, first, count;
};

XPD_INLINE uint32_t ceil_log2(uint32_t n)
{
    return 32 - __clz(n - 1);
}

/*
 * Rows cut into 2^shift pieces each: short ones for latency while there are idle warps, else long
 * ones. A few may be empty.
 */
struct Pieces {
    uint32_t total, shift, strips;

    __device__ __forceinline__ void cut(uint32_t rows, uint32_t strips_per_row, uint32_t longest,
                                        uint32_t most_shift = XPD_NONE)
    {
        uint32_t warps = gridDim.x * (WARPS - 1); /* Warp 0 has the flags to raise. */
        uint32_t fits = max(__clz(rows) - __clz(warps), 1);
        fits -= (uint64_t)rows << fits > warps;
        shift = max(ceil_log2(xpd_ceil_div(strips_per_row, longest)),
                    xpd_min(xpd_min(fits, most_shift), ceil_log2(strips_per_row)));
        strips = strips_per_row;
        total = rows << shift;
    }

    /* Finding a piece takes a trip to memory. So where each warp has many, they grow up to rows. */
    __device__ __forceinline__ void cut_bytes(uint32_t rows, uint32_t row_bytes)
    {
        cut(rows, xpd_ceil_div(row_bytes, STRIP_BYTES), LOADS);
#pragma unroll 1
        for (; XPD_WITH_WAVES && shift && total / 2 >= gridDim.x * WARPS * ROUNDS; total /= 2)
            shift--;
    }

    __device__ Piece operator[](uint32_t index) const
    {
        uint32_t low = lanes_below(shift), at = (index & low) * strips + low;
        return {index >> shift, at >> shift, ((at + strips) >> shift) - (at >> shift)};
    }

    /* True of one piece of each row. A warp may get only first pieces, so the row is hashed. */
    __device__ bool is_chosen(const Piece &piece) const
    {
        return __umulhi(piece.row * piece.row * 0x9e3779b9U, strips) - piece.first < piece.count;
    }
};

/* One of the parts that a step's work is divided into, each for a block. */
struct Part {
    uint32_t number, count;
};

/* Neighbours go to different SMs. The low warps are served last: they have other work. */
XPD_INLINE uint32_t first_dealt(uint32_t part, uint32_t parts)
{
    return part + parts * (WARPS - 1 - warp_id());
}

/* Calls work(i) for this warp's share of [0, total). */
template <class Work>
XPD_INLINE void deal(uint32_t total, uint32_t part, uint32_t parts, Work work)
{
#pragma unroll 1
    for (uint32_t i = first_dealt(part, parts); i < total; i += parts * WARPS)
        work(i);
}

/* A collect's share. The first blocks to start take the publish's parts, so they come last here. */
XPD_INLINE uint32_t collector()
{
    return gridDim.x - 1 - blockIdx.x;
}

/* How many blocks to spread pieces over: a warp for each of an SM's four schedulers, at least. */
XPD_INLINE uint32_t parts_for(const Pieces &pieces, uint32_t blocks)
{
    return max(1U, xpd_min(xpd_ceil_div(pieces.total, 4), blocks));
}

/* One warp. The last of `ranks` ascending sums that is at most `index`. The first is 0. */
XPD_INLINE uint32_t source_of(const uint32_t *before, uint32_t ranks, uint32_t index)
{
    uint32_t count = 0;
#pragma unroll 1
    for (uint32_t base = 1; base < ranks; base += 32) {
        uint32_t s = base + lane_id();
        count += __popc(__ballot_sync(ALL_LANES, s < ranks && before[s] <= index));
    }
    return count;
}

/* A chunk's work, which is a run of tokens or rows for each rank. A wave has a slice of each. */
struct Runs {
    /* By rank. Once they are added up, the second has the lower ranks' slices instead. */
    uint32_t first[XPD_MAX_RANKS], end[XPD_MAX_RANKS];
    uint8_t spare[XPD_MAX_RANKS]; /* By how much a run's slices exceed it. */
    uint32_t waves, each;

    static constexpr uint32_t MOST_WAVES = 256;

    /* One warp. */
    __device__ __forceinline__ void add_up(uint32_t ranks, uint32_t count = 1)
    {
        uint32_t sum = 0;
#pragma unroll 1
        for (uint32_t s = lane_id(); s - lane_id() < ranks; s += 32) {
            uint32_t length = s < ranks && first[s] < end[s] ? end[s] - first[s] : 0;
            uint32_t slice = count > 1 ? xpd_ceil_div(length, count) : length;
            spare[s] = slice * count - length;
            end[s] = scan(slice, sum);
        }
        waves = count;
        each = sum;
    }

    __device__ __forceinline__ uint32_t slice(uint32_t ranks, uint32_t rank) const
    {
        return (rank + 1 < ranks ? end[rank + 1] : each) - end[rank];
    }

    /* One warp. Gives the rank, if any, that has a wave's `index`th, and makes that its own. */
    __device__ __forceinline__ uint32_t find(uint32_t ranks, uint32_t wave, uint32_t &index) const
    {
        uint32_t rank = source_of(end, ranks, index);
        index -= end[rank];
        if (waves > 1) {
            index += wave * slice(ranks, rank);
            if (index + spare[rank] >= waves * slice(ranks, rank))
                return XPD_NONE;
        }
        index += first[rank];
        return rank;
    }
};
