#include "server/groups/registry.h"

#include "base/text.h"
#include "base/wait.h"
#include "server/groups/admin.h"
#include "server/groups/memory.h"
#include "server/groups/table.h"
#include "server/settings.h"
#include "server/timing/timing.h"

#include <openssl/crypto.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

static xpd_status_t create_group(const xpd_applicant_t *applicant, xpd_group_state_t **created)
{
    const xpd_join_t *join = &applicant->join;
    const xpd_ticket_t *ticket = &applicant->ticket;
    uint32_t ranks = join->shape.ranks;
    xpd_group_state_t *group = calloc(1, sizeof *group + ranks * sizeof *group->members);
    if (!group)
        return xpd_fail(XPD_ERR_NO_MEMORY, "cannot allocate a group of %u ranks", ranks);
    memcpy(group->name, join->name, sizeof group->name);
    memcpy(group->placement, join->placement, sizeof group->placement);
    group->shape = join->shape;
    group->image_fd = -1;
    group->tenant = applicant->tenant;
    memcpy(group->digest, applicant->digest, sizeof group->digest);
    group->resumed = ticket->layout;
    group->ticket = *ticket;
    group->key = ticket->key;
    for (uint32_t r = 0; r < ranks; r++) {
        group->members[r].group = group;
        group->members[r].rank = r;
        memset(group->members[r].fds, -1, sizeof group->members[r].fds);
    }
    xpd_status_t status = xpd_quota_take(group->tenant, XPD_QUOTA_GROUPS, 1, "another group");
    if (status == XPD_OK && (status = xpd_share_create(group)) != XPD_OK)
        xpd_quota_return(group->tenant, XPD_QUOTA_GROUPS, 1);
    if (status == XPD_OK)
        *created = group;
    else
        free(group);
    return status;
}

/* A group that has ended gives up its name. */
static xpd_group_state_t **find_name(const char *name)
{
    xpd_group_state_t **link = &xpd_table.groups;
    while (*link && ((*link)->ended || strcmp((*link)->name, name) != 0))
        link = &(*link)->next;
    return link;
}

bool xpd_group_is_in_doubt(const xpd_join_t *join, uint64_t *asked)
{
    bool doubt = false;
    pthread_mutex_lock(&xpd_table.lock);
    const xpd_group_state_t *group = *find_name(join->name);
    for (uint32_t node = 1; group && node < group->node_count; node++) {
        *asked = *asked ? *asked : xpd_self_changed();
        doubt = doubt || group->nodes[node].peer->heard < *asked;
    }
    pthread_mutex_unlock(&xpd_table.lock);
    return doubt;
}

/* A rank that resumes looks for its own group: a new one may have taken the name meanwhile. */
static xpd_group_state_t **find_share(uint64_t id)
{
    xpd_group_state_t **link = &xpd_table.groups;
    while (*link && (*link)->share->message.id != id)
        link = &(*link)->next;
    return link;
}

static xpd_status_t find_group(const xpd_applicant_t *applicant, xpd_group_state_t **found)
{
    const xpd_join_t *join = &applicant->join;
    const xpd_ticket_t *ticket = &applicant->ticket;
    xpd_group_state_t **link = ticket->layout ? find_share(ticket->share) : find_name(join->name);
    if (!*link && !ticket->layout) /* A group that resumes is not new. */
        XPD_TRY(xpd_admit_group(join->name));
    if (!*link)
        XPD_TRY(create_group(applicant, link));
    *found = *link;
    if (CRYPTO_memcmp(applicant->digest, (*found)->digest, XPD_DIGEST_BYTES) != 0)
        return xpd_fail(
            XPD_ERR_DENIED,
            "rank %u cannot join group \"%s\": its secret is not that of the ranks already there",
            join->rank, join->name);
    if ((*found)->ended)
        return xpd_fail((*found)->ended, "%s", (*found)->cause);
    if (memcmp(ticket, &(*found)->ticket, sizeof *ticket) != 0 ||
        strcmp(join->name, (*found)->name) != 0)
        return xpd_fail(XPD_ERR_BUSY, "rank %u cannot join group \"%s\": %s", join->rank,
                        join->name,
                        ticket->layout ? "its ticket is not that group's"
                                       : "the ranks that had that name are going on with it");
    return XPD_OK;
}

static void unlink_group(const xpd_group_state_t *group)
{
    xpd_group_state_t **link = &xpd_table.groups;
    while (*link != group)
        link = &(*link)->next;
    *link = group->next;
    xpd_share_finish(group);
}

static xpd_status_t refuse(const xpd_group_state_t *group, uint32_t rank, const char *refusal)
{
    return xpd_fail(XPD_ERR_BUSY, "rank %u cannot join group \"%s\": %s", rank, group->name,
                    refusal);
}

