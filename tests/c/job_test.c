/* The check that stands between a client's job and the kernels. */
#include "kernels/collective.h"
#include "tests/c/check.h"

#define WHOLE (XPD_PHASE_PUBLISH | XPD_PHASE_COLLECT)

static const xpd_extents_t extents = {
    .shape = {.ranks = 4,
              .experts = 12,
              .top_k = 2,
              .hidden = 130,
              .max_tokens = 8,
              .depth = 2,
              .exchange_bytes = 64},
    .local_experts = 3,
    .routes_bytes = 8 * 3 * 16,
    .parcel_bytes = 16 * 272,
};

/* 5 tokens and a capacity of 7, with every array given that such a group may have. */
static xpd_job_t job_of(uint32_t kind, uint32_t phases)
{
    xpd_job_t job = {.kind = kind,
                     .phases = phases,
                     .tokens = 5,
                     .max_tokens = 8,
                     .experts = 12,
                     .top_k = 2,
                     .hidden = 130,
                     .capacity = 7,
                     .alignment = 1,
                     .max_received = 32};
    for (int arg = 0; arg < XPD_ARG_COUNT; arg++)
        job.at[arg] = arg == XPD_ARG_OUT_LACKING ? 0 : 4096;
    return job;
}

static xpd_status_t check(xpd_job_t job)
{
    uint64_t bytes[XPD_ARG_COUNT];
    return xpd_job_check(&extents, 0, &job, bytes);
}

/* Arrays that are not listed must have been cleared. */
#define assert_sizes(job, ...)                                                                     \
    check_sizes(job, (uint64_t[XPD_ARG_COUNT]){[XPD_ARG_HANDLE] = 256,                             \
                                               [XPD_ARG_SENT] = (job).tokens ? 256 : 0,            \
                                               [XPD_ARG_RECEIVED] = 1024,                          \
                                               __VA_ARGS__})

static void check_sizes(xpd_job_t job, const uint64_t *wanted)
{
    uint64_t bytes[XPD_ARG_COUNT];
    assert_ok(xpd_job_check(&extents, 0, &job, bytes));
    for (int arg = 0; arg < XPD_ARG_COUNT; arg++) {
        assert_int_equal(bytes[arg], wanted[arg]);
        assert_int_equal(job.at[arg], wanted[arg] ? 4096 : 0);
    }
}

static void sizes_a_dispatch_s_inputs(UNUSED void **state)
{
    xpd_job_t job = job_of(XPD_KIND_DISPATCH, XPD_PHASE_PUBLISH);
    assert_sizes(job, [XPD_ARG_ROWS] = 1300, [XPD_ARG_IDS] = 40, [XPD_ARG_WEIGHTS] = 40,
                 [XPD_ARG_IN_RANK] = 20);
    job.flags = XPD_JOB_IDS_64;
    job.at[XPD_ARG_WEIGHTS] = job.at[XPD_ARG_IN_RANK] = 0;
    assert_sizes(job, [XPD_ARG_ROWS] = 1300, [XPD_ARG_IDS] = 80);
    job.flags = XPD_JOB_REPEAT;
    assert_sizes(job, [XPD_ARG_ROWS] = 1300);

    job.format = XPD_FORMAT_PREQUANTISED;
    job.scale_words = 3;
    job.scale_token_stride = 1;
    job.scale_word_stride = 100;
    assert_sizes(job, [XPD_ARG_ROWS] = 650, [XPD_ARG_SCALES] = 4 * (4 + 200 + 1));
    job.tokens = 0;
    assert_sizes(job, [XPD_ARG_ROWS] = 0);
}

