/* Keeps each group's share in step with the group. */
#include "base/wait.h"
#include "server/groups/table.h"

#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>

/* Long enough for ranks that start together, and over before a job is started again. */
#define LINGER_NS (10 * XPD_SECOND)
/* A peer that was given up on may come back, and should then learn why. */
#define KEPT_NS (60 * XPD_SECOND)

xpd_table_t xpd_table = {.lock = PTHREAD_MUTEX_INITIALIZER};

void xpd_group_wake(const xpd_group_state_t *group)
{
    for (uint32_t r = 0; r < group->shape.ranks; r++)
        if (group->members[r].present)
            eventfd_write(group->members[r].wake_fd, 1);
}

xpd_status_t xpd_share_create(xpd_group_state_t *group)
{
    size_t ranks = group->shape.ranks;
    size_t list_bytes = (5 * ranks + 2) * sizeof(uint64_t) + 5 * ranks * sizeof(uint32_t);
    xpd_share_t *share = calloc(1, sizeof *share + list_bytes);
    if (!share)
        return xpd_fail(XPD_ERR_NO_MEMORY, "cannot allocate a group of %zu ranks", ranks);
    memcpy(share->name, group->name, sizeof share->name);
    share->shape = group->shape;
    share->is_private = group->pool.role;
    Expertd__V1__Share *message = &share->message;
    expertd__v1__share__init(message);
    message->id = group->resumed ? group->inherited.ticket.share : xpd_random_id();
    message->name = share->name;
    memcpy(share->digest, group->digest, sizeof share->digest);
    message->digest = (ProtobufCBinaryData){sizeof share->digest, share->digest};
    memcpy(share->job, group->job, sizeof share->job);
    message->job = share->job;
    message->sizes = share->sizes;
    message->cause = share->cause;
    message->shape = &share->shape.ranks;
    message->n_shape = sizeof share->shape / sizeof *message->shape;
    message->placement = group->placement;
    message->masked_from = share->lists;
    message->given_up = message->masked_from + ranks;
    message->joined_ns = message->given_up + ranks;
    message->partners = message->joined_ns + ranks;
    message->partner_revisions = message->partners + ranks + 1; /* One may be a mismatch. */
    message->ranks = (uint32_t *)(message->partner_revisions + ranks + 1);
    message->rails = message->ranks + ranks;
    message->told = message->rails + ranks;
    message->exited = message->told + ranks;
    message->departed = message->exited + ranks;
    share->next = xpd_table.shares;
    xpd_table.shares = group->share = share;
    return XPD_OK;
}

bool xpd_share_has_digest(const Expertd__V1__Share *share, const xpd_group_state_t *group)
{
    return share->digest.len == XPD_DIGEST_BYTES &&
           memcmp(share->digest.data, group->digest, XPD_DIGEST_BYTES) == 0;
}

static Expertd__V1__Share__Stage stage_of(const xpd_group_state_t *group)
{
    if (group->stage == XPD_STAGE_GATHERING)
        return EXPERTD__V1__SHARE__STAGE__GATHERING;
    if (group->stage == XPD_STAGE_RUNNING)
        return EXPERTD__V1__SHARE__STAGE__RUNNING;
    return group->ready == group->locals ? EXPERTD__V1__SHARE__STAGE__READY
                                         : EXPERTD__V1__SHARE__STAGE__FORMED;
}

const char *const xpd_shared_size_names[XPD_SHARED_SIZES] = {"round_rows", "the bytes of a parcel",
                                                             "the bytes of an inbox"};

void xpd_group_sizes(const xpd_group_state_t *group, uint64_t sizes[XPD_SHARED_SIZES])
{
    const xpd_view_t *view = &xpd_member_at(group, 0)->view;
    sizes[0] = view->shape.round_rows;
    sizes[1] = view->parcel_bytes;
    sizes[2] = view->inbox_bytes;
}

static void note_change(xpd_share_t *share)
{
    xpd_share_t **link = &xpd_table.shares;
    while (*link != share)
        link = &(*link)->next;
    *link = share->next;
    share->next = xpd_table.shares;
    xpd_table.shares = share;
    share->serial = xpd_self_changed();
}

