#include "server/groups/groups.h"

#include "base/wait.h"
#include "server/events.h"
#include "server/groups/table.h"
#include "server/settings.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define REMEMBERED_STOPS 64
#define REVIEW_NS (20 * XPD_MS)
#define SILENCE_NS (3 * XPD_SECOND) /* Three of the slowest heartbeats. */

static uint32_t peer_count;
/* A peer that returns may still hold the count of resets that it was last told. */
static uint64_t past_resets;
/* Daemons that have said that they stop. An earlier message of theirs may yet arrive. */
static uint64_t stopped[REMEMBERED_STOPS], stop_count;

static bool has_stopped(uint64_t daemon)
{
    for (size_t i = 0; i < REMEMBERED_STOPS; i++)
        if (stopped[i] == daemon)
            return true;
    return false;
}

static xpd_peer_t **find_peer(uint64_t daemon)
{
    xpd_peer_t **link = &xpd_table.peers;
    while (*link && (*link)->card->daemon != daemon)
        link = &(*link)->next;
    return link;
}

xpd_status_t xpd_membership_tell(uint64_t addressee,
                                 void (*take)(const Expertd__V1__PeerState *, void *),
                                 void *context)
{
    XPD_HOLD(&xpd_table.lock);
    const xpd_peer_t *peer = *find_peer(addressee);
    Expertd__V1__PeerState state = xpd_self;
    state.stopping = xpd_table.stopping;
    state.restart_ms = (uint32_t)(xpd_settings.restart_ns / XPD_MS);
    state.serial = xpd_self_serial();
    if (peer) {
        state.addressee = addressee;
        state.heard = peer->state->serial;
        state.since = peer->heard;
        state.resets = peer->resets_before + peer->own_resets;
    }
    const xpd_share_t *end = xpd_table.shares;
    size_t count = 1;
    for (; end && end->serial > state.since; end = end->next)
        count++;
    state.shares = (Expertd__V1__Share **)calloc(count, sizeof(void *));
    if (!state.shares)
        return xpd_fail(XPD_ERR_NO_MEMORY, "cannot list %zu groups", count);
    for (xpd_share_t *share = xpd_table.shares; share != end; share = share->next)
        if (!share->is_private)
            state.shares[state.n_shares++] = &share->message;
    take(&state, context);
    free((void *)state.shares);
    return XPD_OK;
}

static void update(xpd_group_state_t *group)
{
    if (group->stage == XPD_STAGE_GATHERING)
        xpd_group_gather(group);
    if (group->stage != XPD_STAGE_GATHERING)
        xpd_group_follow(group);
}

static void update_groups(void)
{
    for (xpd_group_state_t *group = xpd_table.groups; group; group = group->next)
        update(group);
}

/* So that one group's join costs nothing for each of the others. */
static bool may_concern(const xpd_group_state_t *group, const Expertd__V1__PeerState *news)
{
    bool may = !news->since || group->stage != XPD_STAGE_RUNNING || group->mask_changes;
    for (uint32_t i = 1; !may && i < group->node_count; i++)
        may = !group->nodes[i].ready || xpd_share_in(news, group->nodes[i].share);
    return may;
}

/* The caller has set its fate. */
static void lose_peer(xpd_peer_t **link)
{
    xpd_peer_t *peer = *link;
    *link = peer->next;
    peer_count--;
    peer->lost = true;
    if (past_resets <= peer->resets_before + peer->own_resets)
        past_resets = peer->resets_before + peer->own_resets + 1;
    xpd_event(XPD_EVENT_PEER_LOST, "", "", "peer %s at %s %s", peer->card->node, peer->address,
              peer->fate);
    update_groups();
    xpd_peer_release(peer);
}

static xpd_status_t add_peer(const Expertd__V1__PeerState *state, const char *address,
                             xpd_peer_t **link)
{
    if (peer_count == XPD_MAX_PEERS)
        return xpd_fail(XPD_ERR_BUSY, "this daemon has the most peers allowed, %d", XPD_MAX_PEERS);
    XPD_TRY(xpd_peer_create(state, address, link));
    (*link)->resets_before = past_resets;
    peer_count++;
    xpd_self_changed();   /* What it was last sent may have been meant for its predecessor. */
    xpd_contacts_hurry(); /* If it is new in DNS, this daemon should be calling it too. */
    return XPD_OK;
}

static void note_answer(xpd_peer_t *peer, const char *address)
{
    if (!peer->called)
        snprintf(peer->address, sizeof peer->address, "%s", address);
    peer->called = true;
    for (xpd_peer_t *other = xpd_table.peers; other; other = other->next)
        if (strcmp(other->address, address) == 0)
            other->replaced = other != peer;
}

static bool follows_on(const Expertd__V1__PeerState *news, const xpd_peer_t *peer)
{
    return !news->since ||
           (peer && news->addressee == xpd_self.daemon && peer->state->serial >= news->since);
}

static xpd_status_t take_state(xpd_peer_t *peer, Expertd__V1__PeerState **state)
{
    Expertd__V1__PeerState *news = *state;
    for (xpd_group_state_t *group = xpd_table.groups; group; group = group->next)
        group->concerned = may_concern(group, news);
    if (news->since && peer->state)
        XPD_TRY(xpd_peer_state_complete(news, peer->state));
    *state = peer->state;
    peer->state = news;
    peer->heard = news->heard;
    *find_peer(news->daemon) = peer->next;
    peer->next = xpd_table.peers;
    xpd_table.peers = peer;
    for (xpd_group_state_t *group = xpd_table.groups; group; group = group->next)
        if (group->concerned)
            update(group);
    if (news->stopping) {
        peer->patience_ns = (int64_t)xpd_smaller(news->restart_ms, XPD_LONGEST_PERIOD_MS) * XPD_MS;
        strcpy(peer->fate, "was stopped");
        lose_peer(&xpd_table.peers);
    }
    return XPD_OK;
}

