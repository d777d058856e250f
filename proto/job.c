#include "proto/job.h"

#include "base/error.h"
#include "proto/collective.h"
#include "proto/handle.h"

#include <assert.h>
#include <inttypes.h>

static_assert(3 * (XPD_MAX_CALL_TOKENS + 3) < XPD_STEP_READ, "a chunk may be one token");
static_assert(XPD_FORMAT_COUNT <= 16, "a signature has four bits for the format");
static_assert(XPD_MAX_HIDDEN <= 1 << 15, "xpd_block_log2() gives a row one block");
static_assert(XPD_KINDS <= XPD_OPERATION_MASKED, "a signature has four bits for the kind");

#define NAME(kind, name, ...) name,
#define PHRASE(kind, name, phrase, ...) phrase,
const char *const xpd_kind_names[] = {"", XPD_OPERATIONS(NAME)};
const char *const xpd_kind_phrases[] = {"", XPD_OPERATIONS(PHRASE)};

typedef struct {
    const char *name;
    uint64_t elements;
    uint32_t element_bytes;
    bool required;
} array_t;

/* A job that is being checked, and the arrays that it needs. */
typedef struct {
    const xpd_extents_t *extents;
    const xpd_shape_t *shape;
    uint32_t experts; /* The rank's, in this call. */
    array_t arrays[XPD_ARG_COUNT];
} check_t;

uint32_t xpd_row_stride(uint32_t row_bytes, uint32_t side_bytes)
{
    uint64_t row = xpd_round_up(row_bytes, 16);
    return (uint32_t)xpd_round_up(row + side_bytes, row % XPD_LINE ? 16 : XPD_LINE);
}

uint32_t xpd_experts_here(const xpd_extents_t *extents, uint32_t rank, uint32_t experts)
{
    uint32_t ranks = extents->shape.ranks;
    return experts == extents->shape.experts ? extents->local_experts
                                             : experts / ranks + (rank < experts % ranks);
}

/* Callers pass signed values, so a negative one is shown as they wrote it. */
#define CHECK(field, low, high) XPD_TRY(xpd_check_range(#field, (int32_t)job->field, low, high))

static xpd_status_t check_shape(const xpd_shape_t *shape, const xpd_job_t *job)
{
    bool dispatches = job->kind == XPD_KIND_DISPATCH, opaque = job->traits & XPD_IS_OPAQUE;
    if (dispatches || job->format != XPD_COMBINE_FORMAT)
        CHECK(format, 0, dispatches ? XPD_FORMAT_COUNT - 1 : XPD_FORMAT_PLAIN);
    CHECK(experts, 1, shape->experts);
    CHECK(top_k, 1, XPD_MAX_TOP_K);
    CHECK(hidden, 1, XPD_MAX_HIDDEN * (opaque ? 4 : 1));
    CHECK(dtype, 0, XPD_FP32);
    uint32_t words = xpd_scale_words(job->hidden, job->traits);
    CHECK(scale_words, words, opaque ? xpd_ceil_div(job->hidden, 4) : words);
    CHECK(scale_token_stride, 0, opaque ? INT32_MAX : 0);
    CHECK(scale_word_stride, 0, opaque ? INT32_MAX : 0);
    CHECK(extra_bytes, 0, XPD_MAX_EXTRA_BYTES);
    if (!dispatches && job->extra_bytes % sizeof(float))
        return xpd_fail(XPD_ERR_INVALID,
                        "a combine sums its extra as float32, so %u bytes of it "
                        "are not whole",
                        job->extra_bytes);
    /* Row numbers and counts are int32. */
    uint32_t most = xpd_min(XPD_MAX_CALL_TOKENS, INT32_MAX / (shape->ranks * job->top_k));
    if (job->tokens > most && xpd_streams(shape))
        return xpd_fail(XPD_ERR_INVALID,
                        "%d tokens, but a call of %u ranks with top_k %u takes 0 "
                        "to %u",
                        (int32_t)job->tokens, shape->ranks, job->top_k, most);
    CHECK(max_tokens, 1, most);
    if (job->tokens > job->max_tokens)
        return xpd_fail(XPD_ERR_INVALID, "%d tokens, but this group takes 0 to %u (max_tokens)",
                        (int32_t)job->tokens, job->max_tokens);
    CHECK(max_received, 1, INT32_MAX);
    return XPD_OK;
}