void xpd_share_update(const xpd_group_state_t *group)
{
    xpd_share_t *share = group->share;
    Expertd__V1__Share *message = &share->message;
    if (group->handed_over) /* Peers must go on seeing it as it ran. */
        return;
    bool was_ready = message->stage >= EXPERTD__V1__SHARE__STAGE__READY;
    message->stage = stage_of(group);
    message->empty = group->present == 0;
    bool gathers = group->stage == XPD_STAGE_GATHERING && !group->ended && !message->empty;
    message->n_placement = gathers ? group->shape.experts : 0;
    message->key = group->key;
    if (message->stage >= EXPERTD__V1__SHARE__STAGE__READY) {
        message->direct = group->network.direct;
        message->n_sizes = XPD_SHARED_SIZES;
        xpd_group_sizes(group, share->sizes);
        for (size_t i = 0; i < message->n_ranks; i++)
            message->rails[i] = group->members[message->ranks[i]].rail;
    }
    for (uint32_t r = 0; xpd_masks(&group->shape) && r < group->shape.ranks; r++)
        if ((message->masked_from[r] = group->members[r].masked_from))
            message->n_masked_from = group->shape.ranks;
    message->n_exited = 0;
    for (uint32_t r = 0; group->exits && r < group->shape.ranks; r++)
        if (group->members[r].exited_at)
            message->exited[message->n_exited++] = r;
    message->n_departed = 0;
    for (uint32_t r = 0; r < group->shape.ranks; r++)
        if (group->members[r].departed && !group->members[r].elsewhere)
            message->departed[message->n_departed++] = r;
    message->status = group->ended;
    message->verdict = group->verdict;
    message->abort_from = group->abort_from;
    memcpy(share->cause, group->cause, sizeof share->cause);
    note_change(share);
    if (!was_ready)
        share->ready_serial = share->serial;
}

void xpd_share_revise(const xpd_group_state_t *group)
{
    Expertd__V1__Share *message = &group->share->message;
    xpd_share_update(group);
    if (group->ended || group->handed_over)
        return;
    size_t count = 0;
    for (uint32_t r = 0; r < group->shape.ranks; r++) {
        const xpd_member_t *member = &group->members[r];
        if (member->vacant || (member->present && !member->refusal)) {
            message->ranks[count] = r;
            /* No process can take a vacant rank by having come first. */
            message->joined_ns[count++] = member->vacant ? 0 : member->joined_ns;
        }
    }
    message->n_ranks = message->n_joined_ns = message->n_rails = count;
    group->share->revised_serial = group->share->serial;
    message->revision = group->resumed ? group->inherited.ticket.revision : group->share->serial;
}

void xpd_share_linger(const xpd_group_state_t *group, uint32_t also)
{
    Expertd__V1__Share *message = &group->share->message;
    if (group->share->linger_until)
        return;
    for (uint32_t r = 0; r < group->shape.ranks; r++)
        if (group->members[r].present || r == also)
            message->told[message->n_told++] = r;
    group->share->linger_until = xpd_now_ns() + LINGER_NS;
}

void xpd_share_finish(const xpd_group_state_t *group)
{
    group->share->message.finished = !group->handed_over;
    group->share->message.n_placement = 0; /* That is the group's memory. */
    group->share->finished_at = xpd_now_ns();
    xpd_share_update(group);
    xpd_shares_expire(false);
}

void xpd_share_note_departure(xpd_share_t *share, uint32_t rank)
{
    share->message.departed[share->message.n_departed++] = rank;
    note_change(share);
}

static bool all_have_heard(const xpd_share_t *share)
{
    for (const xpd_peer_t *peer = xpd_table.peers; peer; peer = peer->next)
        if (peer->heard < share->serial)
            return false;
    return true;
}

void xpd_shares_expire(bool all)
{
    const int64_t now = xpd_now_ns(), kept_ns = xpd_self.daemon ? KEPT_NS : 0;
    for (xpd_share_t **link = &xpd_table.shares, *share; (share = *link);) {
        if (!all && share->message.n_told && share->linger_until <= now) {
            share->message.n_told = 0;
            note_change(share);
        } else if (all || (share->message.finished && !share->message.n_told && !share->holders &&
                           all_have_heard(share) && now - share->finished_at >= kept_ns)) {
            *link = share->next;
            free(share);
        } else {
            link = &share->next;
        }
    }
}