static xpd_status_t check_seat(xpd_group_state_t *group, const xpd_join_t *join)
{
    if (group->present == 0)
        return XPD_OK;
    bool exists = join->rank < group->shape.ranks;
    if (group->stage != XPD_STAGE_GATHERING || (exists && group->members[join->rank].present))
        return refuse(group, join->rank,
                      exists ? "another process is that rank" : "it is full, with fewer ranks");
    if (xpd_group_compare(group, join->rank, &join->shape, join->placement) == XPD_OK)
        return XPD_OK;
    xpd_share_linger(group, join->rank);
    xpd_group_end(group, XPD_ERR_MISMATCH, xpd_last_error(), 1);
    return XPD_ERR_MISMATCH;
}

static void seat(xpd_member_t *member, const xpd_join_t *join, int wake_fd)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    member->present = true;
    member->refusal = NULL;
    member->joined_ns = (uint64_t)(now.tv_sec * XPD_SECOND + now.tv_nsec);
    member->wake_fd = wake_fd;
    memcpy(member->label, join->label, sizeof member->label);
    member->pid = join->pid;
    member->mps = join->mps;
    member->sms = join->sms;
    member->uuid = join->gpu;
    member->reach_count = xpd_min(join->reach_count, XPD_MAX_GPUS);
    memcpy(member->reach, join->reach, sizeof member->reach);
    member->group->present++;
    xpd_share_reseat(member->group);
    xpd_group_gather(member->group);
}

xpd_status_t xpd_group_enter(xpd_applicant_t *applicant, xpd_member_t **member)
{
    const xpd_join_t *join = &applicant->join;
    xpd_group_state_t *group;
    pthread_mutex_lock(&xpd_table.lock);
    xpd_shares_expire(false);
    xpd_status_t status = find_group(applicant, &group);
    if (status == XPD_OK)
        status = check_seat(group, join);
    if (status == XPD_OK) {
        *member = &group->members[join->rank];
        memcpy((*member)->fds, applicant->fds, sizeof(*member)->fds);
        memset(applicant->fds, -1, sizeof(*member)->fds);
        seat(*member, join, applicant->wake_fd);
    }
    pthread_mutex_unlock(&xpd_table.lock);
    return status;
}

bool xpd_member_must_build(xpd_member_t *member)
{
    xpd_group_state_t *group = member->group;
    pthread_mutex_lock(&xpd_table.lock);
    bool must = group->stage == XPD_STAGE_BUILDING && !group->has_builder && !group->ended;
    group->has_builder |= must;
    pthread_mutex_unlock(&xpd_table.lock);
    return must;
}

void xpd_group_built(xpd_group_state_t *group, xpd_status_t status)
{
    bool spans = group->node_count > 1;
    pthread_mutex_lock(&xpd_table.lock);
    if (status == XPD_OK) {
        group->stage = XPD_STAGE_MAPPING;
        xpd_group_wake(group);
    } else {
        xpd_set_error("cannot create group \"%s\"%s%s: %s", group->name, spans ? " on node " : "",
                      spans ? xpd_settings.node : "", xpd_last_error());
        xpd_group_end(group, status, xpd_last_error(), 1);
    }
    pthread_mutex_unlock(&xpd_table.lock);
}

void xpd_member_ready(xpd_member_t *member)
{
    xpd_group_state_t *group = member->group;
    pthread_mutex_lock(&xpd_table.lock);
    member->ready = true;
    if (++group->ready == group->locals) {
        xpd_share_update(group);
        xpd_group_follow(group);
    }
    pthread_mutex_unlock(&xpd_table.lock);
}

xpd_status_t xpd_member_reached(xpd_member_t *member, xpd_stage_t stage, bool *reached)
{
    const xpd_group_state_t *group = member->group;
    xpd_status_t status = XPD_OK;
    pthread_mutex_lock(&xpd_table.lock);
    *reached = group->stage >= stage;
    if (member->refusal)
        status = refuse(group, member->rank, member->refusal);
    else if (group->ended && group->stage != XPD_STAGE_RUNNING)
        status = xpd_fail(group->ended, "%s", group->cause);
    pthread_mutex_unlock(&xpd_table.lock);
    return status;
}

static const char *hint_at_absence(const xpd_group_state_t *group)
{
    if (group->has_namesake)
        return "; ranks on another node have its name, but another secret or tenant";
    return xpd_settings.peers ? "; expertctl status shows whether the other nodes are reached" : "";
}

