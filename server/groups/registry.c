#include "server/groups/groups.h"

#include "base/text.h"
#include "base/wait.h"
#include "server/events.h"
#include "server/groups/table.h"
#include "server/process.h"
#include "server/settings.h"
#include "server/state/progress.h"
#include "server/timing/timing.h"

#include <stdlib.h>

static void unlink_group(const xpd_group_state_t *group)
{
    xpd_group_state_t **link = &xpd_table.groups;
    while (*link != group)
        link = &(*link)->next;
    *link = group->next;
    xpd_share_finish(group);
}

bool xpd_member_must_try(xpd_member_t *member)
{
    if (member->tried)
        return false;
    XPD_HOLD(&xpd_table.lock);
    return member->group->stage == XPD_STAGE_BUILDING && !member->group->ended;
}

void xpd_member_tried(xpd_member_t *member, const char *fault)
{
    xpd_group_state_t *group = member->group;
    XPD_HOLD(&xpd_table.lock);
    member->tried = true;
    group->tried++;
    if (*fault && !group->memory.windows_reason[0])
        snprintf(group->memory.windows_reason, sizeof group->memory.windows_reason, "%s", fault);
}

bool xpd_member_must_build(xpd_member_t *member)
{
    xpd_group_state_t *group = member->group;
    XPD_HOLD(&xpd_table.lock);
    bool must = group->stage == XPD_STAGE_BUILDING && !group->has_builder && !group->ended &&
                (group->shape.device == XPD_DEVICE_CPU || group->tried >= group->present);
    group->has_builder |= must;
    return must;
}

void xpd_group_built(xpd_group_state_t *group, xpd_status_t status)
{
    bool spans = group->node_count > 1;
    XPD_HOLD(&xpd_table.lock);
    if (status == XPD_OK) {
        group->stage = XPD_STAGE_MAPPING;
        xpd_group_wake(group);
    } else {
        xpd_set_error("cannot create group \"%s\"%s%s: %s", group->name, spans ? " on node " : "",
                      spans ? xpd_settings.node : "", xpd_last_error());
        xpd_group_end(group, status, xpd_last_error(), 1);
    }
}

void xpd_member_ready(xpd_member_t *member)
{
    xpd_group_state_t *group = member->group;
    XPD_HOLD(&xpd_table.lock);
    member->ready = true;
    if (++group->ready == group->locals) {
        xpd_share_update(group);
        xpd_group_follow(group);
    }
}

xpd_status_t xpd_member_reached(xpd_member_t *member, xpd_stage_t stage, bool *reached)
{
    xpd_group_state_t *group = member->group;
    XPD_HOLD(&xpd_table.lock);
    if (group->resumed && group->stage == XPD_STAGE_GATHERING) /* It may be time to stop waiting. */
        xpd_group_gather(group);
    *reached = group->stage >= stage;
    if (member->refusal)
        return xpd_refuse_rank(group, member->rank, member->refusal);
    if (group->ended && group->stage != XPD_STAGE_RUNNING)
        return xpd_fail(group->ended, "%s", group->cause);
    return XPD_OK;
}

static const char *hint_at_absence(const xpd_group_state_t *group)
{
    if (group->has_namesake)
        return "; other ranks have its name, but another job, secret or tenant";
    return xpd_settings.peers ? "; expertctl status shows whether the other nodes are reached" : "";
}

static xpd_status_t explain_timeout(const xpd_group_state_t *group, uint32_t timeout_ms)
{
    uint32_t missing[XPD_MAX_RANKS], count = 0;
    for (uint32_t r = 0; r < group->shape.ranks; r++)
        if (xpd_member_is_awaited(&group->members[r]))
            missing[count++] = r;
    bool absent = group->stage == XPD_STAGE_GATHERING && count > 0;
    if (count == 0) /* All have come, but some daemon has not answered since. */
        for (uint32_t r = 0; r < group->shape.ranks; r++)
            if (group->members[r].elsewhere)
                missing[count++] = r;
    char names[XPD_RANKS_TEXT];
    if (group->resumed)
        return xpd_fail(XPD_ERR_RANK_LOST,
                        "%s of group \"%s\" did not come back within the grace period",
                        xpd_ranks_text(missing, count, names), group->name);
    return xpd_fail(XPD_ERR_TIMEOUT, "%s did not %s group \"%s\" within %u ms%s",
                    xpd_ranks_text(missing, count, names), absent ? "join" : "finish joining",
                    group->name, timeout_ms, absent ? hint_at_absence(group) : "");
}

