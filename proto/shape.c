#include "base/error.h"
#include "proto/formats.h"

const char *const xpd_dtype_names[] = {"bfloat16", "float16", "float32", NULL};
const char *const xpd_device_names[] = {"cpu", "cuda", NULL};
const char *const xpd_executor_names[] = {"auto", "daemon", "inline", NULL};
const char *const xpd_priority_names[] = {"normal", "low", "high", NULL};
const char *const xpd_policy_names[] = {"fail", "mask", NULL};
#define NAME(id, name, traits) name,
const char *const xpd_format_names[] = {XPD_FORMATS(NAME) NULL};
const char *const xpd_layout_names[] = {XPD_LAYOUTS(NAME) NULL};

/* Callers pass signed values, so a negative one is shown as they wrote it. */
#define CHECK(field, low, high) XPD_TRY(xpd_check_range(#field, (int32_t)shape->field, low, high))

xpd_status_t xpd_shape_check(const xpd_shape_t *shape, const int32_t *placement)
{
    CHECK(ranks, 1, XPD_MAX_RANKS);
    CHECK(experts, 1, XPD_MAX_EXPERTS);
    CHECK(top_k, 1, XPD_MAX_TOP_K);
    CHECK(hidden, 1, XPD_MAX_HIDDEN);
    CHECK(max_tokens, 1, XPD_MAX_TOKENS);
    CHECK(dtype, 0, XPD_FP32);
    CHECK(device, 0, XPD_DEVICE_CUDA);
    CHECK(executor, 0, XPD_EXECUTOR_INLINE);
    CHECK(on_failure, 0, XPD_ON_FAILURE_MASK);
    CHECK(depth, 1, XPD_MAX_DEPTH);
    CHECK(node_folding, 0, 1);
    CHECK(folded_only, shape->node_folding, 1);
    XPD_TRY(xpd_check_range("in_place_bytes", (int64_t)shape->in_place_bytes, 0,
                            XPD_MAX_IN_PLACE_BYTES));
    CHECK(priority, 0, XPD_PRIORITY_HIGH);
    CHECK(exchange_bytes, 0, XPD_MAX_EXCHANGE_BYTES);
    /* Row numbers and counts are int32. */
    XPD_TRY(xpd_check_range("ranks * max_tokens * top_k",
                            (int64_t)shape->ranks * shape->max_tokens * shape->top_k, 1,
                            INT32_MAX));
    if (shape->device == XPD_DEVICE_CPU && shape->executor == XPD_EXECUTOR_INLINE)
        return xpd_fail(XPD_ERR_UNSUPPORTED, "the inline executor needs device cuda; on the CPU "
                                             "the daemon runs the kernels");
    for (uint32_t e = 0; placement && e < shape->experts; e++)
        if ((uint32_t)placement[e] >= shape->ranks)
            return xpd_fail(XPD_ERR_INVALID,
                            "placement puts expert %u on rank %d, but the ranks are 0 to %u", e,
                            placement[e], shape->ranks - 1);
    return XPD_OK;
}

xpd_status_t xpd_check_late_area(const xpd_shape_t *shape, uint64_t bytes)
{
    if (!xpd_streams(shape) || shape->in_place_bytes)
        return xpd_fail(XPD_ERR_INVALID, "only a group with a memory_budget and no area yet can "
                                         "reserve one; join with in_place_bytes that suffice");
    return xpd_check_range("bytes", (int64_t)bytes, 1, XPD_MAX_IN_PLACE_BYTES);
}

void xpd_place_in_runs(const xpd_shape_t *shape, int32_t *placement)
{
    for (uint32_t rank = 0; rank < shape->ranks; rank++) {
        uint32_t run = shape->experts / shape->ranks + (rank < shape->experts % shape->ranks);
        while (run--)
            *placement++ = (int32_t)rank;
    }
}