static void time_out(xpd_group_state_t *group, uint32_t timeout_ms)
{
    uint32_t missing[XPD_MAX_RANKS], count = 0;
    for (uint32_t r = 0; r < group->shape.ranks; r++)
        if (xpd_member_is_awaited(&group->members[r]))
            missing[count++] = r;
    bool absent = group->stage == XPD_STAGE_GATHERING && count > 0;
    if (count == 0) /* All have come, but some daemon has not answered since. */
        for (uint32_t r = 0; r < group->shape.ranks; r++)
            if (group->members[r].elsewhere)
                missing[count++] = r;
    char names[XPD_RANKS_TEXT];
    if (group->resumed) {
        xpd_set_error("%s of group \"%s\" did not come back within the grace period",
                      xpd_ranks_text(missing, count, names), group->name);
        xpd_group_end(group, XPD_ERR_RANK_LOST, xpd_last_error(), 1);
        return;
    }
    xpd_set_error("%s did not %s group \"%s\" within %u ms%s",
                  xpd_ranks_text(missing, count, names), absent ? "join" : "finish joining",
                  group->name, timeout_ms, absent ? hint_at_absence(group) : "");
    xpd_group_end(group, XPD_ERR_TIMEOUT, xpd_last_error(), 1);
}

void xpd_member_time_out(xpd_member_t *member, xpd_stage_t stage, uint32_t timeout_ms)
{
    xpd_group_state_t *group = member->group;
    pthread_mutex_lock(&xpd_table.lock);
    /* While it builds, no rank is late: the daemon is. */
    if (group->stage < stage && group->stage != XPD_STAGE_BUILDING)
        time_out(group, timeout_ms);
    pthread_mutex_unlock(&xpd_table.lock);
}

void xpd_member_end_group(xpd_member_t *member, xpd_status_t status, const char *cause,
                          uint64_t from)
{
    pthread_mutex_lock(&xpd_table.lock);
    xpd_group_end(member->group, status, cause, from);
    pthread_mutex_unlock(&xpd_table.lock);
}

void xpd_group_lose_node(xpd_group_state_t *group, xpd_node_t *node, const char *fate)
{
    pthread_mutex_lock(&xpd_table.lock);
    xpd_group_give_up_on(group, node, fate);
    pthread_mutex_unlock(&xpd_table.lock);
}

static void free_group(xpd_group_state_t *group)
{
    for (uint32_t i = 0; i < group->node_count; i++)
        xpd_peer_release(group->nodes[i].peer);
    for (xpd_past_peer_t *past; (past = group->past_peers); free(past)) {
        group->past_peers = past->next;
        xpd_peer_release(past->peer);
    }
    xpd_quota_return(group->tenant, XPD_QUOTA_GROUPS, 1);
    free(group->nodes);
    free(group);
}

static void leave_gathering(xpd_member_t *member)
{
    xpd_group_state_t *group = member->group;
    member->present = false;
    xpd_member_close_descriptors(member);
    group->present--;
    xpd_share_reseat(group);
    if (group->present) {
        xpd_group_gather(group);
        return;
    }
    unlink_group(group);
    free_group(group);
}

bool xpd_member_lose(xpd_member_t *member, xpd_status_t status, const char *cause)
{
    xpd_group_state_t *group = member->group;
    pthread_mutex_lock(&xpd_table.lock);
    bool gathering = group->stage == XPD_STAGE_GATHERING;
    if (gathering) {
        leave_gathering(member);
    } else {
        uint64_t published = 0;
        if (group->stage == XPD_STAGE_RUNNING)
            published = xpd_acquire(&xpd_member_control(member)->published);
        xpd_group_end_with(group, status == XPD_ERR_DAEMON_LOST ? status : XPD_ERR_RANK_LOST,
                           status, cause, published + 1);
    }
    pthread_mutex_unlock(&xpd_table.lock);
    return !gathering;
}

bool xpd_member_release(xpd_member_t *member)
{
    xpd_group_state_t *group = member->group;
    pthread_mutex_lock(&xpd_table.lock);
    member->present = false;
    bool last = --group->present == 0;
    if (last)
        xpd_share_update(group);
    pthread_mutex_unlock(&xpd_table.lock);
    return last;
}

void xpd_group_destroy(xpd_group_state_t *group)
{
    pthread_mutex_lock(&xpd_table.lock);
    unlink_group(group);
    pthread_mutex_unlock(&xpd_table.lock);
    xpd_timing_close(group);
    xpd_group_free_memory(group);
    free_group(group);
}

void xpd_groups_visit(void (*visit)(const xpd_group_state_t *, void *), void *context)
{
    pthread_mutex_lock(&xpd_table.lock);
    for (const xpd_group_state_t *group = xpd_table.groups; group; group = group->next)
        if (group->present)
            visit(group, context);
    pthread_mutex_unlock(&xpd_table.lock);
}
