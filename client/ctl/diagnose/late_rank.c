/*
 * late_rank. A wait alone proves nothing: a slow link, or an earlier wait, makes a rank late that
 * is not at fault. So a rank is late in a call only by as much as it was both busier than the
 * others before it, by its own clock, and waited for in it.
 */
#include "client/ctl/diagnose/calls.h"
#include "client/ctl/diagnose/inquiry.h"

#include <math.h>
#include <string.h>

#define CPU_FLOOR_NS 1e6 /* Ranks may share cores. */
#define GPU_FLOOR_NS 50e3
#define CYCLE_SHARE 0.1
#define OVER_NOISE 4

/* The least that makes a rank late. */
typedef struct {
    double floors; /* In one call. */
    size_t calls;
    double part_of_calls, share_of_time;
} rule_t;

/* Steadily; often, by more than a scheduler's time slice; or seldom, by far more. */
static const rule_t rules[] = {{1, 3, 0.75, 0.1}, {5, 10, 0, 0.2}, {25, 5, 0, 0.2}};

/* One rank in one call. */
typedef struct {
    double late_ns, busy_ns, usual_busy_ns, awaited_ns;
    double moving_ns; /* The part of its extra busy time that it spent moving data. */
    double call_ns, others_call_ns;
} sample_t;

typedef struct {
    const xpd_series_t *series; /* NULL if the rank is not late. */
    size_t calls, late_calls;
    double share, lost_ns;
    sample_t typical; /* The medians of the calls in which it was late. */
} verdict_t;

typedef struct {
    xpd_inquiry_t *inquiry;
    uint32_t ranks, nodes;
    uint32_t node_of[XPD_MAX_RANKS];
    double *doubt_ns;    /* [node][node]: how much of a wait for a peer may be the network's. */
    sample_t *samples;   /* [call][rank] of one series. */
    verdict_t *verdicts; /* By rank, over all series. */
} study_t;

static double round_trip_ns(const xpd_node_report_t *node, const char *peer)
{
    for (size_t i = 0; node->network && i < node->network->n_peers; i++)
        if (strcmp(node->network->peers[i]->node, peer) == 0)
            return (double)node->network->peers[i]->round_trip_ns;
    return 0;
}

static void number_nodes(study_t *study)
{
    const xpd_node_report_t *nodes[XPD_MAX_RANKS];
    for (uint32_t rank = 0; rank < study->ranks; rank++) {
        uint32_t node = 0;
        nodes[study->nodes] = study->inquiry->group->nodes[rank];
        while (nodes[node] != nodes[study->nodes])
            node++;
        study->node_of[rank] = node;
        study->nodes += node == study->nodes;
    }
    /* The daemons split a round trip evenly, though all of it may be one way. */
    study->doubt_ns =
        xpd_inquiry_alloc(study->inquiry, study->nodes * study->nodes, sizeof(double));
    for (uint32_t a = 0; study->doubt_ns && a < study->nodes; a++)
        for (uint32_t b = 0; b < study->nodes; b++)
            if (a != b && nodes[a] && nodes[b])
                study->doubt_ns[a * study->nodes + b] = round_trip_ns(nodes[a], nodes[b]->node) / 2;
}

/* 0 if it is not known. */
static double busy_ns(const xpd_part_t *part)
{
    return (double)(part->record ? part->record->busy_ns : part->span ? part->span->busy_ns : 0);
}

/* What of the busy time was spent in expertd: the collect before, and this publish. */
static double moving_ns(const xpd_part_t *part)
{
    if (!part->record)
        return 0;
    return xpd_between(part->record->freed_ns, part->record->published_ns) +
           (part->before ? xpd_between(part->before->resumed_ns, part->before->done_ns) : 0);
}

/* The lower quartile of all but the highest: most may be late, but one idle rank sets no norm. */
static double usual_of(double *values, size_t count)
{
    double lowest = xpd_quantile(values, count, 0); /* It sorts them. */
    return count < 2 ? lowest : values[(count - 2) / 4];
}

