/* Shapes, placement, and that windows, boards and handles hold their parts at the limits. */
#include "proto/footprint.h"
#include "tests/c/check.h"

static const xpd_shape_t shapes[] = {
    {.ranks = 1, .experts = 1, .top_k = 1, .hidden = 1, .max_tokens = 1, .depth = 1},
    {.ranks = 1, .experts = 3, .top_k = 1, .hidden = 129, .max_tokens = 999, .depth = 2},
    {.ranks = 5, .experts = 3, .top_k = 3, .hidden = 7, .max_tokens = 9, .depth = 3},
    {XPD_MAX_RANKS, XPD_MAX_EXPERTS, 31, XPD_MAX_HIDDEN, XPD_MAX_TOKENS, XPD_FP32,
     .depth = XPD_MAX_DEPTH},
    {XPD_MAX_RANKS - 1, XPD_MAX_EXPERTS, XPD_MAX_TOP_K, XPD_MAX_HIDDEN, XPD_MAX_TOKENS,
     .depth = XPD_MAX_DEPTH, .folded_only = 1},
};

static int32_t placement[XPD_MAX_EXPERTS];

/* The addresses are made up, and never used. */
#define BASE (1ULL << 20)
#define OFFSET(pointer) ((uint64_t)(pointer)-BASE)

static xpd_view_t view_on_node(const xpd_shape_t *shape, uint32_t locals)
{
    xpd_view_t view;
    xpd_place_in_runs(shape, placement);
    assert_ok(xpd_shape_check(shape, placement));
    xpd_layout_plan(&view, shape, placement, locals, locals == shape->ranks ? 1 : 2);
    view.windows = view.boards = view.mirrors = view.outbox = view.host_board = BASE;
    return view;
}

static xpd_view_t view_of(const xpd_shape_t *shape)
{
    return view_on_node(shape, shape->ranks);
}

/* A collect of the group's own shape, with no array but its handle's. */
static xpd_job_t job_for(const xpd_view_t *view, uint32_t kind, uint32_t format, uint32_t flags)
{
    const xpd_shape_t *shape = &view->shape;
    const xpd_extents_t extents = xpd_view_extents(view);
    xpd_job_t job = {kind,
                     XPD_PHASE_COLLECT,
                     flags,
                     .max_tokens = shape->max_tokens,
                     .experts = shape->experts,
                     .top_k = shape->top_k,
                     .hidden = shape->hidden,
                     .dtype = shape->dtype,
                     .format = format,
                     .alignment = 1,
                     .max_received = 1,
                     .at = {BASE, BASE, BASE}};
    job.scale_words = format == XPD_FORMAT_PREQUANTISED
                          ? xpd_ceil_div(shape->hidden, 4)
                          : xpd_scale_words(shape->hidden, xpd_format_traits(format));
    uint64_t bytes[XPD_ARG_COUNT];
    assert_ok(xpd_job_check(&extents, 0, &job, bytes));
    return job;
}

static void a_parcel_holds_a_dispatch_of_any_format(UNUSED void **state)
{
    for (const xpd_shape_t *shape = shapes; shape < shapes + COUNT(shapes); shape++) {
        xpd_view_t view = view_of(shape);
        for (uint32_t format = 0; format < XPD_FORMAT_COUNT; format++) {
            xpd_job_t job = job_for(&view, XPD_KIND_DISPATCH, format, 0);
            /* A number that a client has overwritten names the last row. */
            char *row = xpd_ring_row(&view, &job, (char *)BASE, XPD_NONE);
            uint64_t bytes = job.row_bytes + 4 * job.scale_words;
            assert_int_equal(OFFSET(row) % 16, 0);
            assert_true(xpd_scales_offset(&job) >= job.row_bytes);
            assert_in_range(OFFSET(row) + xpd_extra_offset(&job), shape->max_tokens * bytes,
                            view.parcel_bytes);
        }
    }
}

static void a_parcel_holds_a_combine(UNUSED void **state)
{
    for (const xpd_shape_t *shape = shapes; shape < shapes + COUNT(shapes); shape++) {
        xpd_view_t view = view_of(shape);
        xpd_job_t job =
            job_for(&view, XPD_KIND_COMBINE, 0, shape->folded_only ? 0 : XPD_JOB_UNFOLDED);
        uint64_t rows = (uint64_t)shape->max_tokens * (shape->folded_only ? 1 : shape->top_k);
        assert_in_range(OFFSET(xpd_ring_row(&view, &job, (char *)BASE, XPD_NONE)) + job.row_bytes,
                        rows * job.row_bytes, view.parcel_bytes);
        view.vrank = shape->ranks - 1;
        char *last = xpd_parcel_from(&view, shape->depth - 1, xpd_vrank(&view, XPD_NONE));
        assert_int_equal(OFFSET(last) + view.parcel_bytes, shape->ranks * view.window_stride);
    }
}

