#include "server/groups/groups.h"

#include "base/wait.h"
#include "server/groups/table.h"
#include "server/settings.h"

#include <string.h>

static const char evicted[] = "an admin evicted it";

static atomic_bool is_draining;

bool xpd_set_draining(bool draining)
{
    return atomic_exchange(&is_draining, draining) != draining;
}

bool xpd_is_draining(void)
{
    return is_draining;
}

uint32_t xpd_groups_left(void)
{
    uint32_t count = 0;
    XPD_HOLD(&xpd_table.lock);
    for (const xpd_group_state_t *group = xpd_table.groups; group; group = group->next)
        count++;
    return count;
}

static bool is_meant(const xpd_rank_name_t *wanted, const char *name, const char *job)
{
    return strcmp(name, wanted->group) == 0 && (!*wanted->job || strcmp(job, wanted->job) == 0);
}

static xpd_member_t *find_member(const xpd_rank_name_t *wanted, bool ended)
{
    for (xpd_group_state_t *group = xpd_table.groups; group; group = group->next)
        if ((group->ended != XPD_OK) == ended && !group->pool.role &&
            is_meant(wanted, group->name, group->job) && wanted->rank < group->shape.ranks &&
            group->members[wanted->rank].present)
            return &group->members[wanted->rank];
    return NULL;
}

static const xpd_peer_t *find_holder(const xpd_rank_name_t *wanted)
{
    uint32_t rank = wanted->rank;
    for (const xpd_peer_t *peer = xpd_table.peers; peer; peer = peer->next) {
        for (size_t s = 0; !peer->refused && s < peer->state->n_shares; s++) {
            const Expertd__V1__Share *share = peer->state->shares[s];
            if (share->status || share->empty || !is_meant(wanted, share->name, share->job))
                continue;
            for (size_t i = 0; i < share->n_ranks; i++)
                if (share->ranks[i] == rank &&
                    (rank >= share->n_masked_from || !share->masked_from[rank]))
                    return peer;
        }
    }
    return NULL;
}

static bool is_ambiguous(const xpd_rank_name_t *wanted)
{
    const char *job = NULL;
    for (const xpd_group_state_t *group = xpd_table.groups; group; group = group->next) {
        if (group->ended || group->pool.role || !is_meant(wanted, group->name, group->job))
            continue;
        if (job && strcmp(job, group->job) != 0) {
            xpd_set_error("jobs \"%s\" and \"%s\" both have a group \"%s\"; name one with --job",
                          job, group->job, group->name);
            return true;
        }
        job = group->job;
    }
    return false;
}

static void mark(xpd_member_t *member)
{
    xpd_group_state_t *group = member->group;
    xpd_release(&member->refusal, &evicted[0]); /* Pairs with xpd_member_may_stay(). */
    xpd_group_wake(group);
    if (group->stage == XPD_STAGE_GATHERING && !group->resumed) {
        xpd_share_revise(group);
    } else if (group->stage != XPD_STAGE_RUNNING) {
        /* It can have no replacement, and its connection may be waiting for the client. */
        xpd_set_error("rank %u of group \"%s\" was dropped: %s", member->rank, group->name,
                      evicted);
        xpd_group_end(group, XPD_ERR_RANK_LOST, xpd_last_error(), 1);
    }
}

/* A name means the group that holds it now, if that has the rank anywhere. */
xpd_eviction_t xpd_evict(const xpd_rank_name_t *wanted)
{
    XPD_HOLD(&xpd_table.lock);
    const char *name = wanted->group;
    uint32_t rank = wanted->rank;
    if (is_ambiguous(wanted))
        return XPD_EVICT_AMBIGUOUS;
    xpd_member_t *member = find_member(wanted, false);
    const xpd_peer_t *holder = member ? NULL : find_holder(wanted);
    if (holder) {
        xpd_set_error("rank %u of group \"%s\" is on node %s; ask its daemon, at %s", rank, name,
                      holder->card->node, holder->address);
        return XPD_EVICT_ELSEWHERE;
    }
    member = member ? member : find_member(wanted, true);
    if (!member) {
        xpd_set_error(
            "node %s has no rank %u of a group \"%s\"%s; expertctl status lists its groups",
            xpd_settings.node, rank, name, *wanted->job ? " in that job" : "");
        return XPD_EVICT_UNKNOWN;
    }
    mark(member);
    return XPD_EVICTED;
}

xpd_status_t xpd_member_may_stay(const xpd_member_t *member)
{
    if (xpd_acquire(&member->refusal) == evicted)
        return xpd_fail(XPD_ERR_RANK_LOST, "%s", evicted);
    return member->masked_from ? xpd_fail(XPD_ERR_RANK_LOST, "it was masked") : XPD_OK;
}
