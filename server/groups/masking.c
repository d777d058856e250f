/*
 * The mask policy. Each daemon masks ranks for itself and lists them in its share, and the others
 * take that on. Masks only grow, so all come to the same set.
 */
#include "base/text.h"
#include "base/wait.h"
#include "server/events.h"
#include "server/groups/table.h"
#include "server/state/progress.h"
#include "server/timing/timing.h"

#include <stdio.h>

const char xpd_left_out[] = "its survivors are readmitting without that rank";

static uint32_t count_live(const xpd_group_state_t *group, uint32_t first_vrank, uint32_t vranks)
{
    uint32_t live = 0;
    for (uint32_t vrank = first_vrank; vrank < first_vrank + vranks; vrank++)
        live += !xpd_member_at(group, vrank)->masked_from;
    return live;
}

static void fail_rank(xpd_member_t *member, const char *cause)
{
    xpd_control_t *control = xpd_member_control(member);
    snprintf(control->cause, sizeof control->cause, "%s", cause);
    xpd_make_printable(control->cause);
    control->cause_status = XPD_ERR_RANK_LOST;
    xpd_control_fail(control, &(xpd_fault_t){XPD_ERR_RANK_LOST, XPD_FAULT_ABORTED, 0, {0}});
    xpd_control_abort(control, 1);
}

/*
 * With a `cause`, it fails the rank. That is warned before others may reuse what it is reading, and
 * fails only once they know that what it has lent them in place may change.
 */
static void set_mask(xpd_member_t *member, uint64_t from, const char *cause)
{
    xpd_group_state_t *group = member->group;
    if (cause)
        xpd_control_warn(xpd_member_control(member), 1);
    /* Pairs with xpd_masked(). The rank itself hears last, since it may then reuse its area. */
    for (uint32_t i = 1, own = group->tables.ranks[member->rank].vrank; i <= group->locals; i++)
        xpd_release(&xpd_member_control(xpd_member_at(group, (own + i) % group->locals))
                         ->masks.from[member->rank],
                    from);
    if (cause)
        fail_rank(member, cause);
    member->masked_from = from;
    xpd_node_t *node = &group->nodes[group->tables.ranks[member->rank].node];
    if (node != group->nodes && !count_live(group, node->first_vrank, node->count))
        node->gone = true;
    group->masked_at = xpd_now_ns();
    xpd_timing_mask(group, member->rank);
    group->mask_changes++; /* Each connection's thread then tells the rails and its executor. */
}

bool xpd_member_mask(xpd_member_t *member, uint64_t from, xpd_status_t verdict, const char *cause)
{
    xpd_group_state_t *group = member->group;
    uint64_t before = member->masked_from;
    from = xpd_larger(from, xpd_first_owed(group, group->tables.ranks[member->rank].vrank));
    from = from ? from : 1; /* A client may scribble on its progress. */
    if (group->handed_over || group->ended || (before && before <= from))
        return false;
    set_mask(member, from, !before && member->present && verdict != XPD_OK ? cause : NULL);
    xpd_share_update(group);
    xpd_group_wake(group);
    if (!count_live(group, 0, group->locals)) /* What its ranks have published is still shipped. */
        xpd_group_end_with(group, XPD_ERR_RANK_LOST, member->exited_at ? XPD_OK : verdict, cause,
                           xpd_newest_published(group) + 1);
    return !before;
}

bool xpd_node_mask(xpd_group_state_t *group, const xpd_node_t *node, uint64_t from)
{
    bool any = false;
    for (uint32_t i = 0; i < node->count; i++)
        any |= xpd_member_mask(xpd_member_at(group, node->first_vrank + i), from, XPD_ERR_RANK_LOST,
                               "");
    return any;
}

bool xpd_has_given_up(const Expertd__V1__Share *share, const xpd_node_t *node)
{
    for (size_t i = 0; i < share->n_given_up; i++)
        if (share->given_up[i] == node->share)
            return true;
    return false;
}

