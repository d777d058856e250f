/* One SIMD level, named by LEVEL, against the reference, bit for bit. */
#include "kernels/cpu/rows.h"
#include "tests/c/check.h"
#include "tests/c/reference.h"

#include <float.h>
#include <math.h>
#include <stdio.h>
#include <sys/mman.h>

#define HIDDEN XPD_MAX_HIDDEN
#define ROW_BYTES ((size_t)4 * HIDDEN)
#define ROWS (2 + XPD_MAX_TOP_K)
#define GUARD 128
#define POISON 0xa5

static const xpd_cpu_rows_t *level;
static uint64_t seed = 1;
/* ROW_BYTES each, between pages that fault. */
static char *inputs[ROWS];

typedef struct {
    _Alignas(64) uint8_t bytes[GUARD + ROW_BYTES + GUARD];
} output_t;
static output_t got, wanted, got_scales, wanted_scales;

static const float specials[] = {0.0F,   -0.0F,    1.0F,      -1.0F,      INFINITY, -INFINITY,
                                 NAN,    -NAN,     FLT_MAX,   -FLT_MAX,   FLT_MIN,  FLT_TRUE_MIN,
                                 1e-4F,  0.99e-4F, 65504.0F,  65520.0F,   0x1p-24F, -0x1p-25F,
                                 448.0F, 449.0F,   0x1p-133F, 0x1.fep127F};

