#include "tests/c/reference.h"

#include <math.h>
#include <stdbool.h>
#include <string.h>

typedef struct {
    int fraction_bits, bias;
    uint32_t sign;
    uint32_t top; /* The code that large values round to: infinity, or else the largest. */
} format_t;

static const format_t bf16 = {7, 127, 0x8000, 0x7f80}, fp16 = {10, 15, 0x8000, 0x7c00},
                      e4m3 = {3, 7, 0x80, 0x7e}, e2m1 = {1, 1, 0x08, 0x07};

/* Treats infinity's code as the next power of two, which is how rounding sees it. */
static double magnitude_of(const format_t *format, uint32_t code)
{
    uint32_t one = 1U << format->fraction_bits;
    int exponent = (int)(code / one);
    return ldexp(code % one + (exponent ? one : 0),
                 (exponent ? exponent : 1) - format->bias - format->fraction_bits);
}

static float decode(const format_t *format, uint32_t bits)
{
    uint32_t code = bits & (format->sign - 1);
    if (code > format->top)
        return NAN;
    double value = code == format->top && format != &e4m3 ? INFINITY : magnitude_of(format, code);
    return (float)(bits & format->sign ? -value : value);
}

/* Searches for the two codes around the value, and takes the nearer. */
static uint32_t encode(const format_t *format, float value)
{
    if (isnan(value))
        return format->sign - 1;
    double magnitude = fabsf(value);
    uint32_t below = 0, above = format->top;
    while (above - below > 1) {
        uint32_t middle = (below + above) / 2;
        *(magnitude_of(format, middle) <= magnitude ? &below : &above) = middle;
    }
    double half_way = (magnitude_of(format, below) + magnitude_of(format, above)) / 2;
    uint32_t code =
        magnitude < half_way || (magnitude == half_way && below % 2 == 0) ? below : above;
    return code | (signbit(value) ? format->sign : 0);
}

float reference_load(const void *row, uint32_t dtype, size_t index)
{
    if (dtype == XPD_FP32)
        return ((const float *)row)[index];
    return decode(dtype == XPD_BF16 ? &bf16 : &fp16, ((const uint16_t *)row)[index]);
}

void reference_store(void *row, uint32_t dtype, size_t index, float value)
{
    const uint32_t nan = 0x7fffffff;
    if (dtype != XPD_FP32)
        ((uint16_t *)row)[index] = (uint16_t)encode(dtype == XPD_BF16 ? &bf16 : &fp16, value);
    else if (isnan(value))
        memcpy((float *)row + index, &nan, sizeof nan);
    else
        ((float *)row)[index] = value;
}

uint8_t reference_to_fp8(float value)
{
    return (uint8_t)encode(&e4m3, value);
}

float reference_from_fp8(uint8_t code)
{
    return decode(&e4m3, code);
}

typedef struct {
    float scale, factor;
    int byte; /* That stands for the scale, or -1. */
} scale_t;

static scale_t power_above(double value, int exponent)
{
    while (exponent < 128 && ldexp(1, exponent) < value)
        exponent++;
    float scale = ldexpf(1, exponent);
    return (scale_t){scale, 1 / scale, exponent + 127};
}

static scale_t scale_of(float largest, uint32_t format, float global, bool fp4)
{
    if (format == XPD_FORMAT_FP8_PER_TOKEN)
        return (scale_t){fmaxf(largest / 448, 1.0F / (448 * 512)), 0, -1};
    if (format == XPD_FORMAT_NVFP4) {
        uint8_t code = reference_to_fp8(global * (largest * (1.0F / 6)));
        float factor = code ? 1 / (reference_from_fp8(code) * (1 / global)) : 0;
        bool sound = isfinite(largest) && isfinite(factor) && isnormal(global) && global > 0;
        return (scale_t){sound ? 1 : INFINITY, factor, sound ? code : 0x7f};
    }
    if (format >= XPD_FORMAT_MXFP8)
        return power_above((double)largest / (fp4 ? 6 : 448), -127);
    largest = fmaxf(largest, 1e-4F);
    scale_t scale = {largest * (1.0F / 448.0F), 448.0F / largest, -1};
    if (format != XPD_FORMAT_FP8)
        scale = power_above(scale.scale, -126);
    scale.byte = format == XPD_FORMAT_FP8_UE8M0 ? scale.byte : -1;
    return scale;
}

void reference_quantise(const void *row, uint32_t dtype, uint32_t hidden, uint32_t format,
                        float global, uint8_t *to, uint32_t *scales)
{
    bool fp4 = format == XPD_FORMAT_NVFP4 || format == XPD_FORMAT_MXFP4,
         whole = format == XPD_FORMAT_FP8_PER_TOKEN;
    uint32_t length = whole                        ? hidden
                      : format == XPD_FORMAT_NVFP4 ? 16
                      : format >= XPD_FORMAT_MXFP8 ? 32
                                                   : 128;
    for (uint32_t first = 0, block = 0; first < hidden; first += length, block++) {
        uint32_t end = first + length < hidden ? first + length : hidden;
        float largest = 0;
        for (uint32_t i = first; i < end; i++) {
            float value = reference_load(row, dtype, i);
            largest = isnan(value) ? (fp4 ? INFINITY : largest) : fmaxf(largest, fabsf(value));
        }
        scale_t scale = scale_of(largest, format, global, fp4);
        for (uint32_t i = first; i < end; i++) {
            float value = reference_load(row, dtype, i);
            value = whole ? value / scale.scale : value * scale.factor;
            uint32_t code = !fp4                 ? reference_to_fp8(value)
                            : isinf(scale.scale) ? 0
                                                 : encode(&e2m1, value);
            to[i >> fp4] = (uint8_t)(fp4 && i % 2 ? to[i / 2] | code << 4 : code);
        }
        if (scale.byte < 0) {
            memcpy(&scales[block], &scale.scale, sizeof scale.scale);
        } else {
            uint32_t earlier = block % 4 ? scales[block / 4] : 0;
            scales[block / 4] = earlier | (uint32_t)scale.byte << block % 4 * 8;
        }
    }
}

void reference_sum(const void *const *rows, const float *weights, uint32_t count, uint32_t dtype,
                   uint32_t hidden, void *to)
{
    for (uint32_t i = 0; i < hidden; i++) {
        float sum = 0;
        for (uint32_t r = 0; r < count; r++)
            sum = fmaf(weights[r], reference_load(rows[r], dtype, i), sum);
        reference_store(to, dtype, i, sum);
    }
}