/* Takes `*state` if it is the newest, and then leaves the old one in its place. */
static xpd_status_t hear(Expertd__V1__PeerState **state, const char *address, bool called)
{
    Expertd__V1__PeerState *heard = *state;
    xpd_peer_t **link = find_peer(heard->daemon);
    if (xpd_table.stopping || heard->daemon == xpd_self.daemon ||
        (!*link && has_stopped(heard->daemon)))
        return XPD_OK;
    if (heard->stopping)
        stopped[stop_count++ % REMEMBERED_STOPS] = heard->daemon;
    if (heard->stopping && !*link)
        return XPD_OK;
    if (!follows_on(heard, *link)) {
        xpd_self_changed(); /* So that it takes this daemon's word on what that has heard. */
        return XPD_OK;
    }
    if (!*link)
        XPD_TRY(add_peer(heard, address, link));
    xpd_peer_t *peer = *link;
    peer->silent_since = xpd_now_ns();
    if (called)
        note_answer(peer, address);
    if (heard->addressee != xpd_self.daemon)
        heard->heard = heard->resets = 0;
    if (heard->resets > peer->its_resets)
        peer->its_resets = heard->resets;
    /* Its calls and its replies can overtake each other. */
    if (peer->state && (heard->serial < peer->state->serial ||
                        (heard->serial == peer->state->serial && heard->heard <= peer->heard)))
        return XPD_OK;
    return take_state(peer, state);
}

xpd_status_t xpd_membership_hear(const Expertd__V1__PeerState *state, const char *address,
                                 bool called)
{
    Expertd__V1__PeerState *copy;
    XPD_TRY(xpd_peer_state_copy(state, &copy));
    pthread_mutex_lock(&xpd_table.lock);
    xpd_status_t status = hear(&copy, address, called);
    pthread_mutex_unlock(&xpd_table.lock);
    expertd__v1__peer_state__free_unpacked(copy, NULL);
    return status;
}

static bool has_groups(const xpd_peer_t *peer)
{
    for (const xpd_group_state_t *group = xpd_table.groups; group; group = group->next)
        for (uint32_t node = 1; node < group->node_count; node++)
            if (group->nodes[node].peer == peer)
                return true;
    return false;
}

/*
 * Whether another daemon runs on its node in its place, at whatever address. Live daemons may
 * share a name, so it must have been silent for a while, and since before the other came.
 */
static bool has_successor(const xpd_peer_t *peer, int64_t now)
{
    bool silent = now - peer->silent_since >= SILENCE_NS;
    for (const xpd_peer_t *other = xpd_table.peers; silent && other; other = other->next)
        if (other->found_at > peer->silent_since &&
            strcmp(other->card->node, peer->card->node) == 0)
            return true;
    return peer->superseded;
}

void xpd_membership_tick(void)
{
    static int64_t last, reviewed_at;
    XPD_HOLD(&xpd_table.lock);
    int64_t now = xpd_now_ns(), grace = xpd_settings.grace_ns;
    bool was_paused = now - last > grace / 2; /* Then the silence was this daemon's own. */
    last = now;
    for (xpd_peer_t **link = &xpd_table.peers, *peer; (peer = *link);) {
        if (was_paused)
            peer->silent_since = now;
        if (now - peer->silent_since >= grace) {
            snprintf(peer->fate, sizeof peer->fate, "has been silent for %g s",
                     (double)grace / XPD_SECOND);
            lose_peer(link);
        } else if (has_successor(peer, now) && !has_groups(peer)) {
            strcpy(peer->fate, "was replaced");
            lose_peer(link);
        } else {
            link = &peer->next;
        }
    }
    if (now - reviewed_at >= REVIEW_NS) {
        reviewed_at = now;
        update_groups(); /* Some may have been waiting for a successor. */
        xpd_shares_expire(false);
    }
}

bool xpd_membership_depends_on(uint64_t daemon)
{
    XPD_HOLD(&xpd_table.lock);
    const xpd_peer_t *peer = *find_peer(daemon);
    return peer && has_groups(peer);
}

void xpd_membership_visit(void (*visit)(const xpd_peer_t *, void *), void *context)
{
    XPD_HOLD(&xpd_table.lock);
    for (const xpd_peer_t *peer = xpd_table.peers; peer; peer = peer->next)
        visit(peer, context);
}

void xpd_membership_advertise(Expertd__V1__PoolCard **pools, size_t count)
{
    XPD_HOLD(&xpd_table.lock);
    xpd_self.pools = pools;
    xpd_self.n_pools = count;
    xpd_self_changed();
}

void xpd_membership_leave(void)
{
    XPD_HOLD(&xpd_table.lock);
    xpd_table.stopping = true;
    for (xpd_group_state_t *group = xpd_table.groups; group; group = group->next) {
        group->handed_over = !group->ended && xpd_group_has_run(group);
        if (group->handed_over && !group->pool.role)
            xpd_event(XPD_EVENT_GROUP_ENDED, group->name, group->job,
                      "group \"%s\" is left to this daemon's successor", group->name);
    }
    xpd_self_changed();
}

void xpd_membership_clear(void)
{
    xpd_shares_expire(true);
    for (xpd_peer_t *peer; (peer = xpd_table.peers); xpd_peer_release(peer))
        xpd_table.peers = peer->next;
}
