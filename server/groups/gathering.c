/*
 * Groups form by job and name, with no coordinator: each daemon looks at its peers' shares, and all
 * come to the same set. A share counts against a rank only if it is fresh, which means that its
 * daemon wrote it knowing of that rank. An older one might be of an earlier group of the same name.
 */
#include "base/wait.h"
#include "server/events.h"
#include "server/groups/table.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    xpd_peer_t *peer; /* NULL for this node. */
    const Expertd__V1__Share *share;
} partner_t;

typedef struct {
    partner_t partners[XPD_MAX_RANKS];
    uint32_t count, ranks;
    bool stale;
    uint64_t rival_key; /* Of a group that has formed under this name without this node. */
    uint32_t rival_ranks;
    xpd_status_t ending; /* The first reason found to end the group, and whose share gave it. */
    uint64_t ending_share;
    char cause[XPD_MESSAGE_BYTES];
} survey_t;

static int by_id(const void *a, const void *b)
{
    uint64_t x = ((const partner_t *)a)->share->id, y = ((const partner_t *)b)->share->id;
    return (x > y) - (x < y);
}

static uint64_t mix(uint64_t hash, uint64_t word)
{
    hash = (hash ^ word) * 0x9e3779b97f4a7c15U;
    return hash ^ hash >> 32;
}

static void add_node(xpd_group_state_t *group, const partner_t *partner, uint32_t our_vrank)
{
    xpd_tables_t *tables = &group->tables;
    const Expertd__V1__Share *share = partner->share;
    uint32_t index = group->node_count++, vrank = tables->first_vranks[index];
    xpd_node_t *node = &group->nodes[index];
    node->peer = partner->peer ? xpd_peer_hold(partner->peer) : NULL;
    node->share = share->id;
    node->revision = share->revision;
    node->first_vrank = vrank;
    node->count = (uint32_t)share->n_ranks;
    node->our_vrank = our_vrank;
    for (size_t i = 0; i < share->n_ranks; i++, vrank++) {
        tables->ranks[share->ranks[i]] = (xpd_location_t){(uint16_t)vrank, (uint16_t)index};
        tables->rank_at[vrank] = (uint16_t)share->ranks[i];
    }
    tables->first_vranks[index + 1] = (uint16_t)vrank;
}

/*
 * Takes the shares that hold every rank once, gives each rank its vrank, and moves the group on to
 * BUILDING. Nodes are in order of their shares' ids.
 */
static xpd_status_t form(xpd_group_state_t *group, partner_t *partners, uint32_t count)
{
    Expertd__V1__Share *ours = &group->share->message;
    group->nodes = calloc(count, sizeof *group->nodes);
    if (!group->nodes)
        return xpd_fail(XPD_ERR_NO_MEMORY, "cannot allocate a group of %u nodes", count);
    qsort(partners, count, sizeof *partners, by_id);
    uint32_t own = 0, before = 0;
    while (partners[own].peer)
        before += (uint32_t)partners[own++].share->n_ranks;

    group->key = 0;
    add_node(group, &partners[own], 0);
    for (uint32_t i = 0; i < count; i++) {
        const Expertd__V1__Share *share = partners[i].share;
        if (i != own) /* A later node moves its own ranks ahead of ours. */
            add_node(group, &partners[i], before + (i > own ? (uint32_t)share->n_ranks : 0));
        ours->partners[i] = share->id;
        ours->partner_revisions[i] = share->revision;
        group->key = mix(mix(group->key, share->id), share->revision);
    }
    if (group->resumed && group->key != group->inherited.ticket.key)
        return xpd_fail(XPD_ERR_INVALID, "group \"%s\" has other nodes than before", group->name);
    xpd_layout_homes(&group->shape, group->placement, group->tables.homes);
    group->locals = (uint32_t)ours->n_ranks;
    for (uint32_t r = 0; r < group->shape.ranks; r++) {
        if (group->members[r].vacant) {
            group->members[r].masked_from = 1;
            group->ready++;
        }
    }
    group->stage = XPD_STAGE_BUILDING;
    xpd_share_update(group);
    xpd_group_wake(group);
    return XPD_OK;
}

static const xpd_shape_t *shape_of(const Expertd__V1__Share *share)
{
    return (const xpd_shape_t *)share->shape;
}

static void note_ending(survey_t *survey, uint64_t share, xpd_status_t status, const char *cause)
{
    if (survey->ending)
        return;
    survey->ending = status;
    survey->ending_share = share;
    snprintf(survey->cause, sizeof survey->cause, "%s", cause);
}

static bool includes(const Expertd__V1__Share *theirs, const Expertd__V1__Share *ours)
{
    for (size_t i = 0; i < theirs->n_partners; i++)
        if (theirs->partners[i] == ours->id)
            return theirs->partner_revisions[i] == ours->revision ||
                   (theirs->status && theirs->partner_revisions[i] == 0);
    return false;
}

