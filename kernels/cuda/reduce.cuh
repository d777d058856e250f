/* An all-reduce's arithmetic: a lane takes one vector through every rank's term, in order. */
#pragma once

#include "kernels/collective.h"
#include "kernels/cuda/rows.cuh"

struct Sum {
    float total = 0;

    __device__ void take(float value)
    {
        total = __fadd_rn(total, value);
    }
    __device__ float result() const
    {
        return total;
    }
};

struct Max {
    int32_t key = INT32_MIN;

    __device__ void take(float value)
    {
        key = max(key, xpd_max_key(__float_as_int(value), 0x7f800000));
    }
    __device__ float result() const
    {
        return __int_as_float(xpd_flip_negative(key));
    }
};

/* Terms are parcels, which are whole vectors. Only the output can be ragged or unaligned. */
template <class Type, class Op>
XPD_INLINE void reduce_vector(const char *const *terms, uint32_t ranks, uint32_t at, uint32_t bytes,
                              char *to)
{
    constexpr int N = PER_VECTOR<Type>, AT_ONCE = 4;
    Op ops[N];
    float values[N];
#pragma unroll 1
    for (uint32_t first = 0; first < ranks; first += AT_ONCE) {
        uint4 held[AT_ONCE] = {};
#pragma unroll
        for (int r = 0; r < AT_ONCE; r++)
            if (first + r < ranks)
                held[r] = load_vector<From::WINDOW>(terms[first + r] + at);
#pragma unroll
        for (int r = 0; r < AT_ONCE; r++) {
            if (first + r >= ranks)
                break;
            widen<Type>(held[r], values);
#pragma unroll
            for (int i = 0; i < N; i++)
                ops[i].take(values[i]);
        }
    }
#pragma unroll
    for (int i = 0; i < N; i++)
        values[i] = ops[i].result();
    if ((uint64_t)to % sizeof(uint4) == 0 && at + sizeof(uint4) <= bytes) {
        store_vector(to + at, narrow<Type>(values));
        return;
    }
#pragma unroll
    for (int i = 0; i < N; i++)
        if (at + i * sizeof(typename Type::Element) < bytes)
            store_element<Type>(to + at, i, values[i]);
}

/* All threads of the grid. */
template <class Type>
XPD_INLINE void reduce(const xpd_job_t &job, const char *const *terms, uint32_t count)
{
    uint32_t bytes = (uint32_t)job.out_bytes;
    char *to = (char *)job.at[XPD_ARG_OUT_ROWS];
    deal(xpd_ceil_div(bytes, STRIP_BYTES), blockIdx.x, gridDim.x, [&](uint32_t strip) {
        uint32_t at = strip * STRIP_BYTES + lane_id() * sizeof(uint4);
        if (at >= bytes)
            return;
        if (job.reduce.op == XPD_REDUCE_MAX)
            reduce_vector<Type, Max>(terms, count, at, bytes, to);
        else
            reduce_vector<Type, Sum>(terms, count, at, bytes, to);
    });
}
