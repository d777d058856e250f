#include "client/ctl/trace/trace.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* One rank's record or span. */
typedef struct {
    const Expertd__V1__GroupReport *group;
    const char *label; /* NULL for an operation. */
    uint64_t number;
    size_t clock, meeting;
    xpd_view_t view;
} sighting_t;

/* One operation or span, as the clocks placed so far saw it. */
typedef struct {
    xpd_view_t view;
    bool seen;
} meeting_t;

struct xpd_clock {
    const Expertd__V1__NodeReport *node;
    const char *gpu; /* NULL for the node's own. */
    uint64_t origin; /* Taken off first: a double cannot hold nanoseconds since 1970. */
    double first, last, shift;
    xpd_curve_t curve;
    const sighting_t *sightings;
    size_t count;
    int island; /* From 1, once it is placed. */
};

struct xpd_timeline {
    xpd_clock_t *clocks;
    sighting_t *sightings;
    meeting_t *meetings;
    xpd_sample_t *samples;
    size_t clock_count, count;
    int islands;
};

bool xpd_record_is_sound(const Expertd__V1__Record *record)
{
    return record->entered_ns <= record->freed_ns && record->freed_ns <= record->published_ns &&
           record->published_ns <= record->collecting_ns &&
           record->collecting_ns <= record->arrived_ns &&
           record->arrived_ns <= record->resumed_ns && record->resumed_ns <= record->done_ns &&
           record->entered_ns > 0;
}

bool xpd_shipping_is_sound(const Expertd__V1__Span *span)
{
    return span->began_ns > 0 && span->began_ns <= span->ended_ns;
}

uint64_t xpd_record_peers_came(const Expertd__V1__Record *record)
{
    uint64_t waited = record->arrived_ns - record->collecting_ns;
    return record->arrived_ns - (record->network_ns < waited ? record->network_ns : waited);
}

int64_t xpd_record_last_rank(const Expertd__V1__Record *record)
{
    const Expertd__V1__Wait *longest = NULL;
    for (size_t i = 0; i < record->n_waits; i++)
        if (record->waits[i]->peer_ns > (longest ? longest->peer_ns : 0))
            longest = record->waits[i];
    return longest ? (int64_t)longest->rank : -1;
}

static const char *gpu_of(const xpd_whole_group_t *group, uint32_t rank)
{
    return strcmp(group->first->device, "cuda") == 0 ? group->members[rank]->gpu : NULL;
}

static xpd_clock_t *find_clock(const xpd_timeline_t *timeline, const xpd_whole_group_t *group,
                               uint32_t rank)
{
    const char *gpu = group->members[rank] ? gpu_of(group, rank) : NULL;
    for (size_t i = 0; i < timeline->clock_count; i++) {
        xpd_clock_t *clock = &timeline->clocks[i];
        if (clock->node == group->nodes[rank] &&
            (gpu && clock->gpu ? strcmp(gpu, clock->gpu) == 0 : gpu == clock->gpu))
            return clock;
    }
    return NULL;
}

const xpd_clock_t *xpd_timeline_clock(const xpd_timeline_t *timeline,
                                      const xpd_whole_group_t *group, uint32_t rank)
{
    return find_clock(timeline, group, rank);
}

static double own_time(const xpd_clock_t *clock, uint64_t stamp)
{
    return stamp < clock->origin ? -(double)(clock->origin - stamp)
                                 : (double)(stamp - clock->origin);
}

static xpd_clock_t *clock_that_spans(xpd_timeline_t *timeline, const xpd_whole_group_t *group,
                                     uint32_t rank, uint64_t from, uint64_t to, xpd_clock_t *clock)
{
    if (!clock && !(clock = find_clock(timeline, group, rank))) {
        clock = &timeline->clocks[timeline->clock_count++];
        *clock = (xpd_clock_t){group->nodes[rank], gpu_of(group, rank), .origin = from};
    }
    clock->first = fmin(clock->first, own_time(clock, from));
    clock->last = fmax(clock->last, own_time(clock, to));
    return clock;
}

