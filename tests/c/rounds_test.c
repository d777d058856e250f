/* Dispatch and combine through a real daemon, in every mode, against the reference bit for bit. */
#include "tests/c/check.h"
#include "tests/c/daemon.h"
#include "tests/c/reference.h"

#include <stdbool.h>
#include <stdlib.h>

enum { RANKS = 4, EXPERTS = 7, TOP_K = 3, HIDDEN = 139, TOKENS = 6, ALIGNMENT = 4 };
enum { CHOICES = RANKS * TOKENS * TOP_K, MOST_ROWS = 3 * CHOICES, OPAQUE_WORDS = 3 };
#define ROW_BYTES (HIDDEN * sizeof(float))

/* Rank 2 has no expert. */
static const int32_t placement[EXPERTS] = {3, 0, 1, 0, 3, 1, 0};

/* What one rank dispatches. It comes from a seed, so every rank can work out every other's. */
typedef struct {
    int32_t tokens;
    int32_t ids[TOKENS][TOP_K];
    float weights[TOKENS][TOP_K];
    uint32_t scales[TOKENS * OPAQUE_WORDS];
    _Alignas(float) char rows[TOKENS * ROW_BYTES];
} input_t;

typedef struct {
    _Alignas(float) char rows[MOST_ROWS * ROW_BYTES];
    _Alignas(float) char answers[MOST_ROWS * ROW_BYTES];
    _Alignas(float) char sums[TOKENS * ROW_BYTES];
    uint32_t scales[MOST_ROWS * OPAQUE_WORDS];
    int32_t counts[EXPERTS], offsets[EXPERTS], source_counts[RANKS], sources[MOST_ROWS];
    int64_t ids[MOST_ROWS][TOP_K];
    float weights[MOST_ROWS * TOP_K];
} output_t;

typedef struct {
    xpd_group_t *group;
    xpd_group_info_t info;
    int rank;
    uint32_t dtype;
    xpd_layout_t layout;
    xpd_format_t format;
    bool halves, unfolded, column_major;
    input_t inputs[RANKS];
    output_t *output;
    int32_t capacity;
} round_t;

static size_t plain_bytes(const round_t *round)
{
    return (size_t)HIDDEN * (round->dtype == XPD_FP32 ? 4 : 2);
}

static size_t sent_bytes(const round_t *round)
{
    return round->format == XPD_FORMAT_PLAIN ? plain_bytes(round) : HIDDEN;
}

static int32_t scale_words(const round_t *round)
{
    const int32_t words[] = {0, 2, 2, 1, OPAQUE_WORDS};
    return words[round->format];
}

static void *fill(void *row, uint32_t dtype, size_t count, uint64_t seed)
{
    for (size_t i = 0; i < count; i++)
        reference_store(row, dtype, i, (float)(int32_t)next_random(&seed) * 0x1p-29F);
    return row;
}

static void make_rows(input_t *input, uint32_t dtype, uint64_t seed)
{
    fill(input->rows, dtype, (size_t)TOKENS * HIDDEN, seed);
    for (size_t i = 0; i < COUNT(input->scales); i++)
        input->scales[i] = next_random(&seed);
}

static void make_routes(input_t *input, uint64_t seed)
{
    input->tokens = (int32_t)(next_random(&seed) % (TOKENS + 1));
    for (int t = 0; t < TOKENS; t++)
        for (int k = 0; k < TOP_K; k++)
            input->ids[t][k] = (int32_t)(next_random(&seed) % (EXPERTS + 1)) - 1;
    fill(input->weights, XPD_FP32, (size_t)TOKENS * TOP_K, seed);
}

static bool is_on(int32_t id, int rank)
{
    return id >= 0 && placement[id] == rank;
}

static bool goes_to(const input_t *input, int token, int rank)
{
    for (int k = 0; k < TOP_K; k++)
        if (is_on(input->ids[token][k], rank))
            return true;
    return false;
}

