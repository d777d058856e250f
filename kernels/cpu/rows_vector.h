/*
 * Loads, stores and sum() for any vector width. A level's file defines these, then includes this:
 *
 *   TARGET, LANES                  its function attribute, and the floats in a vector
 *   floats_t, words_t, shorts_t    vectors of float, uint32_t and uint16_t
 *   OP(name), native_t             an intrinsic of that width, and its vector of integers
 *   two_halves(low, high)          the lower half of one vector, and the upper of another
 *   replace_nans(values, bits)
 *   widen_halves(at), narrow_halves(at, values)    load and store LANES FP16 values
 *   widen_bytes(at)                loads twice LANES of them as shorts
 *   stream_words(at, words)        an aligned store past the cache
 *   in_order()                     undoes the way that packing interleaves them
 */

#define VECTOR XPD_SPECIALISED TARGET
#ifndef UNROLLED /* Instrumented builds leave it out, and compile in half the time. */
#define UNROLLED _Pragma("GCC unroll 16")
#endif

#define PAIR ((size_t)2 * LANES)
#define STEP ((size_t)64) /* Elements that a sum takes from each row at once. */
#define LINE 64
/* The hardware's prefetchers start afresh on every page, and a row has only a few. */
#define PREFETCH_BYTES 1024

/* PAIR elements. For BF16, the even ones and the odd ones, which needs no shuffle. */
typedef struct {
    floats_t first, second;
} pair_t;

#define ON_WORDS(name, a, b) ((words_t)OP(name)((native_t)(a), (native_t)(b)))
#define fused(a, b, c) OP(fmadd_ps)(a, b, c) /* a * b + c, rounded once. */
#define max_words(a, b) ON_WORDS(max_epu32, a, b)
#define max_shorts(a, b) ON_WORDS(max_epu16, a, b)
/* The dot product of each word's two halves with those of `weights`. */
#define weigh_shorts(words, weights) ON_WORDS(madd_epi16, words, OP(set1_epi32)(weights))
/* These narrow two vectors into one, with signed saturation. */
#define pack_words(a, b) ON_WORDS(packs_epi32, a, b)
#define pack_shorts(a, b) ON_WORDS(packs_epi16, a, b)
/* Likewise, from bytes below 16. */
#define pair_nibbles(bytes) ON_WORDS(maddubs_epi16, bytes, OP(set1_epi16)(0x1001))
#define pack_nibbles(a, b) ON_WORDS(packus_epi16, pair_nibbles(a), pair_nibbles(b))

VECTOR words_t load_words(const char *at)
{
    words_t words;
    memcpy(&words, at, sizeof words);
    return words;
}

VECTOR void store_words(void *at, words_t words)
{
    memcpy(at, &words, sizeof words);
}

VECTOR floats_t broadcast(float value)
{
    return (floats_t)((words_t){0} + xpd_float_bits(value));
}

VECTOR void prefetch_after(const char *at, size_t bytes)
{
    UNROLLED
    for (size_t line = 0; line < bytes; line += LINE)
        __builtin_prefetch(at + PREFETCH_BYTES + line);
}

/* The masks that clear the signs, and that keep everything, in a word of elements. */
#define MAGNITUDES(dtype) ((dtype) == XPD_FP32 ? XPD_FLOAT_MAGNITUDE : 0x7fff7fffU)
#define VALUES 0xffffffffU

VECTOR pair_t load_pair(const char *at, uint32_t dtype, uint32_t mask)
{
    if (dtype == XPD_FP16) {
        uint32_t wide_mask = mask | XPD_FLOAT_MAGNITUDE;
        return (pair_t){(floats_t)((words_t)widen_halves(at) & wide_mask),
                        (floats_t)((words_t)widen_halves(at + sizeof(words_t) / 2) & wide_mask)};
    }
    words_t words = load_words(at) & mask;
    if (dtype == XPD_BF16)
        return (pair_t){(floats_t)(words << 16), (floats_t)(words & 0xffff0000U)};
    return (pair_t){(floats_t)words, (floats_t)(load_words(at + sizeof words) & mask)};
}