static void sizes_a_dispatch_s_outputs(UNUSED void **state)
{
#define COUNTS                                                                                     \
    [XPD_ARG_OUT_COUNTS] = 12, [XPD_ARG_OUT_SOURCE_COUNTS] = 16, [XPD_ARG_OUT_ALL_COUNTS] = 64
    assert_sizes(job_of(XPD_KIND_DISPATCH, XPD_PHASE_COUNT), [XPD_ARG_OUT_COUNTS] = 12,
                 [XPD_ARG_OUT_SOURCE_COUNTS] = 20);

    xpd_job_t job = job_of(XPD_KIND_DISPATCH, XPD_PHASE_COLLECT);
    assert_sizes(
        job, COUNTS, [XPD_ARG_OUT_RUNS] = 24, [XPD_ARG_OUT_ROWS] = 7 * 260,
        [XPD_ARG_OUT_OFFSETS] = 12, [XPD_ARG_OUT_SOURCES] = 28, [XPD_ARG_OUT_WEIGHTS] = 28);
    job.layout = XPD_LAYOUT_BY_TOKEN;
    job.flags = XPD_JOB_OUT_IDS_64;
    assert_sizes(job, COUNTS, [XPD_ARG_OUT_ROWS] = 7 * 260, [XPD_ARG_OUT_IDS] = 112,
                 [XPD_ARG_OUT_RUNS] = 24, [XPD_ARG_OUT_SOURCES] = 28, [XPD_ARG_OUT_WEIGHTS] = 56);
    job.layout = XPD_LAYOUT_BY_EXPERT_PADDED;
    job.format = XPD_FORMAT_FP8;
    job.scale_words = 2;
    assert_sizes(job, COUNTS, [XPD_ARG_OUT_ROWS] = 21 * 130, [XPD_ARG_OUT_SCALES] = 21 * 8,
                 [XPD_ARG_OUT_RUNS] = 24, [XPD_ARG_OUT_OFFSETS] = 12, [XPD_ARG_OUT_SOURCES] = 84,
                 [XPD_ARG_OUT_WEIGHTS] = 84);
}

static void sizes_a_combine(UNUSED void **state)
{
#define SUMS [XPD_ARG_OUT_ROWS] = 1300, [XPD_ARG_BIAS_0] = 1300, [XPD_ARG_BIAS_1] = 1300
    assert_sizes(job_of(XPD_KIND_COMBINE, XPD_PHASE_PUBLISH), [XPD_ARG_ROWS] = 7 * 260);
    assert_sizes(job_of(XPD_KIND_COMBINE, XPD_PHASE_COLLECT), SUMS);
    xpd_job_t job = job_of(XPD_KIND_COMBINE, WHOLE);
    job.flags = XPD_JOB_UNFOLDED;
    assert_sizes(job, SUMS, [XPD_ARG_ROWS] = 7 * 260, [XPD_ARG_WEIGHTS] = 40);
}

static void sizes_do_not_wrap_at_the_limits(UNUSED void **state)
{
    xpd_extents_t large = extents;
    large.parcel_bytes = 1ULL << 33;
    large.routes_bytes = XPD_MAX_TOKENS * 3 * 16;
    xpd_job_t job = job_of(XPD_KIND_DISPATCH, WHOLE);
    job.tokens = job.max_tokens = XPD_MAX_TOKENS;
    job.hidden = XPD_MAX_HIDDEN;
    job.dtype = XPD_FP32;
    job.capacity = INT32_MAX;
    uint64_t bytes[XPD_ARG_COUNT];
    assert_ok(xpd_job_check(&large, 0, &job, bytes));
    assert_int_equal(bytes[XPD_ARG_ROWS], 1ULL << 33);
    assert_int_equal(bytes[XPD_ARG_OUT_ROWS], (uint64_t)INT32_MAX << 17);
    job.layout = XPD_LAYOUT_BY_EXPERT_PADDED;
    assert_fails(xpd_job_check(&large, 0, &job, bytes), XPD_ERR_INVALID, "6442450941");
}

static void refuses_each_bad_field(UNUSED void **state)
{
#define FIELD(name) offsetof(xpd_job_t, name)
    const struct {
        size_t offset;
        int32_t value;
        const char *text;
    } cases[] = {
        {FIELD(kind), 0, "kind is 0"},
        {FIELD(kind), 1000, "kind is 1000"},
        {FIELD(phases), 0, "phases is 0"},
        {FIELD(phases), 5, "phases is 5"},
        {FIELD(ticket), 2, "ticket is 2"},
        {FIELD(tokens), 9, "9 tokens"},
        {FIELD(tokens), -1, "-1 tokens"},
        {FIELD(max_tokens), XPD_MAX_CALL_TOKENS + 1, "max_tokens is 262145"},
        {FIELD(experts), 13, "experts is 13"},
        {FIELD(experts), 8, "local experts is 0"},
        {FIELD(top_k), 33, "top_k is 33"},
        {FIELD(top_k), 4, "room for 4 tokens"},
        {FIELD(hidden), 0, "hidden is 0"},
        {FIELD(hidden), 500, "room for 4 tokens"},
        {FIELD(dtype), 3, "dtype is 3"},
        {FIELD(extra_bytes), -1, "extra_bytes is -1"},
        {FIELD(max_received), 0, "max_received is 0"},
        {FIELD(format), 15, "format is 15"},
        {FIELD(format), XPD_FORMAT_FP8, "scale_words is 0"},
        {FIELD(scale_words), 1, "scale_words is 1"},
        {FIELD(scale_token_stride), -1, "scale_token_stride is -1"},
        {FIELD(scale_word_stride), -1, "scale_word_stride is -1"},
        {FIELD(layout), 3, "layout is 3"},
        {FIELD(capacity), -1, "capacity is -1"},
        {FIELD(alignment), 0, "alignment is 0"},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        xpd_job_t job = job_of(XPD_KIND_DISPATCH, WHOLE);
        memcpy((char *)&job + cases[i].offset, &cases[i].value, sizeof cases[i].value);
        assert_fails(check(job), XPD_ERR_INVALID, cases[i].text);
    }
}

