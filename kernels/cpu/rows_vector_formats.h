/* quantise() and unpack() for any vector width. A level includes this after rows_vector.h. */
#include <math.h>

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

/* As xpd_unscale(), for LANES elements that are FP16 over 256. The clamps let a NaN through. */
VECTOR floats_t unscale(const char *halves, uint32_t exponent, uint32_t dtype)
{
    floats_t most = broadcast(xpd_unscale(INFINITY, 127, dtype));
    floats_t values = widen_halves(halves) * 256 * xpd_bits_float(exponent << 23);
    return OP(max_ps)(-most, OP(min_ps)(most, values));
}

VECTOR void unpack_blocks(uint32_t dtype, const uint8_t *codes, const uint8_t *exponents,
                          uint32_t hidden, char *to)
{
    const size_t whole = (size_t)hidden / XPD_BLOCK * XPD_BLOCK;
    for (size_t i = 0; i < whole; i += PAIR, to += PAIR * xpd_dtype_bytes(dtype)) {
        /* A code's exponent and fraction lie as in FP16, whose bias is 8 more. */
        shorts_t bytes = (shorts_t)widen_bytes(codes + i), magnitudes = bytes & 0x7f;
        shorts_t halves = (bytes + (bytes & 0x80)) << 7 | (shorts_t)(magnitudes == XPD_FP8_NAN);
        const char *at = (const char *)&halves;
        pair_t pair = {unscale(at, exponents[i / XPD_BLOCK], dtype),
                       unscale(at + sizeof halves / 2, exponents[i / XPD_BLOCK], dtype)};
        if (dtype == XPD_BF16)
            store_words(to, in_order(ON_WORDS(packus_epi32, round_to_bf16(pair.first) >> 16,
                                              round_to_bf16(pair.second) >> 16)));
        else
            store_pair(to, dtype, pair);
    }
    if (whole < hidden)
        unpack_block(dtype, codes + whole, exponents[whole / XPD_BLOCK], hidden % XPD_BLOCK, to);
}

static TARGET void unpack(const uint8_t *codes, const uint8_t *exponents, uint32_t dtype,
                          uint32_t hidden, void *to)
{
    XPD_WITH_DTYPE(unpack_blocks, dtype, codes, exponents, hidden, to);
}
