/*
 * quantise() and sum() for any vector width. A level's file defines these, then includes this:
 *
 *   TARGET, LANES                  its function attribute, and the floats in a vector
 *   floats_t, words_t, shorts_t    vectors of float, uint32_t and uint16_t
 *   OP(name), native_t             an intrinsic of that width, and its vector of integers
 *   two_halves(low, high)          the lower half of one vector, and the upper of another
 *   replace_nans(values, bits)
 *   widen_halves(at), narrow_halves(at, values)    load and store LANES FP16 values
 *   stream_words(at, words)        an aligned store past the cache
 *   in_order()                     undoes the way that packing interleaves them
 */

#define VECTOR XPD_SPECIALISED TARGET
#ifndef UNROLLED /* Sanitizers take minutes to compile it. */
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

/* The greater of each two neighbouring words, of one vector and then the other. */
VECTOR words_t fold(words_t a, words_t b)
{
    return in_order(max_words(OP(shuffle_ps)((floats_t)a, (floats_t)b, 0x88),
                              OP(shuffle_ps)((floats_t)a, (floats_t)b, 0xdd)));
}

/*
 * Gives a word for each block of a span, for as_magnitude(). Magnitudes are ordered as their bits
 * are, with NaNs on top.
 */
VECTOR void measure_span(const char *span, uint32_t dtype, size_t block, words_t *most)
{
    const size_t in_block = block * xpd_dtype_bytes(dtype) / sizeof(uint32_t);
    const size_t merged = in_block > LANES ? in_block / LANES : 1;
    size_t count = SPAN * xpd_dtype_bytes(dtype) / sizeof *most / merged;
    UNROLLED
    for (size_t i = 0; i < count; i++) {
        words_t own = {0};
        UNROLLED
        for (size_t j = 0; j < merged; j++, span += sizeof own) {
            words_t words = load_words(span) & MAGNITUDES(dtype);
            own = !j ? words : dtype == XPD_FP32 ? max_words(own, words) : max_shorts(own, words);
        }
        most[i] = dtype == XPD_FP32 ? own : max_shorts(own, own << 16);
    }
    UNROLLED
    for (size_t each = in_block / merged; each > 1; each /= 2, count -= count / 2) {
        UNROLLED
        for (size_t i = 0; i < count; i += 2)
            most[i / 2] = fold(most[i], most[i + (count > 1)]);
    }
}

VECTOR uint32_t as_magnitude(uint32_t word, uint32_t dtype)
{
    return dtype == XPD_FP32   ? word
           : dtype == XPD_BF16 ? word & 0xffff0000U
                               : xpd_half_to_bits(word >> 16);
}

/* The factors for PAIR elements. The widest vectors hold two of the shortest blocks. */
VECTOR pair_t spread(const float *factors, uint32_t dtype, size_t block)
{
    floats_t low = broadcast(factors[0]), high = broadcast(factors[block < PAIR]);
    if (dtype != XPD_BF16 || block >= PAIR)
        return (pair_t){low, high};
    low = two_halves(low, high);
    return (pair_t){low, low};
}

/* As xpd_apply_scale(). A product by the inverse, corrected by its remainder, is the quotient. */
VECTOR floats_t apply_scale(floats_t values, floats_t factors, uint32_t traits)
{
    if (!(traits & XPD_IS_PER_TOKEN))
        return values * factors;
    floats_t inverse = 1 / factors, rough = values * inverse;
    return fused(fused(-factors, rough, values), inverse, rough);
}

/* A code is the steps, and a multiple of the shifter's exponent. This is 128 over that multiple. */
#define STEP_LOG2(traits) ((traits)&XPD_IS_FP4 ? 6 : 4)
#define SHIFTER(traits) ((traits)&XPD_IS_FP4 ? 0x1p22F : 0x1p20F)
#define LEAST_NORMAL(traits) ((traits)&XPD_IS_FP4 ? 1.0F : 0x1p-6F)
#define BIAS(traits) (xpd_float_bits(LEAST_NORMAL(traits) * SHIFTER(traits)) >> 16)

/* As xpd_round_small(). Gives the code, shifted and biased. Only one scale can be rounded down. */
VECTOR words_t round_small(floats_t magnitudes, uint32_t traits)
{
    if (traits & XPD_IS_TWO_LEVEL)
        magnitudes = OP(min_ps)(magnitudes, broadcast(XPD_FP4_MOST));
    words_t power =
        max_words((words_t)magnitudes & XPD_FLOAT_EXPONENT, broadcast(LEAST_NORMAL(traits)));
    words_t sums = (words_t)fused((floats_t)power, broadcast(SHIFTER(traits)), magnitudes);
    return weigh_shorts(sums, 1U << 16 | 1U << STEP_LOG2(traits));
}

/* The codes of PAIR elements without their signs, as shorts. */
VECTOR words_t pair_codes(const char *at, uint32_t dtype, uint32_t traits, pair_t factors)
{
    pair_t pair = load_pair(at, dtype, MAGNITUDES(dtype));
    words_t first = round_small(apply_scale(pair.first, factors.first, traits), traits);
    words_t second = round_small(apply_scale(pair.second, factors.second, traits), traits);
    words_t both = dtype == XPD_BF16 ? first | second << 16 : in_order(pack_words(first, second));
    return (words_t)(((shorts_t)both - (uint16_t)BIAS(traits)) >> STEP_LOG2(traits));
}

/* Shorts with the signs of PAIR elements. Packing saturates, so it keeps signs. */
VECTOR words_t pair_signs(const char *at, uint32_t dtype)
{
    words_t words = load_words(at);
    return dtype == XPD_FP32 ? in_order(pack_words(words, load_words(at + sizeof words))) : words;
}

