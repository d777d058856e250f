/* Reads xpd_config_t: into a request to join, or into the memory that it would take. */
#include "base/text.h"
#include "client/lib/group.h"
#include "proto/footprint.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define DEFAULT_DEPTH 2
#define DEFAULT_EXCHANGE_BYTES (1 << 20)
/* A rank has a parcel for every rank, so in a large group the default shrinks to fit this. */
#define DEFAULT_SLOT_BYTES (64 << 20)

static xpd_status_t choose_exchange_bytes(size_t wanted, xpd_shape_t *shape)
{
    uint32_t share = DEFAULT_SLOT_BYTES / shape->ranks;
    if (wanted == 0)
        wanted = share < DEFAULT_EXCHANGE_BYTES ? share : DEFAULT_EXCHANGE_BYTES;
    shape->exchange_bytes = (uint32_t)wanted;
    return xpd_check_range("exchange_bytes", (int64_t)wanted, XPD_MIN_EXCHANGE_BYTES,
                           XPD_MAX_EXCHANGE_BYTES);
}

/* Leaves `name` as it is unless the caller or the variable gives one. */
static xpd_status_t choose_name(const char *what, const char *given, const char *variable,
                                char name[XPD_MAX_NAME + 1])
{
    const char *text = given ? given : getenv(variable + 1);
    if (!text || (!given && !*text))
        return XPD_OK;
    XPD_TRY(xpd_check_name(given ? what : variable, text));
    snprintf(name, XPD_MAX_NAME + 1, "%s", text);
    return XPD_OK;
}

static xpd_status_t choose_secret(const char *given, char secret[XPD_MAX_SECRET + 1])
{
    const char *text = given ? given : getenv("EXPERTD_SECRET");
    size_t bytes = text ? strlen(text) : 0;
    while (!given && bytes && isspace((unsigned char)text[bytes - 1])) /* As read from a file. */
        bytes--;
    XPD_TRY(xpd_check_range("the length of the secret", (int64_t)bytes, 0, XPD_MAX_SECRET));
    snprintf(secret, XPD_MAX_SECRET + 1, "%.*s", (int)bytes, text ? text : "");
    return XPD_OK;
}

static xpd_status_t read_shape(const xpd_config_t *config, xpd_shape_t *shape, int32_t *placement)
{
    *shape = (xpd_shape_t){.ranks = (uint32_t)config->ranks,
                           .experts = (uint32_t)config->experts,
                           .top_k = (uint32_t)config->top_k,
                           .hidden = (uint32_t)config->hidden,
                           .max_tokens = (uint32_t)config->max_tokens,
                           .dtype = config->dtype,
                           .device = config->device,
                           .executor = config->executor,
                           .on_failure = config->on_failure,
                           .depth = (uint32_t)(config->depth ? config->depth : DEFAULT_DEPTH),
                           .folded_only = config->folded_only || config->node_folding,
                           .node_folding = config->node_folding != 0,
                           .priority = config->priority,
                           .memory_budget = config->memory_budget};
    XPD_TRY(xpd_check_range("self_contained_graphs", config->self_contained_graphs, 0, 1));
    XPD_TRY(xpd_check_range("in_place_bytes", (int64_t)config->in_place_bytes, 0,
                            XPD_MAX_IN_PLACE_BYTES));
    shape->in_place_bytes = xpd_round_up(config->in_place_bytes, 1 << 20);
    XPD_TRY(xpd_shape_check(shape, config->placement));
    XPD_TRY(choose_exchange_bytes(config->exchange_bytes, shape));
    if (config->placement)
        memcpy(placement, config->placement, shape->experts * sizeof *placement);
    else
        xpd_place_in_runs(shape, placement);
    return XPD_OK;
}

xpd_status_t xpd_make_request(const xpd_config_t *config, xpd_join_t *join)
{
    XPD_TRY(xpd_check_name("the group's name", config->name));
    *join = (xpd_join_t){.rank = (uint32_t)config->rank,
                         .sms = (uint32_t)config->sms,
                         .join_timeout_ms =
                             (uint32_t)(config->join_timeout_ms ? config->join_timeout_ms
                                                                : XPD_DEFAULT_JOIN_TIMEOUT_MS),
                         .timeout_ms = (uint32_t)config->timeout_ms,
                         .mask_after_ms = (uint32_t)config->mask_after_ms,
                         .pid = (uint32_t)getpid()};
    gethostname(join->label, XPD_MAX_NAME);
    XPD_TRY(choose_name("the label", config->label, "$EXPERTD_LABEL", join->label));
    XPD_TRY(choose_name("the job", config->job, "$EXPERTD_JOB", join->job));
    XPD_TRY(choose_secret(config->secret, join->secret));
    snprintf(join->name, sizeof join->name, "%s", config->name);
    XPD_TRY(read_shape(config, &join->shape, join->placement));
    XPD_TRY(xpd_check_range("rank", config->rank, 0, config->ranks - 1));
    XPD_TRY(xpd_check_range("sms", config->sms, 0, INT32_MAX));
    XPD_TRY(xpd_check_range("join_timeout_ms", config->join_timeout_ms, 0, INT32_MAX));
    XPD_TRY(xpd_check_range("timeout_ms", config->timeout_ms, 0, INT32_MAX));
    XPD_TRY(xpd_check_range("mask_after_ms", config->mask_after_ms, 0, INT32_MAX));
    if (config->mask_after_ms && config->on_failure != XPD_ON_FAILURE_MASK)
        return xpd_fail(XPD_ERR_INVALID, "mask_after needs a group with on_failure mask");
    return XPD_OK;
}

void xpd_list_local_experts(xpd_group_t *group)
{
    const xpd_join_t *request = &group->request;
    group->extents.local_experts = 0;
    for (uint32_t expert = 0; expert < request->shape.experts; expert++)
        if (request->placement[expert] == (int32_t)request->rank)
            group->local_experts[group->extents.local_experts++] = (int32_t)expert;
}

const char *xpd_socket_path(const xpd_config_t *config)
{
    const char *variable = getenv("EXPERTD_SOCKET");
    if (config->socket)
        return config->socket;
    return variable && *variable ? variable : XPD_DEFAULT_SOCKET;
}

xpd_status_t xpd_group_bytes(const xpd_config_t *config, int32_t node_ranks, size_t *bytes)
{
    xpd_config_t own;
    xpd_shape_t shape;
    int32_t placement[XPD_MAX_EXPERTS];
    XPD_TRY(XPD_NEED(bytes));
    *bytes = 0;
    XPD_TRY(XPD_READ_STRUCT(config, &own));
    XPD_TRY(read_shape(&own, &shape, placement));
    XPD_TRY(xpd_check_range("node_ranks", node_ranks, 0, shape.ranks));
    uint32_t locals = node_ranks ? (uint32_t)node_ranks : shape.ranks;
    XPD_TRY(xpd_fit_budget(&shape, placement, locals));
    *bytes = xpd_footprint(&shape, placement, locals); /* The shape's limits keep it below 2^53. */
    return XPD_OK;
}
