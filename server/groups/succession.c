/* A group waits for a node whose daemon left, and goes on with the next. */
#include "base/wait.h"
#include "server/groups/table.h"
#include "server/process.h"
#include "server/settings.h"
#include "server/timing/timing.h"

#include <stdio.h>
#include <stdlib.h>

void xpd_node_take_rails(xpd_group_state_t *group, const xpd_node_t *node, const xpd_peer_t *peer,
                         const Expertd__V1__Share *share)
{
    for (uint32_t i = 0; i < node->count; i++)
        xpd_member_at(group, node->first_vrank + i)->rail =
            share->rails[i] % (uint32_t)peer->card->n_rails;
}

bool xpd_node_may_return(const xpd_group_state_t *group, const xpd_node_t *node)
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
    xpd_node_take_rails(group, node, peer, share);
    node->peer = xpd_peer_hold(peer); /* After the rails, which a shipper reads on seeing it. */
    xpd_timing_follow(group, (uint32_t)(node - group->nodes));
    xpd_log("group \"%s\" goes on with the new daemon of node %s", group->name, peer->card->node);
    xpd_self_nudge();
}

void xpd_node_seek_successor(xpd_group_state_t *group, xpd_node_t *node)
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
