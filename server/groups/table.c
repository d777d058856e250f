#include "server/groups/table.h"

#include "base/text.h"
#include "server/events.h"
#include "server/log.h"
#include "server/timing/timing.h"

#include <stdio.h>
#include <string.h>
#include <sys/eventfd.h>

xpd_table_t xpd_table = {.lock = PTHREAD_MUTEX_INITIALIZER};

void xpd_group_wake(const xpd_group_state_t *group)
{
    for (uint32_t r = 0; r < group->shape.ranks; r++)
        if (group->members[r].present)
            eventfd_write(group->members[r].wake_fd, 1);
}

void xpd_group_announce_end(xpd_group_state_t *group)
{
    if (group->stage != XPD_STAGE_RUNNING) {
        xpd_log("%s", group->cause);
        return;
    }
    char text[XPD_MESSAGE_BYTES];
    memcpy(text, group->cause, sizeof text);
    if (group->verdict == XPD_OK && group->exits)
        xpd_exits_describe(group, text);
    xpd_timing_end(group, text);
    bool meant = group->verdict == XPD_OK || group->ended == XPD_ERR_DAEMON_LOST;
    xpd_event(meant ? XPD_EVENT_GROUP_ENDED : XPD_EVENT_GROUP_FAILED, group->name, group->job, "%s",
              text);
}

void xpd_group_end(xpd_group_state_t *group, xpd_status_t status, const char *cause, uint64_t from)
{
    xpd_group_end_with(group, status, status, cause, from);
}

void xpd_group_end_with(xpd_group_state_t *group, xpd_status_t status, xpd_status_t verdict,
                        const char *cause, uint64_t from)
{
    bool first = !group->ended, runs = group->stage == XPD_STAGE_RUNNING;
    from = runs && from ? from : 1;
    if (group->bequeathed || (!first && from >= group->abort_from))
        return;
    if (first) {
        group->ended = status;
        group->verdict = verdict;
        snprintf(group->cause, sizeof group->cause, "%s", cause);
        xpd_make_printable(group->cause); /* It may have been cut within a character. */
        xpd_group_announce_end(group);
        xpd_group_wake(group);
    }
    for (uint32_t seat = 0; runs && first && seat < group->locals; seat++) {
        xpd_control_t *control = xpd_member_control(xpd_member_at(group, seat));
        control->cause_status = status;
        memcpy(control->cause, group->cause, sizeof control->cause);
    }
    for (uint32_t seat = 0; runs && seat < group->locals; seat++)
        xpd_control_warn(xpd_member_control(xpd_member_at(group, seat)), from);
    group->abort_from = from; /* After the causes: an executor may fail its rank at once. */
    if (status == XPD_ERR_MISMATCH && group->stage == XPD_STAGE_GATHERING)
        xpd_share_linger(group, XPD_NONE);
    xpd_share_update(group);
    for (uint32_t seat = 0; runs && seat < group->locals; seat++) {
        xpd_control_t *control = xpd_member_control(xpd_member_at(group, seat));
        xpd_control_abort(control, from);
        xpd_control_ring(control);
    }
}