void xpd_group_give_up_on(xpd_group_state_t *group, xpd_node_t *node, const char *fate)
{
    if (node->finished)
        return;
    node->finished = true;
    node->gone = true;
    Expertd__V1__Share *ours = &group->share->message;
    ours->given_up[ours->n_given_up++] = node->share;
    xpd_share_update(group);
    const uint16_t *first = group->tables.rank_at + node->first_vrank;
    uint32_t ranks[XPD_MAX_RANKS];
    for (uint32_t i = 0; i < node->count; i++)
        ranks[i] = first[i];
    char names[XPD_RANKS_TEXT];
    xpd_set_error("group \"%s\" lost %s: node %s (%s) %s", group->name,
                  xpd_ranks_text(ranks, node->count, names), node->peer->card->node,
                  node->peer->address, fate);
    if (!xpd_group_masks(group))
        xpd_group_end(group, XPD_ERR_RANK_LOST, xpd_last_error(),
                      xpd_first_owed_by_node(group, node));
    else if (xpd_node_mask(group, node, 1))
        xpd_event(XPD_EVENT_RANK_MASKED, group->name, group->job, "%s; it goes on without them",
                  xpd_last_error());
}

void xpd_member_depart(xpd_member_t *member)
{
    xpd_group_state_t *group = member->group;
    if (member->departed || !xpd_group_masks(group) || group->handed_over)
        return;
    member->departed = true;
    for (uint32_t vrank = 0; vrank < group->locals; vrank++)
        __atomic_store_n(
            &xpd_member_control(xpd_member_at(group, vrank))->masks.departed[member->rank], 1,
            __ATOMIC_RELAXED);
    xpd_share_update(group);
}

void xpd_masks_start(xpd_group_state_t *group)
{
    for (uint32_t vrank = 0; vrank < group->locals; vrank++) {
        xpd_roster_t *roster = &xpd_member_control(xpd_member_at(group, vrank))->masks.roster;
        for (uint32_t rank = 0; rank < group->shape.ranks; rank++)
            roster->node_of[rank] = group->tables.ranks[rank].node;
        for (uint32_t i = 0; i < group->node_count; i++) {
            roster->nodes[i].share = group->nodes[i].share;
            roster->nodes[i].revision = group->nodes[i].revision;
            roster->nodes[i].rdma = i && group->nodes[i].peer->rdma;
        }
    }
    for (xpd_member_t *member = group->members; member < group->members + group->shape.ranks;
         member++) {
        if (member->masked_from)
            set_mask(member, member->masked_from, NULL);
        if (member->vacant)
            xpd_member_depart(member);
    }
    /* The daemon before may have been waiting to see whether the others go on. */
    for (uint32_t rank = 0; group->resumed && rank < group->shape.ranks; rank++)
        if (group->inherited.masks.from[rank])
            xpd_exit_note(&group->members[rank], group->inherited.masks.from[rank]);
}

/* A node that was given up on and has come back is a new peer, so any may have the share. */
static const Expertd__V1__Share *find_masks(const xpd_group_state_t *group, const xpd_node_t *node)
{
    const Expertd__V1__Share *share =
        node->peer->lost ? NULL : xpd_share_in(node->peer->state, node->share);
    for (const xpd_peer_t *peer = xpd_table.peers; peer && !share; peer = peer->next)
        share = peer->refused ? NULL : xpd_share_in(peer->state, node->share);
    return share && share->key == group->key && share->n_masked_from == group->shape.ranks ? share
                                                                                           : NULL;
}

/* The ranks that go on together after a partition. */
typedef struct {
    uint32_t count, lowest;
} side_t;

static void add_to_side(side_t *side, uint32_t rank)
{
    side->lowest = side->count++ && side->lowest < rank ? side->lowest : rank;
}

/* Of two sides with no rank in common, exactly one wins. */
static bool beats(side_t one, side_t other)
{
    return one.count != other.count ? one.count > other.count : one.lowest < other.lowest;
}