static xpd_status_t check_layout(const xpd_shape_t *shape, const xpd_job_t *job, uint32_t experts)
{
    CHECK(layout, 0, XPD_LAYOUT_COUNT - 1);
    CHECK(capacity, 0, INT32_MAX);
    XPD_TRY(xpd_check_range("local experts * capacity", (int64_t)xpd_job_rows(job, experts), 0,
                            INT32_MAX));
    CHECK(alignment, 1, XPD_MAX_ALIGNMENT);
    if (job->alignment > 1 && !xpd_layout_is(job->layout, XPD_IS_PACKED))
        return xpd_fail(XPD_ERR_INVALID, "alignment %u needs layout by_expert, not %s",
                        job->alignment, xpd_layout_names[job->layout]);
    if (!(job->flags & (XPD_JOB_UNFOLDED | XPD_JOB_WEIGHTS)))
        return XPD_OK;
    if ((shape->folded_only && (job->flags & XPD_JOB_UNFOLDED)) || job->kind != XPD_KIND_COMBINE)
        return xpd_fail(XPD_ERR_INVALID, "an unfolded combine (weights given at combine) does "
                                         "not fit a group that joined with folded_only");
    if (xpd_layout_is(job->layout, XPD_IS_BY_TOKEN))
        return xpd_fail(XPD_ERR_INVALID, "an unfolded combine needs one row per choice, but "
                                         "the dispatch's layout was by_token");
    return XPD_OK;
}

void xpd_job_size_rows(xpd_job_t *job)
{
    bool packs = xpd_job_packs(job);
    job->row_bytes = xpd_row_bytes(job->hidden, job->dtype, packs ? XPD_IS_FLOATS : job->traits);
    job->stride =
        packs ? xpd_row_stride(job->hidden,
                               xpd_packed_bytes(job) - xpd_exponents_offset(job) + job->extra_bytes)
              : xpd_row_stride(job->row_bytes, 4 * job->scale_words + job->extra_bytes);
    job->row_offset = 0;
}

static xpd_status_t fit_rings(const xpd_extents_t *extents, xpd_job_t *job)
{
    uint32_t rows = job->flags & XPD_JOB_UNFOLDED ? job->top_k : 1;
    xpd_job_size_rows(job);
    job->ring_tokens = (uint32_t)xpd_smaller(extents->parcel_bytes / ((uint64_t)job->stride * rows),
                                             extents->routes_bytes / (16 * (job->top_k + 1)));
    job->ring_rows = job->ring_tokens * rows;
    bool streams = xpd_streams(&extents->shape);
    uint32_t needed = streams ? XPD_RING_CHUNKS : xpd_larger(job->tokens, 1);
    if (job->ring_tokens >= needed)
        return XPD_OK;
    return xpd_fail(XPD_ERR_INVALID,
                    "the group has room for %u tokens with top_k %u and rows of %u bytes, but this "
                    "call needs it for %u; join with a larger max_tokens or %s memory_budget",
                    job->ring_tokens, job->top_k, job->stride, needed, streams ? "a larger" : "a");
}

static void sign(xpd_job_t *job)
{
    job->signature = (xpd_signature_t){.operation = job->kind, .tag = job->tag};
    if (job->kind == XPD_KIND_ALL_REDUCE)
        job->signature.operation |= job->reduce.op << 4 | job->reduce.pass << 8 | job->dtype << 12;
    if (xpd_job_is_collective(job))
        return;
    uint32_t mode = (job->flags & XPD_JOB_REPEAT ? XPD_MODE_REPEAT : 0) |
                    (job->flags & XPD_JOB_UNFOLDED ? XPD_MODE_UNFOLDED : 0) |
                    (job->flags & XPD_JOB_IN_PLACE ? XPD_MODE_IN_PLACE : 0) |
                    (job->flags & XPD_JOB_WEIGHTS ? XPD_MODE_WEIGHTS : 0);
    job->signature.operation |= job->format << 4 | mode << 8 | job->dtype << 12 | job->top_k << 16;
    job->signature.shape = job->hidden | job->experts << 19;
    job->signature.side = job->scale_words | job->extra_bytes << 16;
}