xpd_status_t xpd_member_time_out(xpd_member_t *member, xpd_stage_t stage, uint32_t timeout_ms,
                                 bool may_retry)
{
    xpd_group_state_t *group = member->group;
    XPD_HOLD(&xpd_table.lock);
    /* While it builds, no rank is late: the daemon is. */
    if (group->stage >= stage || group->stage == XPD_STAGE_BUILDING)
        return XPD_OK;
    xpd_status_t status = explain_timeout(group, timeout_ms);
    if (may_retry && group->stage == XPD_STAGE_GATHERING)
        return status;
    xpd_group_end(group, status, xpd_last_error(), 1);
    return XPD_OK; /* It hears of that like the others. */
}

static void mask(xpd_member_t *member, xpd_status_t verdict, const char *cause)
{
    if (!xpd_member_mask(member, 1, verdict, cause) || verdict == XPD_OK || member->group->ended)
        return;
    if (member->exited_at)
        xpd_log("rank %u of group \"%s\" exited with nothing in flight", member->rank,
                member->group->name);
    else
        xpd_event(XPD_EVENT_RANK_MASKED, member->group->name, member->group->job,
                  "%s; the others go on", cause);
}

void xpd_member_drop(xpd_member_t *member, xpd_status_t status, const char *cause)
{
    XPD_HOLD(&xpd_table.lock);
    if (xpd_group_masks(member->group))
        mask(member, status, cause);
    else
        xpd_group_end(member->group, status, cause, 1);
}

xpd_status_t xpd_member_ask_mask(xpd_member_t *member, uint32_t rank)
{
    xpd_group_state_t *group = member->group;
    if (!xpd_masks(&group->shape) || rank >= group->shape.ranks)
        return xpd_fail(XPD_ERR_INVALID, "it asks to mask rank %u, which this group cannot", rank);
    xpd_set_error("rank %u of group \"%s\" was masked at the request of rank %u", rank, group->name,
                  member->rank);
    XPD_HOLD(&xpd_table.lock);
    if (!member->masked_from) /* Of two that ask for each other, one stays. */
        mask(&group->members[rank], XPD_ERR_RANK_LOST, xpd_last_error());
    /* The library then asks this daemon's successor. */
    return group->handed_over ? xpd_fail(XPD_ERR_DAEMON_LOST, "the daemon is stopping") : XPD_OK;
}

void xpd_member_mask_silent(xpd_member_t *member, int64_t since, uint32_t limit_ms)
{
    xpd_group_state_t *group = member->group;
    int64_t due = xpd_now_ns() - limit_ms * XPD_MS;
    if (!since || since > due)
        return;
    bool silent[XPD_MAX_RANKS] = {false};
    XPD_HOLD(&xpd_table.lock);
    /* After a mask, the ranks that it had held up get the whole time to catch up. */
    if (xpd_group_masks(group) && group->masked_at <= due)
        xpd_member_culprits(member, since <= due - limit_ms * XPD_MS, silent);
    for (uint32_t rank = 0; rank < group->shape.ranks; rank++) {
        if (!silent[rank])
            continue;
        xpd_set_error("rank %u of group \"%s\" was masked: rank %u had waited %u ms for it", rank,
                      group->name, member->rank, limit_ms);
        mask(&group->members[rank], XPD_ERR_RANK_LOST, xpd_last_error());
    }
}

void xpd_member_look_for_exits(xpd_member_t *member, bool will)
{
    if (!member->group->exits)
        return;
    XPD_HOLD(&xpd_table.lock);
    xpd_exits_judge(member->group, will);
}

void xpd_member_end_group(xpd_member_t *member, xpd_status_t status, const char *cause,
                          uint64_t from)
{
    XPD_HOLD(&xpd_table.lock);
    xpd_group_end(member->group, status, cause, from);
}

void xpd_group_lose_node(xpd_group_state_t *group, xpd_node_t *node, const char *fate)
{
    XPD_HOLD(&xpd_table.lock);
    xpd_group_give_up_on(group, node, fate);
}

static void free_group(xpd_group_state_t *group)
{
    for (uint32_t i = 0; i < group->node_count; i++)
        xpd_peer_release(group->nodes[i].peer);
    for (xpd_past_peer_t *past; (past = group->past_peers); free(past)) {
        group->past_peers = past->next;
        xpd_peer_release(past->peer);
    }
    xpd_quota_return(group->tenant, XPD_QUOTA_GROUPS, 1);
    free(group->nodes);
    free(group);
}

