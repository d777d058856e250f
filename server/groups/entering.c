/* A rank finds or creates its group, and takes its place there. */
#include "base/wait.h"
#include "server/groups/groups.h"
#include "server/groups/table.h"
#include "server/settings.h"

#include <openssl/crypto.h>
#include <stdlib.h>
#include <string.h>

static xpd_status_t create_group(const xpd_applicant_t *applicant, xpd_group_state_t **created)
{
    const xpd_join_t *join = &applicant->join;
    const xpd_ticket_t *ticket = &applicant->ticket;
    uint32_t ranks = join->shape.ranks;
    xpd_group_state_t *group = calloc(1, sizeof *group + ranks * sizeof *group->members);
    if (!group)
        return xpd_fail(XPD_ERR_NO_MEMORY, "cannot allocate a group of %u ranks", ranks);
    memcpy(group->name, join->name, sizeof group->name);
    memcpy(group->job, join->job, sizeof group->job);
    memcpy(group->placement, join->placement, sizeof group->placement);
    group->shape = join->shape;
    group->pool = join->pool;
    memset(group->memory.image_fds, -1, sizeof group->memory.image_fds);
    group->tenant = applicant->tenant;
    memcpy(group->digest, applicant->digest, sizeof group->digest);
    group->resumed = ticket->given;
    group->inherited.ticket = *ticket;
    group->key = ticket->key;
    /* Starting the rank's GPU may have used much of its patience. */
    int64_t now = xpd_now_ns();
    int64_t patience = applicant->deadline > now ? applicant->deadline - now : 0;
    group->inherited.ranks_give_up_at = applicant->deadline;
    /* Half, which leaves time for the other nodes to hear of it. */
    group->inherited.vacant_at = now + (int64_t)xpd_smaller(patience, xpd_settings.grace_ns) / 2;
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

/* Whether ranks that give its name are for its next generation. */
static bool may_readmit(const xpd_group_state_t *group)
{
    return xpd_masks(&group->shape) && xpd_group_has_run(group);
}

static bool has_digest(const xpd_group_state_t *group, const xpd_applicant_t *applicant)
{
    return CRYPTO_memcmp(applicant->digest, group->digest, XPD_DIGEST_BYTES) == 0;
}

static bool has_name(const xpd_group_state_t *group, const xpd_applicant_t *applicant)
{
    return !group->pool.role && !applicant->join.pool.role &&
           strcmp(group->name, applicant->join.name) == 0 &&
           strcmp(group->job, applicant->join.job) == 0 &&
           (!applicant->secret_is_job || has_digest(group, applicant));
}

/* A group that has ended gives up its name. */
static xpd_group_state_t **find_name(const xpd_applicant_t *applicant)
{
    xpd_group_state_t **link = &xpd_table.groups;
    while (*link && (!has_name(*link, applicant) || (*link)->ended || may_readmit(*link)))
        link = &(*link)->next;
    return link;
}

bool xpd_group_is_in_doubt(const xpd_applicant_t *applicant, uint64_t *asked)
{
    bool doubt = false;
    XPD_HOLD(&xpd_table.lock);
    const xpd_group_state_t *group = *find_name(applicant);
    for (uint32_t node = 1; group && node < group->node_count; node++) {
        *asked = *asked ? *asked : xpd_self_changed();
        doubt = doubt || group->nodes[node].peer->heard < *asked;
    }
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

static xpd_status_t check_secret(const xpd_group_state_t *group, const xpd_applicant_t *applicant)
{
    if (has_digest(group, applicant))
        return XPD_OK;
    return xpd_fail(
        XPD_ERR_DENIED,
        "rank %u cannot join group \"%s\": its secret is not that of the ranks already there",
        applicant->join.rank, applicant->join.name);
}

/* A process that would replace a rank must not be in the way of the survivors' readmit. */
static xpd_status_t check_replacement(const xpd_applicant_t *applicant)
{
    const xpd_join_t *join = &applicant->join;
    for (const xpd_group_state_t *group = xpd_table.groups; group; group = group->next) {
        if (!has_name(group, applicant) || group->ended || !may_readmit(group))
            continue;
        XPD_TRY(check_secret(group, applicant));
        if (join->rank >= group->shape.ranks)
            return xpd_refuse_rank(group, join->rank, "it is full, with fewer ranks");
        if (group->members[join->rank].present && !group->members[join->rank].masked_from)
            return xpd_refuse_rank(group, join->rank, "another process is that rank");
    }
    return XPD_OK;
}

static void note_namesakes(xpd_group_state_t *newest)
{
    for (xpd_group_state_t *group = xpd_table.groups; group != newest; group = group->next)
        if (strcmp(group->name, newest->name) == 0 && group->stage == XPD_STAGE_GATHERING &&
            !group->ended)
            group->has_namesake = newest->has_namesake = true;
}

static xpd_status_t find_group(const xpd_applicant_t *applicant, xpd_group_state_t **found)
{
    const xpd_join_t *join = &applicant->join;
    const xpd_ticket_t *ticket = &applicant->ticket;
    if (xpd_table.stopping) /* It would not be handed on, so peers would see it fail. */
        return xpd_fail(XPD_ERR_DAEMON_LOST, "the daemon is stopping");
    xpd_group_state_t **link = ticket->given ? find_share(ticket->share) : find_name(applicant);
    bool is_new = !ticket->given && !applicant->readmits;
    if (is_new)
        XPD_TRY(check_replacement(applicant));
    if (!*link && is_new && xpd_is_draining())
        return xpd_fail(XPD_ERR_BUSY,
                        "%s \"%s\" cannot start on node %s, which is draining; expertctl drain "
                        "--undo ends that",
                        join->pool.role ? "a client or server of pool" : "group", join->name,
                        xpd_settings.node);
    if (!*link) {
        XPD_TRY(create_group(applicant, link));
        note_namesakes(*link);
    }
    *found = *link;
    XPD_TRY(check_secret(*found, applicant));
    if ((*found)->ended)
        return xpd_fail((*found)->ended, "%s", (*found)->cause);
    if (memcmp(ticket, &(*found)->inherited.ticket, sizeof *ticket) != 0 ||
        strcmp(join->name, (*found)->name) != 0 || join->pool.role != (*found)->pool.role)
        return xpd_fail(XPD_ERR_BUSY, "rank %u cannot join group \"%s\": %s", join->rank,
                        join->name,
                        ticket->given ? "its ticket is not that group's"
                                      : "the ranks that had that name are going on with it");
    return XPD_OK;
}

xpd_status_t xpd_refuse_rank(const xpd_group_state_t *group, uint32_t rank, const char *refusal)
{
    return xpd_fail(XPD_ERR_BUSY, "rank %u cannot join group \"%s\": %s", rank, group->name,
                    refusal);
}

static xpd_status_t check_place(xpd_group_state_t *group, const xpd_join_t *join)
{
    if (group->present == 0)
        return XPD_OK;
    bool exists = join->rank < group->shape.ranks;
    if (group->stage != XPD_STAGE_GATHERING || (exists && group->members[join->rank].present))
        return xpd_refuse_rank(group, join->rank,
                               exists ? "another process is that rank"
                                      : "it is full, with fewer ranks");
    if (exists && group->members[join->rank].vacant)
        return xpd_refuse_rank(group, join->rank, xpd_left_out);
    if (xpd_group_compare(group, join->rank, &join->shape, join->placement) == XPD_OK)
        return XPD_OK;
    xpd_share_linger(group, join->rank);
    xpd_group_end(group, XPD_ERR_MISMATCH, xpd_last_error(), 1);
    return XPD_ERR_MISMATCH;
}

static void bring_vacancies(xpd_member_t *member, const uint8_t *absent)
{
    xpd_group_state_t *group = member->group;
    for (xpd_member_t *other = group->members; other < group->members + group->shape.ranks;
         other++) {
        if (!absent[other->rank] || other == member)
            continue;
        member->brings_vacancies = other->vacant = true;
        if (other->present) {
            other->refusal = xpd_left_out;
            xpd_group_wake(group);
        }
    }
}

/* The old daemon may have gone between telling one rank of a mask and the next. */
static void remember_masks(xpd_group_state_t *group, const xpd_masks_t *masks)
{
    uint64_t *from = group->inherited.masks.from;
    for (uint32_t r = 0; r < group->shape.ranks; r++)
        if (masks->from[r] && (!from[r] || masks->from[r] < from[r]))
            from[r] = masks->from[r];
    group->inherited.masks.roster = masks->roster;
}

static void admit(xpd_member_t *member, const xpd_applicant_t *applicant)
{
    const xpd_join_t *join = &applicant->join;
    member->present = true;
    member->refusal = NULL;
    member->joined_ns = (uint64_t)xpd_unix_ns();
    member->wake_fd = applicant->wake_fd;
    memcpy(member->label, join->label, sizeof member->label);
    member->pid = join->pid;
    member->sms = join->sms;
    member->uuid = join->gpu;
    member->group->present++;
    member->group->memory.area_bytes =
        xpd_larger(member->group->memory.area_bytes, join->area_bytes);
    if (applicant->readmits) {
        bring_vacancies(member, join->absent);
        member->group->executor = applicant->executor;
    }
    if (member->group->resumed && xpd_masks(&join->shape))
        remember_masks(member->group, &applicant->masks);
    xpd_share_revise(member->group);
    xpd_group_gather(member->group);
}

static void take_descriptors(xpd_member_t *member, xpd_applicant_t *applicant)
{
    xpd_group_state_t *group = member->group;
    xpd_close_all(member->fds, XPD_MEMBER_REGIONS);
    memcpy(member->fds, applicant->fds, sizeof member->fds);
    memset(applicant->fds, -1, sizeof member->fds);
    uint32_t held = 0; /* Beside the member's own. */
    for (uint32_t r = 0; r < group->shape.ranks; r++)
        held += r != member->rank && group->members[r].fds[XPD_ROLE_MIRRORS] >= 0;
    for (uint32_t r = 0; r < group->shape.ranks && held < XPD_MOST_KEPT_MIRRORS; r++) {
        int *fd = &group->members[r].fds[XPD_ROLE_MIRRORS];
        if (*fd >= 0 || applicant->mirrors[r] < 0)
            continue;
        held++;
        *fd = applicant->mirrors[r];
        applicant->mirrors[r] = -1;
    }
}

xpd_status_t xpd_group_enter(xpd_applicant_t *applicant, xpd_member_t **member)
{
    const xpd_join_t *join = &applicant->join;
    xpd_group_state_t *group;
    XPD_HOLD(&xpd_table.lock);
    xpd_shares_expire(false);
    XPD_TRY(find_group(applicant, &group));
    XPD_TRY(check_place(group, join));
    *member = &group->members[join->rank];
    take_descriptors(*member, applicant);
    admit(*member, applicant);
    return XPD_OK;
}
