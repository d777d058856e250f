/* Keeps a rank's history up to date, and reports stalls. Its connection's thread does this. */
#include "base/text.h"
#include "base/wait.h"
#include "proto/record.h"
#include "server/events.h"
#include "server/settings.h"
#include "server/state/progress.h"
#include "server/timing/history.h"

#include <inttypes.h>
#include <string.h>

bool xpd_has_stalled(const xpd_rank_history_t *rank, int64_t since)
{
    return since && rank->looked_at - since >= xpd_settings.stall_ns;
}

static void note_waiting(xpd_rank_history_t *rank)
{
    const xpd_member_t *member = rank->member;
    bool late[XPD_MAX_RANKS] = {false};
    uint64_t epoch = xpd_member_awaits(member, late);
    uint64_t abort_from = member->group->abort_from;
    if (abort_from && epoch >= abort_from) /* It is given up, so the last look tells the most. */
        return;
    rank->looked_at = xpd_now_ns();
    if (epoch != rank->waiting_epoch)
        rank->waiting_since = epoch ? rank->looked_at : 0;
    rank->waiting_epoch = epoch;
    memcpy(rank->late, late, member->view.shape.ranks);
    const struct xpd_entry *entered = &xpd_record(&member->view, epoch)->entered;
    uint32_t kind =
        xpd_acquire(&entered->epoch) == (uint32_t)epoch ? xpd_acquire(&entered->kind) : 0;
    rank->waiting_kind = kind < XPD_KINDS ? kind : 0;
}

static void report_stall(const xpd_rank_history_t *rank)
{
    const char *name = rank->group->name;
    double seconds = (double)xpd_settings.stall_ns / XPD_SECOND;
    uint32_t late[XPD_MAX_RANKS];
    char names[XPD_RANKS_TEXT];
    xpd_ranks_text(late, xpd_list_ranks(rank->late, rank->group->shape.ranks, late), names);
    if (xpd_has_stalled(rank, rank->waiting_since))
        xpd_event(XPD_EVENT_STALL, name, rank->group->job,
                  "group \"%s\" is stalled: rank %u has waited %g s for %s at epoch %" PRIu64, name,
                  rank->rank, seconds, names, rank->waiting_epoch);
    else
        xpd_event(XPD_EVENT_STALL, name, rank->group->job,
                  "group \"%s\" is stalled: rank %u has been in \"%s\" for %g s", name, rank->rank,
                  rank->labels[rank->open_span.label - 1].text, seconds);
}

/* One event for the group, however many of its ranks wait. */
static void note_stall(xpd_rank_history_t *rank)
{
    bool stalled = xpd_has_stalled(rank, rank->waiting_since) ||
                   (rank->open_span.label && xpd_has_stalled(rank, rank->open_since));
    if (stalled == rank->stalled || rank->member->group->abort_from ||
        rank->member->group->pool.role)
        return;
    rank->stalled = stalled;
    if (stalled && rank->group->stalled_ranks++ == 0)
        report_stall(rank);
    if (!stalled && --rank->group->stalled_ranks == 0)
        xpd_event(XPD_EVENT_STALL_OVER, rank->group->name, rank->group->job, "group \"%s\" goes on",
                  rank->group->name);
}

bool xpd_history_update(xpd_rank_history_t *rank)
{
    note_waiting(rank);
    xpd_read_records(rank);
    bool marks = xpd_read_marks(rank);
    note_stall(rank);
    return marks;
}

static xpd_status_t check_timeout(const xpd_rank_history_t *rank, uint32_t timeout_ms)
{
    if (!timeout_ms || !rank->waiting_since ||
        rank->looked_at - rank->waiting_since < timeout_ms * XPD_MS)
        return XPD_OK;
    uint32_t late[XPD_MAX_RANKS];
    uint32_t count = xpd_list_ranks(rank->late, rank->group->shape.ranks, late);
    char names[XPD_RANKS_TEXT];
    if (rank->member->group->pool.role && count)
        return xpd_fail(XPD_ERR_TIMEOUT,
                        "a client of pool \"%s\" timed out: it waited %u ms for shard %u",
                        rank->group->name, timeout_ms, late[0] - 1);
    return xpd_fail(
        XPD_ERR_TIMEOUT, "group \"%s\" timed out: it waited %u ms for %s at epoch %" PRIu64,
        rank->group->name, timeout_ms, xpd_ranks_text(late, count, names), rank->waiting_epoch);
}

xpd_status_t xpd_timing_look(const xpd_member_t *member, uint32_t timeout_ms, xpd_look_t *look)
{
    xpd_rank_history_t *rank = xpd_history_of(member);
    XPD_HOLD(&rank->lock);
    bool marks = xpd_history_update(rank);
    xpd_status_t status = check_timeout(rank, timeout_ms);
    bool quick = marks || member->group->executor == XPD_EXECUTOR_INLINE ||
                 (timeout_ms && rank->waiting_since);
    *look = (xpd_look_t){quick ? XPD_QUICK_LOOK_MS : XPD_SLOW_LOOK_MS,
                         !marks && !rank->waiting_since && !rank->open_span.label,
                         rank->last_mark + 1, rank->waiting_since};
    return status;
}