/* Of values by rank, where NAN is none. A late node may hold nearly all, so nodes count too. */
static double usual_over_ranks(const study_t *study, const double *values)
{
    double all[XPD_MAX_RANKS], medians[XPD_MAX_RANKS];
    size_t count = 0, nodes = 0;
    for (uint32_t node = 0; node < study->nodes; node++) {
        size_t first = count;
        for (uint32_t rank = 0; rank < study->ranks; rank++)
            if (study->node_of[rank] == node && !isnan(values[rank]))
                all[count++] = values[rank];
        if (count > first)
            medians[nodes++] = xpd_quantile(all + first, count - first, 0.5);
    }
    return fmin(usual_of(all, count), usual_of(medians, nodes));
}

static void note_waits(const study_t *study, const Expertd__V1__Record *record, uint32_t waiter,
                       sample_t *samples)
{
    for (size_t i = 0; i < record->n_waits; i++) {
        uint32_t rank = record->waits[i]->rank;
        if (rank >= study->ranks || rank == waiter)
            continue;
        double doubt =
            study->doubt_ns[study->node_of[waiter] * study->nodes + study->node_of[rank]];
        samples[rank].awaited_ns =
            fmax(samples[rank].awaited_ns, (double)record->waits[i]->peer_ns - doubt);
    }
}

static void sample_call(const study_t *study, const xpd_part_t *call, sample_t *samples)
{
    memset(samples, 0, study->ranks * sizeof *samples);
    double longest = 0, busy[XPD_MAX_RANKS], moving[XPD_MAX_RANKS];
    for (uint32_t rank = 0; rank < study->ranks; rank++) {
        bool known = busy_ns(&call[rank]) > 0;
        busy[rank] = known ? busy_ns(&call[rank]) : NAN;
        moving[rank] = known ? moving_ns(&call[rank]) : NAN;
        if (call[rank].record)
            note_waits(study, call[rank].record, rank, samples);
        if (call[rank].record || call[rank].span)
            longest = fmax(longest, samples[rank].call_ns = xpd_part_ns(&call[rank]));
    }
    double usual_busy = usual_over_ranks(study, busy);
    double usual_moving = usual_over_ranks(study, moving);
    for (uint32_t rank = 0; rank < study->ranks; rank++) {
        sample_t *sample = &samples[rank];
        if (call[rank].span) /* All ranks leave a collective together. */
            sample->awaited_ns = longest - sample->call_ns;
        sample->others_call_ns = longest;
        sample->busy_ns = busy_ns(&call[rank]);
        sample->usual_busy_ns = usual_busy;
        sample->moving_ns = moving_ns(&call[rank]) - usual_moving;
        sample->late_ns = fmax(fmin(sample->busy_ns - usual_busy, sample->awaited_ns), 0);
    }
}

static uint64_t end_ns(const xpd_part_t *part)
{
    return part->record ? part->record->published_ns : part->span ? part->span->began_ns : 0;
}

/* The median time from one call of the series to the next, less the rank's own lateness. */
static double cycle_ns(const study_t *study, const xpd_series_t *series, uint32_t rank)
{
    double cycles[XPD_DIAGNOSE_RECORDS];
    for (size_t i = 1; i < series->count; i++) {
        const xpd_part_t *part = &series->parts[i * study->ranks + rank];
        cycles[i - 1] = xpd_between(end_ns(part - study->ranks), end_ns(part)) -
                        study->samples[i * study->ranks + rank].late_ns;
    }
    return fmax(xpd_quantile(cycles, series->count - 1, 0.5), 0);
}

static double median_at(const sample_t *const *samples, size_t count, size_t offset)
{
    double values[XPD_DIAGNOSE_RECORDS];
    for (size_t i = 0; i < count; i++)
        memcpy(&values[i], (const char *)samples[i] + offset, sizeof *values);
    return xpd_quantile(values, count, 0.5);
}