static int map_inputs(UNUSED void **state)
{
    char *at =
        mmap(NULL, (2 * ROWS + 1) * ROW_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (at == MAP_FAILED)
        return -1;
    for (size_t r = 0; r < ROWS; r++) {
        inputs[r] = at + (2 * r + 1) * ROW_BYTES;
        if (mprotect(inputs[r], ROW_BYTES, PROT_READ | PROT_WRITE) != 0)
            return -1;
    }
    return 0;
}

/* A row that ends where its memory does, so its alignment varies with its length. */
static void *row_at_end(size_t r, uint32_t dtype, uint32_t hidden)
{
    return inputs[r] + ROW_BYTES - (size_t)hidden * xpd_dtype_bytes(dtype);
}

static float random_value(void)
{
    float fraction = (float)(int32_t)next_random(&seed) * 0x1p-31F;
    return ldexpf(fraction, 4 - (int)(next_random(&seed) % 20));
}

static void *fill(void *row, uint32_t dtype, uint32_t hidden)
{
    for (uint32_t i = 0; i < hidden; i++)
        reference_store(row, dtype, i, random_value());
    return row;
}

static void *poison(output_t *output, size_t shift, size_t bytes)
{
    memset(output->bytes, POISON, GUARD + bytes + GUARD);
    return output->bytes + GUARD - shift;
}

static void compare(const char *what, const output_t *a, const output_t *b, size_t shift,
                    size_t bytes, uint32_t dtype, uint32_t hidden)
{
    for (size_t i = 0; i < GUARD + bytes + GUARD; i++)
        if (a->bytes[i] != b->bytes[i])
            fail_msg("%s, %s, hidden %u: byte %td is 0x%02x, not 0x%02x", what,
                     xpd_dtype_names[dtype], hidden, (ptrdiff_t)(i + shift) - GUARD, a->bytes[i],
                     b->bytes[i]);
}

static void check_format(const void *row, uint32_t dtype, uint32_t hidden, uint32_t format,
                         float global)
{
    uint32_t traits = xpd_format_traits(format), bytes = xpd_row_bytes(hidden, dtype, traits);
    size_t shift = next_random(&seed) % 64, words = xpd_scale_words(hidden, traits);
    level->quantise(row, dtype, hidden, format, global, poison(&got, shift, bytes),
                    poison(&got_scales, 4, 4 * words));
    reference_quantise(row, dtype, hidden, format, global, poison(&wanted, shift, bytes),
                       poison(&wanted_scales, 4, 4 * words));
    compare("scales", &got_scales, &wanted_scales, 4, 4 * words, dtype, hidden);
    compare(xpd_format_names[format], &got, &wanted, shift, bytes, dtype, hidden);
}

static void check_quantise(const void *row, uint32_t dtype, uint32_t hidden)
{
    const float globals[] = {1, 0.37F, 1300};
    for (uint32_t format = 0; format < XPD_FORMAT_COUNT; format++)
        if (xpd_format_traits(format) & XPD_IS_QUANTISED)
            check_format(row, dtype, hidden, format, globals[next_random(&seed) % COUNT(globals)]);
}

static void check_sum(const void *const *rows, const float *weights, uint32_t count, uint32_t dtype,
                      uint32_t hidden)
{
    size_t element = xpd_dtype_bytes(dtype), bytes = hidden * element;
    size_t shift = next_random(&seed) % 16 * element;
    bool streams = next_random(&seed) % 2;
    if (streams && shift % 3) /* Only a row that starts a line streams. */
        shift = 0;
    level->sum(rows, weights, count, dtype, hidden, poison(&got, shift, bytes), streams);
    reference_sum(rows, weights, count, dtype, hidden, poison(&wanted, shift, bytes));
    compare("sum", &got, &wanted, shift, bytes, dtype, hidden);
}

static void the_reference_gives_known_codes(UNUSED void **state)
{
    const struct {
        float value;
        uint8_t fp8;
        uint16_t bf16, fp16;
    } cases[] = {
        {1.0F, 0x38, 0x3f80, 0x3c00},     {-0.0F, 0x80, 0x8000, 0x8000},
        {448.0F, 0x7e, 0x43e0, 0x5f00},   {-INFINITY, 0xfe, 0xff80, 0xfc00},
        {-NAN, 0x7f, 0x7fff, 0x7fff},     {0x1p-9F, 0x01, 0x3b00, 0x1800},
        {0x1p-10F, 0x00, 0x3a80, 0x1400}, {1.0625F, 0x38, 0x3f88, 0x3c40},
        {1.1875F, 0x3a, 0x3f98, 0x3cc0},  {65520.0F, 0x7e, 0x4780, 0x7c00},
        {0x1p-24F, 0x00, 0x3380, 0x0001}, {0x1p-133F, 0x00, 0x0001, 0x0000},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        uint16_t halves[2];
        reference_store(halves, XPD_BF16, 0, cases[i].value);
        reference_store(halves, XPD_FP16, 1, cases[i].value);
        assert_int_equal(reference_to_fp8(cases[i].value), cases[i].fp8);
        assert_int_equal(halves[0], cases[i].bf16);
        assert_int_equal(halves[1], cases[i].fp16);
    }
}

static void quantises_every_16_bit_value(UNUSED void **state)
{
    /* In order, each block has a scale of its own; the odd stride mixes all sizes in a block. */
    const uint32_t strides[] = {1, 40503};
    uint16_t *row = (uint16_t *)inputs[0];
    for (uint32_t dtype = XPD_BF16; dtype <= XPD_FP16; dtype++)
        for (size_t s = 0; s < COUNT(strides); s++)
            for (uint32_t first = 0; first < 65536; first += HIDDEN) {
                for (uint32_t i = 0; i < HIDDEN; i++)
                    row[i] = (uint16_t)((first + i) * strides[s]);
                check_quantise(row, dtype, HIDDEN);
            }
}

static void quantises_every_16_bit_value_under_a_fixed_scale(UNUSED void **state)
{
    const float largests[] = {448.0F, 3.0F, 0x1p-13F};
    uint16_t row[XPD_BLOCK];
    for (uint32_t dtype = XPD_BF16; dtype <= XPD_FP16; dtype++)
        for (size_t l = 0; l < COUNT(largests); l++) {
            reference_store(row, dtype, 0, largests[l]);
            for (uint32_t bits = 0; bits < row[0];) {
                for (uint32_t i = 1; i < XPD_BLOCK; i++, bits++)
                    row[i] = (uint16_t)((bits < row[0] ? bits : 0) | (next_random(&seed) & 0x8000));
                check_quantise(row, dtype, XPD_BLOCK);
            }
        }
}

static void quantises_both_sides_of_every_tie(UNUSED void **state)
{
    for (uint8_t code = 0; code < 0x7e; code++) {
        float tie = (reference_from_fp8(code) + reference_from_fp8(code + 1)) / 2;
        float below = nextafterf(tie, 0), above = nextafterf(tie, INFINITY);
        const float row[XPD_BLOCK] = {448.0F, tie, below, above, -tie, -below, -above};
        check_quantise(row, XPD_FP32, XPD_BLOCK);
    }
    const float ties[] = {0.25F, 0.75F, 1.25F, 1.75F, 2.5F, 3.5F, 5};
    for (size_t i = 0; i < COUNT(ties); i++) {
        float below = nextafterf(ties[i], 0), above = nextafterf(ties[i], INFINITY);
        const float row[] = {6, ties[i], below, above, -ties[i], -below, -above};
        check_quantise(row, XPD_FP32, COUNT(row));
        check_format(row, XPD_FP32, COUNT(row), XPD_FORMAT_NVFP4, 1);
    }
}

/* The vector levels multiply by the inverse, and correct that. */
static void divides_exactly_beside_every_tie(UNUSED void **state)
{
    float row[1 + 3 * 8];
    for (int round = 0; round < 20000; round++) {
        row[0] = ldexpf(1 + (float)(next_random(&seed) % (1 << 23)) * 0x1p-23F, round % 135 - 8);
        for (size_t i = 0; i < 8; i++) {
            float tie = ldexpf((float)(17 + 2 * i), round % 17 - 13) * (row[0] / 448);
            memcpy(&row[1 + 3 * i], (float[]){nextafterf(tie, 0), tie, nextafterf(tie, INFINITY)},
                   3 * sizeof *row);
        }
        check_format(row, XPD_FP32, COUNT(row), XPD_FORMAT_FP8_PER_TOKEN, 1);
    }
}

static void quantises_under_special_global_scales(UNUSED void **state)
{
    for (size_t g = 0; g < COUNT(specials); g++)
        for (size_t s = 0; s < COUNT(specials); s++)
            check_format((float[]){specials[s], 0, -specials[s] / 3}, XPD_FP32, 3, XPD_FORMAT_NVFP4,
                         specials[g]);
}

static void quantises_special_values_in_every_place(UNUSED void **state)
{
    const uint32_t hidden = XPD_BLOCK + 5;
    for (uint32_t dtype = XPD_BF16; dtype <= XPD_FP32; dtype++) {
        for (size_t s = 0; s < COUNT(specials); s++) {
            void *row = fill(inputs[0], dtype, hidden);
            for (uint32_t i = 0; i < hidden; i++) {
                float old = reference_load(row, dtype, i);
                reference_store(row, dtype, i, specials[s]);
                check_quantise(row, dtype, hidden);
                reference_store(row, dtype, i, old);
            }
            for (uint32_t i = 0; i < hidden; i++)
                reference_store(row, dtype, i, specials[s]);
            check_quantise(row, dtype, hidden);
        }
    }
}

static void quantises_every_length(UNUSED void **state)
{
    for (uint32_t dtype = XPD_BF16; dtype <= XPD_FP32; dtype++) {
        fill(row_at_end(0, dtype, 7168), dtype, 7168);
        for (uint32_t hidden = 1; hidden <= 5 * XPD_BLOCK + 1; hidden++)
            check_quantise(row_at_end(0, dtype, hidden), dtype, hidden);
        check_quantise(row_at_end(0, dtype, 7168), dtype, 7168);
    }
}

static void unpacks_every_code_under_every_normal_scale(UNUSED void **state)
{
    const float most[] = {[XPD_BF16] = 0x1.fep127F, [XPD_FP16] = 65504, [XPD_FP32] = FLT_MAX};
    for (uint32_t round = 0; round < 3 * 254; round++) {
        uint32_t dtype = round % 3, hidden = 2 * XPD_BLOCK + round % XPD_BLOCK;
        size_t bytes = (size_t)hidden * xpd_dtype_bytes(dtype);
        uint8_t *codes = (uint8_t *)inputs[0] + ROW_BYTES - hidden, exponents[3];
        void *right = poison(&wanted, 0, bytes);
        for (uint32_t i = 0; i < hidden; i++) {
            uint32_t exponent = exponents[i / XPD_BLOCK] = 1 + (round / 3 + i / XPD_BLOCK) % 254;
            codes[i] = (uint8_t)(i + round);
            float value = ldexpf(reference_from_fp8(codes[i]), (int)exponent - 127);
            reference_store(right, dtype, i,
                            fabsf(value) > most[dtype] ? copysignf(most[dtype], value) : value);
        }
        level->unpack(codes, exponents, dtype, hidden, poison(&got, 0, bytes));
        compare("unpack", &got, &wanted, 0, bytes, dtype, hidden);
    }
}

static void sums_every_16_bit_value(UNUSED void **state)
{
    /* Exact, ties, inexact, underflow and overflow. */
    const float weights[] = {1.0F, -1.5F, 0.3F, 0x1p-9F, 1000.0F};
    uint16_t *row = (uint16_t *)inputs[0];
    const void *rows[] = {row};
    for (uint32_t first = 0; first < 65536; first += HIDDEN) {
        for (uint32_t i = 0; i < HIDDEN; i++)
            row[i] = (uint16_t)(first + i);
        for (size_t w = 0; w < COUNT(weights); w++) {
            check_sum(rows, &weights[w], 1, XPD_BF16, HIDDEN);
            check_sum(rows, &weights[w], 1, XPD_FP16, HIDDEN);
        }
    }
}

static void sums_special_values_with_special_weights(UNUSED void **state)
{
    const size_t n = COUNT(specials);
    const void *rows[] = {inputs[0], inputs[1]};
    for (uint32_t dtype = XPD_BF16; dtype <= XPD_FP32; dtype++) {
        for (size_t i = 0; i < n * n; i++) {
            reference_store(inputs[0], dtype, i, specials[i / n]);
            reference_store(inputs[1], dtype, i, specials[i % n]);
        }
        for (size_t w = 0; w < n; w++) {
            check_sum(rows, (float[]){specials[w], 1.0F}, 2, dtype, (uint32_t)(n * n));
            check_sum(rows, (float[]){-1.0F, specials[w]}, 2, dtype, (uint32_t)(n * n));
        }
    }
}

static void sums_every_length_and_count(UNUSED void **state)
{
    const uint32_t longest = 2 * XPD_BLOCK + 1;
    const void *rows[ROWS];
    float weights[ROWS];
    for (uint32_t dtype = XPD_BF16; dtype <= XPD_FP32; dtype++) {
        for (size_t r = 0; r < ROWS; r++) {
            fill(row_at_end(r, dtype, longest), dtype, longest);
            weights[r] = random_value();
        }
        for (uint32_t hidden = 1; hidden <= longest; hidden++) {
            for (size_t r = 0; r < ROWS; r++)
                rows[r] = row_at_end(r, dtype, hidden);
            check_sum(rows, weights, 3, dtype, hidden);
            check_sum(rows, weights, hidden % (ROWS + 1), dtype, hidden);
        }
        check_sum(NULL, NULL, 0, dtype, longest);
    }
}

static void takes_random_bits(UNUSED void **state)
{
    const void *rows[] = {inputs[0], inputs[1]};
    for (size_t i = 0; i < HIDDEN; i++) {
        ((uint32_t *)inputs[0])[i] = next_random(&seed);
        ((uint32_t *)inputs[1])[i] = next_random(&seed);
    }
    for (uint32_t dtype = XPD_BF16; dtype <= XPD_FP32; dtype++) {
        check_quantise(rows[0], dtype, HIDDEN);
        check_sum(rows, (float[]){0.7F, -1.3F}, 2, dtype, HIDDEN);
    }
}

static void can_be_chosen(UNUSED void **state)
{
    const xpd_cpu_rows_t *best = xpd_cpu_rows();
    assert_ok(xpd_cpu_rows_choose(LEVEL));
    assert_string_equal(xpd_cpu_rows()->name, LEVEL);
    assert_fails(xpd_cpu_rows_choose("mmx"), XPD_ERR_INVALID, "\"mmx\"");
    if (!xpd_cpu_rows_named("avx512"))
        assert_fails(xpd_cpu_rows_choose("avx512"), XPD_ERR_UNSUPPORTED, "avx512");
    assert_ptr_equal(xpd_cpu_rows(), level);
    assert_ok(xpd_cpu_rows_choose("auto"));
    assert_ptr_equal(xpd_cpu_rows(), best);
    if (strcmp(LEVEL, "portable") != 0)
        assert_string_not_equal(best->name, "portable");
}

int main(void)
{
    level = xpd_cpu_rows_named(LEVEL);
    if (!level) {
        printf("skipped: this processor lacks %s\n", LEVEL);
        return SKIPPED;
    }
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_reference_gives_known_codes),
        cmocka_unit_test(quantises_every_16_bit_value),
        cmocka_unit_test(quantises_every_16_bit_value_under_a_fixed_scale),
        cmocka_unit_test(quantises_both_sides_of_every_tie),
        cmocka_unit_test(divides_exactly_beside_every_tie),
        cmocka_unit_test(quantises_special_values_in_every_place),
        cmocka_unit_test(quantises_under_special_global_scales),
        cmocka_unit_test(quantises_every_length),
        cmocka_unit_test(unpacks_every_code_under_every_normal_scale),
        cmocka_unit_test(sums_every_16_bit_value),
        cmocka_unit_test(sums_special_values_with_special_weights),
        cmocka_unit_test(sums_every_length_and_count),
        cmocka_unit_test(takes_random_bits),
        cmocka_unit_test(can_be_chosen),
    };
    return cmocka_run_group_tests(tests, map_inputs, NULL) != 0;
}
