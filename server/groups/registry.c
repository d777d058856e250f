#include "server/groups/registry.h"

#include "base/text.h"
#include "base/wait.h"
#include "server/groups/memory.h"
#include "server/log.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>

/* Long enough for ranks that start together, and over before a job is started again. */
#define LINGER_NS (10 * XPD_SECOND)

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static xpd_group_state_t *groups;

static void wake_members(const xpd_group_state_t *group)
{
    for (uint32_t r = 0; r < group->shape.ranks; r++)
        if (group->members[r].present)
            eventfd_write(group->members[r].wake_fd, 1);
}

static void end_group(xpd_group_state_t *group, xpd_status_t status, const char *cause,
                      uint64_t from)
{
    bool first = !group->ended;
    if (first) {
        group->ended = status;
        snprintf(group->cause, sizeof group->cause, "%s", cause);
        xpd_make_printable(group->cause); /* It may have been cut within a character. */
        xpd_log("%s", group->cause);
        wake_members(group);
    }
    if (group->stage != XPD_STAGE_RUNNING || (!first && from >= group->abort_from))
        return;
    group->abort_from = from;
    for (uint32_t r = 0; r < group->shape.ranks; r++) {
        xpd_control_t *control = xpd_member_control(&group->members[r]);
        if (first) {
            control->cause_status = status;
            memcpy(control->cause, group->cause, sizeof control->cause);
        }
        xpd_control_abort(control, from);
        xpd_control_ring(control);
    }
}

static void unlink_group(const xpd_group_state_t *group)
{
    xpd_group_state_t **link = &groups;
    while (*link != group)
        link = &(*link)->next;
    *link = group->next;
}

/* Only a group that lingers is listed with no member, and it has no memory. */
static void drop_lingering(int64_t now)
{
    for (xpd_group_state_t *group = groups, *next; group; group = next) {
        next = group->next;
        if (group->present == 0 && group->linger_until <= now) {
            unlink_group(group);
            free(group);
        }
    }
}

static xpd_status_t create_group(const xpd_join_t *join, xpd_group_state_t **created)
{
    uint32_t ranks = join->shape.ranks;
    xpd_group_state_t *group = calloc(1, sizeof *group + ranks * sizeof *group->members);
    if (!group)
        return xpd_fail(XPD_ERR_NO_MEMORY, "cannot allocate a group of %u ranks", ranks);
    memcpy(group->name, join->name, sizeof group->name);
    memcpy(group->placement, join->placement, sizeof group->placement);
    group->shape = join->shape;
    group->image_fd = -1;
    for (uint32_t r = 0; r < ranks; r++) {
        group->members[r].group = group;
        group->members[r].rank = r;
        memset(group->members[r].fds, -1, sizeof group->members[r].fds);
    }
    xpd_group_state_t **link = &groups;
    while (*link)
        link = &(*link)->next;
    *link = *created = group;
    return XPD_OK;
}

/* A group that has ended gives up its name, except to tell each rank once of a mismatch. */
static xpd_status_t find_group(const xpd_join_t *join, xpd_group_state_t **found)
{
    int64_t now = xpd_now_ns();
    xpd_group_state_t *mismatched = NULL;
    drop_lingering(now);
    for (*found = groups; *found; *found = (*found)->next) {
        xpd_group_state_t *group = *found;
        if (strcmp(group->name, join->name) != 0)
            continue;
        if (!group->ended)
            return XPD_OK;
        if (group->linger_until > now)
            mismatched = group;
    }
    if (!mismatched || join->rank >= mismatched->shape.ranks ||
        mismatched->members[join->rank].told)
        return create_group(join, found);
    mismatched->members[join->rank].told = true;
    return xpd_fail(XPD_ERR_MISMATCH, "%s", mismatched->cause);
}

static xpd_status_t check_seat(xpd_group_state_t *group, const xpd_join_t *join)
{
    if (group->present == 0)
        return XPD_OK;
    if (group->stage != XPD_STAGE_GATHERING ||
        (join->rank < group->shape.ranks && group->members[join->rank].present))
        return xpd_fail(XPD_ERR_BUSY, "rank %u cannot join group \"%s\": %s", join->rank,
                        group->name,
                        join->rank < group->shape.ranks ? "another process is that rank"
                                                        : "it is full, with fewer ranks");
    const xpd_member_t *other = group->members;
    while (!other->present)
        other++;
    if (xpd_group_compare(other, join) == XPD_OK)
        return XPD_OK;
    for (uint32_t r = 0; r < group->shape.ranks; r++)
        group->members[r].told = group->members[r].present || r == join->rank;
    group->linger_until = xpd_now_ns() + LINGER_NS;
    end_group(group, XPD_ERR_MISMATCH, xpd_last_error(), 1);
    return XPD_ERR_MISMATCH;
}

static void seat(xpd_member_t *member, const xpd_join_t *join, int wake_fd)
{
    member->present = true;
    member->wake_fd = wake_fd;
    member->mps = join->mps;
    member->sms = join->sms;
    member->uuid = join->gpu;
    member->reach_count = xpd_min(join->reach_count, XPD_MAX_GPUS);
    memcpy(member->reach, join->reach, sizeof member->reach);
    if (++member->group->present == member->group->shape.ranks)
        member->group->stage = XPD_STAGE_BUILDING;
}

