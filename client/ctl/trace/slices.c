#include "client/ctl/trace/trace.h"

#include "client/ctl/report_text.h"

#include <inttypes.h>
#include <stdlib.h>

#define LONGEST_STAGE_NS (1ULL << 50) /* So that a damaged file cannot overflow a sum. */

typedef struct {
    const Expertd__V1__Report *report;
    const xpd_timeline_t *timeline;
    xpd_trace_t trace;
    xpd_status_t status;
} writer_t;

typedef struct {
    const Expertd__V1__Shipment *stamps;
    uint64_t epoch;
    int64_t begin, stages[4];
} shipment_t;

static void write_record(xpd_track_t *track, const xpd_clock_t *clock,
                         const Expertd__V1__Record *record)
{
    int64_t entered = xpd_clock_time(clock, record->entered_ns),
            freed = xpd_clock_time(clock, record->freed_ns),
            collecting = xpd_clock_time(clock, record->collecting_ns),
            came = xpd_clock_time(clock, xpd_record_peers_came(record)),
            arrived = xpd_clock_time(clock, record->arrived_ns),
            done = xpd_clock_time(clock, record->done_ns), last_rank = xpd_record_last_rank(record);
    char text[XPD_MESSAGE_BYTES];
    snprintf(text, sizeof text,
             "\"epoch\":%" PRIu64 ",\"peer_ns\":%" PRIu64 ",\"network_ns\":%" PRIu64
             ",\"moving_ns\":%" PRIu64,
             record->epoch, record->peer_ns, record->network_ns, record->moving_ns);
    xpd_track_slice(track, record->kind, entered, done, text);
    xpd_track_part(track, "wait for slot", entered, freed);
    xpd_track_part(track, "publish", freed, xpd_clock_time(clock, record->published_ns));
    snprintf(text, sizeof text, "wait for rank %" PRId64, last_rank);
    if (last_rank >= 0)
        xpd_track_part(track, text, collecting, came);
    xpd_track_part(track, "wait for network", came, arrived);
    xpd_track_part(track, "collect", xpd_clock_time(clock, record->resumed_ns), done);
}

static void write_rank(writer_t *writer, const xpd_whole_group_t *group, uint32_t rank, int process)
{
    const Expertd__V1__RankReport *member = group->members[rank];
    const xpd_clock_t *clock = xpd_timeline_clock(writer->timeline, group, rank);
    if (!clock)
        return;
    char text[XPD_MESSAGE_BYTES];
    uint64_t last = 0;
    xpd_track_t track = {.trace = &writer->trace, .process = process};
    snprintf(track.name, sizeof track.name, "%s rank %u", XPD_TITLE(group->first), rank);
    for (size_t i = 0; i < member->n_records; i++) {
        if (xpd_record_is_sound(member->records[i])) {
            write_record(&track, clock, member->records[i]);
            last = member->records[i]->done_ns;
        }
    }
    xpd_track_t marks = {.trace = &writer->trace, .process = process};
    snprintf(marks.name, sizeof marks.name, "%s rank %u marks", XPD_TITLE(group->first), rank);
    for (size_t i = 0; i < member->n_spans; i++) {
        const Expertd__V1__Span *span = member->spans[i];
        if (!xpd_shipping_is_sound(span))
            continue;
        snprintf(text, sizeof text, "\"number\":%" PRIu64, span->number);
        xpd_track_slice(&marks, span->label, xpd_clock_time(clock, span->began_ns),
                        xpd_clock_time(clock, span->ended_ns), text);
        last = span->ended_ns > last ? span->ended_ns : last;
    }
    /* What has not ended has no stamps, so it is only noted, after the rest. */
    if (last && xpd_is_stalled(member)) {
        char note[XPD_MESSAGE_BYTES + 16];
        snprintf(note, sizeof note, "stalled: %s", xpd_activity_text(member, text));
        xpd_make_printable(note);
        int64_t time = xpd_clock_time(clock, last);
        xpd_track_slice(track.lanes ? &track : &marks, note, time, time, "");
    }
}

static const Expertd__V1__Record *find_record(const Expertd__V1__RankReport *member, uint64_t epoch)
{
    for (size_t i = 0; member && i < member->n_records; i++)
        if (member->records[i]->epoch == epoch && xpd_record_is_sound(member->records[i]))
            return member->records[i];
    return NULL;
}

/* It begins at its source's publish. If that is not known, it ends at `arrived`. */
static shipment_t place_shipment(const writer_t *writer, const xpd_whole_group_t *group,
                                 const Expertd__V1__Shipment *stamps, uint64_t epoch,
                                 int64_t arrived)
{
    const uint64_t stages[] = {stamps->waking_ns, stamps->queued_ns, stamps->sending_ns,
                               stamps->flight_ns};
    shipment_t shipment = {stamps, epoch, .begin = arrived};
    for (int i = 0; i < 4; i++) {
        shipment.stages[i] = (int64_t)(stages[i] < LONGEST_STAGE_NS ? stages[i] : LONGEST_STAGE_NS);
        shipment.begin -= shipment.stages[i];
    }
    const Expertd__V1__Record *source = stamps->rank < group->first->ranks
                                            ? find_record(group->members[stamps->rank], epoch)
                                            : NULL;
    if (source)
        shipment.begin = xpd_clock_time(xpd_timeline_clock(writer->timeline, group, stamps->rank),
                                        source->published_ns);
    shipment.begin = shipment.begin > 0 ? shipment.begin : 0;
    return shipment;
}

