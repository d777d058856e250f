/* The row types, as 16-byte vectors and one element at a time. */
#pragma once

#include "kernels/cuda/warp.cuh"

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <string.h>
#include <type_traits>

template <class Pair>
XPD_INLINE uint32_t as_word(const Pair &pair)
{
    uint32_t word;
    memcpy(&word, &pair, sizeof word);
    return word;
}

template <class Pair>
XPD_INLINE uint32_t larger_halves(uint32_t largest, uint32_t word)
{
    Pair a, b;
    memcpy((void *)&a, &largest, sizeof a);
    memcpy((void *)&b, &word, sizeof b);
    return as_word(__hmax2(a, __habs2(b)));
}

/* Each type has PER_WORD elements in 32 bits. larger() takes their magnitudes, and drops a NaN. */
struct Bf16 {
    using Element = uint16_t;
    static constexpr int PER_WORD = 2;

    static __device__ void widen(uint32_t word, float *to)
    {
        to[0] = __uint_as_float(word << 16);
        to[1] = __uint_as_float(word & 0xffff0000U);
    }
    static __device__ uint32_t narrow(const float *from)
    {
        return as_word(__floats2bfloat162_rn(from[0], from[1]));
    }
    static __device__ uint32_t larger(uint32_t largest, uint32_t word)
    {
        return larger_halves<__nv_bfloat162>(largest, word);
    }
};

struct Fp16 {
    using Element = uint16_t;
    static constexpr int PER_WORD = 2;

    static __device__ void widen(uint32_t word, float *to)
    {
        to[0] = __half2float(__ushort_as_half((uint16_t)word));
        to[1] = __half2float(__ushort_as_half((uint16_t)(word >> 16)));
    }
    static __device__ uint32_t narrow(const float *from)
    {
        return as_word(__floats2half2_rn(from[0], from[1]));
    }
    static __device__ uint32_t larger(uint32_t largest, uint32_t word)
    {
        return larger_halves<__half2>(largest, word);
    }
};

struct Fp32 {
    using Element = uint32_t;
    static constexpr int PER_WORD = 1;

    static __device__ void widen(uint32_t word, float *to)
    {
        to[0] = __uint_as_float(word);
    }
    static __device__ uint32_t narrow(const float *from)
    {
        return __float_as_uint(from[0]);
    }
    static __device__ uint32_t larger(uint32_t largest, uint32_t word)
    {
        return __float_as_uint(fmaxf(__uint_as_float(largest), fabsf(__uint_as_float(word))));
    }
};

template <class Type>
constexpr int PER_VECTOR = 4 * Type::PER_WORD;

template <class Type>
XPD_INLINE void widen(const uint4 &vector, float *to)
{
    constexpr int n = Type::PER_WORD;
    Type::widen(vector.x, to);
    Type::widen(vector.y, to + n);
    Type::widen(vector.z, to + 2 * n);
    Type::widen(vector.w, to + 3 * n);
}

template <class Type>
XPD_INLINE uint4 narrow(const float *from)
{
    constexpr int n = Type::PER_WORD;
    return {Type::narrow(from), Type::narrow(from + n), Type::narrow(from + 2 * n),
            Type::narrow(from + 3 * n)};
}

template <class Type>
XPD_INLINE float load_element(const void *row, uint32_t index)
{
    float values[2];
    Type::widen(__ldcg((const typename Type::Element *)row + index), values);
    return values[0];
}

template <class Type>
XPD_INLINE void store_element(void *row, uint32_t index, float value)
{
    const float values[2] = {value, 0};
    ((typename Type::Element *)row)[index] = (typename Type::Element)Type::narrow(values);
}

/* For code that is too long to have a copy for each type. */
struct AnyType;
/* The same, with rows moved out of line. Beside the code for lines, their loads would spill. */
struct AnyTypeApart;

/* Calls work(type), with `Type` or else the one that `dtype` names. */
template <class Type, class Work>
XPD_INLINE void with_type(uint32_t dtype, Work work)
{
    if constexpr (!std::is_same_v<Type, AnyType> && !std::is_same_v<Type, AnyTypeApart>)
        work(Type());
    else if (dtype == XPD_BF16)
        work(Bf16());
    else if (dtype == XPD_FP16)
        work(Fp16());
    else
        work(Fp32());
}
