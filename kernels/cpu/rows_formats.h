/*
 * Quantises a row to any format, and unpacks one, in plain C.
 * Each level compiles this for its own instructions:
 * loops over a span have fixed lengths and no branches, so they vectorise.
 */
#ifndef XPD_KERNELS_CPU_ROWS_FORMATS_H
#define XPD_KERNELS_CPU_ROWS_FORMATS_H

#include "kernels/cpu/rows_levels.h"

#define SPAN 512 /* Channels at a time. */
#define LEAST_BLOCK 16

/* A row's span from the `first` channel on. A short one is copied to `padded`. */
XPD_SPECIALISED const char *span_at(uint32_t dtype, const char *row, uint32_t first,
                                    uint32_t hidden, float *padded)
{
    const char *from = row + (size_t)first * xpd_dtype_bytes(dtype);
    if (hidden - first >= SPAN)
        return from;
    return memcpy(memset(padded, 0, (size_t)SPAN * xpd_dtype_bytes(dtype)), from,
                  (size_t)(hidden - first) * xpd_dtype_bytes(dtype));
}

XPD_SPECIALISED void widen_span(uint32_t dtype, const void *row, uint32_t first, uint32_t hidden,
                                float *restrict values)
{
    float padded[SPAN];
    const char *from = span_at(dtype, row, first, hidden, padded);
    for (uint32_t i = 0; i < SPAN; i++)
        values[i] = xpd_load_element(from, dtype, i);
}

/* Magnitudes are ordered as their bits are. */
XPD_SPECIALISED int32_t largest_of(const float *values, uint32_t count, uint32_t traits)
{
    int32_t largest = 0;
    for (uint32_t i = 0; i < count; i++) {
        int32_t magnitude = (int32_t)(xpd_float_bits(values[i]) & XPD_FLOAT_MAGNITUDE);
        if (!(traits & XPD_IS_FP4))
            magnitude &= -(magnitude <= (int32_t)XPD_FLOAT_EXPONENT);
        largest = magnitude > largest ? magnitude : largest;
    }
    return largest;
}

XPD_SPECIALISED uint32_t to_fp8(float value)
{
    uint32_t bits = xpd_float_bits(value), magnitude = bits & XPD_FLOAT_MAGNITUDE;
    uint32_t code = (bits >> 24 & 0x80) | xpd_round_small(magnitude, false).code;
    return xpd_pick(magnitude > XPD_FLOAT_EXPONENT, XPD_FP8_NAN, code);
}

/* `in_row` is the row's largest magnitude, if the format needs that. */
XPD_SPECIALISED void quantise_span(uint32_t traits, const float *values, int32_t in_row,
                                   float global, uint8_t *restrict to, uint32_t *restrict scales)
{
    const uint32_t block = xpd_min(1U << xpd_block_log2(traits), SPAN), blocks = SPAN / block;
    int32_t largest[SPAN / LEAST_BLOCK];
    float factors[SPAN / LEAST_BLOCK];
    uint32_t codes[SPAN];
    for (size_t b = 0; b < blocks; b++)
        largest[b] =
            traits & XPD_IS_PER_TOKEN ? in_row : largest_of(values + b * block, block, traits);
    for (size_t b = 0; b < blocks; b++) {
        xpd_scale_t scale = xpd_block_scale(xpd_bits_float((uint32_t)largest[b]), traits, global);
        scales[b] = scale.bits;
        factors[b] = scale.factor;
    }
    for (size_t b = 0; b < blocks; b++) {
        for (size_t i = 0; i < block; i++) {
            float value = xpd_apply_scale(values[b * block + i], factors[b], traits);
            codes[b * block + i] = traits & XPD_IS_FP4
                                       ? xpd_to_fp4(value) & xpd_kept_under(scales[b], traits)
                                       : to_fp8(value);
        }
    }
    for (size_t i = 0; i < xpd_row_bytes(SPAN, 0, traits); i++)
        to[i] = (uint8_t)(traits & XPD_IS_FP4 ? codes[2 * i] | codes[2 * i + 1] << 4 : codes[i]);
}

/* Where a span's codes are written. Those of a short one wait in `tail` for end_span(). */
XPD_SPECIALISED uint8_t *codes_at(uint32_t traits, uint32_t first, uint32_t hidden, uint8_t *to,
                                  uint8_t *tail)
{
    return hidden - first < SPAN ? tail : to + xpd_row_bytes(first, 0, traits);
}

XPD_SPECIALISED void store_scales(uint32_t traits, uint32_t first, uint32_t count,
                                  const uint32_t *restrict bits, uint32_t *restrict scales)
{
    const size_t log2 = xpd_block_log2(traits), block = first >> log2;
    for (size_t b = 0; b < xpd_ceil_div(count, 1U << log2); b++) {
        if (traits & XPD_IS_BYTE_SCALED)
            ((uint8_t *)scales)[block + b] = (uint8_t)bits[b];
        else
            scales[block + b] = bits[b];
    }
}

XPD_SPECIALISED void end_span(uint32_t traits, uint32_t first, uint32_t hidden, const uint8_t *tail,
                              const uint32_t *bits, uint8_t *to, uint32_t *scales)
{
    if (hidden - first >= SPAN) {
        store_scales(traits, first, SPAN, bits, scales);
        return;
    }
    memcpy(to + xpd_row_bytes(first, 0, traits), tail, xpd_row_bytes(hidden - first, 0, traits));
    store_scales(traits, first, hidden - first, bits, scales);
}

XPD_SPECIALISED void quantise_any(const void *row, uint32_t dtype, uint32_t hidden, uint32_t format,
                                  float global, uint8_t *to, uint32_t *scales)
{
    const uint32_t traits = xpd_format_traits(format);
    float values[SPAN];
    uint32_t bits[SPAN / LEAST_BLOCK] = {0};
    int32_t in_row = 0;
    for (uint32_t first = 0; (traits & XPD_IS_PER_TOKEN) && first < hidden; first += SPAN) {
        XPD_WITH_DTYPE(widen_span, dtype, row, first, hidden, values);
        int32_t largest = largest_of(values, SPAN, 0);
        in_row = largest > in_row ? largest : in_row;
    }
    scales[xpd_scale_words(hidden, traits) - 1] = 0;
    for (uint32_t first = 0; first < hidden; first += SPAN) {
        uint8_t tail[SPAN];
        XPD_WITH_DTYPE(widen_span, dtype, row, first, hidden, values);
#define XPD_ROW_QUANTISES(id, name, own)                                                           \
    if (((own)&XPD_IS_QUANTISED) && format == (id))                                                \
        quantise_span(own, values, in_row, global, codes_at(own, first, hidden, to, tail), bits);
        XPD_FORMATS(XPD_ROW_QUANTISES)
        end_span(traits, first, hidden, tail, bits, to, scales);
    }
}

XPD_SPECIALISED void unpack_block(uint32_t dtype, const uint8_t *restrict codes, uint32_t exponent,
                                  uint32_t count, void *restrict to)
{
    for (uint32_t i = 0; i < count; i++) {
        uint32_t code = codes[i] & 0x7f;
        uint32_t bits = xpd_pick(code < 8, xpd_float_bits((float)(int32_t)code * 0x1p-9F),
                                 (code << 20) + (120U << 23));
        bits = xpd_pick(code == XPD_FP8_NAN, XPD_FLOAT_MAGNITUDE, bits) | (codes[i] & 0x80U) << 24;
        xpd_store_element(to, dtype, i, xpd_unscale(xpd_bits_float(bits), exponent, dtype));
    }
}

#endif
