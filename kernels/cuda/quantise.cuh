/* A warp quantises one piece of a row. Before sm_89, cuda_fp8.h converts in software. */
#pragma once

#include "kernels/cuda/rows.cuh"
#include "kernels/scale.h"

#include <cuda_fp8.h>

/* Here a strip is 16 channels for each lane, all in one block. */
constexpr uint32_t LANE_CHANNELS = 16, STRIP_CHANNELS = 32 * LANE_CHANNELS;
constexpr int QUANTISE_STRIPS = 2;

/* How a row is quantised. Code that knows some of the traits to be absent is shorter. */
struct Coding {
    uint32_t traits;
    float global, largest; /* The latter in the row. Each only if the traits need it. */
};

XPD_INLINE uint32_t to_fp8(const float *values, float factor, uint32_t traits)
{
    uint32_t word = 0;
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
        float2 pair = {xpd_apply_scale(values[i], factor, traits),
                       xpd_apply_scale(values[i + 1], factor, traits)};
        word |= (uint32_t)__nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, __NV_E4M3) << 8 * i;
    }
    return word;
}

XPD_INLINE uint32_t to_fp4(const float *values, float factor)
{
    uint32_t word = 0;
#pragma unroll
    for (int i = 0; i < 8; i++)
        word |= xpd_to_fp4(__fmul_rn(values[i], factor)) << 4 * i;
    return word;
}

/* All lanes call this. So many neighbours share a block, of at most XPD_BLOCK channels. */
template <int N>
XPD_INLINE float largest_in_block(const float (&values)[N], uint32_t lanes, uint32_t traits)
{
    float each[4] = {}; /* Four short chains. */
#pragma unroll
    for (int i = 0; i < N; i++) /* Both functions drop a NaN. */
        each[i % 4] = fmaxf(each[i % 4], traits & XPD_IS_FP4 ? fminf(fabsf(values[i]), INFINITY)
                                                             : fabsf(values[i]));
    float largest = fmaxf(fmaxf(each[0], each[1]), fmaxf(each[2], each[3]));
#pragma unroll
    for (int step = XPD_BLOCK / N / 2; step; step /= 2)
        if (step < lanes)
            largest = fmaxf(largest, __shfl_xor_sync(ALL_LANES, largest, step));
    return largest;
}

/* Of magnitudes. */
XPD_INLINE float largest_in_warp(float value)
{
    return __uint_as_float(__reduce_max_sync(ALL_LANES, __float_as_uint(value)));
}

template <class Type>
XPD_COLD float largest_in_row(const char *row, uint32_t hidden)
{
    uint32_t vectors = (uint64_t)row % sizeof(uint4) ? 0 : hidden / PER_VECTOR<Type>;
    uint4 most = {};
#pragma unroll 1
    for (uint32_t first = lane_id(); first < vectors; first += 32 * LOADS) {
        uint4 loaded[LOADS];
#pragma unroll
        for (int v = 0; v < LOADS; v++)
            loaded[v] = load_vector<From::WINDOW>(row + xpd_min(first + 32 * v, vectors - 1) *
                                                            sizeof(uint4));
#pragma unroll
        for (const uint4 &each : loaded)
            most = {Type::larger(most.x, each.x), Type::larger(most.y, each.y),
                    Type::larger(most.z, each.z), Type::larger(most.w, each.w)};
    }
    float values[PER_VECTOR<Type>];
    widen<Type>(most, values);
    float largest = largest_in_block(values, 1, 0);
#pragma unroll 1
    for (uint32_t i = vectors * PER_VECTOR<Type> + lane_id(); i < hidden; i += 32)
        largest = fmaxf(largest, fabsf(load_element<Type>(row, i)));
    return largest_in_warp(largest);
}

/* In place of a row's largest magnitude, if the warp must read the whole row for it. */
constexpr float UNKNOWN = -1;

/* One warp, after a barrier. Takes the largest of what so many warps have found. */
XPD_INLINE float largest_of_warps(const Turn &turn, uint32_t first, uint32_t count)
{
    return largest_in_warp(lane_id() < count ? turn.largest[first + lane_id()] : 0);
}

/* One warp. `row` is a token's input. */
template <class Type>
XPD_INLINE Coding any_coding(const xpd_job_t &job, const char *row, float global, float largest)
{
    bool reads = (job.traits & XPD_IS_PER_TOKEN) && largest == UNKNOWN;
    return {job.traits, global, reads ? largest_in_row<Type>(row, job.hidden) : largest};
}

struct Quantised {
    uint4 vector;  /* FP4 takes only the first half. */
    uint32_t word; /* Of scales: the one that the lane's block has a part in. */
};

/* All lanes call this. Those past the row's end are not `present`, and bring zeros. */
XPD_INLINE Quantised quantise_lane(const float (&values)[LANE_CHANNELS], bool present,
                                   const Coding &coding)
{
    uint32_t traits = coding.traits, lanes = (1U << xpd_block_log2(traits)) / LANE_CHANNELS;
    float largest =
        traits & XPD_IS_PER_TOKEN ? coding.largest : largest_in_block(values, lanes, traits);
    auto [word, factor] = xpd_block_scale(largest, traits, coding.global);
    uint4 vector = {};
    if (traits & XPD_IS_FP4) {
        vector.x = to_fp4(values, factor) & xpd_kept_under(word, traits);
        vector.y = to_fp4(values + 8, factor) & xpd_kept_under(word, traits);
    } else {
        vector = {to_fp8(values, factor, traits), to_fp8(values + 4, factor, traits),
                  to_fp8(values + 8, factor, traits), to_fp8(values + 12, factor, traits)};
    }
    if (traits & XPD_IS_BYTE_SCALED) {
        word = present ? word << (lane_id() * LANE_CHANNELS >> xpd_block_log2(traits)) % 4 * 8 : 0;
        word |= __shfl_xor_sync(ALL_LANES, word, lanes);
        word |= __shfl_xor_sync(ALL_LANES, word, 2 * lanes);
    }
    return {vector, word};
}

