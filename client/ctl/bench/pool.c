#include "client/ctl/bench/pool.h"

#include "client/ctl/bench/hash.h"
#include "proto/shape.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define STARTS 2048 /* Distinct rows. */

static float widen_bf16(uint16_t half)
{
    uint32_t bits = (uint32_t)half << 16;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static float widen_fp16(uint16_t half)
{
    int exponent = half >> 10 & 31, mantissa = half & 1023;
    float value = NAN; /* Infinities too: no right answer here is one. */
    if (exponent == 0)
        value = (float)mantissa * 0x1p-24F;
    else if (exponent < 31)
        value = (float)(1024 + mantissa) * 0x1p-25F * (float)(1 << exponent);
    return half >> 15 ? -value : value;
}

void xpd_widen(int32_t dtype, const void *from, size_t count, float *to)
{
    const uint16_t *halves = from;
    if (dtype == XPD_FP32)
        memcpy(to, from, count * sizeof *to);
    else
        for (size_t i = 0; i < count; i++)
            to[i] = dtype == XPD_BF16 ? widen_bf16(halves[i]) : widen_fp16(halves[i]);
}

/* Rounds towards zero. The value must be a normal number of the dtype. */
static void narrow(int32_t dtype, float value, uint8_t *to)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    uint16_t half = (uint16_t)(bits >> 16);
    if (dtype == XPD_FP16)
        half = (uint16_t)((half & 0x8000) | (((bits & 0x7fffffff) >> 13) - ((127 - 15) << 10)));
    if (dtype == XPD_FP32)
        memcpy(to, &bits, sizeof bits);
    else
        memcpy(to, &half, sizeof half);
}

typedef struct {
    int fraction_bits, least_exponent;
    uint8_t sign;
    float most;
} small_t;

static const small_t e4m3 = {3, -6, 0x80, 448}, e2m1 = {1, 0, 0x08, 6};

/* Returns the code, and rounds `value` to it. */
static uint8_t round_to(const small_t *small, float *value)
{
    float magnitude = fminf(fabsf(*value), small->most);
    int exponent = ilogbf(fmaxf(magnitude, ldexpf(1, small->least_exponent)));
    float steps = rintf(ldexpf(magnitude, small->fraction_bits - exponent));
    *value = copysignf(ldexpf(steps, exponent - small->fraction_bits), *value);
    int code = ((exponent - small->least_exponent) << small->fraction_bits) + (int)steps;
    return (uint8_t)((signbit(*value) ? small->sign : 0) | code);
}

/* Writes a block's scale, and returns its values' factor. The pool has nothing near a floor. */
static float make_scale(uint32_t traits, const small_t *small, float largest, uint8_t *to)
{
    float scale = largest * (1 / small->most), factor = small->most / largest;
    if (traits & XPD_IS_TWO_LEVEL) {
        scale *= XPD_POOL_GLOBAL_SCALE;
        *to = round_to(&e4m3, &scale);
        return 1 / (scale * (1 / XPD_POOL_GLOBAL_SCALE));
    }
    if (traits & (XPD_IS_MX | XPD_IS_PER_TOKEN))
        factor = scale = largest / small->most;
    if (traits & (XPD_IS_MX | XPD_IS_POWER_OF_2)) {
        float below = ldexpf(1, ilogbf(scale));
        scale = below == scale ? below : 2 * below;
        factor = 1 / scale;
    }
    if (traits & XPD_IS_BYTE_SCALED)
        *to = (uint8_t)(ilogbf(scale) + 127);
    else
        memcpy(to, &scale, sizeof scale);
    return factor;
}

static size_t scale_bytes_of(uint32_t traits, uint32_t channels)
{
    size_t scales = xpd_ceil_div(channels, 1U << xpd_block_log2(traits));
    return scales * (traits & XPD_IS_BYTE_SCALED ? 1 : sizeof(float));
}

static void quantise(uint32_t traits, const float *from, uint32_t count, uint8_t *to,
                     uint8_t *scales)
{
    const small_t *small = traits & XPD_IS_FP4 ? &e2m1 : &e4m3;
    for (uint32_t first = 0, end; first < count; first = end) {
        end = xpd_min(first + (1U << xpd_block_log2(traits)), count);
        float largest = 0;
        for (uint32_t i = first; i < end; i++)
            largest = fmaxf(largest, fabsf(from[i]));
        float factor = make_scale(traits, small, largest, scales + scale_bytes_of(traits, first));
        for (uint32_t i = first; i < end; i++) {
            float value = traits & XPD_IS_PER_TOKEN ? from[i] / factor : from[i] * factor;
            uint8_t code = round_to(small, &value);
            if (small == &e4m3)
                to[i] = code;
            else
                to[i / 2] = i % 2 ? (uint8_t)(to[i / 2] | code << 4) : code;
        }
    }
}