/* A rank that waited for a peer saw the meeting. Any other knows only that it fell in a range. */
static xpd_view_t view_of(const xpd_clock_t *clock, const Expertd__V1__Record *record)
{
    double published = own_time(clock, record->published_ns);
    double came = own_time(clock, xpd_record_peers_came(record));
    double doubt = xpd_record_last_rank(record) < 0 ? (came - published) / 2 : 0;
    return (xpd_view_t){published, own_time(clock, record->arrived_ns), came - doubt, doubt};
}

static void add_rank(xpd_timeline_t *timeline, const xpd_whole_group_t *group, uint32_t rank)
{
    const Expertd__V1__RankReport *member = group->members[rank];
    xpd_clock_t *clock = NULL;
    for (size_t i = 0; i < member->n_records; i++) {
        const Expertd__V1__Record *record = member->records[i];
        if (!xpd_record_is_sound(record))
            continue;
        clock = clock_that_spans(timeline, group, rank, record->entered_ns, record->done_ns, clock);
        timeline->sightings[timeline->count++] =
            (sighting_t){group->first, NULL, record->epoch, (size_t)(clock - timeline->clocks),
                         .view = view_of(clock, record)};
    }
    for (size_t i = 0; i < member->n_spans; i++) {
        const Expertd__V1__Span *span = member->spans[i];
        if (!xpd_shipping_is_sound(span))
            continue;
        clock = clock_that_spans(timeline, group, rank, span->began_ns, span->ended_ns, clock);
        /* A blocking collective ends on all ranks at nearly one time. */
        timeline->sightings[timeline->count++] = (sighting_t){
            group->first, span->label, span->number, (size_t)(clock - timeline->clocks),
            .view = {.met = own_time(clock, span->ended_ns)}};
    }
}

static void add_group(const xpd_whole_group_t *group, void *timeline)
{
    for (uint32_t rank = 0; rank < group->first->ranks; rank++)
        if (group->members[rank])
            add_rank(timeline, group, rank);
}

static void count_group(const xpd_whole_group_t *group, void *context)
{
    xpd_timeline_t *timeline = context;
    for (uint32_t rank = 0; rank < group->first->ranks; rank++) {
        if (group->members[rank]) {
            timeline->clock_count++;
            timeline->count += group->members[rank]->n_records + group->members[rank]->n_spans;
        }
    }
}

#define ORDER(a, b) (((a) > (b)) - ((a) < (b)))

static int by_meeting(const void *left, const void *right)
{
    const sighting_t *a = left, *b = right;
    if (a->group != b->group)
        return ORDER((uintptr_t)a->group, (uintptr_t)b->group);
    if (a->number != b->number)
        return ORDER(a->number, b->number);
    return a->label && b->label ? strcmp(a->label, b->label) : !b->label - !a->label;
}

static int by_clock(const void *left, const void *right)
{
    const sighting_t *a = left, *b = right;
    return a->clock != b->clock ? ORDER(a->clock, b->clock) : ORDER(a->meeting, b->meeting);
}

static void sort_sightings(xpd_timeline_t *timeline)
{
    sighting_t *all = timeline->sightings;
    qsort(all, timeline->count, sizeof *all, by_meeting);
    for (size_t i = 1; i < timeline->count; i++)
        all[i].meeting = all[i - 1].meeting + (by_meeting(&all[i - 1], &all[i]) != 0);
    qsort(all, timeline->count, sizeof *all, by_clock);
    for (size_t i = 0; i < timeline->count; i++)
        if (timeline->clocks[all[i].clock].count++ == 0)
            timeline->clocks[all[i].clock].sightings = &all[i];
}

static void merge(xpd_view_t *into, const xpd_view_t *view)
{
    into->published = fmax(into->published, view->published);
    into->arrived = fmin(into->arrived, view->arrived);
    if (view->doubt < into->doubt) {
        into->met = view->met;
        into->doubt = view->doubt;
    }
}