static void refuses_fields_that_conflict(UNUSED void **state)
{
    assert_fails(check(job_of(XPD_KIND_COMBINE, XPD_PHASE_COUNT)), XPD_ERR_INVALID, "phases");
    xpd_job_t job = job_of(XPD_KIND_COMBINE, WHOLE);
    uint64_t bytes[XPD_ARG_COUNT];
    xpd_extents_t folded = extents;
    folded.shape.folded_only = 1;
    job.flags = XPD_JOB_UNFOLDED;
    assert_fails(xpd_job_check(&folded, 0, &job, bytes), XPD_ERR_INVALID, "folded_only");
    job.layout = XPD_LAYOUT_BY_TOKEN;
    assert_fails(check(job), XPD_ERR_INVALID, "by_token");
    job.alignment = 4;
    assert_fails(check(job), XPD_ERR_INVALID, "alignment 4");
}

static void refuses_missing_and_misaligned_arrays(UNUSED void **state)
{
    const xpd_arg_t required[] = {XPD_ARG_HANDLE, XPD_ARG_ROWS, XPD_ARG_IDS, XPD_ARG_OUT_ROWS};
    for (size_t i = 0; i < COUNT(required); i++) {
        xpd_job_t job = job_of(XPD_KIND_DISPATCH, WHOLE);
        job.at[required[i]] = 0;
        assert_fails(check(job), XPD_ERR_INVALID, "is NULL");
        job.at[required[i]] = 4097;
        assert_fails(check(job), XPD_ERR_INVALID, "not aligned");
    }
}

static void only_a_group_that_masks_says_what_it_lacks(UNUSED void **state)
{
    xpd_job_t job = job_of(XPD_KIND_COMBINE, WHOLE);
    job.at[XPD_ARG_OUT_LACKING] = 4096;
    assert_fails(check(job), XPD_ERR_INVALID, "on_failure mask");
    xpd_extents_t masking = extents;
    masking.shape.on_failure = XPD_ON_FAILURE_MASK;
    uint64_t bytes[XPD_ARG_COUNT];
    assert_ok(xpd_job_check(&masking, 0, &job, bytes));
    assert_int_equal(bytes[XPD_ARG_OUT_LACKING], 4 * sizeof(int32_t));
}

static xpd_job_t pass_of(uint32_t pass, uint64_t in_bytes, uint64_t out_bytes)
{
    xpd_job_t job = job_of(XPD_KIND_ALL_REDUCE, WHOLE);
    job.reduce.pass = pass;
    job.in_bytes = in_bytes;
    job.out_bytes = out_bytes;
    return job;
}

static void sizes_the_collectives(UNUSED void **state)
{
#define BARE [XPD_ARG_HANDLE] = XPD_BARE_HANDLE_BYTES
    check_sizes(job_of(XPD_KIND_BARRIER, WHOLE), (uint64_t[XPD_ARG_COUNT]){BARE});
    check_sizes(pass_of(XPD_PASS_SCATTER, 256, 64),
                (uint64_t[XPD_ARG_COUNT]){BARE, [XPD_ARG_ROWS] = 256, [XPD_ARG_OUT_ROWS] = 64});
    check_sizes(pass_of(XPD_PASS_GATHER, 0, 2),
                (uint64_t[XPD_ARG_COUNT]){BARE, [XPD_ARG_OUT_ROWS] = 2});
    xpd_job_t job = job_of(XPD_KIND_EXCHANGE, WHOLE);
    job.in_bytes = 1ULL << 40;
    job.exchange.moves[XPD_SENDS] = 2;
    job.exchange.moves[XPD_RECEIVES] = 3;
    check_sizes(job,
                (uint64_t[XPD_ARG_COUNT]){
                    BARE, [XPD_ARG_ROWS] = 1ULL << 40, [XPD_ARG_MOVES] = 5 * sizeof(xpd_move_t)});
}

