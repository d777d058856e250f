/* Warp-level helpers. */
#pragma once

#include "kernels/cuda/ptx.cuh"
#include "proto/layout.h"
#include "proto/parameters.h"

constexpr uint32_t ALL_LANES = 0xffffffffU;
constexpr uint32_t WARPS = XPD_CUDA_THREADS / 32;

#ifdef XPD_WITHOUT_STAMPS /* Only to measure what they cost. */
constexpr bool STAMPS = false;
#else
constexpr bool STAMPS = true;
#endif

XPD_INLINE uint32_t lane_id()
{
    return threadIdx.x % 32;
}

XPD_INLINE uint32_t warp_id()
{
    return threadIdx.x / 32;
}

XPD_INLINE uint32_t lanes_below(uint32_t lane)
{
    return (1U << lane) - 1;
}

XPD_INLINE uint32_t lowest_lane(uint32_t lanes)
{
    return __ffs(lanes) - 1;
}

/*
 * Calls work(i) for i in [0, count), dealt to the warp's lanes or the block's threads. Unrolling
 * would only cost: a small operation runs its code once, and much of its time is fetching it.
 */
template <class Work>
XPD_INLINE void for_lanes(uint32_t count, Work work)
{
#pragma unroll 1
    for (uint32_t i = lane_id(); i < count; i += 32)
        work(i);
}

template <class Work>
XPD_INLINE void for_threads(uint32_t count, Work work)
{
#pragma unroll 1
    for (uint32_t i = threadIdx.x; i < count; i += XPD_CUDA_THREADS)
        work(i);
}

/* In a third of an integer division's time. Exact for a < 2^20, and close above that. */
XPD_INLINE uint32_t small_div(uint32_t a, uint32_t b)
{
    return (uint32_t)__fdividef((float)a + 0.5F, (float)b);
}

XPD_INLINE uint32_t small_ceil_div(uint32_t a, uint32_t b)
{
    return small_div(a + b - 1, b);
}

/* Those of `lanes` whose key, under `limit`, is this lane's. __match_any_sync() is much slower. */
XPD_INLINE uint32_t lanes_with(uint32_t key, uint32_t limit, uint32_t lanes)
{
#pragma unroll 1
    for (uint32_t low = 1; low < limit; low *= 16, key /= 16) {
#pragma unroll
        for (uint32_t bit = 1; bit < 16; bit *= 2) {
            uint32_t set = __ballot_sync(ALL_LANES, key & bit);
            lanes &= key & bit ? set : ~set;
        }
    }
    return lanes;
}

/* Likewise, but those whose key is less. */
XPD_INLINE uint32_t lanes_under(uint32_t key, uint32_t limit, uint32_t lanes)
{
    uint32_t under = 0;
#pragma unroll 1
    for (uint32_t low = 1; low < limit; low *= 16, key /= 16) {
#pragma unroll
        for (uint32_t bit = 1; bit < 16; bit *= 2) {
            uint32_t clear = ~__ballot_sync(ALL_LANES, key & bit);
            under = key & bit ? under | clear : under & clear;
        }
    }
    return under & lanes;
}

/* Returns `total` plus the values of lower lanes, then adds all lanes' values to `total`. */
XPD_INLINE uint32_t scan(uint32_t value, uint32_t &total)
{
    uint32_t sum = value;
    for (uint32_t step = 1; step < 32; step *= 2) {
        uint32_t lower = __shfl_up_sync(ALL_LANES, sum, step);
        sum += lane_id() >= step ? lower : 0;
    }
    uint32_t before = total + sum - value;
    total += __shfl_sync(ALL_LANES, sum, 31);
    return before;
}

/* One load of a whole 8- or 16-byte record, past L1, where another rank's old one might be. */
template <class Record>
XPD_INLINE Record load_record(const Record *from)
{
    Record record;
    if constexpr (sizeof record == 16) {
        uint4 bits = __ldcg((const uint4 *)from);
        memcpy(&record, &bits, sizeof record);
    } else {
        uint2 bits = __ldcg((const uint2 *)from);
        memcpy(&record, &bits, sizeof record);
    }
    return record;
}

/* One store of a whole 16-byte record, which the host then sees all at once. */
template <class Record>
XPD_INLINE void store_record(Record *to, const Record &record)
{
    uint4 bits;
    static_assert(sizeof record == sizeof bits, "one vector");
    memcpy(&bits, &record, sizeof bits);
    __stcg((uint4 *)to, bits);
}

XPD_INLINE uint64_t clock_ns()
{
    return STAMPS ? global_timer() : 0;
}