static xpd_status_t place(xpd_timeline_t *timeline, xpd_clock_t *clock)
{
    const sighting_t *first = clock->sightings, *end = first + clock->count;
    size_t count = 0;
    for (const sighting_t *at = first; at < end; at++) {
        const meeting_t *meeting = &timeline->meetings[at->meeting];
        if (meeting->seen && at > first && at->meeting == at[-1].meeting)
            merge(&timeline->samples[count - 1].own, &at->view);
        else if (meeting->seen)
            timeline->samples[count++] = (xpd_sample_t){at->view, meeting->view, at->label != NULL};
    }
    if (count)
        XPD_TRY(xpd_curve_fit(timeline->samples, count, &clock->curve));
    clock->island = timeline->islands;
    for (const sighting_t *at = first; at < end; at++) {
        meeting_t *meeting = &timeline->meetings[at->meeting];
        xpd_view_t view = {xpd_curve_at(&clock->curve, at->view.published),
                           xpd_curve_at(&clock->curve, at->view.arrived),
                           xpd_curve_at(&clock->curve, at->view.met), at->view.doubt};
        if (meeting->seen)
            merge(&meeting->view, &view);
        else
            *meeting = (meeting_t){view, true};
    }
    return XPD_OK;
}

/* One that shares an operation with the placed clocks; or else a span; or else a new island's. */
static xpd_clock_t *next_clock(xpd_timeline_t *timeline)
{
    xpd_clock_t *by_span = NULL, *any = NULL;
    for (size_t c = 0; c < timeline->clock_count; c++) {
        xpd_clock_t *clock = &timeline->clocks[c];
        for (size_t i = 0; !clock->island && i < clock->count; i++) {
            bool shared = timeline->meetings[clock->sightings[i].meeting].seen;
            if (shared && !clock->sightings[i].label)
                return clock;
            by_span = shared && !by_span ? clock : by_span;
            any = any ? any : clock;
        }
    }
    timeline->islands += !by_span && any;
    return by_span ? by_span : any;
}

static void shift_islands(xpd_timeline_t *timeline)
{
    xpd_clock_t *clocks = timeline->clocks, *end = clocks + timeline->clock_count;
    double start = 0;
    for (int island = 1; island <= timeline->islands; island++) {
        double last = -INFINITY;
        for (xpd_clock_t *clock = clocks; clock < end; clock++)
            if (clock->island == island)
                last = fmax(last, xpd_curve_at(&clock->curve, clock->last));
        for (xpd_clock_t *clock = clocks; clock < end; clock++) {
            if (clock->island == island) {
                clock->shift = -last;
                start = fmin(start, xpd_curve_at(&clock->curve, clock->first) - last);
            }
        }
    }
    for (xpd_clock_t *clock = clocks; clock < end; clock++)
        clock->shift -= start;
}

xpd_status_t xpd_timeline_make(const Expertd__V1__Report *report, xpd_timeline_t **made)
{
    xpd_timeline_t most = {.clock_count = 1, .count = 1};
    xpd_report_visit(report, count_group, &most);
    xpd_timeline_t *timeline = *made = malloc(sizeof *timeline);
    if (timeline)
        *timeline = (xpd_timeline_t){.clocks = calloc(most.clock_count, sizeof(xpd_clock_t)),
                                     .sightings = calloc(most.count, sizeof(sighting_t)),
                                     .meetings = calloc(most.count, sizeof(meeting_t)),
                                     .samples = calloc(most.count, sizeof(xpd_sample_t))};
    if (!timeline || !timeline->clocks || !timeline->sightings || !timeline->meetings ||
        !timeline->samples)
        return xpd_fail(XPD_ERR_NO_MEMORY, "no memory to align %zu records", most.count);
    xpd_report_visit(report, add_group, timeline);
    sort_sightings(timeline);
    for (xpd_clock_t *clock; (clock = next_clock(timeline));)
        XPD_TRY(place(timeline, clock));
    shift_islands(timeline);
    return XPD_OK;
}

void xpd_timeline_free(xpd_timeline_t *timeline)
{
    if (!timeline)
        return;
    for (size_t i = 0; i < timeline->clock_count; i++)
        free(timeline->clocks[i].curve.knots);
    free(timeline->clocks);
    free(timeline->sightings);
    free(timeline->meetings);
    free(timeline->samples);
    free(timeline);
}

int xpd_timeline_islands(const xpd_timeline_t *timeline)
{
    return timeline->islands;
}

int64_t xpd_clock_time(const xpd_clock_t *clock, uint64_t stamp)
{
    double time = xpd_curve_at(&clock->curve, own_time(clock, stamp)) + clock->shift;
    return llround(fmax(0, fmin(time, 0x1p60))); /* A damaged file must not overflow it. */
}
