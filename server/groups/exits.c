/*
 * A process that ends with no goodbye may have crashed, or its job may be over. The ranks' waits
 * end at once either way, but it is reported as a failure only when an operation lacks that rank.
 */
#include "server/events.h"
#include "server/groups/table.h"
#include "server/state/progress.h"

#include <stdio.h>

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
        xpd_group_announce_end(group);
    }
    xpd_share_update(group);
}
