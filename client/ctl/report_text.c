#include "client/ctl/report_text.h"

#include "client/ctl/commands.h"

#include <inttypes.h>
#include <string.h>

void xpd_write_absences(FILE *to, const Expertd__V1__Report *report,
                        const xpd_report_flags_t *flags)
{
    for (size_t i = 0; i < report->n_missing; i++)
        xpd_write_line(to, "Node %s (%s) did not reply: %s", report->missing[i]->node,
                       report->missing[i]->address, report->missing[i]->reason);
    if (report->n_nodes && report->nodes[0]->n_groups)
        return;
    if (flags->job)
        xpd_write_line(to, "Job \"%s\" has no such group.", flags->job);
    else if (*flags->group)
        xpd_write_line(to, "No group is named \"%s\".", flags->group);
    else
        xpd_write_line(to, "No groups.");
}

const char *xpd_group_title(const Expertd__V1__GroupReport *group, char text[XPD_TITLE_TEXT])
{
    snprintf(text, XPD_TITLE_TEXT, *group->job ? "%s (job %s)" : "%s", group->name, group->job);
    return text;
}

void xpd_write_group_heading(FILE *to, const Expertd__V1__GroupReport *group)
{
    bool running = strcmp(group->state, "running") == 0;
    xpd_write_line(to, "Group %s: %u rank%s on %zu node%s, %s/%s, %s %s %s%s%s", XPD_TITLE(group),
                   group->ranks, group->ranks == 1 ? "" : "s", group->n_traffic + 1,
                   group->n_traffic ? "s" : "", group->device, group->executor, group->state,
                   running ? "for" : "after", XPD_TIME(group->age_ns), *group->cause ? ": " : "",
                   group->cause);
}

bool xpd_is_stalled(const Expertd__V1__RankReport *rank)
{
    return (rank->waiting && rank->waiting->stalled) ||
           (rank->open_span && rank->open_span->stalled);
}

const char *xpd_activity_text(const Expertd__V1__RankReport *rank, char text[XPD_MESSAGE_BYTES])
{
    const Expertd__V1__Waiting *waiting = rank->waiting;
    const Expertd__V1__OpenSpan *span = rank->open_span;
    char ranks[XPD_RANKS_TEXT];
    *text = '\0';
    if (waiting && (waiting->stalled || !xpd_is_stalled(rank)))
        snprintf(text, XPD_MESSAGE_BYTES, "waiting %s for %s at epoch %" PRIu64 " (%s)",
                 XPD_TIME(waiting->for_ns), xpd_ranks_text(waiting->ranks, waiting->n_ranks, ranks),
                 waiting->epoch, *waiting->kind ? waiting->kind : "not begun");
    else if (span)
        snprintf(text, XPD_MESSAGE_BYTES, "%s into span %" PRIu64 " of mark %s",
                 XPD_TIME(span->for_ns), span->number, span->label);
    return text;
}

static bool is_of(const Expertd__V1__OperationStats *stats, const char *kind, const char *label)
{
    return strcmp(stats->kind, kind) == 0 && strcmp(stats->label, label) == 0;
}

const Expertd__V1__OperationStats *xpd_stats_of(const Expertd__V1__RankReport *rank,
                                                const char *kind, const char *label)
{
    for (size_t i = 0; rank && i < rank->n_operations; i++)
        if (is_of(rank->operations[i], kind, label))
            return rank->operations[i];
    return NULL;
}

static size_t add_operations(const Expertd__V1__RankReport *rank, bool marks,
                             const Expertd__V1__OperationStats **list, size_t count)
{
    for (size_t i = 0; rank && i < rank->n_operations && count < XPD_MOST_OPERATIONS; i++) {
        const Expertd__V1__OperationStats *stats = rank->operations[i];
        size_t at = 0;
        while (at < count && !is_of(list[at], stats->kind, stats->label))
            at++;
        if (at == count && xpd_is_mark(stats) == marks)
            list[count++] = stats;
    }
    return count;
}

size_t xpd_list_operations(const xpd_whole_group_t *group,
                           const Expertd__V1__OperationStats *list[XPD_MOST_OPERATIONS])
{
    size_t count = 0;
    for (int marks = 0; marks < 2; marks++)
        for (uint32_t rank = 0; rank < group->first->ranks; rank++)
            count = add_operations(group->members[rank], marks, list, count);
    return count;
}

bool xpd_is_mark(const Expertd__V1__OperationStats *operation)
{
    return strcmp(operation->kind, "mark") == 0;
}

void xpd_row_add_operation(xpd_row_t *row, const Expertd__V1__OperationStats *operation)
{
    xpd_row_add(row, "%s%s%s", operation->kind, *operation->label ? " " : "", operation->label);
}

const Expertd__V1__Distribution *xpd_or_empty(const Expertd__V1__Distribution *distribution)
{
    static const Expertd__V1__Distribution empty = EXPERTD__V1__DISTRIBUTION__INIT;
    return distribution ? distribution : &empty;
}

bool xpd_counts_trouble(const Expertd__V1__PortCounter *counter)
{
    return !counter->missing && strncmp(counter->name, "bytes_", strlen("bytes_")) != 0;
}

double xpd_trouble_per_second(const Expertd__V1__DeviceStats *device)
{
    double sum = 0;
    for (size_t i = 0; i < device->n_counters; i++)
        if (xpd_counts_trouble(device->counters[i]))
            sum += device->counters[i]->per_second;
    return sum;
}
