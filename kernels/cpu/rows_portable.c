/* Plain C. Loops over whole blocks have fixed lengths and no branches, so they vectorise. */
#include "kernels/cpu/rows_formats.h"

#include <math.h>

static void quantise(const void *row, uint32_t dtype, uint32_t hidden, uint32_t format,
                     float global_scale, uint8_t *to, uint32_t *scales)
{
    quantise_any(row, dtype, hidden, format, global_scale, to, scales);
}

XPD_SPECIALISED void unpack_row(uint32_t dtype, const uint8_t *codes, const uint8_t *exponents,
                                uint32_t hidden, char *to)
{
    size_t at = 0;
    for (; at + XPD_BLOCK <= hidden; at += XPD_BLOCK)
        unpack_block(dtype, codes + at, *exponents++, XPD_BLOCK, to + at * xpd_dtype_bytes(dtype));
    if (at < hidden)
        unpack_block(dtype, codes + at, *exponents, hidden - (uint32_t)at,
                     to + at * xpd_dtype_bytes(dtype));
}

static void unpack(const uint8_t *codes, const uint8_t *exponents, uint32_t dtype, uint32_t hidden,
                   void *to)
{
    XPD_WITH_DTYPE(unpack_row, dtype, codes, exponents, hidden, to);
}

XPD_SPECIALISED void sum_block(const void *const *rows, const float *weights, uint32_t count,
                               uint32_t dtype, size_t at, size_t length, void *to)
{
    float sums[XPD_BLOCK] = {0};
    for (uint32_t r = 0; r < count; r++)
        for (size_t i = 0; i < length; i++)
            sums[i] = fmaf(weights[r], xpd_load_element(rows[r], dtype, at + i), sums[i]);
    for (size_t i = 0; i < length; i++)
        xpd_store_element(to, dtype, at + i, sums[i]);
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

const xpd_cpu_rows_t xpd_rows_portable = {"portable", quantise, unpack, sum};
