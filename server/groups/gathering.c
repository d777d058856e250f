/*
 * Groups form by job and name, with no coordinator: each daemon looks at its peers' shares, and all
 * come to the same set. A share counts against a rank only if it is fresh, which means that its
 * daemon wrote it knowing of that rank. An older one might be of an earlier group of the same name.
 */
#include "server/groups/table.h"

#include <stdio.h>
#include <string.h>

typedef struct {
    xpd_partner_t partners[XPD_MAX_RANKS];
    uint32_t count, ranks;
    bool stale;
    uint64_t rival_key; /* Of a group that has formed under this name without this node. */
    uint32_t rival_ranks;
    xpd_status_t ending; /* The first reason found to end the group, and whose share gave it. */
    uint64_t ending_share;
    char cause[XPD_MESSAGE_BYTES];
} survey_t;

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
    survey->partners[survey->count++] = (xpd_partner_t){peer, share};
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

void xpd_group_gather(xpd_group_state_t *group)
{
    static survey_t survey; /* Under the lock. */
    Expertd__V1__Share *ours = &group->share->message;
    if (group->ended || group->handed_over || ours->n_ranks == 0)
        return;
    if (group->resumed && xpd_masks(&group->shape)) {
        xpd_group_regather(group);
        return;
    }
    survey.partners[0] = (xpd_partner_t){NULL, ours};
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
    xpd_status_t status = xpd_group_form(group, survey.partners, survey.count);
    if (status != XPD_OK)
        xpd_group_end(group, status, xpd_last_error(), 1);
}
