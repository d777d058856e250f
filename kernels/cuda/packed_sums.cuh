/* A quantised combine's sums. A piece is of the caller's row, and so a strip is whole blocks. */
#pragma once

#include "kernels/cuda/quantise.cuh"

/* Only the kernel for steps is given such a job. */
template <class Type>
XPD_INLINE bool packs(const xpd_job_t &job)
{
    return std::is_same_v<Type, AnyType> && xpd_job_packs(&job);
}

/* All lanes. Gives a vector's codes in the first words, and its block's exponent in the last. */
template <class Type>
XPD_INLINE uint4 pack(const uint4 &vector)
{
    constexpr int N = PER_VECTOR<Type>;
    float values[N];
    widen<Type>(vector, values);
    auto [exponent, factor] = xpd_block_scale(
        largest_in_block(values, XPD_BLOCK / N, XPD_COMBINE_TRAITS), XPD_COMBINE_TRAITS, 0);
    return {to_fp8(values, factor, XPD_COMBINE_TRAITS),
            to_fp8(values + N - 4, factor, XPD_COMBINE_TRAITS), 0, exponent};
}

template <class Type>
XPD_INLINE uint4 unpack(const uint4 &packed, uint32_t dtype)
{
    float values[PER_VECTOR<Type>];
#pragma unroll
    for (int i = 0; i < PER_VECTOR<Type>; i += 2) {
        __half2_raw pair =
            __nv_cvt_fp8x2_to_halfraw2((i < 4 ? packed.x : packed.y) >> i % 4 * 8, __NV_E4M3);
        Fp16::widen(pair.x | (uint32_t)pair.y << 16, values + i);
    }
#pragma unroll
    for (float &value : values)
        value = xpd_unscale(value, packed.w, dtype);
    return narrow<Type>(values);
}

/* A ring's rows are aligned, and padded with zeros to a whole vector. */
template <class Type>
XPD_INLINE uint4 load_packed(const xpd_job_t &job, const char *row, uint32_t channel)
{
    uint32_t exponent = (uint8_t)__ldcg(row + xpd_exponents_offset(&job) + channel / XPD_BLOCK);
    if (Type::PER_WORD == 1)
        return {__ldcg((const uint32_t *)(row + channel)), 0, 0, exponent};
    uint2 codes = __ldcg((const uint2 *)(row + channel));
    return {codes.x, codes.y, 0, exponent};
}

template <class Type>
XPD_INLINE void store_packed(const xpd_job_t &job, char *row, uint32_t channel, const uint4 &packed)
{
    if (Type::PER_WORD == 1)
        *(uint32_t *)(row + channel) = packed.x;
    else
        *(uint2 *)(row + channel) = {packed.x, packed.y};
    if (channel % XPD_BLOCK == 0)
        row[xpd_exponents_offset(&job) + channel / XPD_BLOCK] = (char)packed.w;
}

struct PackedSum {
    uint32_t count, plain; /* Of the terms, and of the first ones, which are not packed. */
    bool by_node;          /* Each node's packed terms are summed and rounded first. */
    bool packs;            /* The result goes to a ring. */
};

/* One warp. As sum_rows(). */
template <class Type>
XPD_INLINE void sum_packed_as(const xpd_job_t &job, const Term *terms, PackedSum how,
                              const Range &range, char *to)
{
    constexpr int ROWS = LOADS / 2;
#pragma unroll 1
    for (uint32_t at = range.lane_begin(); at - lane_id() * sizeof(uint4) < range.end;
         at += STRIP_BYTES) {
        uint32_t channel = at / sizeof(typename Type::Element);
        float total[PER_VECTOR<Type>] = {}, on_node[PER_VECTOR<Type>] = {};
#pragma unroll 1
        for (uint32_t first = 0; first < how.count; first += ROWS) {
            uint4 loaded[ROWS] = {};
#pragma unroll
            for (uint32_t i = 0, r = first; i < ROWS; i++, r++)
                if (r < how.count && at < range.end)
                    loaded[i] = r < how.plain ? load_any<true>(terms[r].row + at, range.end - at)
                                              : load_packed<Type>(job, terms[r].row, channel);
#pragma unroll 1
            for (uint32_t r = first; r < xpd_min(first + ROWS, how.count); r++) {
                uint4 vector = r < how.plain ? loaded[0] : unpack<Type>(loaded[0], job.dtype);
#pragma unroll
                for (int i = 1; i < ROWS; i++)
                    loaded[i - 1] = loaded[i];
                if (how.by_node && r >= how.plain) {
                    add<Type>(vector, 1, on_node);
                    if (terms[r].ends < XPD_ENDS_NODE)
                        continue;
                    vector = unpack<Type>(pack<Type>(narrow<Type>(on_node)), job.dtype);
#pragma unroll
                    for (float &sum : on_node)
                        sum = 0;
                }
                add<Type>(vector, terms[r].weight, total);
            }
        }
        uint4 sums = narrow<Type>(total);
        if (how.packs)
            sums = pack<Type>(sums);
        if (at < range.end && how.packs)
            store_packed<Type>(job, to, channel, sums);
        else if (at < range.end)
            store_any<true>(to + at, sums, range.end - at);
    }
}

XPD_COLD void sum_packed(const xpd_job_t &job, const Term *terms, PackedSum how, Range range,
                         char *to)
{
    with_type<AnyType>(
        job.dtype, [&](auto type) { sum_packed_as<decltype(type)>(job, terms, how, range, to); });
}
