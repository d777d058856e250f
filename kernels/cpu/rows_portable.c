/* Plain C. Loops over whole blocks have fixed lengths and no branches, so they vectorise. */
#include "kernels/cpu/rows_formats.h"

#include <math.h>

XPD_SPECIALISED uint32_t magnitude_to_half(uint32_t magnitude)
{
    /* The last place of 0.5 is a subnormal half's, so the addition rounds. */
    uint32_t subnormal = xpd_float_bits(xpd_bits_float(magnitude) + 0.5F) - xpd_float_bits(0.5F);
    uint32_t normal = (magnitude - (112U << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    return xpd_pick(magnitude < 113U << 23, subnormal, xpd_pick(normal > 0x7c00, 0x7c00, normal));
}

XPD_SPECIALISED void store(void *row, uint32_t dtype, size_t index, float value)
{
    uint32_t bits = xpd_float_bits(value), magnitude = bits & XPD_FLOAT_MAGNITUDE;
    bool nan = magnitude > XPD_FLOAT_EXPONENT;
    if (dtype == XPD_FP32) {
        ((float *)row)[index] = xpd_bits_float(xpd_pick(nan, XPD_FLOAT_MAGNITUDE, bits));
        return;
    }
    uint32_t rounded = dtype == XPD_BF16 ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16
                                         : (bits >> 16 & 0x8000) | magnitude_to_half(magnitude);
    ((uint16_t *)row)[index] = (uint16_t)xpd_pick(nan, 0x7fff, rounded);
}

static void quantise(const void *row, uint32_t dtype, uint32_t hidden, uint32_t format,
                     float global_scale, uint8_t *to, uint32_t *scales)
{
    quantise_any(row, dtype, hidden, format, global_scale, to, scales);
}

XPD_SPECIALISED void sum_block(const void *const *rows, const float *weights, uint32_t count,
                               uint32_t dtype, size_t at, size_t length, void *to)
{
    float sums[XPD_BLOCK] = {0};
    for (uint32_t r = 0; r < count; r++)
        for (size_t i = 0; i < length; i++)
            sums[i] = fmaf(weights[r], xpd_load_element(rows[r], dtype, at + i), sums[i]);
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
