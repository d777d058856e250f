#include "proto/job.h"

#include "base/error.h"
#include "proto/collective.h"

#include <assert.h>
#include <inttypes.h>

static_assert(sizeof(xpd_job_t) == 256, "a warp posts a job, with a word for each lane");

typedef struct {
    const char *name;
    uint64_t elements;
    uint32_t element_bytes;
    bool required;
} array_t;

static xpd_status_t check_fields(const xpd_extents_t *extents, const xpd_job_t *job)
{
    const xpd_shape_t *shape = &extents->shape;
    XPD_TRY(xpd_check_range("the job's kind", job->kind, XPD_KIND_DISPATCH, XPD_KIND_EXCHANGE));
    XPD_TRY(xpd_check_range("the job's phases", job->phases, XPD_PHASE_PUBLISH,
                            XPD_PHASE_COUNT - (job->kind != XPD_KIND_DISPATCH)));
    XPD_TRY(xpd_check_range("the job's ticket", job->ticket, 0, shape->depth - 1));
    XPD_TRY(xpd_check_range("the job's local experts", job->local_experts, 0, shape->experts));
    if (job->tokens > shape->max_tokens)
        return xpd_fail(XPD_ERR_INVALID, "%d tokens, but this group takes 0 to %u (max_tokens)",
                        (int32_t)job->tokens, shape->max_tokens);
    XPD_TRY(xpd_check_range("format", (int32_t)job->format, 0, XPD_FORMAT_PREQUANTISED));
    bool opaque = job->format == XPD_FORMAT_PREQUANTISED;
    uint32_t words = xpd_scale_words(shape->hidden, job->format);
    XPD_TRY(xpd_check_range("scale_words", (int32_t)job->scale_words, words,
                            opaque ? xpd_ceil_div(shape->hidden, 4) : words));
    XPD_TRY(xpd_check_range("scale_token_stride", (int32_t)job->scale_token_stride, 0, INT32_MAX));
    XPD_TRY(xpd_check_range("scale_word_stride", (int32_t)job->scale_word_stride, 0, INT32_MAX));
    XPD_TRY(xpd_check_range("layout", (int32_t)job->layout, 0, XPD_LAYOUT_BY_TOKEN));
    XPD_TRY(xpd_check_range("capacity", (int32_t)job->capacity, 0, INT32_MAX));
    XPD_TRY(xpd_check_range("local experts * capacity",
                            (int64_t)xpd_job_rows(job, extents->local_experts), 0, INT32_MAX));
    XPD_TRY(xpd_check_range("alignment", (int32_t)job->alignment, 1, XPD_MAX_ALIGNMENT));
    if (job->alignment > 1 && job->layout != XPD_LAYOUT_BY_EXPERT)
        return xpd_fail(XPD_ERR_INVALID, "alignment %u needs layout by_expert, not %s",
                        job->alignment, xpd_layout_names[job->layout]);
    if (job->flags & XPD_JOB_UNFOLDED) {
        if (shape->folded_only)
            return xpd_fail(XPD_ERR_INVALID,
                            "an unfolded combine (weights given at combine) does "
                            "not fit a group that joined with %s",
                            xpd_folds_nodes(shape) ? "node_folding" : "folded_only");
        if (job->layout == XPD_LAYOUT_BY_TOKEN)
            return xpd_fail(XPD_ERR_INVALID, "an unfolded combine needs one row per choice, but "
                                             "the dispatch's layout was by_token");
    }
    return XPD_OK;
}