static verdict_t weigh(const study_t *study, const xpd_series_t *series, const rule_t *rule,
                       uint32_t rank)
{
    double cycle = cycle_ns(study, series, rank);
    double least = fmax(
        xpd_inquiry_floor(study->inquiry, rule->floors * CPU_FLOOR_NS, rule->floors * GPU_FLOOR_NS),
        CYCLE_SHARE * cycle);
    const sample_t *late[XPD_DIAGNOSE_RECORDS];
    verdict_t verdict = {.series = series};
    for (size_t i = 0; i < series->count; i++) {
        const sample_t *sample = &study->samples[i * study->ranks + rank];
        verdict.calls += sample->busy_ns > 0;
        if (sample->late_ns >= least)
            late[verdict.late_calls++] = sample;
    }
    if (!verdict.late_calls)
        return verdict;
#define MEDIAN(field) .field = median_at(late, verdict.late_calls, offsetof(sample_t, field))
    verdict.typical =
        (sample_t){MEDIAN(late_ns),   MEDIAN(busy_ns), MEDIAN(usual_busy_ns), MEDIAN(awaited_ns),
                   MEDIAN(moving_ns), MEDIAN(call_ns), MEDIAN(others_call_ns)};
    /* By the median, so that one long pause weighs no more than the others. */
    verdict.lost_ns = verdict.typical.late_ns * (double)verdict.late_calls;
    verdict.share = verdict.lost_ns / (verdict.lost_ns + cycle * (double)verdict.calls);
    return verdict;
}

/* By how much the rank was busier than usual in all its calls but the worst few, or NAN. */
static double jitter_ns(const study_t *study, const xpd_series_t *series, uint32_t rank)
{
    double extras[XPD_DIAGNOSE_RECORDS], sum = 0;
    size_t count = 0;
    for (size_t i = 0; i < series->count; i++) {
        const sample_t *sample = &study->samples[i * study->ranks + rank];
        if (sample->busy_ns > 0)
            extras[count++] = fmax(sample->busy_ns - sample->usual_busy_ns, 0);
    }
    double most = xpd_quantile(extras, count, 0.95);
    for (size_t i = 0; i < count; i++)
        sum += fmin(extras[i], most);
    return count ? sum : NAN;
}

static bool is_late(const verdict_t *verdict, const rule_t *rule)
{
    return verdict->late_calls >= rule->calls &&
           (double)verdict->late_calls >= rule->part_of_calls * (double)verdict->calls &&
           verdict->share >= rule->share_of_time;
}

static void study_series(study_t *study, const xpd_series_t *series)
{
    for (size_t i = 0; i < series->count; i++)
        sample_call(study, series->parts + i * study->ranks, study->samples + i * study->ranks);
    /* Noise makes every rank late now and then, so a rank must stand out from the usual one. */
    double jitters[XPD_MAX_RANKS];
    for (uint32_t rank = 0; rank < study->ranks; rank++)
        jitters[rank] = jitter_ns(study, series, rank);
    double noise = OVER_NOISE * usual_over_ranks(study, jitters);
    for (uint32_t rank = 0; rank < study->ranks; rank++) {
        verdict_t *verdict = &study->verdicts[rank];
        for (const rule_t *rule = rules; rule < rules + sizeof rules / sizeof *rules; rule++) {
            verdict_t candidate = weigh(study, series, rule, rank);
            /* A mark around one of our own operations shows the same, with less detail. */
            double needed = verdict->series && series->marked && !verdict->series->marked ? 1.5 : 1;
            if (is_late(&candidate, rule) &&
                candidate.lost_ns > fmax(noise, needed * verdict->lost_ns))
                *verdict = candidate;
        }
    }
}

static void explain(xpd_inquiry_t *inquiry, const verdict_t *verdict)
{
    const sample_t *typical = &verdict->typical;
    xpd_evidence(inquiry, "It was late in %zu of the last %zu, which cost %.0f%% of the time.",
                 verdict->late_calls, verdict->calls, 100 * verdict->share);
    xpd_evidence(inquiry,
                 "Before those it was busy for %s by its own clock, and the others for %s.",
                 XPD_TIME(typical->busy_ns), XPD_TIME(typical->usual_busy_ns));
    xpd_evidence(inquiry,
                 "The call takes %s on it and up to %s on the others, which wait %s for it: the "
                 "late rank has the shortest time.",
                 XPD_TIME(typical->call_ns), XPD_TIME(typical->others_call_ns),
                 XPD_TIME(typical->awaited_ns));
    bool moving = typical->moving_ns > typical->late_ns / 2;
    xpd_field_text(inquiry, "where", moving ? "moving" : "outside");
    if (moving) {
        xpd_evidence(inquiry, "It spends %s more than the others moving data in expertd.",
                     XPD_TIME(typical->moving_ns));
        xpd_next_step(inquiry,
                      "Compare its rows with the others' in expertctl stats. If they are "
                      "alike, see what else uses its %s.",
                      inquiry->on_gpu ? "GPU" : "cores and memory");
    } else {
        xpd_evidence(inquiry, "The extra time is spent outside expertd.");
        xpd_next_step(inquiry,
                      "Profile what that process does before the call. Look for a larger "
                      "batch, garbage collection, logging, or a %s.",
                      inquiry->on_gpu ? "throttled or shared GPU" : "CPU limit or a shared core");
    }
}

