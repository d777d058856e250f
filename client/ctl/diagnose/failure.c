/* Groups that have ended: rank_lost, and out_of_step or stall where that was the cause. */
#include "client/ctl/diagnose/families.h"
#include "client/ctl/diagnose/words.h"

#include <stdlib.h>
#include <string.h>

/*
 * A report says who ended a group only in its cause. Returns what follows `rank N of group "NAME" `
 * there, or NULL if it does not begin so.
 */
static const char *deed_of(const xpd_inquiry_t *inquiry, uint32_t *rank)
{
    const Expertd__V1__GroupReport *group = inquiry->group->first;
    if (strncmp(group->cause, "rank ", 5) != 0)
        return NULL;
    char *rest;
    unsigned long number = strtoul(group->cause + 5, &rest, 10);
    xpd_words_t middle = xpd_say(" of group \"%s\" ", group->name);
    size_t length = strlen(middle.text);
    if (number >= inquiry->ranks || strncmp(rest, middle.text, length) != 0)
        return NULL;
    *rank = (uint32_t)number;
    return rest + length;
}

void xpd_find_failure(xpd_inquiry_t *inquiry)
{
    const Expertd__V1__GroupReport *group = inquiry->group->first;
    uint32_t rank;
    const char *deed = deed_of(inquiry, &rank);
    if (deed && strcmp(deed, "left") == 0)
        return;

    if (strcmp(group->status, "mismatch") == 0) {
        xpd_find(inquiry, "out_of_step", "The group ended because its ranks disagreed.");
        xpd_next_step(inquiry, "Every rank must make the same calls in the same order. Look for a "
                               "branch that only some take, such as skipping an empty batch.");
    } else if (strcmp(group->status, "timeout") == 0) {
        xpd_find(inquiry, "stall", "The group ended because a wait outlasted its timeout.");
        xpd_field_text(inquiry, "cause", "timeout");
        xpd_next_step(inquiry, "Read the log of the rank that was waited for.");
    } else if (deed) {
        xpd_find(inquiry, "rank_lost", "The group ended because it lost %s.",
                 xpd_say_rank(inquiry, rank).text);
        xpd_field_culprit(inquiry, rank);
        xpd_next_step(inquiry, "Read that process's log and exit status. The other ranks' errors "
                               "only follow from it.");
    } else {
        xpd_find(inquiry, "rank_lost", "The group ended by a failure.");
        xpd_next_step(inquiry, "Read the daemon's log on the node that the cause names.");
    }
    xpd_evidence(inquiry, "After %s: %s.", xpd_say_time((double)group->age_ns).text, group->cause);
    xpd_field_text(inquiry, "status", group->status);
}