static void mirrors_and_outboxes_fill_their_regions_without_overlap(UNUSED void **state)
{
    const xpd_shape_t *shape = &shapes[2];
    for (uint32_t locals = 1; locals < shape->ranks; locals++) {
        xpd_view_t view = view_on_node(shape, locals);
        bool mirror_taken[64] = {false}, outbox_taken[64] = {false};
        for (uint32_t i = locals * shape->depth; i < shape->ranks * shape->depth; i++) {
            uint32_t vrank = i / shape->depth, slot = i % shape->depth;
            uint64_t mirror = OFFSET(xpd_shared_parcel(&view, slot, vrank));
            uint64_t parcel = OFFSET(xpd_parcel_to(&view, slot, vrank));
            assert_true(mirror % view.slot_bytes == 0 && mirror < locals * view.mirror_stride);
            assert_true(parcel % view.parcel_bytes == 0 &&
                        parcel < xpd_role_bytes(&view, XPD_ROLE_OUTBOX));
            assert_false(mirror_taken[mirror / view.slot_bytes]);
            assert_false(outbox_taken[parcel / view.parcel_bytes]);
            mirror_taken[mirror / view.slot_bytes] = outbox_taken[parcel / view.parcel_bytes] =
                true;
        }
        uint32_t slot = shape->depth - 1, vrank = shape->ranks - 1;
        assert_true(OFFSET(xpd_released(&view, XPD_MAX_DEPTH)) <=
                    OFFSET(xpd_inbox_to(&view, 0, locals)));
        assert_int_equal(OFFSET(xpd_inbox_to(&view, slot, vrank)) + view.inbox_bytes,
                         OFFSET(xpd_landed_inbox(&view, 0, locals)));
        assert_int_equal(OFFSET(xpd_landed_inbox(&view, slot, vrank)) + view.inbox_bytes,
                         xpd_role_bytes(&view, XPD_ROLE_HOST_BOARD));
    }
}

static void partials_fill_the_window_after_its_slots(UNUSED void **state)
{
    xpd_shape_t shape = shapes[2];
    shape.folded_only = shape.node_folding = true;
    for (shape.round_rows = 0; shape.round_rows < shape.max_tokens / 2; shape.round_rows += 2) {
        shape.memory_budget = shape.round_rows;
        xpd_view_t view = view_on_node(&shape, 2);
        xpd_job_t job = job_for(&view, XPD_KIND_COMBINE, 0, 0);
        uint64_t end = view.window_stride + shape.depth * view.slot_bytes;
        for (uint32_t slot = 0; slot < shape.depth; slot++)
            for (uint32_t vrank = view.locals; vrank < shape.ranks; vrank++) {
                xpd_partials_t *partials = xpd_partials(&view, slot, 1, vrank);
                char *parcel = xpd_partials_parcel(&view, partials);
                assert_int_equal(OFFSET(partials), end);
                assert_true(OFFSET(xpd_partials_stamp(&view, &job, partials, job.ring_rows - 1) +
                                   1) <= OFFSET(parcel));
                end += view.partials_bytes;
                assert_true(OFFSET(xpd_ring_row(&view, &job, parcel, job.ring_rows - 1)) +
                                job.row_bytes <=
                            end);
            }
        assert_int_equal(end, 2 * view.window_stride);
    }
}

static void a_board_s_parts_do_not_overlap(UNUSED void **state)
{
    for (const xpd_shape_t *shape = shapes; shape < shapes + COUNT(shapes); shape++) {
        xpd_view_t view = view_of(shape);
        uint32_t slot = shape->depth - 1, rank = shape->ranks - 1, tokens = shape->max_tokens;
        uint32_t experts = xpd_ceil_div(shape->experts, shape->ranks), top_k = shape->top_k;
        xpd_inbox_t *first = xpd_inbox_from(&view, 0, 0), *last = xpd_inbox_from(&view, slot, rank);
        assert_true(OFFSET(xpd_counts(first) + experts) <=
                    OFFSET(xpd_route(&view, first, top_k, tokens, 0)));
        assert_true(OFFSET(xpd_choices(xpd_route(&view, first, top_k, tokens, tokens - 1)) +
                           top_k) <= OFFSET(xpd_inbox_from(&view, 0, 1)));
        assert_in_range(
            OFFSET(xpd_choices(xpd_route(&view, last, top_k, tokens, tokens - 1)) + top_k),
            16ULL * (top_k + 1) * tokens * shape->ranks * shape->depth, view.board_stride);
    }
}

