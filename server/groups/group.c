#include "server/groups/group.h"

#include "base/wait.h"

#include <stdio.h>

bool xpd_member_awaits(const xpd_member_t *member, bool late[XPD_MAX_RANKS])
{
    const xpd_group_state_t *group = member->group;
    const xpd_control_t *control = xpd_member_control(member);
    uint64_t published = xpd_acquire(&control->published);
    uint32_t held_by =
        xpd_acquire(&control->held_epoch) > published ? xpd_acquire(&control->held_by) : XPD_NONE;
    bool any = false;
    for (uint32_t r = 0; r < group->shape.ranks; r++)
        if (r == held_by ||
            xpd_acquire(&xpd_member_control(&group->members[r])->published) < published)
            any = late[r] = true;
    return any;
}

uint32_t xpd_list_ranks(const bool *marked, uint32_t ranks, uint32_t list[XPD_MAX_RANKS])
{
    uint32_t count = 0;
    for (uint32_t r = 0; r < ranks; r++)
        if (marked[r])
            list[count++] = r;
    return count;
}

static const char *value_text(uint32_t value, const char *const *words, char text[16])
{
    snprintf(text, 16, "%u", value);
    return words ? words[value] : text;
}

xpd_status_t xpd_group_compare(const xpd_member_t *other, const xpd_join_t *join)
{
    const xpd_group_state_t *group = other->group;
#define FIELD(name) #name, join->shape.name, group->shape.name
    const struct {
        const char *name;
        uint32_t asked, held;
        const char *const *words;
    } fields[] = {{FIELD(ranks), NULL},
                  {FIELD(experts), NULL},
                  {FIELD(top_k), NULL},
                  {FIELD(hidden), NULL},
                  {FIELD(max_tokens), NULL},
                  {FIELD(dtype), xpd_dtype_names},
                  {FIELD(device), xpd_device_names},
                  {FIELD(executor), xpd_executor_names},
                  {FIELD(on_failure), NULL},
                  {FIELD(depth), NULL},
                  {FIELD(folded_only), NULL},
                  {FIELD(exchange_bytes), NULL}};
#undef FIELD
    char asked[16], held[16];
    for (size_t i = 0; i < sizeof fields / sizeof *fields; i++)
        if (fields[i].asked != fields[i].held)
            return xpd_fail(XPD_ERR_MISMATCH,
                            "the ranks of group \"%s\" disagree on %s: rank %u has %s, but rank %u "
                            "has %s",
                            group->name, fields[i].name, join->rank,
                            value_text(fields[i].asked, fields[i].words, asked), other->rank,
                            value_text(fields[i].held, fields[i].words, held));
    for (uint32_t e = 0; e < group->shape.experts; e++)
        if (join->placement[e] != group->placement[e])
            return xpd_fail(XPD_ERR_MISMATCH,
                            "the ranks of group \"%s\" disagree on placement: rank %u puts expert "
                            "%u on rank %d, but rank %u puts it on rank %d",
                            group->name, join->rank, e, join->placement[e], other->rank,
                            group->placement[e]);
    return XPD_OK;
}
