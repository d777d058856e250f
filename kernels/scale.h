/* The arithmetic of quantising. CPU and CUDA kernels share this, so they give the same bits. */
#ifndef XPD_KERNELS_SCALE_H
#define XPD_KERNELS_SCALE_H

#include "proto/formats.h"

#include <string.h>

#define XPD_FLOAT_MAGNITUDE 0x7fffffffU /* Also the NaN that sums give. */
#define XPD_FLOAT_EXPONENT 0x7f800000U  /* Also infinity. */
#define XPD_FP8_NAN 0x7fU
#define XPD_FP8_MOST 448.0F
#define XPD_FP4_MOST 6.0F

XPD_INLINE uint32_t xpd_float_bits(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

XPD_INLINE float xpd_bits_float(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* A choice without a branch, so that the CPU's loops vectorise. */
XPD_INLINE uint32_t xpd_pick(bool condition, uint32_t yes, uint32_t no)
{
    uint32_t mask = -(uint32_t)condition;
    return (yes & mask) | (no & ~mask);
}

typedef struct {
    uint32_t code;
    float value;
} xpd_rounded_t;

/*
 * Rounds the bits of a magnitude v to the nearest even E2M1 or E4M3, and saturates. Let p be the
 * power of two at or below v, but no less than the least normal. A shifter, which is p times a
 * power of two, has the small float's last place as its own. So adding it does the rounding,
 * subnormals included, and the sum's low bits count the steps.
 */
XPD_INLINE xpd_rounded_t xpd_round_small(uint32_t magnitude, bool fp4)
{
    uint32_t least = xpd_float_bits(fp4 ? 1.0F : 0x1p-6F), shift = fp4 ? 22 : 20;
    uint32_t v = xpd_min(magnitude, xpd_float_bits(fp4 ? XPD_FP4_MOST : XPD_FP8_MOST));
    uint32_t power = (v > least ? v : least) & XPD_FLOAT_EXPONENT, shifter = power + (shift << 23);
    float sum = xpd_bits_float(shifter) + xpd_bits_float(v);
    xpd_rounded_t rounded = {xpd_float_bits(sum) - shifter + ((power - least) >> shift),
                             sum - xpd_bits_float(shifter)};
    return rounded;
}

/* FP4 has no NaN, so `value` must not be one. */
XPD_INLINE uint32_t xpd_to_fp4(float value)
{
    uint32_t bits = xpd_float_bits(value);
    return (bits >> 28 & 8) | xpd_round_small(bits & XPD_FLOAT_MAGNITUDE, true).code;
}

typedef struct {
    uint32_t bits; /* As it is stored: a float's, or a byte. */
    float factor;  /* For xpd_apply_scale(). */
} xpd_scale_t;

/* Of 2^(biased - 127). 255 stands for NaN. */
XPD_INLINE xpd_scale_t xpd_power_scale(uint32_t biased, uint32_t traits)
{
    xpd_scale_t scale = {traits & XPD_IS_BYTE_SCALED ? biased : biased << 23,
                         xpd_bits_float(xpd_pick(biased == 255, 0, (254 - biased) << 23))};
    return scale;
}

/* In integers, since the quotient by the largest element may be subnormal. */
XPD_INLINE xpd_scale_t xpd_mx_scale(float largest, uint32_t traits)
{
    uint32_t bits = xpd_float_bits(largest),
             most = xpd_float_bits(traits & XPD_IS_FP4 ? XPD_FP4_MOST : XPD_FP8_MOST);
    int32_t biased = (int32_t)(bits - most + 0x7fffff + (127U << 23)) >> 23;
    return xpd_power_scale(
        xpd_pick(bits >= XPD_FLOAT_EXPONENT, 255, biased > 0 ? (uint32_t)biased : 0), traits);
}

/* The operations and their order are those of vLLM's reference. */
XPD_INLINE xpd_scale_t xpd_two_level_scale(float largest, float global)
{
    xpd_rounded_t scale =
        xpd_round_small(xpd_float_bits(global * (largest * (1.0F / XPD_FP4_MOST))), false);
    uint32_t factor =
        xpd_pick(scale.code, xpd_float_bits(1.0F / (scale.value * (1.0F / global))), 0);
    uint32_t most = xpd_float_bits(largest) > factor ? xpd_float_bits(largest) : factor;
    bool normal = xpd_float_bits(global) - 0x800000 < XPD_FLOAT_EXPONENT - 0x800000;
    bool sound = xpd_pick(normal, most, XPD_FLOAT_EXPONENT) < XPD_FLOAT_EXPONENT;
    xpd_scale_t made = {xpd_pick(sound, scale.code, XPD_FP8_NAN), xpd_bits_float(factor)};
    return made;
}

/* `largest` ignores a NaN, which stays one. For FP4 it counts as infinity, and the scale is NaN. */
XPD_INLINE xpd_scale_t xpd_block_scale(float largest, uint32_t traits, float global)
{
    if (traits & XPD_IS_MX)
        return xpd_mx_scale(largest, traits);
    if (traits & XPD_IS_TWO_LEVEL)
        return xpd_two_level_scale(largest, global);
    xpd_scale_t scale;
    if (traits & XPD_IS_PER_TOKEN) {
        const float least = 1.0F / (XPD_FP8_MOST * 512.0F), quotient = largest / XPD_FP8_MOST;
        scale.factor = quotient > least ? quotient : least;
        scale.bits = xpd_float_bits(scale.factor);
        return scale;
    }
    float a = largest > 1e-4F ? largest : 1e-4F;
    scale.bits = xpd_float_bits(a * (1.0F / XPD_FP8_MOST));
    if (traits & XPD_IS_POWER_OF_2)
        return xpd_power_scale((scale.bits + 0x7fffff) >> 23, traits);
    scale.factor = XPD_FP8_MOST / a;
    return scale;
}

/* Each as the engines' own kernels do it. */
XPD_INLINE float xpd_apply_scale(float value, float factor, uint32_t traits)
{
    return traits & XPD_IS_PER_TOKEN ? value / factor : value * factor;
}

/* A quantised combine's element, to be rounded to the dtype. Rounding up must not overflow that. */
XPD_INLINE float xpd_unscale(float element, uint32_t exponent, uint32_t dtype)
{
    uint32_t most = dtype == XPD_BF16 ? 0x7f7f0000 : dtype == XPD_FP16 ? 0x477fe000 : 0x7f7fffff;
    uint32_t bits = xpd_float_bits(element * xpd_bits_float(exponent << 23)),
             magnitude = bits & XPD_FLOAT_MAGNITUDE;
    return xpd_bits_float(
        xpd_pick(magnitude - most <= XPD_FLOAT_EXPONENT - most, bits - magnitude + most, bits));
}

/* A mask for FP4 elements: under a scale that is NaN, they are 0. */
XPD_INLINE uint32_t xpd_kept_under(uint32_t scale_bits, uint32_t traits)
{
    return -(uint32_t)(scale_bits != (traits & XPD_IS_MX ? 255 : XPD_FP8_NAN));
}

#endif