static void a_handle_s_parts_do_not_overlap(UNUSED void **state)
{
    for (const xpd_shape_t *shape = shapes; shape < shapes + COUNT(shapes); shape++) {
        xpd_handle_arena_t arena = xpd_handle_arena(shape, 0);
        uint32_t top_k = shape->top_k, last = shape->ranks * shape->max_tokens - 1;
        const xpd_job_t job = {.tokens = shape->max_tokens,
                               .top_k = top_k,
                               .max_received = last + 1,
                               .at = {BASE, BASE + arena.sent, BASE + arena.received}};
        assert_true(OFFSET(xpd_handle_head(&job) + 1) <= OFFSET(xpd_counterpart(&job, 0)));
        assert_true(OFFSET(xpd_counterpart(&job, shape->ranks)) <= OFFSET(xpd_sent(&job, 0)));
        assert_true(OFFSET(xpd_numbers(&job, job.tokens)) <= OFFSET(xpd_received(&job, 0)));
        assert_true(!last || OFFSET(xpd_places(&job, 0) + top_k) <= OFFSET(xpd_received(&job, 1)));
        assert_in_range(OFFSET(xpd_places(&job, last) + top_k),
                        sizeof(xpd_place_t) * top_k * (last + 1), arena.stride);
    }
}

static void homes_in_runs_are_those_of_the_default_placement(UNUSED void **state)
{
    for (xpd_shape_t shape = {1, 1, .depth = 1}; shape.ranks < 9; shape.ranks++)
        for (shape.experts = 1; shape.experts < 30; shape.experts++) {
            xpd_home_t homes[30];
            xpd_place_in_runs(&shape, placement);
            xpd_layout_homes(&shape, placement, homes);
            for (uint32_t e = 0; e < shape.experts; e++) {
                xpd_home_t home = xpd_home_in_runs(shape.experts, shape.ranks, e);
                assert_memory_equal(&home, &homes[e], sizeof home);
            }
        }
}

static void windows_do_not_grow_with_the_experts(UNUSED void **state)
{
    xpd_shape_t many = shapes[2];
    many.experts = XPD_MAX_EXPERTS;
    assert_int_equal(view_of(&many).window_stride, view_of(&shapes[2]).window_stride);
}

static void experts_go_in_runs_or_by_table(UNUSED void **state)
{
    const xpd_shape_t shape = {3, 7, 1, 1, 1, .depth = 1};
    xpd_place_in_runs(&shape, placement);
    assert_memory_equal(placement, ((int32_t[]){0, 0, 0, 1, 1, 2, 2}), 7 * sizeof(int32_t));

    int32_t table[] = {2, 0, 2, 2, 0, 2, 0};
    const xpd_home_t wanted[] = {{2, 0}, {0, 0}, {2, 1}, {2, 2}, {0, 1}, {2, 3}, {0, 2}};
    xpd_home_t homes[COUNT(wanted)];
    assert_int_equal(xpd_layout_homes(&shape, table, homes), 4);
    assert_memory_equal(homes, wanted, sizeof wanted);
    table[5] = -1;
    assert_fails(xpd_shape_check(&shape, table), XPD_ERR_INVALID, "expert 5 on rank -1");
    table[5] = 3;
    assert_fails(xpd_shape_check(&shape, table), XPD_ERR_INVALID, "expert 5 on rank 3");
}

static void refuses_shapes_past_the_limits(UNUSED void **state)
{
    xpd_shape_t shape = shapes[0];
    const struct {
        uint32_t *field, most;
        const char *name;
    } limits[] = {
        {&shape.ranks, XPD_MAX_RANKS, "ranks is"},
        {&shape.experts, XPD_MAX_EXPERTS, "experts is"},
        {&shape.top_k, XPD_MAX_TOP_K, "top_k is"},
        {&shape.hidden, XPD_MAX_HIDDEN, "hidden is"},
        {&shape.max_tokens, XPD_MAX_TOKENS, "max_tokens is"},
        {&shape.depth, XPD_MAX_DEPTH, "depth is"},
    };
    for (size_t i = 0; i < COUNT(limits); i++) {
        *limits[i].field = 0;
        assert_fails(xpd_shape_check(&shape, NULL), XPD_ERR_INVALID, limits[i].name);
        *limits[i].field = limits[i].most + 1;
        assert_fails(xpd_shape_check(&shape, NULL), XPD_ERR_INVALID, limits[i].name);
        *limits[i].field = limits[i].most;
        assert_ok(xpd_shape_check(&shape, NULL));
        *limits[i].field = 1;
    }
    shape = shapes[3];
    shape.top_k = XPD_MAX_TOP_K;
    assert_fails(xpd_shape_check(&shape, NULL), XPD_ERR_INVALID, "2147483648");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_parcel_holds_a_dispatch_of_any_format),
        cmocka_unit_test(a_parcel_holds_a_combine),
        cmocka_unit_test(mirrors_and_outboxes_fill_their_regions_without_overlap),
        cmocka_unit_test(partials_fill_the_window_after_its_slots),
        cmocka_unit_test(a_board_s_parts_do_not_overlap),
        cmocka_unit_test(a_handle_s_parts_do_not_overlap),
        cmocka_unit_test(homes_in_runs_are_those_of_the_default_placement),
        cmocka_unit_test(windows_do_not_grow_with_the_experts),
        cmocka_unit_test(experts_go_in_runs_or_by_table),
        cmocka_unit_test(refuses_shapes_past_the_limits),
    };
    return cmocka_run_group_tests(tests, NULL, NULL) != 0;
}
