/* A warp quantises one piece of a row to FP8. Before sm_89, cuda_fp8.h converts in software. */
#pragma once

#include "kernels/cuda/rows.cuh"
#include "kernels/scale.h"

#include <cuda_fp8.h>

/* Here a strip is 8 channels for each lane, so each half of the warp has one block. */
constexpr uint32_t STRIP_CHANNELS = 2 * XPD_BLOCK;
constexpr int QUANTISE_STRIPS = 4;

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

/* All lanes call this; those past the row's end bring zeros. */
XPD_INLINE void quantise_strip(const float (&values)[8], uint32_t channel, uint32_t hidden,
                               uint32_t format, char *row, uint32_t *scales)
{
    float largest = 0;
#pragma unroll
    for (int i = 0; i < 8; i++)
        largest = fmaxf(largest, fabsf(values[i]));
#pragma unroll
    for (int step = 8; step; step /= 2)
        largest = fmaxf(largest, __shfl_xor_sync(ALL_LANES, largest, step));
    if (channel >= hidden)
        return;
    uint32_t scale;
    float multiplier = xpd_block_scale(largest, format, &scale);
    /* May pass the row's end, into the window's padding. */
    *(uint2 *)(row + channel) = {to_fp8(values, multiplier), to_fp8(values + 4, multiplier)};
    if (channel % XPD_BLOCK == 0)
        xpd_store_scale(scales, format, channel / XPD_BLOCK, hidden, scale);
}

template <class Type>
XPD_INLINE void quantise(const char *from, const Piece &piece, uint32_t hidden, uint32_t format,
                         char *row, uint32_t *scales)
{
    uint32_t first = piece.first * STRIP_CHANNELS + lane_id() * 8;
    float values[8];
    if (hidden % 8 || (uint64_t)from % sizeof(uint4)) {
#pragma unroll 1
        for (uint32_t s = 0; s < piece.count; s++) {
            uint32_t channel = first + s * STRIP_CHANNELS;
#pragma unroll
            for (int i = 0; i < 8; i++)
                values[i] = channel + i < hidden ? load_element<Type>(from, channel + i) : 0;
            quantise_strip(values, channel, hidden, format, row, scales);
        }
        return;
    }
    constexpr int VECTORS = 8 / PER_VECTOR<Type>;
    uint4 vectors[QUANTISE_STRIPS][VECTORS] = {};
#pragma unroll
    for (int s = 0; s < QUANTISE_STRIPS; s++) {
        uint32_t channel = first + s * STRIP_CHANNELS;
        const char *at = from + channel * sizeof(typename Type::Element);
#pragma unroll
        for (int v = 0; v < VECTORS; v++)
            if (s < piece.count && channel < hidden)
                vectors[s][v] = load_vector<From::CALLER>(at + v * sizeof(uint4));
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