/* No value is near zero, so a lost row always shows. Blocks differ in size, and so in scale. */
static void fill(xpd_pool_t *pool, size_t blocks)
{
    int32_t dtype = pool->cell.dtype;
    for (size_t b = 0; b < blocks; b++) {
        uint64_t key = xpd_hash(xpd_hash_key(pool->cell.seed, XPD_KEY_POOL), (int64_t)b);
        float size = 0.5F + 3.5F * xpd_hash_fraction(key);
        for (int i = 0; i < XPD_BLOCK; i++) {
            uint64_t hash = xpd_hash(key, i);
            float value = size * (0.125F + xpd_hash_fraction(hash)) * (hash & 1 ? -1.0F : 1.0F);
            narrow(dtype, value, pool->plain + (b * XPD_BLOCK + i) * xpd_dtype_bytes(dtype));
        }
    }
    xpd_widen(dtype, pool->plain, blocks * XPD_BLOCK, pool->floats);
}

xpd_status_t xpd_pool_make(xpd_pool_t *pool, const xpd_cell_t *cell)
{
    size_t blocks = STARTS + xpd_ceil_div(cell->hidden, XPD_BLOCK),
           element = xpd_dtype_bytes(cell->dtype);
    uint32_t traits =
        xpd_format_traits(cell->format == XPD_FORMAT_PREQUANTISED ? XPD_FORMAT_FP8 : cell->format);
    bool quantises = traits & XPD_IS_QUANTISED,
         by_block = quantises && !(traits & XPD_IS_PER_TOKEN);
    *pool = (xpd_pool_t){.cell = *cell,
                         .traits = traits,
                         .plain_bytes = cell->hidden * element,
                         .sent_bytes = xpd_row_bytes(cell->hidden, cell->dtype, traits),
                         .scale_words = xpd_scale_words(cell->hidden, traits),
                         .scale_bytes = quantises ? scale_bytes_of(traits, cell->hidden) : 0,
                         .floats = malloc(blocks * XPD_BLOCK * sizeof(float)),
                         .plain = malloc(blocks * XPD_BLOCK * element),
                         .quantised = by_block ? malloc(blocks * sizeof *pool->quantised) : NULL};
    if (!pool->floats || !pool->plain || (by_block && !pool->quantised))
        return xpd_fail(XPD_ERR_NO_MEMORY, "no memory for the pool of rows");
    fill(pool, blocks);
    for (size_t b = 0; by_block && b < blocks; b++)
        quantise(traits, xpd_pool_floats(pool, b), XPD_BLOCK, pool->quantised[b].values,
                 pool->quantised[b].scales);
    return XPD_OK;
}

void xpd_pool_free(xpd_pool_t *pool)
{
    free(pool->floats);
    free(pool->plain);
    free(pool->quantised);
}

size_t xpd_pool_token(const xpd_pool_t *pool, int set, int rank, int token)
{
    uint64_t key = xpd_hash_key(pool->cell.seed, XPD_KEY_TOKENS);
    return xpd_hash(xpd_hash(xpd_hash(key, set), rank), token) % STARTS;
}

size_t xpd_pool_expert_row(const xpd_pool_t *pool, int rank, size_t row)
{
    uint64_t key = xpd_hash_key(pool->cell.seed, XPD_KEY_EXPERT_ROWS);
    return xpd_hash(xpd_hash(key, rank), (int64_t)row) % STARTS;
}

const float *xpd_pool_floats(const xpd_pool_t *pool, size_t block)
{
    return pool->floats + block * XPD_BLOCK;
}

const void *xpd_pool_plain(const xpd_pool_t *pool, size_t block)
{
    return pool->plain + block * XPD_BLOCK * xpd_dtype_bytes(pool->cell.dtype);
}

void xpd_pool_sent(const xpd_pool_t *pool, size_t block, uint8_t *row, uint8_t *scales)
{
    if (pool->cell.format == XPD_FORMAT_PLAIN) {
        memcpy(row, xpd_pool_plain(pool, block), pool->sent_bytes);
        return;
    }
    size_t row_bytes = xpd_row_bytes(XPD_BLOCK, 0, pool->traits),
           scale_bytes = scale_bytes_of(pool->traits, XPD_BLOCK);
    uint32_t left = (uint32_t)pool->cell.hidden;
    for (; pool->quantised && left >= XPD_BLOCK; left -= XPD_BLOCK, block++) {
        row = mempcpy(row, pool->quantised[block].values, row_bytes);
        scales = mempcpy(scales, pool->quantised[block].scales, scale_bytes);
    }
    quantise(pool->traits, xpd_pool_floats(pool, block), left, row, scales);
}
