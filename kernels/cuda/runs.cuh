/* Sharing out a chunk's work, which is a run of tokens or rows for each rank. */
#pragma once

#include "kernels/cuda/turn.cuh"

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

struct Runs {
    /* By rank. Once they are added up, the second has the lengths of the lower ranks' instead. */
    uint32_t first[XPD_MAX_RANKS], end[XPD_MAX_RANKS];
    uint32_t total;

    /* One warp. */
    __device__ __forceinline__ void add_up(uint32_t ranks)
    {
        uint32_t sum = 0;
#pragma unroll 1
        for (uint32_t s = lane_id(); s - lane_id() < ranks; s += 32)
            end[s] = scan(s < ranks && first[s] < end[s] ? end[s] - first[s] : 0, sum);
        total = sum;
    }

    /* One warp. Gives the rank whose run has the `index`th of them all, and makes that its own. */
    __device__ __forceinline__ uint32_t find(uint32_t ranks, uint32_t &index) const
    {
        uint32_t rank = source_of(end, ranks, index);
        index += first[rank] - end[rank];
        return rank;
    }
};
