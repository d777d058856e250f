/* The histories of the groups that run, and of the last few that have ended. */
#include "server/timing/history.h"

#include "base/machine.h"
#include "base/wait.h"
#include "server/state/progress.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define MOST_ENDED 8
#define ENDED_NS (600 * XPD_SECOND)

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static xpd_group_history_t *histories;

static void release(xpd_group_history_t *history)
{
    if (--history->references)
        return;
    for (uint32_t node = 1; history->traffic && node < history->nodes; node++)
        xpd_peer_release(history->traffic[node].peer);
    if (history->ranks)
        munmap(history->ranks, history->locals * sizeof *history->ranks);
    free(history->traffic);
    free(history->landed);
    free(history);
}

/* Only the list holds a group that has been destroyed, unless it is being reported. */
static void expire(void)
{
    uint32_t ended = 0;
    for (const xpd_group_history_t *history = histories; history; history = history->next)
        ended += history->references == 1;
    int64_t now = xpd_now_ns();
    for (xpd_group_history_t **link = &histories, *history; (history = *link);) {
        if (history->references == 1 &&
            (ended > MOST_ENDED || now - history->ended_at > ENDED_NS)) {
            ended--;
            *link = history->next;
            release(history);
        } else {
            link = &history->next;
        }
    }
}

static void open_rank(xpd_rank_history_t *rank, const xpd_member_t *member)
{
    const xpd_group_state_t *group = member->group;
    rank->group = group->history;
    rank->rank = member->rank;
    rank->pid = member->pid;
    /* What an earlier daemon has seen is not counted again. */
    rank->next_epoch = xpd_vrank_epoch(group, member->view.vrank) + 1;
    if (group->resumed)
        rank->last_mark = xpd_newest_mark(member);
    rank->nic = "";
    memcpy(rank->label, member->label, sizeof rank->label);
    if (member->gpu)
        xpd_uuid_text(&member->uuid, rank->gpu);
    for (uint32_t node = 1; node < group->node_count; node++)
        if (group->nodes[node].peer->rdma || !rank->nic[0])
            rank->nic = xpd_self.rails[xpd_rail_for(member, &group->nodes[node])]->device;
    pthread_mutex_init(&rank->lock, NULL);
    xpd_list_experts(rank, member, group->shape.experts);
}

xpd_status_t xpd_timing_open(xpd_group_state_t *group)
{
    xpd_group_history_t *history = group->history = calloc(1, sizeof *history);
    if (!history)
        return xpd_fail(XPD_ERR_NO_MEMORY, "cannot allocate its history");
    const xpd_view_t *view = &xpd_member_at(group, 0)->view;
    history->references = 1;
    history->id = group->key;
    history->shape = view->shape;
    history->locals = group->locals;
    history->nodes = group->node_count;
    history->record_count = view->record_count;
    memcpy(history->name, group->name, sizeof history->name);
    memcpy(history->job, group->job, sizeof history->job);
    memcpy(history->host_windows, group->memory.windows_reason, sizeof history->host_windows);
    for (uint32_t node = 1; node < group->node_count && !group->network.direct; node++)
        if (group->nodes[node].peer->rdma)
            memcpy(history->host_copies, group->network.path_reason, sizeof history->host_copies);
    memcpy(history->location, group->tables.ranks, sizeof history->location);
    /* Mapped, so that it takes pages only as records come, and gives them back. */
    history->ranks = xpd_scratch(group->locals * sizeof *history->ranks);
    history->traffic = calloc(group->node_count, sizeof *history->traffic);
    history->landed = calloc(view->record_count * xpd_remotes(view) + 1, sizeof *history->landed);
    if (!history->ranks || !history->traffic || !history->landed)
        return xpd_fail(XPD_ERR_NO_MEMORY, "cannot allocate its history");
    for (uint32_t vrank = 0; vrank < group->locals; vrank++)
        open_rank(&history->ranks[vrank], xpd_member_at(group, vrank));
    return XPD_OK;
}

void xpd_timing_follow(xpd_group_state_t *group, uint32_t node)
{
    xpd_traffic_t *traffic = &group->history->traffic[node];
    XPD_HOLD(&group->history->ranks->lock);
    /* The group still holds the one before, for a report that is reading it. */
    xpd_peer_release(atomic_exchange(&traffic->peer, xpd_peer_hold(group->nodes[node].peer)));
    memcpy(traffic->address, traffic->peer->address, sizeof traffic->address);
}

void xpd_timing_mask(xpd_group_state_t *group, uint32_t rank)
{
    group->history->masked[rank] = true;
}

void xpd_timing_start(xpd_group_state_t *group)
{
    xpd_group_history_t *history = group->history, **link = &histories;
    for (uint32_t node = 1; node < group->node_count; node++)
        xpd_timing_follow(group, node);
    for (uint32_t vrank = 0; vrank < group->locals; vrank++)
        history->ranks[vrank].member = xpd_member_at(group, vrank);
    XPD_HOLD(&lock);
    history->started_at = xpd_now_ns();
    if (group->pool.role) /* The pool reports for it. */
        return;
    history->references++;
    while (*link)
        link = &(*link)->next;
    *link = history;
}

void xpd_timing_end(xpd_group_state_t *group, const char cause[XPD_MESSAGE_BYTES])
{
    xpd_group_history_t *history = group->history;
    XPD_HOLD(&lock);
    if (!history->status)
        history->ended_at = xpd_now_ns();
    history->status = group->verdict ? xpd_status_name(group->verdict) : "left";
    memcpy(history->cause, cause, sizeof history->cause);
}

void xpd_timing_close(xpd_group_state_t *group)
{
    xpd_group_history_t *history = group->history;
    if (!history)
        return;
    for (uint32_t vrank = 0; history->started_at && vrank < history->locals; vrank++) {
        xpd_rank_history_t *rank = &history->ranks[vrank];
        XPD_HOLD(&rank->lock);
        xpd_history_update(rank);
        rank->member = NULL;
    }
    free(history->landed);
    history->landed = NULL;
    XPD_HOLD(&lock);
    release(history);
    expire();
}

void xpd_timing_clear(void)
{
    for (xpd_group_history_t *history; (history = histories); release(history))
        histories = history->next;
}

void xpd_histories_visit(void (*visit)(xpd_group_history_t *, const xpd_ending_t *ending, void *),
                         void *context)
{
    pthread_mutex_lock(&lock);
    expire();
    for (xpd_group_history_t *history = histories; history; history = history->next) {
        xpd_ending_t ending = {.status = history->status};
        ending.age_ns = (history->status ? history->ended_at : xpd_now_ns()) - history->started_at;
        memcpy(ending.cause, history->cause, sizeof ending.cause);
        history->references++; /* Keeps it in the list. */
        pthread_mutex_unlock(&lock);
        visit(history, &ending, context);
        pthread_mutex_lock(&lock);
        history->references--;
    }
    pthread_mutex_unlock(&lock);
}
