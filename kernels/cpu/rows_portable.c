/* Plain C. Loops over whole blocks have fixed lengths and no branches, so they vectorise. */
#include "kernels/cpu/rows_levels.h"

#include <math.h>

XPD_SPECIALISED uint32_t pick(bool condition, uint32_t yes, uint32_t no)
{
    uint32_t mask = -(uint32_t)condition;
    return (yes & mask) | (no & ~mask);
}

XPD_SPECIALISED uint32_t half_to_bits(uint32_t half)
{
    uint32_t magnitude = half & 0x7fff;
    uint32_t subnormal = xpd_float_bits((float)(int32_t)magnitude * 0x1p-24F);
    uint32_t normal = (magnitude << 13) + pick(magnitude >= 0x7c00, 224U << 23, 112U << 23);
    return (half & 0x8000) << 16 | pick(magnitude < 0x400, subnormal, normal);
}

XPD_SPECIALISED uint32_t magnitude_to_half(uint32_t magnitude)
{
    /* The last place of 0.5 is a subnormal half's, so the addition rounds. */
    uint32_t subnormal = xpd_float_bits(xpd_bits_float(magnitude) + 0.5F) - xpd_float_bits(0.5F);
    uint32_t normal = (magnitude - (112U << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    return pick(magnitude < 113U << 23, subnormal, pick(normal > 0x7c00, 0x7c00, normal));
}

XPD_SPECIALISED float load(const void *row, uint32_t dtype, size_t index)
{
    if (dtype == XPD_FP32)
        return ((const float *)row)[index];
    uint32_t bits = ((const uint16_t *)row)[index];
    return xpd_bits_float(dtype == XPD_BF16 ? bits << 16 : half_to_bits(bits));
}

XPD_SPECIALISED void store(void *row, uint32_t dtype, size_t index, float value)
{
    uint32_t bits = xpd_float_bits(value), magnitude = bits & XPD_FLOAT_MAGNITUDE;
    bool nan = magnitude > XPD_FLOAT_EXPONENT;
    if (dtype == XPD_FP32) {
        ((float *)row)[index] = xpd_bits_float(pick(nan, XPD_FLOAT_MAGNITUDE, bits));
        return;
    }
    uint32_t rounded = dtype == XPD_BF16 ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16
                                         : (bits >> 16 & 0x8000) | magnitude_to_half(magnitude);
    ((uint16_t *)row)[index] = (uint16_t)pick(nan, 0x7fff, rounded);
}

XPD_SPECIALISED uint8_t to_fp8(float value)
{
    uint32_t bits = xpd_float_bits(value), magnitude = bits & XPD_FLOAT_MAGNITUDE;
    uint32_t most = xpd_float_bits(448.0F), least = xpd_float_bits(XPD_FP8_LEAST_NORMAL);
    uint32_t v = pick(magnitude < most, magnitude, most);
    uint32_t power = pick(v > least, v & XPD_FLOAT_EXPONENT, least);
    uint32_t sum = xpd_float_bits(xpd_bits_float(power) * XPD_FP8_SHIFTER + xpd_bits_float(v));
    uint32_t code = (bits >> 24 & 0x80) | ((sum & 31) + (sum >> 20) - XPD_FP8_BIAS);
    return (uint8_t)pick(magnitude > XPD_FLOAT_EXPONENT, 0x7f, code);
}

XPD_SPECIALISED uint32_t quantise_values(uint32_t dtype, const void *block, uint32_t count,
                                         uint32_t format, uint8_t *restrict to)
{
    float values[XPD_BLOCK];
    int32_t largest = 0; /* Magnitudes are ordered as their bits are. */
    for (uint32_t i = 0; i < count; i++) {
        values[i] = load(block, dtype, i);
        uint32_t magnitude = xpd_float_bits(values[i]) & XPD_FLOAT_MAGNITUDE;
        int32_t number = (int32_t)pick(magnitude > XPD_FLOAT_EXPONENT, 0, magnitude);
        largest = number > largest ? number : largest;
    }
    uint32_t scale;
    float multiplier = xpd_block_scale(xpd_bits_float((uint32_t)largest), format, &scale);
    for (uint32_t i = 0; i < count; i++)
        to[i] = to_fp8(values[i] * multiplier);
    return scale;
}

uint32_t xpd_quantise_block(const void *block, uint32_t dtype, uint32_t count, uint32_t format,
                            uint8_t *to)
{
    if (count < XPD_BLOCK)
        return quantise_values(dtype, block, count, format, to);
    return XPD_WITH_DTYPE(quantise_values, dtype, block, XPD_BLOCK, format, to);
}

static void quantise(const void *row, uint32_t dtype, uint32_t hidden, uint32_t format, uint8_t *to,
                     uint32_t *scales)
{
    for (uint32_t at = 0; at < hidden; at += XPD_BLOCK) {
        const char *block = (const char *)row + (size_t)at * xpd_dtype_bytes(dtype);
        uint32_t count = hidden - at < XPD_BLOCK ? hidden - at : XPD_BLOCK;
        uint32_t scale = xpd_quantise_block(block, dtype, count, format, to + at);
        xpd_store_scale(scales, format, at / XPD_BLOCK, hidden, scale);
    }
}

XPD_SPECIALISED void sum_block(const void *const *rows, const float *weights, uint32_t count,
                               uint32_t dtype, size_t at, size_t length, void *to)
{
    float sums[XPD_BLOCK] = {0};
    for (uint32_t r = 0; r < count; r++)
        for (size_t i = 0; i < length; i++)
            sums[i] = fmaf(weights[r], load(rows[r], dtype, at + i), sums[i]);
    for (size_t i = 0; i < length; i++)
        store(to, dtype, at + i, sums[i]);
}

XPD_SPECIALISED void sum_row(uint32_t dtype, const void *const *rows, const float *weights,
                             uint32_t count, uint32_t hidden, void *to)
{
    size_t at = 0;
    for (; at + XPD_BLOCK <= hidden; at += XPD_BLOCK)
        sum_block(rows, weights, count, dtype, at, XPD_BLOCK, to);
    if (at < hidden)
        sum_block(rows, weights, count, dtype, at, hidden - at, to);
}

static void sum(const void *const *rows, const float *weights, uint32_t count, uint32_t dtype,
                uint32_t hidden, void *to, bool streams)
{
    (void)streams;
    XPD_WITH_DTYPE(sum_row, dtype, rows, weights, count, hidden, to);
}

const xpd_cpu_rows_t xpd_rows_portable = {"portable", quantise, sum};