/* The scale word that begins at a channel, or XPD_NONE. */
XPD_INLINE uint32_t word_at(uint32_t channel, uint32_t traits)
{
    return channel & lanes_below(xpd_word_log2(traits)) ? XPD_NONE
                                                        : channel >> xpd_word_log2(traits);
}

/*
 * A few strips of a row. A lane has two runs of 8 channels. In the usual formats they lie half a
 * block apart, so that each load takes whole lines. Only cold code takes ANY format and alignment.
 */
template <class Type, bool ANY>
XPD_INLINE void quantise_strips(const char *from, uint32_t strip, uint32_t count, uint32_t hidden,
                                const Coding &coding, char *row, uint32_t scales_offset)
{
    constexpr uint32_t APART = ANY ? 8 : XPD_BLOCK / 2, ELEMENT = sizeof(typename Type::Element);
    constexpr int VECTORS = LANE_CHANNELS / PER_VECTOR<Type>;
    uint32_t first = strip * STRIP_CHANNELS + (ANY ? lane_id() * LANE_CHANNELS
                                                   : lane_id() / 8 * XPD_BLOCK + lane_id() % 8 * 8);
    uint4 vectors[QUANTISE_STRIPS][VECTORS] = {};
    from += first * ELEMENT;
#pragma unroll
    for (int s = 0; s < QUANTISE_STRIPS; s++) {
#pragma unroll
        for (int v = 0; v < VECTORS; v++) {
            int i = v * PER_VECTOR<Type>, at = s * STRIP_CHANNELS + i / 8 * APART + i % 8;
            if (s < count && first + at < hidden)
                vectors[s][v] = load_any<ANY>(from + at * ELEMENT, (hidden - first - at) * ELEMENT);
        }
    }
    __builtin_assume(__isGlobal(row));
    auto *scales = (uint32_t *)(row + scales_offset);
#pragma unroll
    for (int s = 0; s < QUANTISE_STRIPS; s++) {
        if (s >= count)
            break;
        float values[LANE_CHANNELS];
#pragma unroll
        for (int v = 0; v < VECTORS; v++)
            widen<Type>(vectors[s][v], values + v * PER_VECTOR<Type>);
        uint32_t channel = first + s * STRIP_CHANNELS;
        auto [vector, word] = quantise_lane(values, channel < hidden, coding);
        if (channel >= hidden)
            continue;
        /* These may pass the row's end, into the window's padding. */
        bool fp4 = coding.traits & XPD_IS_FP4;
        *(uint2 *)(row + (channel >> fp4)) = {vector.x, vector.y};
        if (!fp4 && channel + APART < hidden)
            *(uint2 *)(row + channel + APART) = {vector.z, vector.w};
        if (word_at(channel, coding.traits) != XPD_NONE)
            scales[word_at(channel, coding.traits)] = word;
    }
}

template <class Given>
XPD_COLD void quantise_any(const xpd_job_t &job, const char *from, uint32_t first, uint32_t end,
                           char *row, float largest = UNKNOWN)
{
    auto *global = (const float *)job.at[XPD_ARG_SCALES];
    with_type<Given>(job.dtype, [&](auto type) {
        Coding coding = any_coding<decltype(type)>(job, from, global ? __ldcg(global) : 0, largest);
#pragma unroll 1
        for (; first < end; first += QUANTISE_STRIPS)
            quantise_strips<decltype(type), true>(from, first, end - first, job.hidden, coding, row,
                                                  xpd_scales_offset(&job));
    });
}

XPD_INLINE const char *unquantised_row(const xpd_job_t &job, uint64_t token)
{
    return (const char *)job.at[XPD_ARG_ROWS] + token * job.hidden * xpd_dtype_bytes(job.dtype);
}

template <class Given>
XPD_INLINE float largest_in_piece(const xpd_job_t &job, const Piece &piece)
{
    uint32_t first = xpd_min(piece.first * STRIP_CHANNELS, job.hidden);
    float largest;
    with_type<Given>(job.dtype, [&](auto type) {
        largest = largest_in_row<decltype(type)>(
            unquantised_row(job, piece.row) + first * xpd_dtype_bytes(job.dtype),
            xpd_min(piece.count * STRIP_CHANNELS, job.hidden - first));
    });
    return largest;
}

template <class Given>
XPD_INLINE void quantise(const xpd_job_t &job, const Piece &piece, char *row)
{
    const char *from = unquantised_row(job, piece.row);
    if ((job.traits & ~XPD_USUAL_TRAITS) || job.hidden % 8 || (uint64_t)from % sizeof(uint4))
        return quantise_any<Given>(job, from, piece.first, piece.first + piece.count, row);
    with_type<Given>(job.dtype, [&](auto type) {
        quantise_strips<decltype(type), false>(from, piece.first, piece.count, job.hidden,
                                               {job.traits & XPD_USUAL_TRAITS, 0, 0}, row,
                                               xpd_scales_offset(&job));
    });
}