/* Chooses the rank, or its whole node if that has several ranks and all are late. */
static size_t choose(const study_t *study, uint32_t rank, bool *chosen)
{
    size_t count = 0;
    bool all_late = study->nodes > 1;
    for (uint32_t other = 0; other < study->ranks; other++) {
        chosen[other] = study->node_of[other] == study->node_of[rank];
        count += chosen[other];
        all_late &= !chosen[other] || study->verdicts[other].series;
    }
    for (uint32_t other = 0; !all_late && other < study->ranks; other++)
        chosen[other] = other == rank;
    return all_late ? count : 1;
}

/* Also strikes out the ranks that it names. */
static void report(study_t *study, uint32_t rank)
{
    xpd_inquiry_t *inquiry = study->inquiry;
    const verdict_t verdict = study->verdicts[rank];
    bool chosen[XPD_MAX_RANKS], hidden[XPD_MAX_RANKS], any_hidden = false;
    xpd_words_t who = xpd_say_rank(inquiry, rank);
    if (choose(study, rank, chosen) > 1)
        who = xpd_say("All of node %s (%s) is late, and most of all %s, which",
                      inquiry->group->node_names[rank], xpd_say_ranks(inquiry, chosen).text,
                      who.text);
    xpd_find(inquiry, "late_rank", "%s arrives %s late at %s %s.", who.text,
             XPD_TIME(verdict.typical.late_ns),
             verdict.late_calls == verdict.calls ? "every" : "the",
             xpd_say_call(verdict.series).text);
    xpd_field_culprit(inquiry, rank);
    xpd_field_ranks(inquiry, "ranks", chosen);
    xpd_field_text(inquiry, verdict.series->marked ? "mark" : "operation", verdict.series->name);
    xpd_field_number(inquiry, "late_ns", verdict.typical.late_ns);
    explain(inquiry, &verdict);

    /* Nothing would be gained by hurrying a rank that is far less late in the same calls. */
    for (uint32_t other = 0; other < study->ranks; other++) {
        verdict_t *lesser = &study->verdicts[other];
        hidden[other] = !chosen[other] && lesser->series == verdict.series &&
                        lesser->lost_ns < verdict.lost_ns / 2;
        any_hidden |= hidden[other];
        if (chosen[other] || hidden[other])
            *lesser = (verdict_t){.series = NULL};
    }
    if (any_hidden)
        xpd_evidence(inquiry, "Late too, by less than half as much: %s.",
                     xpd_say_ranks(inquiry, hidden).text);
}

void xpd_find_late_ranks(xpd_inquiry_t *inquiry, const xpd_calls_t *calls)
{
    study_t study = {.inquiry = inquiry, .ranks = inquiry->ranks};
    number_nodes(&study);
    study.samples =
        xpd_inquiry_alloc(inquiry, XPD_DIAGNOSE_RECORDS * study.ranks, sizeof(sample_t));
    study.verdicts = xpd_inquiry_alloc(inquiry, study.ranks, sizeof(verdict_t));
    if (inquiry->out_of_memory || study.ranks < 2)
        return;
    for (const xpd_series_t *series = calls->series; series; series = series->next)
        if (series->count > 1)
            study_series(&study, series);
    for (;;) {
        uint32_t latest = 0;
        for (uint32_t rank = 1; rank < study.ranks; rank++)
            if (study.verdicts[rank].lost_ns > study.verdicts[latest].lost_ns)
                latest = rank;
        if (!study.verdicts[latest].series)
            return;
        report(&study, latest);
    }
}