static void build(xpd_group_state_t *group, bool host_windows)
{
    xpd_status_t status = xpd_group_build(group, host_windows);
    pthread_mutex_lock(&lock);
    if (status == XPD_OK) {
        group->stage = XPD_STAGE_MAPPING;
        wake_members(group);
    } else {
        xpd_set_error("cannot create group \"%s\": %s", group->name, xpd_last_error());
        end_group(group, status, xpd_last_error(), 1);
    }
    pthread_mutex_unlock(&lock);
}

xpd_status_t xpd_group_enter(const xpd_join_t *join, int wake_fd, bool host_windows,
                             xpd_member_t **member)
{
    xpd_group_state_t *group;
    bool builds = false;
    pthread_mutex_lock(&lock);
    xpd_status_t status = find_group(join, &group);
    if (status == XPD_OK)
        status = check_seat(group, join);
    if (status == XPD_OK) {
        *member = &group->members[join->rank];
        seat(*member, join, wake_fd);
        builds = group->stage == XPD_STAGE_BUILDING;
    }
    pthread_mutex_unlock(&lock);
    if (builds)
        build(group, host_windows);
    return status;
}

void xpd_member_ready(xpd_member_t *member)
{
    xpd_group_state_t *group = member->group;
    pthread_mutex_lock(&lock);
    member->ready = true;
    if (++group->ready == group->shape.ranks && !group->ended) {
        group->stage = XPD_STAGE_RUNNING;
        xpd_group_close_descriptors(group);
        xpd_log("group \"%s\" runs: %u ranks on %s, %s executor", group->name, group->shape.ranks,
                xpd_device_names[group->shape.device],
                xpd_executor_names[member->view.shape.executor]);
        if (group->windows_reason[0])
            xpd_log("group \"%s\" has its windows in pinned host memory: %s", group->name,
                    group->windows_reason);
        wake_members(group);
    }
    pthread_mutex_unlock(&lock);
}

xpd_status_t xpd_member_reached(xpd_member_t *member, xpd_stage_t stage, bool *reached)
{
    const xpd_group_state_t *group = member->group;
    xpd_status_t status = XPD_OK;
    pthread_mutex_lock(&lock);
    *reached = group->stage >= stage;
    if (group->ended && group->stage != XPD_STAGE_RUNNING)
        status = xpd_fail(group->ended, "%s", group->cause);
    pthread_mutex_unlock(&lock);
    return status;
}

void xpd_member_time_out(xpd_member_t *member, xpd_stage_t stage, uint32_t timeout_ms)
{
    xpd_group_state_t *group = member->group;
    uint32_t missing[XPD_MAX_RANKS], count = 0;
    char names[XPD_RANKS_TEXT];
    pthread_mutex_lock(&lock);
    bool gathering = group->stage == XPD_STAGE_GATHERING;
    for (uint32_t r = 0; r < group->shape.ranks; r++)
        if (gathering ? !group->members[r].present : !group->members[r].ready)
            missing[count++] = r;
    /* While it builds, no rank is late: the daemon is. */
    if (group->stage < stage && group->stage != XPD_STAGE_BUILDING) {
        xpd_set_error("%s did not %s group \"%s\" within %u ms",
                      xpd_ranks_text(missing, count, names), gathering ? "join" : "finish joining",
                      group->name, timeout_ms);
        end_group(group, XPD_ERR_TIMEOUT, xpd_last_error(), 1);
    }
    pthread_mutex_unlock(&lock);
}

void xpd_member_end_group(xpd_member_t *member, xpd_status_t status, const char *cause,
                          uint64_t from)
{
    pthread_mutex_lock(&lock);
    end_group(member->group, status, cause, from);
    pthread_mutex_unlock(&lock);
}

/* Returns the group if the caller must now free it. */
static xpd_group_state_t *unseat(xpd_member_t *member)
{
    xpd_group_state_t *group = member->group;
    member->present = false;
    if (--group->present > 0 || group->linger_until > xpd_now_ns())
        return NULL;
    unlink_group(group);
    return group;
}

bool xpd_member_lose(xpd_member_t *member, xpd_status_t status, const char *cause)
{
    xpd_group_state_t *group = member->group;
    pthread_mutex_lock(&lock);
    bool gathering = group->stage == XPD_STAGE_GATHERING;
    if (gathering) {
        free(unseat(member));
    } else {
        uint64_t published = 0;
        if (group->stage == XPD_STAGE_RUNNING)
            published = xpd_acquire(&xpd_member_control(member)->published);
        end_group(group, status, cause, published + 1 ? published + 1 : 1);
    }
    pthread_mutex_unlock(&lock);
    return !gathering;
}

void xpd_member_release(xpd_member_t *member)
{
    pthread_mutex_lock(&lock);
    xpd_group_state_t *empty = unseat(member);
    pthread_mutex_unlock(&lock);
    if (empty)
        xpd_group_free_memory(empty);
    free(empty);
}

xpd_status_t xpd_groups_visit(xpd_status_t (*visit)(const xpd_group_state_t *, void *),
                              void *context)
{
    xpd_status_t status = XPD_OK;
    pthread_mutex_lock(&lock);
    for (const xpd_group_state_t *group = groups; group && status == XPD_OK; group = group->next)
        if (group->present)
            status = visit(group, context);
    pthread_mutex_unlock(&lock);
    return status;
}

void xpd_groups_clear(void)
{
    pthread_mutex_lock(&lock);
    drop_lingering(INT64_MAX);
    pthread_mutex_unlock(&lock);
}
