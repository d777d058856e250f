/* The scale of one FP8 block. CPU and CUDA kernels share this, so they give the same bits. */
#ifndef XPD_KERNELS_SCALE_H
#define XPD_KERNELS_SCALE_H

#include "proto/formats.h"

#include <string.h>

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

/* `largest` ignores NaNs. Gives the scale's bits, and returns what to multiply the values by. */
XPD_INLINE float xpd_block_scale(float largest, uint32_t format, uint32_t *scale)
{
    float a = largest > 1e-4F ? largest : 1e-4F;
    *scale = xpd_float_bits(a * (1.0F / 448.0F));
    if (!xpd_format_is(format, XPD_IS_POWER_OF_2))
        return 448.0F / a;
    uint32_t exponent = (*scale + 0x7fffff) >> 23; /* Biased, rounded up. */
    *scale = exponent << 23;
    return exponent == 255 ? 0.0F : xpd_bits_float((254 - exponent) << 23);
}

XPD_INLINE void xpd_store_scale(uint32_t *words, uint32_t format, uint32_t block, uint32_t hidden,
                                uint32_t scale)
{
    if (!xpd_format_is(format, XPD_IS_EXPONENTS)) {
        words[block] = scale;
        return;
    }
    uint8_t *bytes = (uint8_t *)words;
    bytes[block] = (uint8_t)(scale >> 23);
    if ((block + 1) * XPD_BLOCK >= hidden)
        while (++block % 4)
            bytes[block] = 0;
}

#endif