static xpd_status_t check_in_place(const xpd_shape_t *shape, const xpd_job_t *job, uint64_t rows)
{
    uint64_t size = shape->in_place_bytes, bytes = rows * job->row_bytes;
    if (!size)
        return xpd_fail(XPD_ERR_INVALID, "in_place needs a group that joined with in_place_bytes");
    if (job->kind == XPD_KIND_DISPATCH && !xpd_layout_is(job->layout, XPD_IS_BY_TOKEN))
        return xpd_fail(XPD_ERR_INVALID, "a dispatch in place needs layout by_token, not %s",
                        xpd_layout_names[job->layout]);
    if (!bytes)
        return XPD_OK;
    if (job->area_offset > size)
        return xpd_fail(XPD_ERR_INVALID, "rows must lie in the in-place area");
    if (bytes > size - job->area_offset)
        return xpd_fail(XPD_ERR_INVALID,
                        "rows take %" PRIu64 " bytes from byte %" PRIu64
                        " of the in-place area, which has %" PRIu64,
                        bytes, job->area_offset, size);
    if (job->area_offset % 16)
        return xpd_fail(XPD_ERR_INVALID, "rows in the in-place area must be aligned to 16 bytes");
    return XPD_OK;
}

static xpd_status_t check_collective(check_t *check, xpd_job_t *job)
{
    if (job->phases != (XPD_PHASE_PUBLISH | XPD_PHASE_COLLECT))
        return xpd_fail(XPD_ERR_INVALID, "the job's phases is %u, but a collective has no halves",
                        job->phases);
    job->stride = 1; /* Its parcels are rings of bytes, which never wrap. */
    job->ring_rows = check->shape->exchange_bytes;
    job->top_k = job->ring_tokens = 0;
    check->arrays[XPD_ARG_HANDLE].elements = XPD_BARE_HANDLE_BYTES / 16;
    return XPD_OK;
}

static void in_and_out(const xpd_job_t *job, uint32_t element, array_t *arrays)
{
    arrays[XPD_ARG_ROWS] = (array_t){"in", job->in_bytes / element, element, true};
    arrays[XPD_ARG_OUT_ROWS] = (array_t){"out", job->out_bytes / element, element, true};
}

static xpd_status_t check_all_reduce(check_t *check, xpd_job_t *job)
{
    XPD_TRY(check_collective(check, job));
    CHECK(dtype, 0, XPD_FP32);
    XPD_TRY(xpd_check_range("op", job->reduce.op, 0, XPD_REDUCE_MAX));
    XPD_TRY(xpd_check_range("the job's pass", job->reduce.pass, 0, XPD_PASS_GATHER));
    const uint64_t sizes[] = {job->in_bytes, job->out_bytes};
    const uint32_t sliced_in[] = {XPD_PASS_SCATTER, XPD_PASS_GATHER};
    for (int i = 0; i < 2; i++) {
        XPD_TRY(xpd_check_range("a pass's bytes", (int64_t)sizes[i], 0, XPD_MAX_EXCHANGE_BYTES));
        uint32_t bytes = (uint32_t)sizes[i];
        if (bytes % xpd_dtype_bytes(job->dtype))
            return xpd_fail(XPD_ERR_INVALID, "a pass's %u bytes are not whole %s elements", bytes,
                            xpd_dtype_names[job->dtype]);
        if (job->reduce.pass == sliced_in[i])
            bytes = xpd_slice(bytes, check->shape->ranks, 0).bytes;
        XPD_TRY(xpd_check_range("a parcel's bytes", bytes, 0, check->shape->exchange_bytes));
    }
    in_and_out(job, xpd_dtype_bytes(job->dtype), check->arrays);
    return XPD_OK;
}

