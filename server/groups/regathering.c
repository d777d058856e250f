/*
 * A group that resumes under the mask policy cannot wait for all its ranks and nodes, since some
 * may be dead. It takes its nodes from the roster in its ranks' control pages. A rank that does
 * not come back leaves its place vacant, and each other node gets a stand-in, like a peer that is
 * lost.
 */
#include "base/wait.h"
#include "server/events.h"
#include "server/groups/table.h"

#include <stdlib.h>
#include <string.h>

typedef struct {
    xpd_partner_t partners[XPD_MAX_RANKS];
    Expertd__V1__Share shares[XPD_MAX_RANKS];
    uint32_t ranks[XPD_MAX_RANKS], count;
} partners_t;

static xpd_status_t make_stand_in(const xpd_group_state_t *group, bool rdma, xpd_peer_t **made)
{
    if (!xpd_self.n_rails || (rdma ? !xpd_self.rails[0]->rdma : xpd_tcp_rail(&xpd_self) < 0))
        return xpd_fail(XPD_ERR_UNSUPPORTED, "this daemon cannot reach its other nodes by %s",
                        rdma ? "RDMA" : "TCP");
    xpd_peer_t *peer = *made = calloc(1, sizeof *peer);
    if (!peer)
        return xpd_fail(XPD_ERR_NO_MEMORY, "cannot allocate a peer");
    peer->references = 1;
    peer->rdma = rdma;
    peer->lost = true;
    peer->silent_since = xpd_now_ns();
    /* Its daemon may have been stopped along with this one. */
    peer->patience_ns = group->inherited.ranks_give_up_at - peer->silent_since;
    strcpy(peer->address, "unknown");
    strcpy(peer->fate, "has been silent since this daemon started");
    Expertd__V1__PeerState card = xpd_self;
    card.node = peer->address;
    card.n_shares = 0;
    XPD_TRY(xpd_peer_state_copy(&card, &peer->card));
    return xpd_peer_state_copy(&card, &peer->state);
}

static xpd_status_t list_nodes(xpd_group_state_t *group, partners_t *found)
{
    const xpd_roster_t *roster = &group->inherited.masks.roster;
    uint32_t listed = (uint32_t)group->share->message.n_ranks;
    found->partners[0] = (xpd_partner_t){NULL, &group->share->message};
    found->count = 1;
    for (uint32_t node = 1; listed < group->shape.ranks; node++) {
        Expertd__V1__Share *share = &found->shares[node];
        *share = (Expertd__V1__Share){.id = roster->nodes[node].share,
                                      .revision = roster->nodes[node].revision,
                                      .ranks = found->ranks + listed};
        for (uint32_t rank = 0; rank < group->shape.ranks; rank++) {
            xpd_member_t *member = &group->members[rank];
            if (roster->node_of[rank] != node || member->present)
                continue;
            member->elsewhere = true;
            member->masked_from = group->inherited.masks.from[rank];
            share->ranks[share->n_ranks++] = rank;
        }
        if (share->n_ranks == 0)
            return xpd_fail(XPD_ERR_INVALID, "its ranks' list of its nodes is damaged");
        listed += (uint32_t)share->n_ranks;
        found->partners[found->count++] = (xpd_partner_t){NULL, share};
        XPD_TRY(make_stand_in(group, roster->nodes[node].rdma, &found->partners[node].peer));
    }
    return XPD_OK;
}

/* Returns false while it waits for one. */
static bool note_vacancies(xpd_group_state_t *group)
{
    const xpd_masks_t *remembered = &group->inherited.masks;
    for (uint32_t rank = 0; rank < group->shape.ranks; rank++) {
        xpd_member_t *member = &group->members[rank];
        if (member->present || remembered->roster.node_of[rank] || remembered->from[rank])
            continue;
        if (xpd_now_ns() < group->inherited.vacant_at)
            return false;
        xpd_event(XPD_EVENT_RANK_MASKED, group->name, group->job,
                  "rank %u of group \"%s\" did not come back to this daemon, so it is masked", rank,
                  group->name);
    }
    for (uint32_t rank = 0; rank < group->shape.ranks; rank++)
        group->members[rank].vacant =
            !group->members[rank].present && !remembered->roster.node_of[rank];
    xpd_share_revise(group);
    return true;
}

void xpd_group_regather(xpd_group_state_t *group)
{
    static partners_t found; /* Under the lock. */
    if (!note_vacancies(group))
        return;
    xpd_status_t status = list_nodes(group, &found);
    if (status == XPD_OK)
        status = xpd_group_form(group, found.partners, found.count);
    for (uint32_t i = 0; i < found.count; i++)
        xpd_peer_release(found.partners[i].peer);
    if (status == XPD_OK)
        return;
    xpd_set_error("group \"%s\" cannot resume: %s", group->name, xpd_last_error());
    xpd_group_end(group, status, xpd_last_error(), 1);
}