static void refuse(xpd_member_t *member, const char *refusal)
{
    if (!member->present || member->refusal)
        return;
    member->refusal = refusal;
    xpd_group_wake(member->group);
    xpd_share_revise(member->group);
}

static void note_rival(xpd_group_state_t *group, survey_t *survey, const Expertd__V1__Share *share)
{
    if (survey->rival_ranks && survey->rival_key != share->key)
        return;
    survey->rival_key = share->key;
    survey->rival_ranks += (uint32_t)share->n_ranks;
    /* With any of its shares missing or ended, it is about to give up the name. */
    uint32_t ranks = shape_of(share)->ranks;
    for (uint32_t r = 0; survey->rival_ranks == ranks && r < group->shape.ranks; r++)
        refuse(&group->members[r], r < ranks ? "a process on another node is that rank"
                                             : "it is full, with fewer ranks");
}

/* Returns whether the share has a rank that is taken. Of two processes, the later is refused. */
static bool clashes(xpd_group_state_t *group, const Expertd__V1__Share *share, bool fresh)
{
    bool any = false;
    for (size_t i = 0; i < share->n_ranks && share->ranks[i] < group->shape.ranks; i++) {
        xpd_member_t *member = &group->members[share->ranks[i]];
        any = any || member->present || member->elsewhere || member->vacant;
        bool later = member->joined_ns != share->joined_ns[i]
                         ? member->joined_ns > share->joined_ns[i]
                         : group->share->message.id > share->id;
        if (fresh && later)
            refuse(member,
                   share->joined_ns[i] ? "a process on another node is that rank" : xpd_left_out);
    }
    return any;
}

static void consider(xpd_group_state_t *group, survey_t *survey, xpd_peer_t *peer,
                     const Expertd__V1__Share *share)
{
    const Expertd__V1__Share *ours = &group->share->message;
    bool fresh = peer->heard >= group->share->revised_serial;
    bool resumes = share->stage == EXPERTD__V1__SHARE__STAGE__GATHERING && share->key;
    if (group->resumed ? share->key != group->key : resumes)
        return;
    if (!xpd_share_has_digest(share,
                              group)) { /* Nothing that it says may end or refuse this group. */
        group->has_namesake |= !share->status && !share->empty;
        return;
    }
    if (share->status && includes(share, ours))
        note_ending(survey, share->id, share->status, share->cause);
    if (share->status || share->empty || share->n_ranks == 0)
        return;
    if (share->stage != EXPERTD__V1__SHARE__STAGE__GATHERING && !includes(share, ours)) {
        if (fresh && !xpd_masks(shape_of(share))) /* Or it may readmit. */
            note_rival(group, survey, share);
        return;
    }
    if (clashes(group, share, fresh))
        return;
    if (xpd_group_compare(group, share->ranks[0], shape_of(share),
                          share->n_placement ? share->placement : NULL) != XPD_OK) {
        if (fresh)
            note_ending(survey, share->id, XPD_ERR_MISMATCH, xpd_last_error());
        return;
    }
    for (size_t i = 0; i < share->n_ranks; i++)
        group->members[share->ranks[i]].elsewhere = true;
    survey->partners[survey->count++] = (partner_t){peer, share};
    survey->ranks += (uint32_t)share->n_ranks;
    survey->stale = survey->stale || !fresh;
}

static void recall(xpd_group_state_t *group, const Expertd__V1__Share *share, const char **cause)
{
    if (!share->n_told || !xpd_share_has_digest(share, group))
        return;
    if (group->share->message.ranks[0] < shape_of(share)->ranks)
        *cause = share->cause;
    for (size_t i = 0; i < share->n_told; i++)
        if (share->told[i] < group->shape.ranks)
            group->retries |=
                group->members[share->told[i]].present || group->members[share->told[i]].elsewhere;
}

/* Ranks that come soon after a mismatch would wait in vain, so each hears of it once. */
static void tell_latecomers(xpd_group_state_t *group)
{
    const char *cause = NULL;
    for (const xpd_share_t *share = xpd_table.shares; share; share = share->next)
        recall(group, &share->message, &cause);
    for (const xpd_peer_t *peer = xpd_table.peers; peer; peer = peer->next)
        for (size_t i = 0; !peer->refused && i < peer->state->n_shares; i++)
            recall(group, peer->state->shares[i], &cause);
    if (cause && !group->retries)
        xpd_group_end(group, XPD_ERR_MISMATCH, cause, 1);
}

