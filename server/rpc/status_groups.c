/* What Status tells of the groups. */
#include "server/groups/groups.h"
#include "server/rpc/handlers.h"
#include "server/state/progress.h"

static void describe_memory(xpd_arena_t *arena, const xpd_group_state_t *group,
                            Expertd__V1__Group *shown)
{
    static char *const places[] = {
        [XPD_MEMORY_HOST] = "host", [XPD_MEMORY_PINNED] = "pinned_host", [XPD_MEMORY_GPU] = "gpu"};
    shown->executor = (char *)xpd_executor_names[group->executor];
    shown->windows = places[group->memory.kinds[XPD_ROLE_WINDOW]];
    shown->window_bytes = group->memory.mappings[XPD_ROLE_WINDOW].stride;
    shown->windows_reason = xpd_arena_text(arena, group->memory.windows_reason);
    if (group->network.path_reason[0])
        shown->gpu_path = group->network.direct ? "direct" : "host";
    shown->gpu_path_reason = xpd_arena_text(arena, group->network.path_reason);
}

static void describe_member(xpd_arena_t *arena, const xpd_member_t *member,
                            Expertd__V1__Member *shown)
{
    const xpd_group_state_t *group = member->group;
    char uuid[XPD_UUID_TEXT];
    shown->rank = member->rank;
    if (group->stage == XPD_STAGE_RUNNING)
        shown->epoch = xpd_vrank_epoch(group, member->view.vrank);
    if (group->shape.device == XPD_DEVICE_CUDA)
        shown->gpu = xpd_arena_text(arena, xpd_uuid_text(&member->uuid, uuid));
    if (group->stage >= XPD_STAGE_MAPPING && group->node_count > 1 &&
        xpd_self.rails[member->rail]->rdma)
        shown->nic = xpd_self.rails[member->rail]->device;
}

static void describe_node(xpd_arena_t *arena, const xpd_group_state_t *group,
                          const xpd_node_t *node, Expertd__V1__Node *shown)
{
    shown->name = xpd_arena_text(arena, node->peer->card->node);
    shown->address = xpd_arena_text(arena, node->peer->address);
    shown->transport = xpd_transport_name(node->peer->rdma);
    shown->ranks = xpd_arena_take(arena, node->count * sizeof *shown->ranks);
    for (; shown->n_ranks < node->count; shown->n_ranks++)
        shown->ranks[shown->n_ranks] = group->tables.rank_at[node->first_vrank + shown->n_ranks];
}

static void describe_waiting(xpd_arena_t *arena, const xpd_group_state_t *group,
                             Expertd__V1__Group *shown)
{
    bool late[XPD_MAX_RANKS] = {false}, runs = group->stage == XPD_STAGE_RUNNING;
    uint32_t ranks = group->shape.ranks;
    for (uint32_t vrank = 0; runs && vrank < ranks; vrank++) {
        uint64_t epoch = xpd_vrank_epoch(group, vrank);
        shown->epoch = epoch > shown->epoch ? epoch : shown->epoch;
    }
    for (uint32_t r = 0; r < ranks; r++) {
        const xpd_member_t *member = &group->members[r];
        late[r] |= runs ? xpd_vrank_epoch(group, group->tables.ranks[r].vrank) < shown->epoch
                        : xpd_member_is_awaited(member);
        if (runs && !member->elsewhere && !xpd_member_awaits(member, late))
            late[r] |= xpd_member_trails(member);
    }
    bool masked[XPD_MAX_RANKS] = {false};
    for (uint32_t r = 0; runs && r < ranks; r++) {
        masked[r] = group->members[r].masked_from;
        late[r] &= !masked[r];
    }
    shown->masked = xpd_arena_take(arena, ranks * sizeof *shown->masked);
    shown->n_masked = xpd_list_ranks(masked, ranks, shown->masked);
    shown->waiting_for = xpd_arena_take(arena, ranks * sizeof *shown->waiting_for);
    if (!group->ended)
        shown->n_waiting_for = xpd_list_ranks(late, ranks, shown->waiting_for);
}

static void describe(const xpd_group_state_t *group, void *context)
{
    xpd_status_report_t *report = context;
    xpd_arena_t *arena = &report->arena;
    const xpd_shape_t *shape = &group->shape;
    Expertd__V1__Group *shown = XPD_APPEND(arena, &report->reply, groups, group);
    shown->name = xpd_arena_text(arena, group->name);
    shown->job = xpd_arena_text(arena, group->job);
    shown->state = group->stage == XPD_STAGE_RUNNING ? "running" : "joining";
    if (group->ended)
        shown->state = "ended";
    shown->cause = xpd_arena_text(arena, group->cause);
    shown->ranks = shape->ranks;
    shown->experts = shape->experts;
    shown->top_k = shape->top_k;
    shown->hidden = shape->hidden;
    shown->max_tokens = shape->max_tokens;
    shown->dtype = (char *)xpd_dtype_names[shape->dtype];
    shown->device = (char *)xpd_device_names[shape->device];
    shown->executor = (char *)xpd_executor_names[shape->executor];
    shown->priority = (char *)xpd_priority_names[shape->priority];
    shown->on_failure = (char *)xpd_policy_names[shape->on_failure];
    shown->node_folding = shape->node_folding != 0;
    if (group->stage >= XPD_STAGE_MAPPING)
        describe_memory(arena, group, shown);
    describe_waiting(arena, group, shown);
    for (const xpd_member_t *member = group->members; member < group->members + shape->ranks;
         member++) {
        shown->ranks_elsewhere += member->elsewhere && !member->present && !member->masked_from;
        if (member->present)
            describe_member(arena, member, XPD_APPEND(arena, shown, members, member));
    }
    for (uint32_t node = 1; node < group->node_count; node++)
        describe_node(arena, group, &group->nodes[node], XPD_APPEND(arena, shown, nodes, node));
}

void xpd_status_add_groups(xpd_status_report_t *report)
{
    xpd_groups_visit(describe, report);
}
