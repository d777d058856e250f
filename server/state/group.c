#include "server/state/group.h"

#include "base/wait.h"
#include "server/settings.h"

#include <inttypes.h>
#include <stdio.h>

#define MOST_THREADS 8 /* More would wait for the memory. */
/* A pool's clients and servers come and go, so each takes its node to have this many. */
#define POOL_NEIGHBOURS 4

bool xpd_member_is_awaited(const xpd_member_t *member)
{
    const xpd_group_state_t *group = member->group;
    if (group->stage != XPD_STAGE_MAPPING)
        return !member->present && !member->elsewhere && !member->vacant;
    return member->elsewhere ? !group->nodes[group->tables.ranks[member->rank].node].ready
                             : !member->ready && !member->vacant;
}

bool xpd_group_spins(const xpd_group_state_t *group)
{
    uint32_t locals = group->pool.role ? POOL_NEIGHBOURS : group->locals;
    uint32_t threads = 2 * locals + (group->node_count > 1 ? 2 : 0);
    return (uint32_t)xpd_core_count() >= threads;
}

uint32_t xpd_group_threads(const xpd_group_state_t *group)
{
    if (xpd_settings.cpu_threads)
        return (uint32_t)xpd_settings.cpu_threads;
    uint32_t cores = (uint32_t)xpd_core_count() / (group->node_count > 1 ? 2 : 1);
    return xpd_min(cores / (group->pool.role ? POOL_NEIGHBOURS : group->locals), MOST_THREADS);
}

static const char *value_text(uint64_t value, const char *const *words, char text[24])
{
    snprintf(text, 24, "%" PRIu64, value);
    for (uint32_t i = 0; words && words[i]; i++) /* A peer may send any value. */
        if (i == value)
            return words[i];
    return text;
}

xpd_status_t xpd_group_compare(const xpd_group_state_t *group, uint32_t rank,
                               const xpd_shape_t *shape, const int32_t *placement)
{
    const xpd_member_t *other = group->members;
    while (!other->present)
        other++;
#define FIELD(name) #name, shape->name, group->shape.name
    const struct {
        const char *name;
        uint64_t asked, held;
        const char *const *words;
    } fields[] = {{FIELD(ranks), NULL},
                  {FIELD(experts), NULL},
                  {FIELD(top_k), NULL},
                  {FIELD(hidden), NULL},
                  {FIELD(max_tokens), NULL},
                  {FIELD(dtype), xpd_dtype_names},
                  {FIELD(device), xpd_device_names},
                  {FIELD(executor), xpd_executor_names},
                  {FIELD(on_failure), xpd_policy_names},
                  {FIELD(depth), NULL},
                  {FIELD(node_folding), NULL},
                  {FIELD(folded_only), NULL},
                  {FIELD(priority), xpd_priority_names},
                  {FIELD(exchange_bytes), NULL},
                  {FIELD(in_place_bytes), NULL},
                  {FIELD(memory_budget), NULL}};
#undef FIELD
    char asked[24], held[24];
    for (size_t i = 0; i < sizeof fields / sizeof *fields; i++)
        if (fields[i].asked != fields[i].held)
            return xpd_fail(XPD_ERR_MISMATCH,
                            "the ranks of group \"%s\" disagree on %s: rank %u has %s, but rank %u "
                            "has %s",
                            group->name, fields[i].name, rank,
                            value_text(fields[i].asked, fields[i].words, asked), other->rank,
                            value_text(fields[i].held, fields[i].words, held));
    for (uint32_t e = 0; placement && e < group->shape.experts; e++)
        if (placement[e] != group->placement[e])
            return xpd_fail(XPD_ERR_MISMATCH,
                            "the ranks of group \"%s\" disagree on placement: rank %u puts expert "
                            "%u on rank %d, but rank %u puts it on rank %d",
                            group->name, rank, e, placement[e], other->rank, group->placement[e]);
    return XPD_OK;
}
