/* How rows are dealt to warps. */
#pragma once

#include "kernels/cuda/warp.cuh"

/* A strip is what a warp moves with one instruction. */
constexpr uint32_t STRIP_BYTES = 32 * sizeof(uint4);

/* Vectors that a lane holds at once. */
constexpr int LOADS = 8;

/* Strips [first, first + count) of one row. */
struct Piece {
    uint32_t row, first, count;
};

/* Rows cut into pieces: short ones for latency while there are idle warps, else long ones. */
struct Pieces {
    uint32_t total, per_row, strips;

    __device__ void cut(uint32_t rows, uint32_t strips_per_row, uint32_t longest)
    {
        uint32_t even = small_ceil_div(xpd_min(rows, 1 << 16) * strips_per_row, gridDim.x * WARPS);
        per_row = small_ceil_div(strips_per_row, max(1U, xpd_min(even, longest)));
        strips = small_ceil_div(strips_per_row, per_row);
        total = rows * per_row;
    }

    __device__ void cut_bytes(uint32_t rows, uint32_t row_bytes)
    {
        cut(rows, xpd_ceil_div(row_bytes, STRIP_BYTES), LOADS);
    }

    __device__ Piece operator[](uint32_t index) const
    {
        uint32_t row = index / per_row;
        return {row, (index - row * per_row) * strips, strips};
    }
};

/* Neighbours go to different SMs. The low warps are served last: they have other duties. */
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

/* How many blocks to spread pieces over: a warp for each of an SM's four schedulers, at least. */
XPD_INLINE uint32_t parts_for(const Pieces &pieces, uint32_t blocks)
{
    return max(1U, xpd_min(xpd_ceil_div(pieces.total, 4), blocks));
}
