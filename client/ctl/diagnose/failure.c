/* Groups that have lost ranks: rank_masked, rank_lost, and out_of_step or stall as its cause. */
#include "client/ctl/diagnose/calls.h"
#include "client/ctl/diagnose/inquiry.h"

#include <stdlib.h>
#include <string.h>

/* A report says who ended a group only in its cause, which then begins with the rank. */
static bool names_rank(const xpd_inquiry_t *inquiry, uint32_t *rank)
{
    const Expertd__V1__GroupReport *group = inquiry->group->ending;
    if (strncmp(group->cause, "rank ", 5) != 0)
        return false;
    char *rest;
    unsigned long number = strtoul(group->cause + 5, &rest, 10);
    if (number >= inquiry->ranks || strncmp(rest, " of group ", 10) != 0)
        return false;
    *rank = (uint32_t)number;
    return true;
}

void xpd_find_masks(xpd_inquiry_t *inquiry)
{
    const bool *masked = inquiry->group->masked;
    if (!inquiry->group->first->n_masked)
        return;
    xpd_find(inquiry, "rank_masked", "The group runs without %s.",
             xpd_say_ranks(inquiry, masked).text);
    xpd_field_ranks(inquiry, "ranks", masked);
    xpd_evidence(inquiry, "Its results lack the tokens and the experts of every masked rank.");
    xpd_next_step(inquiry, "expertctl events --past, on each node, says why. Start a replacement "
                           "for each, and have the survivors readmit.");
}

void xpd_find_failure(xpd_inquiry_t *inquiry)
{
    const Expertd__V1__GroupReport *group = inquiry->group->ending;
    if (strcmp(group->status, "left") == 0)
        return;
    uint32_t rank;
    if (strcmp(group->status, "mismatch") == 0) {
        xpd_find(inquiry, "out_of_step", "The group ended because its ranks disagreed.");
        xpd_next_step(inquiry, "Every rank must make the same calls in the same order. Look for a "
                               "branch that only some take, such as skipping an empty batch.");
    } else if (strcmp(group->status, "timeout") == 0) {
        xpd_find(inquiry, "stall", "The group ended because a wait outlasted its timeout.");
        xpd_field_text(inquiry, "cause", "timeout");
        xpd_next_step(inquiry, "Read the log of the rank that was waited for.");
    } else if (names_rank(inquiry, &rank)) {
        xpd_find(inquiry, "rank_lost", "The group ended because it lost %s.",
                 xpd_say_rank(inquiry, rank).text);
        xpd_field_culprit(inquiry, rank);
        xpd_next_step(inquiry, "Read that process's log and exit status. The other ranks' errors "
                               "only follow from it.");
    } else {
        xpd_find(inquiry, "rank_lost", "The group ended by a failure.");
        xpd_next_step(inquiry, "Read the daemon's log on the node that the cause names.");
    }
    xpd_evidence(inquiry, "After %s: %s.", XPD_TIME(group->age_ns), group->cause);
    xpd_field_text(inquiry, "status", group->status);
}