/* A byte for each of two PAIRs of elements, from the `first` on. */
VECTOR words_t convert(const char *at, size_t first, uint32_t dtype, uint32_t traits,
                       const float *factors)
{
    const size_t block = 1U << xpd_block_log2(traits);
    const char *low = at + first * xpd_dtype_bytes(dtype);
    const char *high = low + PAIR * xpd_dtype_bytes(dtype);
    words_t codes = pack_shorts(
        pair_codes(low, dtype, traits, spread(factors + first / block, dtype, block)),
        pair_codes(high, dtype, traits, spread(factors + (first + PAIR) / block, dtype, block)));
    words_t signs = pack_shorts(pair_signs(low, dtype), pair_signs(high, dtype)) & 0x80808080U;
    return in_order(codes | (traits & XPD_IS_FP4 ? signs >> 4 : signs));
}

VECTOR void convert_span(const char *span, uint32_t dtype, uint32_t traits, const float *factors,
                         uint8_t *restrict to)
{
    const size_t bytes = (size_t)XPD_BLOCK * xpd_dtype_bytes(dtype);
    for (size_t done = 0; done < SPAN; done += XPD_BLOCK, span += bytes) {
        prefetch_after(span + SPAN / XPD_BLOCK * bytes, bytes);
        UNROLLED
        for (size_t i = 0; i < XPD_BLOCK; i += 4 * PAIR) {
            words_t low = convert(span, i, dtype, traits, factors);
            words_t high = convert(span, i + 2 * PAIR, dtype, traits, factors);
            if (traits & XPD_IS_FP4) {
                store_words(to + i / 2, in_order(pack_nibbles(low, high)));
            } else {
                store_words(to + i, low);
                store_words(to + i + sizeof low, high);
            }
        }
        factors += XPD_BLOCK >> xpd_block_log2(traits);
        to += xpd_row_bytes(XPD_BLOCK, dtype, traits);
    }
}

typedef struct {
    const char *at;
    uint32_t bits[SPAN / LEAST_BLOCK];
    float factors[SPAN / LEAST_BLOCK], padded[SPAN];
} span_t;

/* Gives the bits of its largest magnitude, or more than any if a scale is not sound. */
VECTOR uint32_t scale_span(span_t *span, uint32_t dtype, uint32_t traits, uint32_t in_row,
                           float global)
{
    const uint32_t block = xpd_min(1U << xpd_block_log2(traits), SPAN);
    words_t most[SPAN / LANES];
    uint32_t worst = 0, words[SPAN / LEAST_BLOCK];
    words[0] = in_row;
    if (!(traits & XPD_IS_PER_TOKEN)) {
        measure_span(span->at, dtype, block, most);
        memcpy(words, most, SPAN / block * sizeof *words);
    }
    for (size_t b = 0; b < SPAN / block; b++) {
        uint32_t largest = as_magnitude(words[b], dtype);
        xpd_scale_t scale = xpd_block_scale(xpd_bits_float(largest), traits, global);
        if (traits & XPD_IS_TWO_LEVEL)
            largest |= ~xpd_kept_under(scale.bits, traits);
        worst = largest > worst ? largest : worst;
        span->bits[b] = scale.bits;
        span->factors[b] = scale.factor;
    }
    return worst;
}

/* Returns false if a value or a scale is not finite, and the row must be done again. */
VECTOR bool quantise_finite(uint32_t dtype, const char *row, uint32_t hidden, uint32_t traits,
                            float global, uint8_t *to, uint32_t *scales)
{
    span_t spans[2];
    uint32_t in_row = 0;
    bool finite = true;
    for (uint32_t first = 0; (traits & XPD_IS_PER_TOKEN) && first < hidden; first += SPAN) {
        words_t most[1];
        measure_span(span_at(dtype, row, first, hidden, spans->padded), dtype, SPAN, most);
        in_row = most[0][0] > in_row ? most[0][0] : in_row;
    }
    scales[xpd_scale_words(hidden, traits) - 1] = 0;
    /* A scale is a long chain ending in a division, so it is begun one span early. */
    for (uint32_t first = 0; first < hidden + SPAN; first += SPAN) {
        span_t *next = &spans[first / SPAN % 2], *span = &spans[1 - first / SPAN % 2];
        if (first < hidden) {
            next->at = span_at(dtype, row, first, hidden, next->padded);
            finite &= scale_span(next, dtype, traits, in_row, global) < XPD_FLOAT_EXPONENT;
        }
        if (!first)
            continue;
        uint8_t tail[SPAN], *codes = codes_at(traits, first - SPAN, hidden, to, tail);
        convert_span(span->at, dtype, traits, span->factors, codes);
        end_span(traits, first - SPAN, hidden, tail, span->bits, to, scales);
    }
    return finite;
}

static TARGET void quantise(const void *row, uint32_t dtype, uint32_t hidden, uint32_t format,
                            float global_scale, uint8_t *to, uint32_t *scales)
{
    bool done = false;
#define XPD_ROW_TRIES(id, name, own)                                                               \
    if (((own)&XPD_IS_QUANTISED) && format == (id))                                                \
        done = XPD_WITH_DTYPE(quantise_finite, dtype, row, hidden, own, global_scale, to, scales);
    XPD_FORMATS(XPD_ROW_TRIES)
    if (!done)
        quantise_any(row, dtype, hidden, format, global_scale, to, scales);
}

static TARGET void unpack(const uint8_t *codes, const uint8_t *exponents, uint32_t dtype,
                          uint32_t hidden, void *to)
{
    XPD_WITH_DTYPE(unpack_row, dtype, codes, exponents, hidden, to);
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
