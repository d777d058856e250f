#include "client/ctl/diagnose/calls.h"

#include "client/ctl/commands.h"

#include <stdlib.h>
#include <string.h>

#define MOST_SERIES (XPD_MAX_LABELS + 8)

/* A rank's records or spans of one series, read from the newest back. */
typedef struct {
    const xpd_rank_report_t *member;
    size_t left;
} cursor_t;

static size_t length_of(const xpd_rank_report_t *member, bool marked)
{
    if (!member)
        return 0;
    return marked ? member->n_spans : member->n_records;
}

static const char *name_at(const xpd_rank_report_t *member, bool marked, size_t i)
{
    return marked ? member->spans[i]->label : member->records[i]->kind;
}

static uint64_t number_at(const xpd_rank_report_t *member, bool marked, size_t i)
{
    return marked ? member->spans[i]->number : member->records[i]->epoch;
}

/* Moves back to the series' newest call that is not after `most`. Returns its number, or 0. */
static uint64_t seek(cursor_t *cursor, const xpd_series_t *series, uint64_t most)
{
    for (; cursor->left; cursor->left--) {
        uint64_t number = number_at(cursor->member, series->marked, cursor->left - 1);
        if (number <= most &&
            strcmp(name_at(cursor->member, series->marked, cursor->left - 1), series->name) == 0)
            return number;
    }
    return 0;
}

static xpd_part_t part_at(const cursor_t *cursor, bool marked)
{
    size_t i = cursor->left - 1;
    if (marked)
        return (xpd_part_t){.span = cursor->member->spans[i]};
    Expertd__V1__Record *const *records = cursor->member->records;
    bool follows = i && records[i - 1]->epoch + 1 == records[i]->epoch;
    return (xpd_part_t){.record = records[i], .before = follows ? records[i - 1] : NULL};
}

/* Nodes reply at different moments, so their records overlap only in part. */
static void fill(xpd_inquiry_t *inquiry, xpd_series_t *series, size_t room)
{
    uint32_t ranks = inquiry->ranks;
    xpd_part_t *parts = xpd_inquiry_alloc(inquiry, room * ranks, sizeof *parts);
    if (!parts)
        return;
    cursor_t cursors[XPD_MAX_RANKS];
    for (uint32_t rank = 0; rank < ranks; rank++) {
        const xpd_rank_report_t *member = inquiry->group->members[rank];
        cursors[rank] = (cursor_t){member, length_of(member, series->marked)};
        if (!seek(&cursors[rank], series, UINT64_MAX))
            cursors[rank].member = NULL; /* It takes no part. */
    }
    for (uint64_t number = UINT64_MAX; number && series->count < room;) {
        uint64_t wanted = number;
        for (uint32_t rank = 0; rank < ranks; rank++)
            if (cursors[rank].member)
                number = seek(&cursors[rank], series, number);
        if (number != wanted)
            continue;
        xpd_part_t *call = parts + (room - ++series->count) * ranks;
        for (uint32_t rank = 0; rank < ranks; rank++)
            if (cursors[rank].member)
                call[rank] = part_at(&cursors[rank], series->marked);
        number--;
    }
    series->parts = parts + (room - series->count) * ranks;
}

/* Adds a series for each name that is new. Returns how many calls they have. */
static size_t add_series(xpd_inquiry_t *inquiry, xpd_calls_t *calls,
                         const xpd_rank_report_t *member, bool marked)
{
    size_t length = length_of(member, marked), added = 0;
    for (size_t i = 0; i < length; i++) {
        const char *name = name_at(member, marked, i);
        xpd_series_t **at = &calls->series;
        int known = 0;
        for (; *at && ((*at)->marked != marked || strcmp((*at)->name, name) != 0); known++)
            at = &(*at)->next;
        if (*at || known == MOST_SERIES || !number_at(member, marked, i))
            continue;
        if (!(*at = xpd_inquiry_alloc(inquiry, 1, sizeof **at)))
            break;
        **at = (xpd_series_t){.name = name, .marked = marked};
        size_t room = 0;
        for (size_t later = i; later < length && room < XPD_DIAGNOSE_RECORDS; later++)
            room += strcmp(name_at(member, marked, later), name) == 0;
        fill(inquiry, *at, room);
        added += (*at)->count;
    }
    return added;
}

xpd_calls_t xpd_calls_line_up(xpd_inquiry_t *inquiry)
{
    xpd_calls_t calls = {.series = NULL};
    for (uint32_t rank = 0; rank < inquiry->ranks; rank++)
        calls.operations += add_series(inquiry, &calls, inquiry->group->members[rank], false);
    for (uint32_t rank = 0; rank < inquiry->ranks; rank++)
        calls.marked_calls += add_series(inquiry, &calls, inquiry->group->members[rank], true);
    return calls;
}

double xpd_part_ns(const xpd_part_t *part)
{
    const Expertd__V1__Record *record = part->record;
    if (record)
        return (double)record->peer_ns + (double)record->network_ns + (double)record->moving_ns;
    return xpd_between(part->span->began_ns, part->span->ended_ns);
}

double xpd_between(uint64_t from_ns, uint64_t to_ns)
{
    return to_ns > from_ns ? (double)(to_ns - from_ns) : 0;
}

double xpd_quantile(double *values, size_t count, double share)
{
    if (!count)
        return 0;
    qsort(values, count, sizeof *values, xpd_doubles_ascending);
    return values[(size_t)(share * (double)(count - 1))];
}
