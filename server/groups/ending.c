/* How a group ends. */
#include "server/groups/table.h"

#include "base/text.h"
#include "server/events.h"
#include "server/process.h"
#include "server/state/progress.h"
#include "server/timing/timing.h"

#include <stdio.h>
#include <string.h>

static void describe_exits(const xpd_group_state_t *group, char text[XPD_MESSAGE_BYTES])
{
    uint32_t ranks[XPD_MAX_RANKS], count = 0;
    for (uint32_t r = 0; r < group->shape.ranks; r++)
        if (group->members[r].exited_at)
            ranks[count++] = r;
    char names[XPD_RANKS_TEXT];
    snprintf(text, XPD_MESSAGE_BYTES, "%s of group \"%s\" exited with nothing in flight",
             xpd_ranks_text(ranks, count, names), group->name);
}

/* Logs and counts the ending, as a failure if its verdict is one. */
static void announce_end(xpd_group_state_t *group)
{
    if (group->stage != XPD_STAGE_RUNNING || group->pool.role) {
        xpd_log("%s", group->cause);
        return;
    }
    char text[XPD_MESSAGE_BYTES];
    memcpy(text, group->cause, sizeof text);
    if (group->verdict == XPD_OK && group->exits)
        describe_exits(group, text);
    xpd_timing_end(group, text);
    bool meant = group->verdict == XPD_OK || group->ended == XPD_ERR_DAEMON_LOST;
    xpd_event(meant ? XPD_EVENT_GROUP_ENDED : XPD_EVENT_GROUP_FAILED, group->name, group->job, "%s",
              text);
}

/*
 * A process that ends with no goodbye may have crashed, or its job may be over. The ranks' waits
 * end at once either way, but it is reported as a failure only when an operation lacks that rank.
 */
static bool has_reached(const xpd_group_state_t *group, uint64_t epoch)
{
    for (uint32_t vrank = 0; vrank < group->shape.ranks; vrank++)
        if (xpd_vrank_epoch(group, vrank) >= epoch)
            return true;
    return false;
}

void xpd_exit_adopt(xpd_member_t *member, uint64_t epoch)
{
    member->group->exits += !member->exited_at;
    member->exited_at = epoch ? epoch : 1;
    xpd_group_wake(member->group); /* Its connections watch for an operation that lacks it. */
}

void xpd_exit_note(xpd_member_t *member, uint64_t epoch)
{
    xpd_group_state_t *group = member->group;
    bool settled = group->ended && (xpd_group_masks(group) || !group->exits);
    if (!group->handed_over && !settled && !has_reached(group, epoch))
        xpd_exit_adopt(member, epoch);
}

bool xpd_share_has_exit(const Expertd__V1__Share *share, uint32_t rank)
{
    for (size_t i = 0; i < share->n_exited; i++)
        if (share->exited[i] == rank)
            return true;
    return false;
}

void xpd_exits_judge(xpd_group_state_t *group, bool missed)
{
    uint32_t before = group->exits;
    bool masks = xpd_masks(&group->shape);
    for (uint32_t r = 0; group->exits && r < group->shape.ranks; r++) {
        xpd_member_t *member = &group->members[r];
        if (!member->exited_at)
            continue;
        if (!missed && !has_reached(group, masks ? member->exited_at : group->abort_from))
            continue;
        member->exited_at = 0;
        group->exits--;
        missed |= !masks; /* One failure stands for all. */
        if (masks)
            xpd_event(XPD_EVENT_RANK_MASKED, group->name, group->job,
                      "rank %u of group \"%s\" is gone; the others go on", r, group->name);
    }
    if (group->exits == before)
        return;
    if (!masks) {
        group->verdict = group->ended;
        announce_end(group);
    }
    xpd_share_update(group);
}

void xpd_group_end(xpd_group_state_t *group, xpd_status_t status, const char *cause, uint64_t from)
{
    xpd_group_end_with(group, status, status, cause, from);
}

void xpd_group_end_with(xpd_group_state_t *group, xpd_status_t status, xpd_status_t verdict,
                        const char *cause, uint64_t from)
{
    bool first = !group->ended, runs = group->stage == XPD_STAGE_RUNNING;
    from = runs && from ? from : 1;
    if (group->handed_over || (!first && from >= group->abort_from))
        return;
    if (first) {
        group->ended = status;
        group->verdict = verdict;
        snprintf(group->cause, sizeof group->cause, "%s", cause);
        xpd_make_printable(group->cause); /* It may have been cut within a character. */
        announce_end(group);
        xpd_group_wake(group);
    }
    for (uint32_t vrank = 0; runs && first && vrank < group->locals; vrank++) {
        xpd_control_t *control = xpd_member_control(xpd_member_at(group, vrank));
        control->cause_status = status;
        memcpy(control->cause, group->cause, sizeof control->cause);
    }
    for (uint32_t vrank = 0; runs && vrank < group->locals; vrank++)
        xpd_control_warn(xpd_member_control(xpd_member_at(group, vrank)), from);
    group->abort_from = from; /* After the causes: an executor may fail its rank at once. */
    if (status == XPD_ERR_MISMATCH && group->stage == XPD_STAGE_GATHERING)
        xpd_share_linger(group, XPD_NONE);
    xpd_share_update(group);
    for (uint32_t vrank = 0; runs && vrank < group->locals; vrank++) {
        xpd_control_t *control = xpd_member_control(xpd_member_at(group, vrank));
        xpd_control_abort(control, from);
        xpd_control_ring(control);
    }
}