static int by_parcel(const void *left, const void *right)
{
    const shipment_t *a = left, *b = right;
    if (a->epoch != b->epoch)
        return a->epoch > b->epoch ? 1 : -1;
    return (a->stamps->rank > b->stamps->rank) - (a->stamps->rank < b->stamps->rank);
}

static void write_shipment(xpd_track_t *track, const shipment_t *shipment)
{
    static const char *const names[] = {"waking", "queued", "sending", "in flight"};
    const Expertd__V1__Shipment *stamps = shipment->stamps;
    const int64_t *stages = shipment->stages;
    char name[XPD_MESSAGE_BYTES], arguments[XPD_MESSAGE_BYTES];
    snprintf(name, sizeof name, "from rank %u (%s to %s)", stamps->rank, stamps->from_device,
             stamps->to_device);
    xpd_make_printable(name); /* It may have been cut within a character. */
    snprintf(arguments, sizeof arguments, "\"epoch\":%" PRIu64 ",\"bytes\":%" PRIu64,
             shipment->epoch, stamps->bytes);
    int64_t at = shipment->begin;
    xpd_track_slice(track, name, at, at + stages[0] + stages[1] + stages[2] + stages[3], arguments);
    for (int i = 0; i < 4; at += stages[i++])
        xpd_track_part(track, names[i], at, at + stages[i]);
}

/* With no `list`, only counts them. */
static size_t list_shipments(const writer_t *writer, const xpd_whole_group_t *group, uint32_t rank,
                             shipment_t *list)
{
    const Expertd__V1__RankReport *member = group->members[rank];
    const xpd_clock_t *clock = xpd_timeline_clock(writer->timeline, group, rank);
    size_t count = 0;
    for (size_t i = 0; i < member->n_records; i++) {
        const Expertd__V1__Record *record = member->records[i];
        for (size_t s = 0; s < record->n_shipments && xpd_record_is_sound(record); s++, count++)
            if (list)
                list[count] = place_shipment(writer, group, record->shipments[s], record->epoch,
                                             xpd_clock_time(clock, record->arrived_ns));
    }
    return count;
}

/* A parcel lands once on a node, though each of its readers has it in a record. */
static xpd_status_t write_shipments(writer_t *writer, const xpd_whole_group_t *group, int process)
{
    const Expertd__V1__NodeReport *node = writer->report->nodes[process - 1];
    size_t count = 0;
    for (uint32_t rank = 0; rank < group->first->ranks; rank++)
        if (group->nodes[rank] == node)
            count += list_shipments(writer, group, rank, NULL);
    shipment_t *list = calloc(count + 1, sizeof *list), *next = list;
    if (!list)
        return xpd_fail(XPD_ERR_NO_MEMORY, "no memory for %zu shipments", count);
    for (uint32_t rank = 0; rank < group->first->ranks; rank++)
        if (group->nodes[rank] == node)
            next += list_shipments(writer, group, rank, next);
    qsort(list, count, sizeof *list, by_parcel);
    xpd_track_t track = {.trace = &writer->trace, .process = process};
    snprintf(track.name, sizeof track.name, "%s shipments", XPD_TITLE(group->first));
    for (size_t i = 0; i < count; i++)
        if (i == 0 || by_parcel(&list[i - 1], &list[i]) != 0)
            write_shipment(&track, &list[i]);
    free(list);
    return XPD_OK;
}

static void write_group(const xpd_whole_group_t *group, void *context)
{
    writer_t *writer = context;
    for (size_t n = 0; n < writer->report->n_nodes && writer->status == XPD_OK; n++) {
        for (uint32_t rank = 0; rank < group->first->ranks; rank++)
            if (group->nodes[rank] == writer->report->nodes[n])
                write_rank(writer, group, rank, (int)n + 1);
        writer->status = write_shipments(writer, group, (int)n + 1);
    }
}

xpd_status_t xpd_trace_write(FILE *to, const Expertd__V1__Report *report,
                             const xpd_timeline_t *timeline)
{
    writer_t writer = {.report = report, .timeline = timeline};
    xpd_trace_begin(&writer.trace, to, (int)report->n_nodes);
    for (size_t n = 0; n < report->n_nodes; n++)
        xpd_trace_process(&writer.trace, (int)n + 1, report->nodes[n]->node);
    xpd_report_visit(report, write_group, &writer);
    xpd_trace_batches(&writer.trace, report);
    xpd_trace_end(&writer.trace);
    return writer.status;
}