static xpd_status_t check_exchange(check_t *check, xpd_job_t *job)
{
    XPD_TRY(check_collective(check, job));
    int64_t full_pages = (int64_t)check->shape->ranks * check->shape->exchange_bytes / XPD_PAGE;
    for (int side = XPD_SENDS; side <= XPD_RECEIVES; side++) {
        int64_t moves = job->exchange.moves[side];
        XPD_TRY(xpd_check_range("the job's moves", moves, 0, INT32_MAX));
        /* Full parcels, and a short last page for every move. */
        XPD_TRY(
            xpd_check_range("the job's pages", job->exchange.pages[side], 0, full_pages + moves));
    }
    uint64_t moves = (uint64_t)job->exchange.moves[0] + job->exchange.moves[1];
    check->arrays[XPD_ARG_MOVES] = (array_t){"the table", moves * sizeof(xpd_move_t) / 8, 8, true};
    in_and_out(job, 1, check->arrays);
    return XPD_OK;
}

/* Whether the job reads its input. A collect does if it publishes later chunks. */
static bool publishes(const xpd_shape_t *shape, const xpd_job_t *job)
{
    uint32_t tokens = job->kind == XPD_KIND_DISPATCH ? job->tokens : job->max_tokens;
    return (job->phases & XPD_PHASE_PUBLISH) ||
           (job->phases == XPD_PHASE_COLLECT && xpd_later_chunks(shape, job, tokens));
}

static void dispatch_inputs(const xpd_shape_t *shape, const xpd_job_t *job, array_t *arrays)
{
    bool opaque = job->traits & XPD_IS_OPAQUE;
    uint64_t tokens = job->tokens;
    arrays[XPD_ARG_ROWS] =
        (array_t){"rows", tokens * job->hidden, opaque ? 1 : xpd_dtype_bytes(job->dtype), true};
    arrays[XPD_ARG_EXTRA] = (array_t){"extra", tokens * job->extra_bytes, 1, true};
    if (opaque && tokens && job->scale_words) {
        uint64_t last = (tokens - 1) * job->scale_token_stride +
                        (uint64_t)(job->scale_words - 1) * job->scale_word_stride;
        arrays[XPD_ARG_SCALES] = (array_t){"scales", last + 1, 4, true};
    } else if (job->traits & XPD_IS_TWO_LEVEL) {
        arrays[XPD_ARG_SCALES] = (array_t){"global_scale", 1, 4, true};
    }
    if ((job->phases & XPD_PHASE_PUBLISH) && !(job->flags & XPD_JOB_REPEAT)) {
        uint32_t id_bytes = job->flags & XPD_JOB_IDS_64 ? 8 : 4;
        arrays[XPD_ARG_IDS] = (array_t){"ids", tokens * job->top_k, id_bytes, true};
        arrays[XPD_ARG_WEIGHTS] = (array_t){"weights", tokens * job->top_k, 4, false};
        arrays[XPD_ARG_IN_RANK] = (array_t){"in_rank", tokens * shape->ranks, 1, false};
    }
}

static void dispatch_outputs(const xpd_shape_t *shape, const xpd_job_t *job, uint32_t local_experts,
                             array_t *arrays)
{
    uint64_t experts = xpd_larger(local_experts, job->local_experts);
    arrays[XPD_ARG_OUT_COUNTS] = (array_t){"counts", experts, 4, false};
    uint64_t ranks = shape->ranks;
    bool counts = job->phases == XPD_PHASE_COUNT;
    arrays[XPD_ARG_OUT_SOURCE_COUNTS] = (array_t){"source_counts", ranks + counts, 4, false};
    if (counts)
        return;
    arrays[XPD_ARG_OUT_ALL_COUNTS] = (array_t){"all_counts", ranks * ranks, 4, false};
    uint64_t rows = xpd_job_rows(job, local_experts);
    uint32_t element = job->traits & XPD_IS_FLOATS ? xpd_dtype_bytes(job->dtype) : 1;
    uint64_t scaled = rows ? rows / job->capacity * xpd_scale_capacity(job) : 0;
    if (!xpd_job_is_in_place(job))
        arrays[XPD_ARG_OUT_ROWS] =
            (array_t){"the output's rows", rows * (job->row_bytes / element), element, true};
    arrays[XPD_ARG_OUT_SCALES] =
        (array_t){"the output's scales", scaled * job->scale_words, 4, true};
    arrays[XPD_ARG_OUT_EXTRA] = (array_t){"the output's extra", rows * job->extra_bytes, 1, true};
    arrays[XPD_ARG_OUT_RUNS] = (array_t){"runs", 2 * xpd_larger(experts, 1), 4, false};
    arrays[XPD_ARG_OUT_SOURCES] = (array_t){"sources", rows, 4, false};
    arrays[XPD_ARG_OUT_WEIGHTS] = (array_t){"the output's weights", rows, 4, false};
    if (xpd_layout_is(job->layout, XPD_IS_BY_TOKEN)) {
        uint32_t id_bytes = job->flags & XPD_JOB_OUT_IDS_64 ? 8 : 4;
        arrays[XPD_ARG_OUT_IDS] = (array_t){"the output's ids", rows * job->top_k, id_bytes, false};
        arrays[XPD_ARG_OUT_WEIGHTS].elements *= job->top_k;
    } else {
        arrays[XPD_ARG_OUT_OFFSETS] = (array_t){"offsets", experts, 4, false};
    }
}

