#include "proto/pool.h"

#include "base/text.h"

#include <string.h>

#define MOST_LINGER_US 1000000

xpd_job_t xpd_pool_job(const xpd_pool_shape_t *shape, uint32_t kind)
{
    xpd_job_t job = {.kind = kind,
                     .experts = shape->experts,
                     .top_k = shape->top_k,
                     .hidden = shape->hidden,
                     .dtype = shape->dtype,
                     .alignment = 1};
    if (kind == XPD_KIND_DISPATCH) {
        job.format = shape->format;
        job.scale_words = shape->scale_words;
        job.extra_bytes = shape->extra_bytes;
    } else if (shape->answer_format) {
        job.format = XPD_COMBINE_FORMAT;
    }
    job.traits = xpd_format_traits(job.format);
    if (job.traits & XPD_IS_QUANTISED)
        job.scale_words = xpd_scale_words(job.hidden, job.traits);
    xpd_job_size_rows(&job);
    return job;
}

/* Callers pass signed values, so a negative one is shown as they wrote it. */
#define CHECK(of, field, low, high)                                                                \
    XPD_TRY(xpd_check_range(#field, (int32_t)(of)->field, low, high))

static xpd_status_t check_shape(const xpd_pool_shape_t *shape)
{
    XPD_TRY(xpd_check_name("the model", shape->model));
    CHECK(shape, experts, 1, XPD_MAX_EXPERTS);
    CHECK(shape, shards, 1, xpd_min(shape->experts, XPD_MAX_SHARDS));
    CHECK(shape, top_k, 1, XPD_MAX_TOP_K);
    CHECK(shape, hidden, 1, XPD_MAX_HIDDEN);
    CHECK(shape, dtype, 0, XPD_FP32);
    CHECK(shape, format, 0, XPD_FORMAT_COUNT - 1);
    CHECK(shape, answer_format, XPD_FORMAT_PLAIN, XPD_FORMAT_FP8);
    bool opaque = xpd_format_traits(shape->format) & XPD_IS_OPAQUE;
    CHECK(shape, scale_words, 0, opaque ? xpd_ceil_div(shape->hidden, 4) : 0);
    CHECK(shape, extra_bytes, 0, XPD_MAX_EXTRA_BYTES);
    return XPD_OK;
}

xpd_status_t xpd_pool_fit_group(const xpd_pool_join_t *pool, xpd_shape_t *shape)
{
    const xpd_pool_shape_t *common = &pool->shape;
    bool serves = pool->role == XPD_POOL_SERVER;
    CHECK(pool, role, XPD_POOL_CLIENT, XPD_POOL_SERVER);
    XPD_TRY(check_shape(common));
    CHECK(pool, shard, 0, serves ? common->shards - 1 : 0);
    CHECK(pool, patience_ms, 1, INT32_MAX);
    CHECK(pool, linger_us, 0, MOST_LINGER_US);
    CHECK(pool, idle_ms, 1, INT32_MAX);
    uint32_t stride = (uint32_t)xpd_larger(xpd_pool_job(common, XPD_KIND_DISPATCH).stride,
                                           xpd_pool_job(common, XPD_KIND_COMBINE).stride);
    /* A token that names one expert top_k times must fit a batch. */
    CHECK(shape, max_tokens, serves ? common->top_k : 1,
          xpd_min(XPD_MAX_TOKENS, XPD_MAX_EXCHANGE_BYTES / stride));
    if (shape->depth % 2)
        return xpd_fail(XPD_ERR_INVALID, "a pool's operations come in pairs, so depth is even");
    *shape = (xpd_shape_t){.ranks = serves ? 2 : 1 + common->shards,
                           .experts = common->experts,
                           .top_k = common->top_k,
                           .hidden = common->hidden,
                           .max_tokens = shape->max_tokens,
                           .dtype = common->dtype,
                           .device = shape->device,
                           .executor = shape->executor,
                           .depth = shape->depth,
                           .folded_only = true,
                           .exchange_bytes = shape->max_tokens * stride,
                           .priority = shape->priority};
    return XPD_OK;
}

static const char *word_for(uint32_t value, const char *const *words)
{
    for (; *words; words++) /* A peer may send any value. */
        if (!value--)
            return *words;
    return "another";
}

xpd_status_t xpd_pool_compare(const char *name, const xpd_pool_shape_t *asked,
                              const xpd_pool_shape_t *held)
{
    if (strcmp(asked->model, held->model) != 0)
        return xpd_fail(XPD_ERR_MISMATCH, "pool \"%s\" has model \"%s\", not \"%s\"", name,
                        held->model, asked->model);
#define FIELD(name) #name, asked->name, held->name
    const struct {
        const char *name;
        uint32_t asked, held;
        const char *const *words;
    } fields[] = {{FIELD(shards), NULL},
                  {FIELD(experts), NULL},
                  {FIELD(top_k), NULL},
                  {FIELD(hidden), NULL},
                  {FIELD(dtype), xpd_dtype_names},
                  {FIELD(format), xpd_format_names},
                  {FIELD(answer_format), xpd_format_names},
                  {FIELD(scale_words), NULL},
                  {FIELD(extra_bytes), NULL}};
#undef FIELD
    for (size_t i = 0; i < sizeof fields / sizeof *fields; i++) {
        if (fields[i].asked == fields[i].held)
            continue;
        if (fields[i].words)
            return xpd_fail(XPD_ERR_MISMATCH, "pool \"%s\" has %s %s, not %s", name, fields[i].name,
                            word_for(fields[i].held, fields[i].words),
                            word_for(fields[i].asked, fields[i].words));
        return xpd_fail(XPD_ERR_MISMATCH, "pool \"%s\" has %s %u, not %u", name, fields[i].name,
                        fields[i].held, fields[i].asked);
    }
    if (asked->placement != held->placement)
        return xpd_fail(XPD_ERR_MISMATCH, "pool \"%s\" has another placement of its experts", name);
    return XPD_OK;
}