/* Leaves the result in each word's upper half. */
VECTOR words_t round_to_bf16(floats_t values)
{
    words_t bits = (words_t)replace_nans(values, 0x7fff0000);
    return bits + 0x7fff + (bits >> 16 & 1);
}

VECTOR void store_pair(char *at, uint32_t dtype, pair_t pair)
{
    if (dtype == XPD_BF16) {
        store_words(at,
                    round_to_bf16(pair.first) >> 16 | (round_to_bf16(pair.second) & 0xffff0000U));
        return;
    }
    floats_t first = replace_nans(pair.first, XPD_FLOAT_MAGNITUDE);
    floats_t second = replace_nans(pair.second, XPD_FLOAT_MAGNITUDE);
    if (dtype == XPD_FP16) {
        narrow_halves(at, first);
        narrow_halves(at + sizeof first / 2, second);
    } else {
        store_words(at, (words_t)first);
        store_words(at + sizeof first, (words_t)second);
    }
}

/* Sums `bytes` of each row from `offset`: STEP elements, or else fewer, through a padded copy. */
VECTOR void sum_step(const void *const *rows, const float *weights, uint32_t count, uint32_t dtype,
                     size_t offset, size_t bytes, char *to, bool streams)
{
    const size_t pair_bytes = PAIR * xpd_dtype_bytes(dtype);
    const bool partial = bytes < STEP * xpd_dtype_bytes(dtype);
    char padded[STEP * sizeof(float)];
    if (partial)
        memset(padded, 0, sizeof padded);

    pair_t sums[STEP / PAIR];
    UNROLLED
    for (size_t p = 0; p < STEP / PAIR; p++)
        sums[p] = (pair_t){broadcast(0), broadcast(0)};
    for (uint32_t r = 0; r < count; r++) {
        const char *from = (const char *)rows[r] + offset;
        if (partial)
            from = memcpy(padded, from, bytes);
        else
            prefetch_after(from, bytes);
        floats_t weight = broadcast(weights[r]);
        UNROLLED
        for (size_t p = 0; p < STEP / PAIR; p++) {
            pair_t pair = load_pair(from + p * pair_bytes, dtype, VALUES);
            sums[p].first = fused(weight, pair.first, sums[p].first);
            sums[p].second = fused(weight, pair.second, sums[p].second);
        }
    }
    UNROLLED
    for (size_t p = 0; p < STEP / PAIR; p++)
        store_pair((partial || streams ? padded : to + offset) + p * pair_bytes, dtype, sums[p]);
    if (partial)
        memcpy(to + offset, padded, bytes);
    UNROLLED
    for (size_t at = 0; streams && at < bytes; at += sizeof(words_t))
        stream_words(to + offset + at, load_words(padded + at));
}

VECTOR void sum_row(uint32_t dtype, const void *const *rows, const float *weights, uint32_t count,
                    uint32_t hidden, char *to, bool streams)
{
    const size_t step = STEP * xpd_dtype_bytes(dtype),
                 bytes = (size_t)hidden * xpd_dtype_bytes(dtype);
    size_t offset = 0;
    if (streams && (uintptr_t)to % LINE == 0)
        for (; offset + step <= bytes; offset += step)
            sum_step(rows, weights, count, dtype, offset, step, to, true);
    for (; offset + step <= bytes; offset += step)
        sum_step(rows, weights, count, dtype, offset, step, to, false);
    if (bytes % step)
        sum_step(rows, weights, count, dtype, offset, bytes % step, to, false);
}

static TARGET void sum(const void *const *rows, const float *weights, uint32_t count,
                       uint32_t dtype, uint32_t hidden, void *to, bool streams)
{
    XPD_WITH_DTYPE(sum_row, dtype, rows, weights, count, hidden, to, streams);
}