static void refuses_collectives_that_pass_their_parcels(UNUSED void **state)
{
    assert_fails(check(job_of(XPD_KIND_BARRIER, XPD_PHASE_PUBLISH)), XPD_ERR_INVALID, "no halves");
    assert_fails(check(pass_of(3, 2, 2)), XPD_ERR_INVALID, "pass is 3");
    assert_fails(check(pass_of(XPD_PASS_DIRECT, 3, 3)), XPD_ERR_INVALID, "whole bfloat16");
    assert_fails(check(pass_of(XPD_PASS_DIRECT, 66, 64)), XPD_ERR_INVALID, "is 66");
    assert_fails(check(pass_of(XPD_PASS_DIRECT, 64, 66)), XPD_ERR_INVALID, "is 66");
    assert_fails(check(pass_of(XPD_PASS_DIRECT, 1ULL << 32, 0)), XPD_ERR_INVALID, "4294967296");
    assert_fails(check(pass_of(XPD_PASS_SCATTER, 258, 64)), XPD_ERR_INVALID, "is 80");
    assert_fails(check(pass_of(XPD_PASS_SCATTER, 256, 66)), XPD_ERR_INVALID, "is 66");
    assert_fails(check(pass_of(XPD_PASS_GATHER, 66, 256)), XPD_ERR_INVALID, "is 66");
    assert_fails(check(pass_of(XPD_PASS_GATHER, 64, 258)), XPD_ERR_INVALID, "is 80");
    xpd_job_t job = job_of(XPD_KIND_EXCHANGE, WHOLE);
    job.exchange.pages[XPD_RECEIVES] = 1;
    assert_fails(check(job), XPD_ERR_INVALID, "pages is 1");
}

static void a_bad_move_is_kept_within_its_array_and_parcel(UNUSED void **state)
{
    const xpd_move_t table[] = {{.offset = 90, .bytes = 10, .place = 48, .peer = 3},
                                {.offset = 91, .bytes = 10, .peer = 4},
                                {.offset = UINT64_MAX, .bytes = 10},
                                {.bytes = UINT32_MAX, .place = 17},
                                {.bytes = 10, .place = UINT32_MAX}};
    const uint32_t kept[] = {10, 0, 0, 48, 0};
    const xpd_view_t view = {.shape = extents.shape};
    xpd_job_t job = job_of(XPD_KIND_EXCHANGE, WHOLE);
    job.in_bytes = 100;
    job.at[XPD_ARG_MOVES] = (uint64_t)table;
    for (uint32_t i = 0; i < COUNT(table); i++) {
        xpd_move_t move = xpd_move(&view, &job, XPD_SENDS, i);
        assert_int_equal(move.bytes, kept[i]);
        assert_true(move.peer < 4 && move.place % 16 == 0 && move.place + move.bytes <= 64);
    }
}

static void the_abort_word_only_falls(UNUSED void **state)
{
    static xpd_control_t control;
    const uint64_t asked[] = {5, 7, 1, 2}, expected[] = {5, 5, 1, 1};
    for (size_t i = 0; i < COUNT(asked); i++) {
        xpd_control_abort(&control, asked[i]);
        assert_int_equal(control.abort_from, expected[i]);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(sizes_a_dispatch_s_inputs),
        cmocka_unit_test(sizes_a_dispatch_s_outputs),
        cmocka_unit_test(sizes_a_combine),
        cmocka_unit_test(sizes_do_not_wrap_at_the_limits),
        cmocka_unit_test(refuses_each_bad_field),
        cmocka_unit_test(refuses_fields_that_conflict),
        cmocka_unit_test(refuses_missing_and_misaligned_arrays),
        cmocka_unit_test(only_a_group_that_masks_says_what_it_lacks),
        cmocka_unit_test(sizes_the_collectives),
        cmocka_unit_test(refuses_collectives_that_pass_their_parcels),
        cmocka_unit_test(a_bad_move_is_kept_within_its_array_and_parcel),
        cmocka_unit_test(the_abort_word_only_falls),
    };
    return cmocka_run_group_tests(tests, NULL, NULL) != 0;
}