/* For a node that goes on without all of this one's ranks. */
static bool is_outvoted(const xpd_group_state_t *group, const xpd_node_t *node,
                        const Expertd__V1__Share *share)
{
    side_t ours = {0}, theirs = {0};
    for (const xpd_node_t *each = group->nodes; each < group->nodes + group->node_count; each++) {
        /* It gives up on nodes one by one, so it may still count some that have given up on it. */
        const Expertd__V1__Share *other = each == group->nodes ? NULL : find_masks(group, each);
        bool with_it = each != group->nodes && !(other && xpd_has_given_up(other, node));
        for (uint32_t i = 0; i < each->count; i++) {
            uint32_t rank = group->tables.rank_at[each->first_vrank + i];
            if (with_it && !share->masked_from[rank])
                add_to_side(&theirs, rank);
            if (each != node && !group->members[rank].masked_from)
                add_to_side(&ours, rank);
        }
    }
    /* If it is not masked here, it has not had its chance to see a tie. */
    if (ours.count == theirs.count && count_live(group, node->first_vrank, node->count))
        return false;
    return !beats(theirs, ours);
}

static bool masks_all_here(const xpd_group_state_t *group, const Expertd__V1__Share *share)
{
    for (uint32_t vrank = 0; vrank < group->locals; vrank++)
        if (!xpd_member_at(group, vrank)->masked_from &&
            !share->masked_from[group->tables.rank_at[vrank]])
            return false;
    return true;
}

void xpd_masks_follow(xpd_group_state_t *group, xpd_node_t *node)
{
    const Expertd__V1__Share *share = find_masks(group, node);
    if (!share || group->ended)
        return;
    for (size_t i = 0; i < share->n_departed; i++)
        if (share->departed[i] < group->shape.ranks && group->members[share->departed[i]].elsewhere)
            xpd_member_depart(&group->members[share->departed[i]]);
    bool all_here = masks_all_here(group, share);
    if (all_here && is_outvoted(group, node, share)) {
        xpd_group_give_up_on(group, node, "has given up on this one, which has more ranks with it");
        return;
    }
    /* A node that is masked here speaks only for its own ranks. */
    bool heeded = all_here || !node->gone;
    for (uint32_t vrank = 0; vrank < group->shape.ranks; vrank++) {
        xpd_member_t *member = xpd_member_at(group, vrank);
        uint64_t from = share->masked_from[member->rank];
        if (!from || !(heeded || vrank - node->first_vrank < node->count))
            continue;
        if (!member->masked_from && xpd_share_has_exit(share, member->rank))
            xpd_exit_adopt(member, from);
        xpd_set_error("rank %u of group \"%s\" was masked: node %s has gone on without it",
                      member->rank, group->name, node->peer->card->node);
        xpd_member_mask(member, from, XPD_ERR_RANK_LOST, xpd_last_error());
    }
}

static bool loses_to(const xpd_group_state_t *group, const Expertd__V1__Share *share)
{
    if (share->key == group->key || share->status || share->empty ||
        share->stage != EXPERTD__V1__SHARE__STAGE__RUNNING ||
        share->n_masked_from != group->shape.ranks || !xpd_share_has_digest(share, group))
        return false;
    side_t ours = {0}, theirs = {0};
    for (uint32_t rank = 0; rank < group->shape.ranks; rank++) {
        bool is_ours = !group->members[rank].masked_from, is_theirs = !share->masked_from[rank];
        if (is_ours && is_theirs) /* That rank is on its way from one generation to the next. */
            return false;
        if (is_ours || is_theirs)
            add_to_side(is_ours ? &ours : &theirs, rank);
    }
    return beats(theirs, ours);
}

void xpd_masks_meet_rivals(xpd_group_state_t *group)
{
    for (const xpd_peer_t *peer = xpd_table.peers; peer && !group->ended; peer = peer->next) {
        for (size_t i = 0; !peer->refused && i < peer->state->n_shares; i++) {
            if (!loses_to(group, peer->state->shares[i]))
                continue;
            for (uint32_t vrank = 0; vrank < group->locals; vrank++) {
                xpd_member_t *member = xpd_member_at(group, vrank);
                xpd_set_error("rank %u of group \"%s\" was masked: node %s has gone on without it",
                              member->rank, group->name, peer->card->node);
                xpd_member_mask(member, 1, XPD_ERR_RANK_LOST, xpd_last_error());
            }
        }
    }
}
