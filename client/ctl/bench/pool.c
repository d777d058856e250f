#include "client/ctl/bench/pool.h"

#include "client/ctl/bench/hash.h"
#include "proto/shape.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define STARTS 2048 /* Distinct rows. */
#define FP8_MAX 448.0F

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

static uint8_t round_to_e4m3(float value)
{
    float magnitude = fminf(fabsf(value), FP8_MAX);
    int exponent = magnitude < 0x1p-6F ? -6 : ilogbf(magnitude);
    int eighths = (int)rintf(ldexpf(magnitude, 3 - exponent));
    return (uint8_t)((value < 0 ? 0x80 : 0) | ((exponent + 6) * 8 + eighths));
}

/* Returns the scale. */
static float quantise_block(const float *from, size_t count, bool power_of_two, uint8_t *to)
{
    float largest = 1e-4F;
    for (size_t i = 0; i < count; i++)
        largest = fmaxf(largest, fabsf(from[i]));
    float scale = largest * (1 / FP8_MAX), factor = FP8_MAX / largest;
    if (power_of_two) {
        float below = ldexpf(1, ilogbf(scale));
        scale = below == scale ? below : 2 * below;
        factor = 1 / scale;
    }
    for (size_t i = 0; i < count; i++)
        to[i] = round_to_e4m3(from[i] * factor);
    return scale;
}

static bool quantise(const xpd_pool_t *pool, size_t blocks, size_t length, xpd_pool_fp8_t *fp8)
{
    int32_t format = pool->cell.format;
    bool power_of_two = format == XPD_FORMAT_FP8_POW2 || format == XPD_FORMAT_FP8_UE8M0;
    fp8->values = malloc(blocks * XPD_BLOCK);
    fp8->scales = malloc(blocks * sizeof(float));
    if (!fp8->values || !fp8->scales)
        return false;
    for (size_t b = 0; b < blocks; b++)
        fp8->scales[b] = quantise_block(pool->floats + b * XPD_BLOCK, length, power_of_two,
                                        fp8->values + b * XPD_BLOCK);
    return true;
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
    size_t row_blocks = xpd_ceil_div(cell->hidden, XPD_BLOCK), blocks = STARTS + row_blocks;
    size_t element = xpd_dtype_bytes(cell->dtype), tail = cell->hidden % XPD_BLOCK;
    *pool = (xpd_pool_t){.cell = *cell,
                         .plain_bytes = cell->hidden * element,
                         .sent_bytes = cell->hidden * element,
                         .floats = malloc(blocks * XPD_BLOCK * sizeof(float)),
                         .plain = malloc(blocks * XPD_BLOCK * element)};
    bool made = pool->floats && pool->plain;
    if (made)
        fill(pool, blocks);
    if (made && cell->format != XPD_FORMAT_PLAIN) {
        pool->sent_bytes = (size_t)cell->hidden;
        pool->scale_bytes = row_blocks * (cell->format == XPD_FORMAT_FP8_UE8M0 ? 1 : 4);
        pool->scale_words = (pool->scale_bytes + 3) / 4;
        made = quantise(pool, blocks, XPD_BLOCK, &pool->whole) &&
               (!tail || quantise(pool, blocks, tail, &pool->tail));
    }
    return made ? XPD_OK : xpd_fail(XPD_ERR_NO_MEMORY, "no memory for the pool of rows");
}

void xpd_pool_free(xpd_pool_t *pool)
{
    free(pool->floats);
    free(pool->plain);
    free(pool->whole.values);
    free(pool->whole.scales);
    free(pool->tail.values);
    free(pool->tail.scales);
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
    for (size_t b = 0; b * XPD_BLOCK < pool->sent_bytes; b++) {
        size_t left = pool->sent_bytes - b * XPD_BLOCK;
        const xpd_pool_fp8_t *fp8 = left < XPD_BLOCK ? &pool->tail : &pool->whole;
        memcpy(row + b * XPD_BLOCK, fp8->values + (block + b) * XPD_BLOCK,
               left < XPD_BLOCK ? left : XPD_BLOCK);
        if (pool->cell.format == XPD_FORMAT_FP8_UE8M0)
            scales[b] = (uint8_t)(ilogbf(fp8->scales[block + b]) + 127);
        else
            memcpy(scales + b * sizeof(float), &fp8->scales[block + b], sizeof(float));
    }
}