/* The experts' answer for a token: `part` is its choice, or for BY_TOKEN the answering rank. */
static void *answer(const round_t *round, int source, int token, int part, void *row)
{
    return fill(row, round->dtype, HIDDEN, (source * TOKENS + token) * RANKS + part);
}

static xpd_dispatch_out_t prepare_output(round_t *round)
{
    output_t *output = round->output;
    memset(output, 0xa5, sizeof *output);
    bool by_token = round->layout == XPD_LAYOUT_BY_TOKEN;
    return (xpd_dispatch_out_t){
        .size = sizeof(xpd_dispatch_out_t),
        .layout = round->layout,
        .capacity = round->capacity,
        .alignment = round->layout == XPD_LAYOUT_BY_EXPERT ? ALIGNMENT : 0,
        .scale_order = round->column_major ? XPD_SCALES_COLUMN_MAJOR : XPD_SCALES_ROW_MAJOR,
        .rows = output->rows,
        .scales = scale_words(round) ? output->scales : NULL,
        .counts = output->counts,
        .offsets = by_token ? NULL : output->offsets,
        .source_counts = output->source_counts,
        .sources = output->sources,
        .weights = output->weights,
        .ids = by_token ? output->ids : NULL,
        .id_type = XPD_INT64,
    };
}

static xpd_handle_t dispatch(round_t *round, xpd_handle_t repeat)
{
    const input_t *input = &round->inputs[round->rank];
    bool opaque = round->format == XPD_FORMAT_PREQUANTISED;
    const xpd_dispatch_in_t in = {
        .size = sizeof in,
        .tokens = input->tokens,
        .format = round->format,
        .rows = input->rows,
        .ids = repeat ? NULL : input->ids,
        .weights = repeat || round->unfolded ? NULL : &input->weights[0][0],
        .scale_words = opaque ? OPAQUE_WORDS : 0,
        .scales = opaque ? input->scales : NULL,
        .repeat = repeat,
    };
    const xpd_dispatch_out_t out = prepare_output(round);
    xpd_handle_t handle;
    if (!round->halves) {
        assert_ok(xpd_dispatch(round->group, &in, &out, NULL, &handle));
        return handle;
    }
    xpd_operation_t operation;
    int32_t counts[EXPERTS], tokens;
    assert_ok(xpd_dispatch_publish(round->group, &in, NULL, &handle, &operation));
    assert_ok(xpd_dispatch_counts(round->group, operation, NULL, counts, &tokens));
    assert_ok(xpd_dispatch_collect(round->group, operation, &out, NULL));
    assert_memory_equal(counts, out.counts, round->info.local_expert_count * sizeof *counts);
    for (int source = 0; source < RANKS; source++)
        tokens -= out.source_counts[source];
    assert_int_equal(tokens, 0);
    return handle;
}

/* Checks one received row, and answers it. */
static void take_row(round_t *round, int row, int source, int token, int part)
{
    const input_t *input = &round->inputs[source];
    output_t *output = round->output;
    uint8_t wanted[ROW_BYTES];
    uint32_t scales[OPAQUE_WORDS];
    memcpy(wanted, input->rows + token * sent_bytes(round), sent_bytes(round));
    memcpy(scales, &input->scales[token * OPAQUE_WORDS], sizeof scales);
    if (round->format != XPD_FORMAT_PLAIN && round->format != XPD_FORMAT_PREQUANTISED)
        reference_quantise(input->rows + token * plain_bytes(round), round->dtype, HIDDEN,
                           round->format, 0, wanted, scales);

    assert_memory_equal(output->rows + row * sent_bytes(round), wanted, sent_bytes(round));
    assert_int_equal(output->sources[row], source * TOKENS + token);
    int words = scale_words(round), within = row % round->capacity;
    for (int w = 0; w < words; w++) {
        int at = round->column_major ? (row - within) * words + w * round->capacity + within
                                     : row * words + w;
        assert_int_equal(output->scales[at], scales[w]);
    }
    answer(round, source, token, part, output->answers + row * plain_bytes(round));
}