/* Of a dispatch or a combine. */
static xpd_status_t check_routed(check_t *check, xpd_job_t *job)
{
    const xpd_shape_t *shape = check->shape;
    array_t *arrays = check->arrays;
    uint32_t experts = check->experts;
    job->traits = xpd_format_traits(job->format);
    job->scale_step = job->flags & XPD_JOB_SWIZZLED       ? XPD_TILE_ROWS
                      : job->flags & XPD_JOB_COLUMN_MAJOR ? job->capacity
                                                          : 1;
    XPD_TRY(check_shape(shape, job));
    XPD_TRY(xpd_check_range("the job's local experts", job->local_experts,
                            job->experts == shape->experts ? 0 : experts,
                            job->experts == shape->experts ? shape->experts : experts));
    XPD_TRY(check_layout(shape, job, experts));
    XPD_TRY(fit_rings(check->extents, job));
    if (xpd_job_is_in_place(job))
        XPD_TRY(check_in_place(shape, job, xpd_job_rows(job, experts)));
    arrays[XPD_ARG_HANDLE].elements = xpd_handle_bytes(shape->ranks) / 16;
    arrays[XPD_ARG_SENT] =
        (array_t){"the handle", xpd_sent_bytes(job->tokens, job->top_k) / 16, 16, true};
    arrays[XPD_ARG_RECEIVED] =
        (array_t){"the handle", xpd_received_bytes(job->max_received, job->top_k) / 16, 16, true};
    return XPD_OK;
}

static xpd_status_t check_dispatch(check_t *check, xpd_job_t *job)
{
    XPD_TRY(check_routed(check, job));
    if (job->at[XPD_ARG_OUT_ALL_COUNTS] && check->shape->ranks > XPD_MAX_COUNTED_RANKS)
        return xpd_fail(XPD_ERR_INVALID, "all_counts is for up to %d ranks, but the group has %u",
                        XPD_MAX_COUNTED_RANKS, check->shape->ranks);
    if (publishes(check->shape, job))
        dispatch_inputs(check->shape, job, check->arrays);
    if (job->phases != XPD_PHASE_PUBLISH)
        dispatch_outputs(check->shape, job, check->experts, check->arrays);
    return XPD_OK;
}

/* Takes the combine's own job, and makes a token's weights its row. */
static xpd_status_t check_weights(check_t *check, xpd_job_t *job)
{
    job->flags &= XPD_JOB_WEIGHTS | XPD_JOB_WHOLE;
    job->hidden = job->top_k;
    job->dtype = XPD_FP32;
    job->format = job->scale_words = job->extra_bytes = 0;
    XPD_TRY(check_routed(check, job));
    check->arrays[XPD_ARG_OUT_LACKING].elements = 0;
    if (publishes(check->shape, job))
        check->arrays[XPD_ARG_WEIGHTS] =
            (array_t){"weights", (uint64_t)job->tokens * job->top_k, 4, true};
    return XPD_OK;
}

