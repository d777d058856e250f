/*
 * A formed group follows its other nodes' shares: it starts with them, and ends with them. It waits
 * for a node whose daemon left, and goes on with the next.
 */
#include "base/wait.h"
#include "server/events.h"
#include "server/groups/groups.h"
#include "server/groups/table.h"
#include "server/process.h"
#include "server/settings.h"
#include "server/timing/timing.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

/* Notes the rails of the node's ranks from its share. */
static void take_rails(xpd_group_state_t *group, const xpd_node_t *node, const xpd_peer_t *peer,
                       const Expertd__V1__Share *share)
{
    for (uint32_t i = 0; i < node->count; i++)
        xpd_member_at(group, node->first_vrank + i)->rail =
            share->rails[i] % (uint32_t)peer->card->n_rails;
}

/* For a node whose daemon is lost. */
static bool may_return(const xpd_group_state_t *group, const xpd_node_t *node)
{
    int64_t away_ns = xpd_now_ns() - node->peer->silent_since;
    return xpd_group_has_run(group) && !group->ended &&
           (away_ns < xpd_settings.grace_ns || away_ns < node->peer->patience_ns);
}

static void adopt(xpd_group_state_t *group, xpd_node_t *node, xpd_peer_t *peer,
                  const Expertd__V1__Share *share)
{
    xpd_past_peer_t *past = malloc(sizeof *past);
    if (!past)
        return; /* The next heartbeat tries again. */
    *past = (xpd_past_peer_t){group->past_peers, node->peer};
    group->past_peers = past;
    past->peer->superseded = true;
    take_rails(group, node, peer, share);
    node->peer = xpd_peer_hold(peer); /* After the rails, which a shipper reads on seeing it. */
    xpd_timing_follow(group, (uint32_t)(node - group->nodes));
    xpd_log("group \"%s\" goes on with the new daemon of node %s", group->name, peer->card->node);
    xpd_self_nudge();
}

/* Goes on with a daemon that has taken the node's share over, or gives up if that has failed to. */
static void seek_successor(xpd_group_state_t *group, xpd_node_t *node)
{
    if (node->finished || !xpd_group_has_run(group) || group->stage < XPD_STAGE_MAPPING)
        return;
    /* Of two daemons with the node's share, the one that was heard last is the one alive. */
    for (xpd_peer_t *peer = xpd_table.peers; peer && peer != node->peer; peer = peer->next) {
        const Expertd__V1__Share *share = xpd_share_in(peer->state, node->share);
        if (!share || share->key != group->key || peer->refused || peer->superseded)
            continue;
        char fate[XPD_MESSAGE_BYTES + 32];
        snprintf(fate, sizeof fate, "has a new daemon, but %s",
                 share->status ? share->cause : "that is reached by another transport");
        bool whole =
            share->stage >= EXPERTD__V1__SHARE__STAGE__READY && share->n_ranks == node->count;
        if (whole && peer->rdma == node->peer->rdma)
            adopt(group, node, peer, share);
        else if (whole || share->status)
            xpd_group_give_up_on(group, node, fate);
        return;
    }
}

static bool is_partner(const xpd_group_state_t *group, const xpd_node_t *node,
                       const Expertd__V1__Share *share)
{
    return share->revision == node->revision && share->n_ranks == node->count &&
           (share->stage == EXPERTD__V1__SHARE__STAGE__GATHERING || share->key == group->key);
}

static xpd_status_t compare_sizes(const xpd_group_state_t *group, const xpd_node_t *node,
                                  const Expertd__V1__Share *share)
{
    uint64_t ours[XPD_SHARED_SIZES];
    xpd_group_sizes(group, ours);
    for (size_t i = 0; i < XPD_SHARED_SIZES; i++) {
        uint64_t theirs = i < share->n_sizes ? share->sizes[i] : 0;
        if (theirs != ours[i])
            return xpd_fail(XPD_ERR_MISMATCH,
                            "the nodes of group \"%s\" disagree on %s: %s works out %" PRIu64
                            ", but %s %" PRIu64 "; if their pages differ in size, give a "
                            "memory_budget that does not cut parcels down, or none",
                            group->name, xpd_shared_size_names[i], xpd_settings.node, ours[i],
                            node->peer->card->node, theirs);
    }
    return XPD_OK;
}

