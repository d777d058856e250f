#include "client/ctl/top/top.h"

#include "base/wait.h"
#include "client/ctl/commands.h"
#include "client/ctl/heat_map.h"
#include "client/ctl/pool_text.h"
#include "client/ctl/report_text.h"

#include <math.h>
#include <string.h>

#define LEAST_GROUP_LINES 12
#define UNLIMITED_LINES 1000
#define UNLIMITED_MAP_ROWS 16

typedef struct {
    FILE *to;
    const xpd_frame_t *frame;
    int lines;            /* Taken by all but the groups. */
    int groups;           /* Live ones seen so far. */
    int first, end, room; /* Those of this page, and the lines for each. */
} page_t;

/* All ranks' operations of one kind, within the interval. */
typedef struct {
    const Expertd__V1__OperationStats *kind;
    double count, per_second, total_ns, parts_ns[3], worst_p99_ns;
} rate_t;

typedef struct {
    const char *id;
    xpd_whole_group_t group;
} search_t;

static double growth(uint64_t now, uint64_t before)
{
    return now > before ? (double)(now - before) : 0;
}

static double sum_growth(const Expertd__V1__Distribution *now,
                         const Expertd__V1__Distribution *before)
{
    return growth(xpd_or_empty(now)->sum_ns, xpd_or_empty(before)->sum_ns);
}

static rate_t measure(const xpd_heat_map_t *map, const Expertd__V1__OperationStats *kind)
{
    static const Expertd__V1__OperationStats none = EXPERTD__V1__OPERATION_STATS__INIT;
    rate_t rate = {.kind = kind};
    int ranks = 0;
    for (uint32_t rank = 0; rank < map->now->first->ranks; rank++) {
        const Expertd__V1__OperationStats *now =
            xpd_stats_of(map->now->members[rank], kind->kind, kind->label);
        if (!now || (map->before && !map->before->members[rank]))
            continue;
        const Expertd__V1__OperationStats *was =
            xpd_stats_of(map->before ? map->before->members[rank] : NULL, kind->kind, kind->label);
        was = was ? was : &none;
        ranks++;
        rate.count += growth(xpd_or_empty(now->total)->count, xpd_or_empty(was->total)->count);
        rate.total_ns += sum_growth(now->total, was->total);
        rate.parts_ns[0] += sum_growth(now->peer, was->peer);
        rate.parts_ns[1] += sum_growth(now->network, was->network);
        rate.parts_ns[2] += sum_growth(now->moving, was->moving);
        rate.worst_p99_ns = fmax(rate.worst_p99_ns, (double)xpd_or_empty(now->total)->p99_ns);
    }
    if (ranks && map->full_ns > 0)
        rate.per_second = rate.count / ranks / map->full_ns * XPD_SECOND;
    return rate;
}

static void describe_rate(const void *rates, size_t index, xpd_row_t *row)
{
    const rate_t *rate = (const rate_t *)rates + index;
    bool ran = rate->count > 0, split = ran && !xpd_is_mark(rate->kind);
    xpd_row_add_operation(row, rate->kind);
    xpd_row_add(row, "%.*f", rate->per_second < 100, rate->per_second);
    xpd_row_add(row, "%s", ran ? XPD_TIME(rate->total_ns / rate->count) : "");
    for (int part = 0; part < 3; part++)
        xpd_row_add(row, "%s", split ? XPD_TIME(rate->parts_ns[part] / rate->count) : "");
    xpd_row_add(row, "%s", XPD_TIME(rate->worst_p99_ns));
}

/* Returns how many lines it took. */
static int write_rates(FILE *to, const xpd_heat_map_t *map, size_t most)
{
    static const xpd_table_t table = {
        {"OPERATION", "PER S", "MEAN =", "PEER +", "NETWORK +", "MOVING", "WORST P99"},
        .describe = describe_rate};
    const Expertd__V1__OperationStats *kinds[XPD_MOST_OPERATIONS];
    rate_t rates[XPD_MOST_OPERATIONS];
    size_t count = xpd_list_operations(map->now, kinds), shown = 0;
    for (size_t i = 0; i < count; i++) {
        rates[shown] = measure(map, kinds[i]);
        shown += shown < most && (count <= most || rates[shown].count > 0);
    }
    if (shown)
        xpd_table_write(to, &table, rates, shown);
    if (shown < count)
        fprintf(to, "and %zu more\n", count - shown);
    return (int)shown + (shown > 0) + (shown < count);
}

static void find_group(const xpd_whole_group_t *group, void *context)
{
    search_t *search = context;
    if (strcmp(group->first->id, search->id) == 0)
        search->group = *group;
}