static xpd_status_t check_combine(check_t *check, xpd_job_t *job)
{
    if (xpd_job_sends_weights(job))
        return check_weights(check, job);
    if (xpd_job_packs(job)) /* A rank's own terms, and its neighbours', are rounded like any. */
        job->flags &= ~(uint32_t)(XPD_JOB_WHOLE | XPD_JOB_IN_PLACE);
    XPD_TRY(check_routed(check, job));
    array_t *arrays = check->arrays;
    uint64_t rows = xpd_job_rows(job, check->experts);
    uint32_t element = xpd_dtype_bytes(job->dtype);
    uint64_t tokens = job->tokens, floats = job->extra_bytes / sizeof(float);
    if (publishes(check->shape, job) || (job->flags & XPD_JOB_WHOLE)) {
        if (!xpd_job_is_in_place(job))
            arrays[XPD_ARG_ROWS] = (array_t){"rows", rows * job->hidden, element, true};
        arrays[XPD_ARG_EXTRA] = (array_t){"extra", rows * floats, 4, true};
    }
    if (!(job->phases & XPD_PHASE_COLLECT))
        return XPD_OK;
    arrays[XPD_ARG_OUT_ROWS] = (array_t){"the output's rows", tokens * job->hidden, element, true};
    arrays[XPD_ARG_OUT_EXTRA] = (array_t){"the output's extra", tokens * floats, 4, true};
    arrays[XPD_ARG_BIAS_0] = arrays[XPD_ARG_BIAS_1] =
        (array_t){"bias", tokens * job->hidden, element, false};
    if (job->flags & XPD_JOB_UNFOLDED)
        arrays[XPD_ARG_WEIGHTS] = (array_t){"weights", tokens * job->top_k, 4, true};
    return XPD_OK;
}

#define RULES(kind, name, phrase, traits, check) [kind] = {traits, check},
static const struct {
    uint32_t traits;
    xpd_status_t (*check)(check_t *, xpd_job_t *);
} operations[] = {XPD_OPERATIONS(RULES)};

xpd_status_t xpd_job_check(const xpd_extents_t *extents, uint32_t rank, xpd_job_t *job,
                           uint64_t bytes[XPD_ARG_COUNT])
{
    const xpd_shape_t *shape = &extents->shape;
    XPD_TRY(xpd_check_range("the job's kind", job->kind, XPD_KIND_DISPATCH, XPD_KINDS - 1));
    uint32_t traits = operations[job->kind].traits;
    XPD_TRY(xpd_check_range("the job's phases", job->phases, XPD_PHASE_PUBLISH,
                            XPD_PHASE_COUNT - !(traits & XPD_CAN_COUNT)));
    XPD_TRY(xpd_check_range("the job's ticket", job->ticket, 0, shape->depth - 1));
    if (job->at[XPD_ARG_OUT_LACKING] && !xpd_masks(shape))
        return xpd_fail(XPD_ERR_INVALID, "lacking needs a group with on_failure mask");
    bool whole =
        job->phases == (XPD_PHASE_PUBLISH | XPD_PHASE_COLLECT) && job->flags & XPD_JOB_WHOLE;
    if (xpd_job_is_in_place(job) && !((traits & XPD_CAN_BE_IN_PLACE) && whole))
        return xpd_fail(XPD_ERR_INVALID, "only a whole dispatch or combine can be in place");
    check_t check = {extents,
                     shape,
                     xpd_experts_here(extents, rank, job->experts),
                     {[XPD_ARG_HANDLE] = {"the handle", 0, 16, true}}};
    if (job->phases & XPD_PHASE_COLLECT)
        check.arrays[XPD_ARG_OUT_LACKING] = (array_t){"lacking", shape->ranks, 4, false};
    XPD_TRY(operations[job->kind].check(&check, job));
    sign(job);
    for (int arg = 0; arg < XPD_ARG_COUNT; arg++) {
        const array_t *array = &check.arrays[arg];
        if (array->elements == 0)
            job->at[arg] = 0;
        else if (!job->at[arg] && array->required)
            return xpd_fail(XPD_ERR_INVALID, "%s is NULL, but %llu elements are needed",
                            array->name, (unsigned long long)array->elements);
        else if (job->at[arg] & (array->element_bytes - 1))
            return xpd_fail(XPD_ERR_INVALID, "%s is not aligned to %u bytes", array->name,
                            array->element_bytes);
        bytes[arg] = job->at[arg] ? array->elements * array->element_bytes : 0;
    }
    return XPD_OK;
}
