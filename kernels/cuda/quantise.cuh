/* A warp quantises one piece of a row to FP8. Before sm_89, cuda_fp8.h converts in software. */
#pragma once

#include "kernels/cuda/rows.cuh"
#include "kernels/scale.h"

#include <cuda_fp8.h>

/* Here a strip is a block for each quarter of the warp. A lane has 8 channels in each half. */
constexpr uint32_t STRIP_CHANNELS = 4 * XPD_BLOCK, HALF_BLOCK = XPD_BLOCK / 2;
constexpr int QUANTISE_STRIPS = 2;

XPD_INLINE uint32_t to_fp8(const float *values, float multiplier)
{
    uint32_t word = 0;
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
        float2 pair = {__fmul_rn(values[i], multiplier), __fmul_rn(values[i + 1], multiplier)};
        word |= (uint32_t)__nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, __NV_E4M3) << 8 * i;
    }
    return word;
}

/* All lanes call this; those past the row's end bring zeros. Eight lanes share a block. */
XPD_INLINE float largest_in_block(const float (&values)[16])
{
    float each[4] = {}; /* Four short chains. */
#pragma unroll
    for (int i = 0; i < 16; i++)
        each[i % 4] = fmaxf(each[i % 4], fabsf(values[i]));
    float largest = fmaxf(fmaxf(each[0], each[1]), fmaxf(each[2], each[3]));
#pragma unroll
    for (int step = 4; step; step /= 2)
        largest = fmaxf(largest, __shfl_xor_sync(ALL_LANES, largest, step));
    return largest;
}

XPD_INLINE void quantise_strip(const float (&values)[16], uint32_t channel, uint32_t hidden,
                               uint32_t format, char *row, uint32_t *scales)
{
    float largest = largest_in_block(values);
    if (channel >= hidden)
        return;
    uint32_t scale;
    float multiplier = xpd_block_scale(largest, format, &scale);
    __builtin_assume(__isGlobal(row));
#pragma unroll
    for (int half = 0; half < 2; half++) /* May pass the row's end, into the window's padding. */
        if (channel + half * HALF_BLOCK < hidden)
            *(uint2 *)(row + channel + half * HALF_BLOCK) = {
                to_fp8(values + 8 * half, multiplier), to_fp8(values + 8 * half + 4, multiplier)};
    if (channel % XPD_BLOCK == 0)
        xpd_store_scale(scales, format, channel / XPD_BLOCK, hidden, scale);
}

template <class Type>
XPD_COLD void quantise_elements(const char *from, uint32_t first, uint32_t strips, uint32_t hidden,
                                uint32_t format, char *row, uint32_t *scales)
{
    float values[16];
#pragma unroll 1
    for (uint32_t s = 0; s < strips; s++) {
        uint32_t channel = first + s * STRIP_CHANNELS;
#pragma unroll
        for (int i = 0; i < 16; i++) {
            uint32_t at = channel + i / 8 * HALF_BLOCK + i % 8;
            values[i] = at < hidden ? load_element<Type>(from, at) : 0;
        }
        quantise_strip(values, channel, hidden, format, row, scales);
    }
}

template <class Type>
XPD_INLINE void quantise(const char *from, const Piece &piece, uint32_t hidden, uint32_t format,
                         char *row, uint32_t *scales)
{
    uint32_t first = piece.first * STRIP_CHANNELS + lane_id() / 8 * XPD_BLOCK + lane_id() % 8 * 8;
    float values[16];
    if (hidden % 8 || (uint64_t)from % sizeof(uint4))
        return quantise_elements<Type>(from, first, piece.count, hidden, format, row, scales);
    constexpr int VECTORS = 16 / PER_VECTOR<Type>;
    uint4 vectors[QUANTISE_STRIPS][VECTORS] = {};
    from += first * sizeof(typename Type::Element);
#pragma unroll
    for (int s = 0; s < QUANTISE_STRIPS; s++) {
#pragma unroll
        for (int v = 0; v < VECTORS; v++) {
            int i = v * PER_VECTOR<Type>, at = s * STRIP_CHANNELS + i / 8 * HALF_BLOCK + i % 8;
            if (s < piece.count && first + at < hidden)
                vectors[s][v] =
                    load_vector<From::CALLER>(from + at * sizeof(typename Type::Element));
        }
    }
#pragma unroll
    for (int s = 0; s < QUANTISE_STRIPS; s++) {
        if (s >= piece.count)
            break;
#pragma unroll
        for (int v = 0; v < VECTORS; v++)
            widen<Type>(vectors[s][v], values + v * PER_VECTOR<Type>);
        quantise_strip(values, first + s * STRIP_CHANNELS, hidden, format, row, scales);
    }
}