/* A file is all there is to see of its groups, whatever their state. */
static bool is_live(const xpd_whole_group_t *group, const xpd_frame_t *frame)
{
    return frame->flags->file || strcmp(group->first->state, "running") == 0;
}

static void write_group(const xpd_whole_group_t *group, void *context)
{
    page_t *page = context;
    const xpd_frame_t *frame = page->frame;
    int place = is_live(group, frame) ? page->groups++ : -1;
    if (place < page->first || place >= page->end)
        return;
    search_t search = {.id = group->first->id};
    if (frame->before)
        xpd_report_visit(frame->before, find_group, &search);
    const Expertd__V1__GroupReport *was = search.group.first;
    xpd_heat_map_t map = {.now = group,
                          .before = was ? &search.group : NULL,
                          .full_ns = growth(group->first->age_ns, was ? was->age_ns : 0),
                          .width = frame->width,
                          .colour = frame->colour};
    fputs(frame->colour ? "\n\033[1m" : "\n", page->to);
    xpd_write_group_heading(page->to, group->first);
    fputs(frame->colour ? "\033[m" : "", page->to);
    int room = page->room - 2 - XPD_HEAT_MAP_FRAME;
    room -= write_rates(page->to, &map, room > 4 ? (size_t)room / 2 : 2);
    map.most_rows = frame->height ? room : UNLIMITED_MAP_ROWS;
    xpd_heat_map_write(page->to, &map);
}

static void write_ended(const xpd_whole_group_t *group, void *context)
{
    const page_t *page = context;
    if (!is_live(group, page->frame))
        xpd_write_group_heading(page->to, group->first);
}

/* Stalls are shown for every group, on any page. */
static void write_stall(const xpd_whole_group_t *group, void *context)
{
    page_t *page = context;
    if (!is_live(group, page->frame))
        return;
    page->groups++;
    uint32_t ranks[XPD_MAX_RANKS];
    size_t count = 0;
    for (uint32_t rank = 0; rank < group->first->ranks; rank++)
        if (group->members[rank] && xpd_is_stalled(group->members[rank]))
            ranks[count++] = rank;
    if (count == 0)
        return;
    char who[XPD_RANKS_TEXT], what[XPD_MESSAGE_BYTES];
    fputs(page->frame->colour ? "\033[1;97;41mSTALLED\033[m" : "STALLED", page->to);
    xpd_write_line(page->to, " %s, %s: %s", XPD_TITLE(group->first),
                   xpd_ranks_text(ranks, count, who),
                   xpd_activity_text(group->members[ranks[0]], what));
    page->lines++;
}

static void write_title(FILE *to, const xpd_frame_t *frame)
{
    const Expertd__V1__Report *now = frame->now, *before = frame->before;
    char period[64] = "";
    if (now && now->n_nodes && before && before->n_nodes)
        snprintf(period, sizeof period, ", over the last %s",
                 XPD_TIME((double)now->nodes[0]->unix_ns - (double)before->nodes[0]->unix_ns));
    else if (now)
        snprintf(period, sizeof period, ", since each group began");
    xpd_write_line(to, "expertd %s%s%s%s%s", now && now->n_nodes ? now->nodes[0]->node : "",
                   now && now->n_nodes ? " at " : "at ",
                   frame->flags->file ? frame->flags->file : frame->flags->addr, period,
                   frame->height ? "  (q quits)" : "");
}

void xpd_frame_write(FILE *to, const xpd_frame_t *frame)
{
    write_title(to, frame);
    if (!frame->now) {
        xpd_write_line(to, "%s", frame->error);
        return;
    }
    int height = frame->height ? frame->height : UNLIMITED_LINES;
    page_t page = {to, frame, .lines = 1 + (int)frame->now->n_missing};
    xpd_write_absences(to, frame->now, frame->flags);
    xpd_report_visit(frame->now, write_stall, &page);
    page.lines += xpd_top_write_nics(to, frame, height / 10);
    page.lines +=
        xpd_write_reported_pools(to, frame->now, (size_t)height * 2 / (page.groups ? 6 : 3));

    int groups = page.groups, room = height - page.lines, each = groups;
    if (frame->height && groups > 1 && groups * LEAST_GROUP_LINES > room) {
        each = room > LEAST_GROUP_LINES ? (room - 1) / LEAST_GROUP_LINES : 1;
        int pages = (groups + each - 1) / each, number = (int)(frame->page % (unsigned)pages);
        fprintf(to, "%d groups, page %d of %d (Tab turns it)\n", groups, number + 1, pages);
        page.first = number * each;
        room--;
    }
    page.end = page.first + each;
    page.room = frame->height && each ? room / each : UNLIMITED_LINES;
    page.groups = 0;
    xpd_report_visit(frame->now, write_group, &page);
    fputc('\n', to);
    xpd_report_visit(frame->now, write_ended, &page);
}