static xpd_status_t check_in_place(const xpd_extents_t *extents, const xpd_job_t *job)
{
    uint64_t size = xpd_in_place_bytes(&extents->shape);
    uint64_t bytes = xpd_job_rows(job, extents->local_experts) *
                     xpd_row_bytes(&extents->shape, XPD_FORMAT_PLAIN);
    if (job->kind != XPD_KIND_COMBINE || job->phases != (XPD_PHASE_PUBLISH | XPD_PHASE_COLLECT) ||
        !(job->flags & XPD_JOB_WHOLE))
        return xpd_fail(XPD_ERR_INVALID, "only a whole combine can be in place");
    if (!size)
        return xpd_fail(XPD_ERR_INVALID, "in_place needs a group that joined with in_place_bytes");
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

static xpd_status_t check_step(const xpd_shape_t *shape, const xpd_job_t *job)
{
    XPD_TRY(xpd_check_range("dtype", job->reduce.dtype, 0, XPD_FP32));
    XPD_TRY(xpd_check_range("op", job->reduce.op, 0, XPD_REDUCE_MAX));
    XPD_TRY(xpd_check_range("the job's step", job->reduce.step, 0, XPD_STEP_GATHER));
    const uint64_t sizes[] = {job->in_bytes, job->out_bytes};
    const uint32_t sliced_in[] = {XPD_STEP_SCATTER, XPD_STEP_GATHER};
    for (int i = 0; i < 2; i++) {
        XPD_TRY(xpd_check_range("a step's bytes", (int64_t)sizes[i], 0, XPD_MAX_EXCHANGE_BYTES));
        uint32_t bytes = (uint32_t)sizes[i];
        if (bytes % xpd_dtype_bytes(job->reduce.dtype))
            return xpd_fail(XPD_ERR_INVALID, "a step's %u bytes are not whole %s elements", bytes,
                            xpd_dtype_names[job->reduce.dtype]);
        if (job->reduce.step == sliced_in[i])
            bytes = xpd_slice(bytes, shape->ranks, 0).bytes;
        XPD_TRY(xpd_check_range("a parcel's bytes", bytes, 0, shape->exchange_bytes));
    }
    return XPD_OK;
}

static xpd_status_t check_exchange(const xpd_shape_t *shape, const xpd_job_t *job)
{
    for (int side = XPD_SENDS; side <= XPD_RECEIVES; side++) {
        int64_t moves = job->exchange.moves[side];
        XPD_TRY(xpd_check_range("the job's moves", moves, 0, INT32_MAX));
        /* Full parcels, and a short last page for every move. */
        XPD_TRY(xpd_check_range("the job's pages", job->exchange.pages[side], 0,
                                (int64_t)shape->ranks * shape->exchange_bytes / XPD_PAGE + moves));
    }
    return XPD_OK;
}

static xpd_status_t collective_arrays(const xpd_shape_t *shape, const xpd_job_t *job,
                                      array_t *arrays)
{
    if (job->phases != (XPD_PHASE_PUBLISH | XPD_PHASE_COLLECT))
        return xpd_fail(XPD_ERR_INVALID, "the job's phases is %u, but a collective has no halves",
                        job->phases);
    arrays[XPD_ARG_HANDLE].elements = XPD_BARE_HANDLE_BYTES / 16;
    if (job->kind == XPD_KIND_BARRIER)
        return XPD_OK;
    uint32_t element = 1;
    if (job->kind == XPD_KIND_ALL_REDUCE) {
        XPD_TRY(check_step(shape, job));
        element = xpd_dtype_bytes(job->reduce.dtype);
    } else {
        XPD_TRY(check_exchange(shape, job));
        uint64_t moves = (uint64_t)job->exchange.moves[0] + job->exchange.moves[1];
        arrays[XPD_ARG_MOVES] = (array_t){"the table", moves * sizeof(xpd_move_t) / 8, 8, true};
    }
    arrays[XPD_ARG_ROWS] = (array_t){"in", job->in_bytes / element, element, true};
    arrays[XPD_ARG_OUT_ROWS] = (array_t){"out", job->out_bytes / element, element, true};
    return XPD_OK;
}

/* A collect publishes the later rounds. */
static bool may_publish(const xpd_shape_t *shape, const xpd_job_t *job)
{
    return job->phases &
           (XPD_PHASE_PUBLISH | (xpd_job_may_go_on(shape, job) ? XPD_PHASE_COLLECT : 0));
}

static void dispatch_inputs(const xpd_shape_t *shape, const xpd_job_t *job, array_t *arrays)
{
    bool opaque = job->format == XPD_FORMAT_PREQUANTISED;
    uint64_t tokens = job->tokens;
    arrays[XPD_ARG_ROWS] =
        (array_t){"rows", tokens * shape->hidden, opaque ? 1 : xpd_dtype_bytes(shape->dtype), true};
    if (opaque && tokens && job->scale_words) {
        uint64_t last = (tokens - 1) * job->scale_token_stride +
                        (uint64_t)(job->scale_words - 1) * job->scale_word_stride;
        arrays[XPD_ARG_SCALES] = (array_t){"scales", last + 1, 4, true};
    }
    if ((job->phases & XPD_PHASE_PUBLISH) && !(job->flags & XPD_JOB_REPEAT)) {
        uint32_t id_bytes = job->flags & XPD_JOB_IDS_64 ? 8 : 4;
        arrays[XPD_ARG_IDS] = (array_t){"ids", tokens * shape->top_k, id_bytes, true};
        arrays[XPD_ARG_WEIGHTS] = (array_t){"weights", tokens * shape->top_k, 4, false};
    }
}

static void dispatch_outputs(const xpd_extents_t *extents, const xpd_job_t *job, array_t *arrays)
{
    const xpd_shape_t *shape = &extents->shape;
    uint64_t experts = xpd_larger(extents->local_experts, job->local_experts);
    arrays[XPD_ARG_OUT_COUNTS] = (array_t){"counts", experts, 4, false};
    arrays[XPD_ARG_OUT_SOURCE_COUNTS] = (array_t){"source_counts", shape->ranks, 4, false};
    if (job->phases == XPD_PHASE_COUNT)
        return;
    uint64_t rows = xpd_job_rows(job, extents->local_experts);
    uint32_t element = xpd_row_bytes(shape, job->format) / shape->hidden;
    arrays[XPD_ARG_OUT_ROWS] = (array_t){"the output's rows", rows * shape->hidden, element, true};
    arrays[XPD_ARG_OUT_SCALES] = (array_t){"the output's scales", rows * job->scale_words, 4, true};
    arrays[XPD_ARG_OUT_RUNS] = (array_t){"runs", 2 * xpd_larger(experts, 1), 4, false};
    arrays[XPD_ARG_OUT_SOURCES] = (array_t){"sources", rows, 4, false};
    arrays[XPD_ARG_OUT_WEIGHTS] = (array_t){"the output's weights", rows, 4, false};
    if (job->layout == XPD_LAYOUT_BY_TOKEN) {
        uint32_t id_bytes = job->flags & XPD_JOB_OUT_IDS_64 ? 8 : 4;
        arrays[XPD_ARG_OUT_IDS] =
            (array_t){"the output's ids", rows * shape->top_k, id_bytes, false};
        arrays[XPD_ARG_OUT_WEIGHTS].elements *= shape->top_k;
    } else {
        arrays[XPD_ARG_OUT_OFFSETS] = (array_t){"offsets", experts, 4, false};
    }
}

static void combine_arrays(const xpd_extents_t *extents, const xpd_job_t *job, array_t *arrays)
{
    const xpd_shape_t *shape = &extents->shape;
    uint32_t element = xpd_dtype_bytes(shape->dtype);
    uint64_t tokens = job->tokens;
    if (!xpd_job_is_in_place(job) && (may_publish(shape, job) || (job->flags & XPD_JOB_WHOLE)))
        arrays[XPD_ARG_ROWS] = (array_t){
            "rows", xpd_job_rows(job, extents->local_experts) * shape->hidden, element, true};
    if (!(job->phases & XPD_PHASE_COLLECT))
        return;
    arrays[XPD_ARG_OUT_ROWS] =
        (array_t){"the output's rows", tokens * shape->hidden, element, true};
    arrays[XPD_ARG_BIAS_0] = arrays[XPD_ARG_BIAS_1] =
        (array_t){"bias", tokens * shape->hidden, element, false};
    if (job->flags & XPD_JOB_UNFOLDED)
        arrays[XPD_ARG_WEIGHTS] = (array_t){"weights", tokens * shape->top_k, 4, true};
}

xpd_status_t xpd_job_check(const xpd_extents_t *extents, xpd_job_t *job,
                           uint64_t bytes[XPD_ARG_COUNT])
{
    XPD_TRY(check_fields(extents, job));
    if (xpd_job_is_in_place(job))
        XPD_TRY(check_in_place(extents, job));
    array_t arrays[XPD_ARG_COUNT] = {
        [XPD_ARG_HANDLE] = {"the handle", extents->handle_bytes / 16, 16, true}};
    if (job->phases & XPD_PHASE_COLLECT)
        arrays[XPD_ARG_OUT_LACKING] = (array_t){"lacking", extents->shape.ranks, 4, false};
    if (job->at[XPD_ARG_OUT_LACKING] && !xpd_masks(&extents->shape))
        return xpd_fail(XPD_ERR_INVALID, "lacking needs a group with on_failure mask");
    if (xpd_job_is_collective(job)) {
        XPD_TRY(collective_arrays(&extents->shape, job, arrays));
    } else if (job->kind == XPD_KIND_COMBINE) {
        combine_arrays(extents, job, arrays);
    } else {
        if (may_publish(&extents->shape, job))
            dispatch_inputs(&extents->shape, job, arrays);
        if (job->phases != XPD_PHASE_PUBLISH)
            dispatch_outputs(extents, job, arrays);
    }
    for (int arg = 0; arg < XPD_ARG_COUNT; arg++) {
        const array_t *array = &arrays[arg];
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
