#include "server/executors/schedule.h"

#include "base/wait.h"
#include "proto/record.h"

int64_t xpd_stamp_taken(const xpd_member_t *member, const xpd_job_t *job, uint64_t epoch,
                        uint64_t posted_ns)
{
    uint64_t now = (uint64_t)xpd_now_ns();
    if (!member->gpu && now - posted_ns > XPD_SECOND) /* It may be in another time namespace. */
        posted_ns = now;
    xpd_record_t *record = xpd_record(&member->view, epoch);
    if (job->phases & XPD_PHASE_PUBLISH) {
        XPD_STAMP(record->entered.ns, posted_ns);
        XPD_STAMP(record->entered.kind, (uint16_t)job->kind);
        XPD_STAMP(record->entered.held_by, 0);
        xpd_release(&record->entered.epoch, (uint32_t)epoch); /* Pairs with note_waiting(). */
    } else if (job->flags & XPD_JOB_COUNTED) {
        XPD_STAMP(record->resumed_ns, posted_ns);
    } else {
        XPD_STAMP(record->collecting_ns, posted_ns);
    }
    return member->gpu ? (int64_t)(posted_ns - now) : 0;
}

void xpd_stamp_freed(const xpd_member_t *member, uint64_t epoch, int64_t skew_ns, uint32_t held_by)
{
    xpd_record_t *record = xpd_record(&member->view, epoch);
    XPD_STAMP(record->entered.held_by, (uint16_t)held_by);
    XPD_STAMP(record->publishing.freed_ns, (uint64_t)xpd_now_ns() + (uint64_t)skew_ns);
}

void xpd_stamp_arrivals(const xpd_member_t *member, uint64_t epoch, int64_t skew_ns)
{
    const xpd_group_state_t *group = member->group;
    uint64_t *missed = xpd_missed(xpd_record(&member->view, epoch));
    uint32_t slot = (uint32_t)(epoch % group->shape.depth);
    int64_t now = xpd_now_ns();
    for (uint32_t rank = 0; rank < group->shape.ranks; rank++) {
        const xpd_member_t *source = &group->members[rank];
        /* A flag that is not noted yet has only just come up. */
        int64_t ns = source->raised[slot].epoch == epoch ? source->raised[slot].ns : now;
        XPD_STAMP(missed[rank],
                  xpd_lacks(source->masked_from, epoch) ? 0 : (uint64_t)ns + (uint64_t)skew_ns);
    }
}

void xpd_stamp_held(const xpd_member_t *member, uint64_t epoch, uint32_t vrank, int64_t ns)
{
    xpd_record_t *record = xpd_record(&member->view, epoch);
    uint64_t *missed = &xpd_missed(record)[member->group->tables.rank_at[vrank]];
    uint64_t since =
        xpd_larger(XPD_ONCE(record->collecting_ns), XPD_ONCE(record->publishing.published_ns));
    XPD_STAMP(*missed, xpd_larger(XPD_ONCE(*missed), since) + (uint64_t)ns);
}