static void leave_gathering(xpd_member_t *member)
{
    xpd_group_state_t *group = member->group;
    for (uint32_t r = 0; member->brings_vacancies && r < group->shape.ranks; r++)
        group->members[r].vacant = false;
    member->present = member->brings_vacancies = false;
    xpd_close_all(member->fds, XPD_MEMBER_REGIONS);
    group->present--;
    xpd_share_revise(group);
    if (group->present) {
        xpd_group_gather(group);
        return;
    }
    unlink_group(group);
    xpd_group_close_descriptors(group);
    free_group(group);
}

static void tell_neighbours(xpd_member_t *lost, uint64_t from)
{
    lost->lost = true;
    for (uint32_t vrank = 0; vrank < lost->group->locals; vrank++) {
        xpd_control_t *control = xpd_member_control(xpd_member_at(lost->group, vrank));
        xpd_release(&control->masks.from[lost->rank], from);
        xpd_control_ring(control);
    }
}

static void note_exit(xpd_member_t *member)
{
    if (member->group->stage != XPD_STAGE_RUNNING || member->masked_from ||
        member->group->pool.role)
        return;
    const xpd_control_t *control = xpd_member_control(member);
    if (xpd_acquire(&control->failure.status) == XPD_OK)
        xpd_exit_note(member, xpd_first_owed(member->group, member->view.vrank));
}

/* Whether a rank finds a disagreement or hears of it first is a race, so both give one status. */
static xpd_status_t status_for_others(const xpd_member_t *lost, xpd_status_t status)
{
    bool mutual = status == XPD_ERR_MISMATCH && lost->group->stage == XPD_STAGE_RUNNING &&
                  xpd_acquire(&xpd_member_control(lost)->failure.status) &&
                  xpd_fault_is_mutual(&xpd_member_control(lost)->failure);
    return mutual || status == XPD_ERR_DAEMON_LOST ? status : XPD_ERR_RANK_LOST;
}

static void end_without(xpd_member_t *member, xpd_status_t status, const char *cause)
{
    xpd_group_state_t *group = member->group;
    uint64_t from =
        group->stage == XPD_STAGE_RUNNING ? xpd_first_owed(group, member->view.vrank) : 1;
    xpd_status_t verdict = member->exited_at ? XPD_OK : status;
    xpd_group_end_with(group, status_for_others(member, status), verdict, cause, from);
    if (group->stage != XPD_STAGE_RUNNING || group->handed_over)
        return;
    tell_neighbours(member, from);
    xpd_exits_judge(group, verdict != XPD_OK && verdict != XPD_ERR_DAEMON_LOST);
}

bool xpd_member_lose(xpd_member_t *member, xpd_status_t status, const char *cause)
{
    xpd_group_state_t *group = member->group;
    XPD_HOLD(&xpd_table.lock);
    bool gathering = group->stage == XPD_STAGE_GATHERING;
    member->lives_on = status != XPD_ERR_SYSTEM;
    if (status == XPD_ERR_SYSTEM) {
        note_exit(member);
        status = XPD_ERR_RANK_LOST;
    }
    if (gathering) {
        leave_gathering(member);
    } else if (xpd_group_masks(group)) {
        mask(member, status, cause);
        xpd_exits_judge(group, false);
    } else {
        end_without(member, status, cause);
    }
    return !gathering;
}

bool xpd_member_release(xpd_member_t *member)
{
    xpd_group_state_t *group = member->group;
    XPD_HOLD(&xpd_table.lock);
    member->present = false;
    bool last = --group->present == 0;
    if (last)
        xpd_share_update(group);
    return last;
}

void xpd_group_destroy(xpd_group_state_t *group)
{
    pthread_mutex_lock(&xpd_table.lock);
    unlink_group(group);
    pthread_mutex_unlock(&xpd_table.lock);
    xpd_timing_close(group);
    xpd_group_free_memory(group);
    free_group(group);
}

xpd_share_t *xpd_member_hold_share(const xpd_member_t *member)
{
    XPD_HOLD(&xpd_table.lock);
    xpd_share_t *share = member->masked_from ? member->group->share : NULL;
    if (share)
        share->holders++;
    return share;
}

void xpd_rank_departed(xpd_share_t *share, uint32_t rank)
{
    XPD_HOLD(&xpd_table.lock);
    xpd_group_state_t *group = xpd_table.groups;
    while (group && group->share != share)
        group = group->next;
    if (group)
        xpd_member_depart(&group->members[rank]);
    else if (!xpd_table.stopping)
        xpd_share_note_departure(share, rank);
    share->holders--;
}

void xpd_groups_visit(void (*visit)(const xpd_group_state_t *, void *), void *context)
{
    XPD_HOLD(&xpd_table.lock);
    for (const xpd_group_state_t *group = xpd_table.groups; group; group = group->next)
        if (group->present && !group->pool.role)
            visit(group, context);
}