static void take_by_expert(round_t *round)
{
    const output_t *output = round->output;
    for (int local = 0, row = 0; local < round->info.local_expert_count; local++) {
        row = round->layout == XPD_LAYOUT_BY_EXPERT ? (row + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT
                                                    : local * round->capacity;
        assert_int_equal(output->offsets[local], row);
        for (int i = 0; i < CHOICES; i++) {
            int source = i / (TOKENS * TOP_K), token = i / TOP_K % TOKENS, k = i % TOP_K;
            const input_t *input = &round->inputs[source];
            if (token >= input->tokens || input->ids[token][k] != round->info.local_experts[local])
                continue;
            assert_true(output->weights[row] == (round->unfolded ? 1 : input->weights[token][k]));
            take_row(round, row++, source, token, k);
        }
        assert_int_equal(output->counts[local], row - output->offsets[local]);
    }
}

static void take_by_token(round_t *round)
{
    const output_t *output = round->output;
    for (int source = 0, row = 0; source < RANKS; source++) {
        const input_t *input = &round->inputs[source];
        int first = row;
        for (int token = 0; token < input->tokens; token++) {
            if (!goes_to(input, token, round->rank))
                continue;
            for (int k = 0; k < TOP_K; k++) {
                bool here = is_on(input->ids[token][k], round->rank);
                int64_t local = output->ids[row][k];
                assert_int_equal(local < 0 ? local : round->info.local_experts[local],
                                 here ? input->ids[token][k] : -1);
                assert_true(output->weights[row * TOP_K + k] ==
                            (here ? input->weights[token][k] : 0));
            }
            take_row(round, row++, source, token, round->rank);
        }
        assert_int_equal(output->source_counts[source], row - first);
    }
}

typedef struct {
    uint32_t count;
    const void *rows[2 + RANKS];
    float weights[2 + RANKS];
    float room[2 + RANKS][HIDDEN];
} terms_t;

/* Returns where the new term's row goes. */
static void *add_term(terms_t *terms, float weight)
{
    terms->weights[terms->count] = weight;
    terms->rows[terms->count] = terms->room[terms->count];
    return terms->room[terms->count++];
}

static void fold(const round_t *round, int token, int rank, void *to)
{
    const input_t *input = &round->inputs[round->rank];
    if (round->layout == XPD_LAYOUT_BY_TOKEN) {
        answer(round, round->rank, token, rank, to);
        return;
    }
    terms_t terms = {0};
    for (int k = 0; k < TOP_K; k++)
        if (is_on(input->ids[token][k], rank))
            answer(round, round->rank, token, k, add_term(&terms, input->weights[token][k]));
    reference_sum(terms.rows, terms.weights, terms.count, round->dtype, HIDDEN, to);
}

static void check_sum(const round_t *round, const xpd_combine_out_t *out, int token)
{
    const input_t *input = &round->inputs[round->rank];
    size_t bytes = plain_bytes(round);
    terms_t terms = {0};
    for (int b = 0; b < 2; b++)
        if (out->bias[b])
            memcpy(add_term(&terms, 1), (const char *)out->bias[b] + token * bytes, bytes);
    for (int k = 0; round->unfolded && k < TOP_K; k++)
        if (input->ids[token][k] >= 0)
            answer(round, round->rank, token, k, add_term(&terms, input->weights[token][k]));
    for (int rank = 0; !round->unfolded && rank < RANKS; rank++)
        if (goes_to(input, token, rank))
            fold(round, token, rank, add_term(&terms, 1));
    float wanted[HIDDEN];
    reference_sum(terms.rows, terms.weights, terms.count, round->dtype, HIDDEN, wanted);
    assert_memory_equal(round->output->sums + token * bytes, wanted, bytes);
}

static void answer_and_combine(round_t *round, xpd_handle_t handle, uint32_t biases)
{
    if (round->layout == XPD_LAYOUT_BY_TOKEN)
        take_by_token(round);
    else
        take_by_expert(round);

    const input_t *input = &round->inputs[round->rank];
    const xpd_combine_in_t in = {.size = sizeof in,
                                 .handle = handle,
                                 .rows = round->output->answers,
                                 .unfolded = round->unfolded};
    const xpd_combine_out_t out = {
        .size = sizeof out,
        .rows = round->output->sums,
        .weights = round->unfolded ? &input->weights[0][0] : NULL,
        .bias = {biases & 1 ? round->inputs[0].rows : NULL,
                 biases & 2 ? round->inputs[1].rows : NULL},
    };
    xpd_operation_t operation;
    if (round->halves) {
        assert_ok(xpd_combine_publish(round->group, &in, NULL, &operation));
        assert_ok(xpd_combine_collect(round->group, operation, &out, NULL));
    } else {
        assert_ok(xpd_combine(round->group, &in, &out, NULL));
    }
    for (int token = 0; token < input->tokens; token++)
        check_sum(round, &out, token);
}

/* A dispatch and its repeat, each with a combine. */
static void run_round(round_t *round, uint64_t seed, uint32_t biases)
{
    round->capacity = CHOICES + (round->layout == XPD_LAYOUT_BY_EXPERT ? EXPERTS * ALIGNMENT : 0);
    for (int source = 0; source < RANKS; source++)
        make_routes(&round->inputs[source], next_random(&seed));
    xpd_handle_t handle = 0;
    for (int pass = 0; pass < 2; pass++) {
        for (int source = 0; source < RANKS; source++)
            make_rows(&round->inputs[source], round->dtype, next_random(&seed));
        handle = dispatch(round, handle);
        answer_and_combine(round, handle, biases);
    }
    assert_ok(xpd_handle_release(round->group, handle));
}

static void every_mode(xpd_group_t *group, const xpd_config_t *config)
{
    round_t round = {.group = group,
                     .info.size = sizeof round.info,
                     .rank = config->rank,
                     .dtype = config->dtype};
    assert_ok(xpd_group_info(group, &round.info));
    void *shared, *private = malloc(sizeof(output_t));
    assert_non_null(private);
    assert_ok(xpd_alloc(group, sizeof(output_t), &shared));

    uint64_t number = 0, own_seed = config->dtype * RANKS + config->rank;
    for (int layout = 0; layout <= XPD_LAYOUT_BY_TOKEN; layout++)
        for (int format = 0; format <= XPD_FORMAT_PREQUANTISED; format++)
            for (int unfolded = 0; unfolded <= (layout != XPD_LAYOUT_BY_TOKEN); unfolded++) {
                round.layout = layout;
                round.format = format;
                round.unfolded = unfolded;
                uint32_t own = next_random(&own_seed); /* Ranks may differ in these. */
                round.halves = own & 4;
                round.column_major = own & 8;
                round.output = own & 16 ? shared : private;
                run_round(&round, ++number, own & 3);
            }
    assert_ok(xpd_check(group));
    assert_ok(xpd_free(shared));
    free(private);
}

static void run_every_mode(xpd_dtype_t dtype, int32_t depth)
{
    run_ranks((xpd_config_t){.ranks = RANKS,
                             .experts = EXPERTS,
                             .top_k = TOP_K,
                             .hidden = HIDDEN,
                             .max_tokens = TOKENS,
                             .placement = placement,
                             .dtype = dtype,
                             .depth = depth},
              every_mode);
}

static void bf16_at_the_default_depth(UNUSED void **state)
{
    run_every_mode(XPD_BF16, 0);
}

static void fp16_at_depth_1(UNUSED void **state)
{
    run_every_mode(XPD_FP16, 1);
}

static void fp32_at_depth_3(UNUSED void **state)
{
    run_every_mode(XPD_FP32, 3);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        WITH_DAEMON(bf16_at_the_default_depth),
        WITH_DAEMON(fp16_at_depth_1),
        WITH_DAEMON(fp32_at_depth_3),
    };
    return cmocka_run_group_tests(tests, NULL, NULL) != 0;
}