/* So that they end too if this one does. A share that differs may not have seen so itself. */
static void name_partners(Expertd__V1__Share *ours, const survey_t *survey)
{
    size_t count = 0;
    for (; count < survey->count; count++)
        ours->partners[count] = survey->partners[count].share->id;
    if (survey->ending)
        ours->partners[count++] = survey->ending_share;
    memset(ours->partner_revisions, 0, count * sizeof *ours->partner_revisions);
    ours->n_partners = ours->n_partner_revisions = count;
}

static bool has_refused_rank(const xpd_group_state_t *group)
{
    for (uint32_t r = 0; r < group->shape.ranks; r++)
        if (group->members[r].present && group->members[r].refusal)
            return true;
    return false;
}

/*
 * A group that resumes under the mask policy cannot wait for all its ranks and nodes, since some
 * may be dead. It takes its nodes from the roster in its ranks' control pages. A rank that does
 * not come back leaves its place vacant, and each other node gets a stand-in, like a peer that is
 * lost.
 */
typedef struct {
    partner_t partners[XPD_MAX_RANKS];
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
    card.n_shares = card.n_pools = 0;
    XPD_TRY(xpd_peer_state_copy(&card, &peer->card));
    return xpd_peer_state_copy(&card, &peer->state);
}

static xpd_status_t list_nodes(xpd_group_state_t *group, partners_t *found)
{
    const xpd_roster_t *roster = &group->inherited.masks.roster;
    uint32_t listed = (uint32_t)group->share->message.n_ranks;
    found->partners[0] = (partner_t){NULL, &group->share->message};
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
        found->partners[found->count++] = (partner_t){NULL, share};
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

static void regather(xpd_group_state_t *group)
{
    static partners_t found; /* Under the lock. */
    if (!note_vacancies(group))
        return;
    xpd_status_t status = list_nodes(group, &found);
    if (status == XPD_OK)
        status = form(group, found.partners, found.count);
    for (uint32_t i = 0; i < found.count; i++)
        xpd_peer_release(found.partners[i].peer);
    if (status == XPD_OK)
        return;
    xpd_set_error("group \"%s\" cannot resume: %s", group->name, xpd_last_error());
    xpd_group_end(group, status, xpd_last_error(), 1);
}

/* For a pool's client or server. Its node's revision is the time of its first join. */
static void form_alone(xpd_group_state_t *group)
{
    uint16_t ranks = (uint16_t)group->shape.ranks;
    uint32_t own = xpd_pool_rank(group->pool.role);
    xpd_tables_t *tables = &group->tables;
    if (!(group->nodes = calloc(ranks, sizeof *group->nodes))) {
        xpd_group_end(group, XPD_ERR_NO_MEMORY, "the daemon cannot allocate a pool's shards", 1);
        return;
    }
    for (uint16_t vrank = 0; vrank < ranks; vrank++) {
        uint16_t rank = (uint16_t)((own + vrank) % ranks);
        tables->ranks[rank] = (xpd_location_t){vrank, vrank};
        tables->rank_at[vrank] = rank;
        tables->first_vranks[vrank + 1] = vrank + 1;
    }
    group->key = group->nodes->share = group->share->message.id;
    group->nodes->revision =
        group->resumed ? group->inherited.ticket.revision : group->members[own].joined_ns;
    group->locals = group->node_count = group->nodes->count = 1;
    xpd_layout_homes(&group->shape, group->placement, tables->homes);
    group->stage = XPD_STAGE_BUILDING;
}

void xpd_group_gather(xpd_group_state_t *group)
{
    static survey_t survey; /* Under the lock. */
    Expertd__V1__Share *ours = &group->share->message;
    if (group->ended || group->handed_over || ours->n_ranks == 0)
        return;
    if (group->pool.role || (group->resumed && xpd_masks(&group->shape))) {
        (group->pool.role ? form_alone : regather)(group);
        return;
    }
    survey.partners[0] = (partner_t){NULL, ours};
    survey.count = 1;
    survey.ranks = (uint32_t)ours->n_ranks;
    survey.stale = false;
    survey.rival_ranks = 0;
    survey.ending = XPD_OK;
    for (uint32_t r = 0; r < group->shape.ranks; r++)
        group->members[r].elsewhere = false;
    for (xpd_peer_t *peer = xpd_table.peers; peer; peer = peer->next)
        for (size_t i = 0; !peer->refused && i < peer->state->n_shares; i++)
            if (strcmp(peer->state->shares[i]->name, group->name) == 0)
                consider(group, &survey, peer, peer->state->shares[i]);
    name_partners(ours, &survey);
    if (survey.ending)
        xpd_group_end(group, survey.ending, survey.cause, 1);
    else if (!group->resumed)
        tell_latecomers(group);
    if (group->ended || survey.ranks < group->shape.ranks || survey.stale ||
        has_refused_rank(group))
        return;
    xpd_status_t status = form(group, survey.partners, survey.count);
    if (status != XPD_OK)
        xpd_group_end(group, status, xpd_last_error(), 1);
}