/* Returns whether the node runs, which shows that every node was ready. */
static bool note_readiness(xpd_group_state_t *group, xpd_node_t *node)
{
    const Expertd__V1__Share *share =
        node->finished ? NULL : xpd_share_in(node->peer->state, node->share);
    if (!share || share->stage < EXPERTD__V1__SHARE__STAGE__READY ||
        group->stage < XPD_STAGE_MAPPING || !is_partner(group, node, share))
        return false;
    /* Until it has heard that this daemon has taken over, it would drop our parcels. */
    if (group->resumed &&
        (group->ready < group->locals || node->peer->heard < group->share->ready_serial))
        return false;
    if (!node->ready && compare_sizes(group, node, share) != XPD_OK) {
        xpd_group_end(group, XPD_ERR_MISMATCH, xpd_last_error(), 1);
        return false;
    }
    if (!node->ready) {
        take_rails(group, node, node->peer, share);
        node->direct = share->direct;
        node->ready = true;
    }
    return share->stage == EXPERTD__V1__SHARE__STAGE__RUNNING;
}

static void end_alike(xpd_group_state_t *group, const Expertd__V1__Share *share)
{
    bool follows = !group->ended && !share->verdict && group->stage == XPD_STAGE_RUNNING;
    for (uint32_t r = 0; follows && r < group->shape.ranks; r++)
        if (xpd_share_has_exit(share, r))
            xpd_exit_note(&group->members[r], share->abort_from);
    bool missed = share->n_exited && !group->exits;
    xpd_group_end_with(group, share->status, missed ? share->status : share->verdict, share->cause,
                       share->abort_from);
    if (share->verdict)
        xpd_exits_judge(group, true);
}

static void note_ending(xpd_group_state_t *group, xpd_node_t *node)
{
    if (node->finished)
        return;
    const Expertd__V1__Share *share = xpd_share_in(node->peer->state, node->share);
    if (node->peer->lost && !(share && share->status) && may_return(group, node))
        return;
    if (node->peer->lost) {
        xpd_group_give_up_on(group, node, node->peer->fate);
    } else if (!share) {
        xpd_group_give_up_on(group, node, "has given up on this one");
    } else if (!is_partner(group, node, share) || (share->empty && !share->status)) {
        xpd_group_give_up_on(group, node, "had a rank come or go as the group formed");
    } else if (share->status) {
        if (xpd_group_masks(group) && share->status != XPD_ERR_TIMEOUT)
            xpd_node_mask(group, node, share->finished ? 1 : share->abort_from);
        else
            end_alike(group, share);
        /* Then even what it published before the ending may never land. */
        if (xpd_has_given_up(share, group->nodes))
            xpd_group_give_up_on(group, node, "has given up on this one");
        node->gone |= share->empty;
        node->finished |= share->finished;
    }
}

static void start(xpd_group_state_t *group)
{
    group->stage = XPD_STAGE_RUNNING;
    xpd_group_close_descriptors(group);
    xpd_timing_start(group);
    if (xpd_masks(&group->shape))
        xpd_masks_start(group);
    if (!group->pool.role)
        xpd_event(XPD_EVENT_GROUP_STARTED, group->name, group->job,
                  "group \"%s\" %s: %u ranks on %s, %s executor", group->name,
                  group->resumed ? "is taken over" : "runs", group->shape.ranks,
                  xpd_device_names[group->shape.device], xpd_executor_names[group->executor]);
    if (group->node_count > 1)
        xpd_log("group \"%s\" spans %u nodes, with %u of its ranks here", group->name,
                group->node_count, group->locals);
    if (group->memory.windows_reason[0])
        xpd_log("group \"%s\" has its windows in pinned host memory: %s", group->name,
                group->memory.windows_reason);
    if (group->network.path_reason[0])
        xpd_log("group \"%s\" takes the %s path between nodes: %s", group->name,
                group->network.direct ? "direct" : "host", group->network.path_reason);
    xpd_share_update(group);
    xpd_group_wake(group);
}

void xpd_group_follow(xpd_group_state_t *group)
{
    xpd_node_t *end = group->nodes + group->node_count;
    bool all_ready = true, one_runs = false;
    for (xpd_node_t *node = group->nodes + 1; node < end; node++) {
        seek_successor(group, node);
        one_runs |= note_readiness(group, node);
        all_ready &= node->ready;
    }
    /* Before any ending: a join that has succeeded on one node succeeds on all. */
    if (group->stage == XPD_STAGE_MAPPING && group->ready == group->locals && !group->ended &&
        (all_ready || one_runs || (group->resumed && xpd_masks(&group->shape))))
        start(group);
    for (xpd_node_t *node = group->nodes + 1; node < end; node++) {
        if (xpd_group_masks(group))
            xpd_masks_follow(group, node);
        note_ending(group, node);
        for (uint32_t i = 0; node->finished && node->peer->lost && i < node->count; i++)
            xpd_member_depart(xpd_member_at(group, node->first_vrank + i));
    }
    if (xpd_group_masks(group) && group->mask_changes)
        xpd_masks_meet_rivals(group);
}
