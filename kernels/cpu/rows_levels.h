/* What the SIMD levels share. Only rows*.c include this. */
#ifndef XPD_KERNELS_CPU_ROWS_LEVELS_H
#define XPD_KERNELS_CPU_ROWS_LEVELS_H

#include "kernels/cpu/rows.h"
#include "kernels/scale.h"

extern const xpd_cpu_rows_t xpd_rows_portable;
#ifdef __x86_64__
extern const xpd_cpu_rows_t xpd_rows_avx2, xpd_rows_avx512;
#endif

/* Forced, so that each caller's constant dtype leaves no switch in a loop. */
#define XPD_SPECIALISED static inline __attribute__((always_inline))
/* Calls such a function, with the dtype as its first argument. */
#define XPD_WITH_DTYPE(function, dtype, ...)                                                       \
    ((dtype) == XPD_BF16   ? function(XPD_BF16, __VA_ARGS__)                                       \
     : (dtype) == XPD_FP16 ? function(XPD_FP16, __VA_ARGS__)                                       \
                           : function(XPD_FP32, __VA_ARGS__))

XPD_SPECIALISED uint32_t xpd_half_to_bits(uint32_t half)
{
    uint32_t magnitude = half & 0x7fff;
    uint32_t subnormal = xpd_float_bits((float)(int32_t)magnitude * 0x1p-24F);
    uint32_t normal = (magnitude << 13) + xpd_pick(magnitude >= 0x7c00, 224U << 23, 112U << 23);
    return (half & 0x8000) << 16 | xpd_pick(magnitude < 0x400, subnormal, normal);
}

XPD_SPECIALISED float xpd_load_element(const void *row, uint32_t dtype, size_t index)
{
    if (dtype == XPD_FP32)
        return ((const float *)row)[index];
    uint32_t bits = ((const uint16_t *)row)[index];
    return xpd_bits_float(dtype == XPD_BF16 ? bits << 16 : xpd_half_to_bits(bits));
}

XPD_SPECIALISED uint32_t xpd_magnitude_to_half(uint32_t magnitude)
{
    /* The last place of 0.5 is a subnormal half's, so the addition rounds. */
    uint32_t subnormal = xpd_float_bits(xpd_bits_float(magnitude) + 0.5F) - xpd_float_bits(0.5F);
    uint32_t normal = (magnitude - (112U << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    return xpd_pick(magnitude < 113U << 23, subnormal, xpd_pick(normal > 0x7c00, 0x7c00, normal));
}

XPD_SPECIALISED void xpd_store_element(void *row, uint32_t dtype, size_t index, float value)
{
    uint32_t bits = xpd_float_bits(value), magnitude = bits & XPD_FLOAT_MAGNITUDE;
    bool nan = magnitude > XPD_FLOAT_EXPONENT;
    if (dtype == XPD_FP32) {
        ((float *)row)[index] = xpd_bits_float(xpd_pick(nan, XPD_FLOAT_MAGNITUDE, bits));
        return;
    }
    uint32_t rounded = dtype == XPD_BF16 ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16
                                         : (bits >> 16 & 0x8000) | xpd_magnitude_to_half(magnitude);
    ((uint16_t *)row)[index] = (uint16_t)xpd_pick(nan, 0x7fff, rounded);
}

#endif
