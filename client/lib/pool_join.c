/* Joining a pool, as proto/pool.h makes a group of it. */
#include "base/text.h"
#include "client/lib/group.h"
#include "proto/footprint.h"

#include <stdio.h>
#include <string.h>

#define DEFAULT_DEPTH 2
#define DEFAULT_PATIENCE_MS 2000
#define DEFAULT_IDLE_MS 100

/* Gives each expert's shard. */
static xpd_status_t place(const xpd_pool_config_t *config, int32_t *placement, uint32_t *hash)
{
    const xpd_shape_t runs = {.ranks = (uint32_t)config->shards,
                              .experts = (uint32_t)config->experts};
    bool has_experts[XPD_MAX_SHARDS] = {false};
    xpd_place_in_runs(&runs, placement);
    if (config->placement)
        memcpy(placement, config->placement, runs.experts * sizeof *placement);
    for (uint32_t e = 0; e < runs.experts; e++) {
        if ((uint32_t)placement[e] >= runs.ranks)
            return xpd_fail(XPD_ERR_INVALID,
                            "placement puts expert %u on shard %d, but the shards are 0 to %u", e,
                            placement[e], runs.ranks - 1);
        has_experts[placement[e]] = true;
        *hash = (*hash ^ (uint32_t)(placement[e] + 1)) * 16777619U;
    }
    for (uint32_t shard = 0; shard < runs.ranks; shard++)
        if (!has_experts[shard])
            return xpd_fail(XPD_ERR_INVALID, "placement gives shard %u no expert", shard);
    return XPD_OK;
}

/* Requests never stream, so a budget makes them smaller. */
static xpd_status_t fit_budget(const xpd_pool_join_t *pool, const int32_t *placement, size_t budget,
                               xpd_shape_t *shape)
{
    uint32_t fits = 0, too_many = shape->max_tokens + 1;
    uint32_t least = pool->role == XPD_POOL_SERVER ? shape->top_k : 1;
    for (uint32_t tried = least; tried < too_many && tried > fits; tried = (fits + too_many) / 2) {
        shape->max_tokens = tried;
        XPD_TRY(xpd_pool_fit_group(pool, shape));
        *(xpd_footprint(shape, placement, 1) <= budget ? &fits : &too_many) = tried;
    }
    if (!fits)
        return xpd_fail(XPD_ERR_NO_MEMORY,
                        "memory_budget is %zu bytes, but at least %zu are needed", budget,
                        (size_t)xpd_footprint(shape, placement, 1));
    shape->max_tokens = fits;
    return xpd_pool_fit_group(pool, shape);
}

static xpd_status_t read_pool(const xpd_pool_config_t *config, xpd_pool_join_t *pool)
{
    XPD_TRY(xpd_check_name("the pool's name", config->name));
    XPD_TRY(xpd_check_name("the model", config->model));
    XPD_TRY(xpd_check_range("depth", config->depth, 0, XPD_MAX_DEPTH / 2));
    if (pool->role == XPD_POOL_SERVER && config->timeout_ms)
        return xpd_fail(XPD_ERR_INVALID, "a server waits for nobody, so it takes no timeout");
    pool->shard = (uint32_t)config->shard;
    pool->patience_ms = (uint32_t)(config->patience_ms ? config->patience_ms : DEFAULT_PATIENCE_MS);
    pool->linger_us = (uint32_t)config->linger_us;
    pool->idle_ms = (uint32_t)(config->idle_ms ? config->idle_ms : DEFAULT_IDLE_MS);
    pool->shape = (xpd_pool_shape_t){.shards = (uint32_t)config->shards,
                                     .experts = (uint32_t)config->experts,
                                     .top_k = (uint32_t)config->top_k,
                                     .hidden = (uint32_t)config->hidden,
                                     .dtype = config->dtype,
                                     .format = config->format,
                                     .answer_format = config->answer_format,
                                     .scale_words = (uint32_t)config->scale_words,
                                     .extra_bytes = (uint32_t)config->extra_bytes};
    snprintf(pool->shape.model, sizeof pool->shape.model, "%s", config->model);
    return XPD_OK;
}

static xpd_status_t enter(const xpd_pool_config_t *config, uint32_t role, xpd_group_t **group)
{
    xpd_pool_config_t own;
    xpd_pool_join_t pool = {.role = role};
    int32_t placement[XPD_MAX_EXPERTS];
    XPD_TRY(XPD_NEED(group));
    *group = NULL;
    XPD_TRY(XPD_READ_STRUCT(config, &own));
    XPD_TRY(read_pool(&own, &pool));
    bool serves = role == XPD_POOL_SERVER;
    xpd_config_t as_group = {.name = own.name,
                             .socket = own.socket,
                             .timeout_ms = own.timeout_ms,
                             .interrupted = own.interrupted,
                             .context = own.context};
    if (!serves && !own.shards)
        XPD_TRY(xpd_enter(&as_group, &pool, NULL));
    own.shards = (int32_t)pool.shape.shards;
    int32_t depth = serves ? 1 : own.depth ? own.depth : DEFAULT_DEPTH;
    xpd_shape_t shape = {
        .max_tokens = (uint32_t)own.max_tokens, .device = own.device, .depth = 2 * (uint32_t)depth};
    XPD_TRY(xpd_pool_fit_group(&pool, &shape));
    XPD_TRY(place(&own, placement, &pool.shape.placement));
    for (uint32_t e = 0; e < shape.experts; e++)
        placement[e] = serves ? placement[e] == own.shard : 1 + placement[e];
    if (own.memory_budget)
        XPD_TRY(fit_budget(&pool, placement, own.memory_budget, &shape));
    as_group = (xpd_config_t){.name = own.name,
                              .socket = own.socket,
                              .rank = (int32_t)xpd_pool_rank(role),
                              .ranks = (int32_t)shape.ranks,
                              .experts = own.experts,
                              .top_k = own.top_k,
                              .hidden = own.hidden,
                              .max_tokens = (int32_t)shape.max_tokens,
                              .placement = placement,
                              .dtype = own.dtype,
                              .device = own.device,
                              .executor = own.executor,
                              .depth = (int32_t)shape.depth,
                              .folded_only = true,
                              .gpu = own.gpu,
                              .sms = own.sms,
                              .timeout_ms = own.timeout_ms,
                              .interrupted = own.interrupted,
                              .context = own.context,
                              .exchange_bytes = shape.exchange_bytes,
                              .label = own.label,
                              .priority = own.priority,
                              .secret = own.secret,
                              .self_contained_graphs = own.self_contained_graphs};
    return xpd_enter(&as_group, &pool, group);
}

xpd_status_t xpd_connect(const xpd_pool_config_t *config, xpd_group_t **client)
{
    return enter(config, XPD_POOL_CLIENT, client);
}

xpd_status_t xpd_serve(const xpd_pool_config_t *config, xpd_group_t **server)
{
    return enter(config, XPD_POOL_SERVER, server);
}
