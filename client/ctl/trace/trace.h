/* The parts of `expertctl trace`. */
#ifndef XPD_CLIENT_CTL_TRACE_TRACE_H
#define XPD_CLIENT_CTL_TRACE_TRACE_H

#include "base/error.h"
#include "client/ctl/report_source.h"

#include <stdbool.h>
#include <stdio.h>

/*
 * clocks.c
 * Puts the ranks' clocks on one timeline, from their records alone. A node's CPU ranks share a
 * clock, and each GPU has its own.
 */
typedef struct xpd_timeline xpd_timeline_t;
typedef struct xpd_clock xpd_clock_t;

/* Free it even if this fails. It points into the report. */
xpd_status_t xpd_timeline_make(const Expertd__V1__Report *report, xpd_timeline_t **made);
void xpd_timeline_free(xpd_timeline_t *timeline);

/* How many sets of clocks share no operation or span. The sets are made to end together. */
int xpd_timeline_islands(const xpd_timeline_t *timeline);

/* NULL if no rank on that clock has a sound record or span. */
const xpd_clock_t *xpd_timeline_clock(const xpd_timeline_t *timeline,
                                      const xpd_whole_group_t *group, uint32_t rank);

/* Nanoseconds since the timeline's first stamp. A later stamp never gets an earlier time. */
int64_t xpd_clock_time(const xpd_clock_t *clock, uint64_t stamp);

/* Whether its stamps are in order. The others are left out. */
bool xpd_record_is_sound(const Expertd__V1__Record *record);
bool xpd_shipping_is_sound(const Expertd__V1__Span *span);

/* When it stopped waiting for ranks, and began to wait only for the network. */
uint64_t xpd_record_peers_came(const Expertd__V1__Record *record);
/* The rank whose publish it awaited longest, or -1. */
int64_t xpd_record_last_rank(const Expertd__V1__Record *record);

/* events.c: events in the Chrome trace format, written as they come: a large trace fits in no tree.
 */
#define XPD_MOST_LANES 256

typedef struct {
    FILE *to;
    const char *separator;
    int threads;
} xpd_trace_t;

/* Slices on a thread must nest, so those that overlap go to further threads: the track's lanes. */
typedef struct {
    xpd_trace_t *trace;
    int process;
    char name[XPD_MESSAGE_BYTES];
    int lanes, threads, thread; /* `thread` has the last outer slice. */
    struct {
        int thread;
        int64_t end;
    } lane[XPD_MOST_LANES];
} xpd_track_t;

/* Processes count from 1. */
void xpd_trace_begin(xpd_trace_t *trace, FILE *to, int processes);
void xpd_trace_end(xpd_trace_t *trace);

/* Text must be printable, here and below. */
void xpd_trace_process(xpd_trace_t *trace, int process, const char *name);

/* Times are nanoseconds. `arguments` is the inside of a JSON object. */
void xpd_track_slice(xpd_track_t *track, const char *name, int64_t begin, int64_t end,
                     const char *arguments);
/* Within the last slice. An empty one is left out. */
void xpd_track_part(xpd_track_t *track, const char *name, int64_t begin, int64_t end);

/* fit.c: finds the curve from one clock's time to the timeline's. Times are nanoseconds. */
/* What some ranks saw of one operation or span. */
typedef struct {
    double published; /* The last of their publishes. */
    double arrived;   /* The first time that one of them had every parcel. */
    double met;       /* When the last rank of all published, give or take `doubt`. */
    double doubt;
} xpd_view_t;

/* One operation or span, by the clock and by the clocks that are on the timeline already. */
typedef struct {
    xpd_view_t own, placed;
    bool span; /* It may not be a collective at all, so it counts for less. */
} xpd_sample_t;

/* Straight between its knots. Beyond them, the offset changes by `drift`. */
typedef struct {
    struct xpd_knot {
        double own, placed, lowest, highest;
    } * knots;
    size_t count;
    double drift;
} xpd_curve_t;

/* Needs at least one sample, and reorders them. Free the knots with free(). */
xpd_status_t xpd_curve_fit(xpd_sample_t *samples, size_t count, xpd_curve_t *curve);

/* A curve with no knots changes nothing. */
double xpd_curve_at(const xpd_curve_t *curve, double own);

/* batches.c: returns whether the report has any. With no `trace`, it only tells that. */
bool xpd_trace_batches(xpd_trace_t *trace, const Expertd__V1__Report *report);

/* slices.c: a report's records, spans and shipments as a trace's slices. */
xpd_status_t xpd_trace_write(FILE *to, const Expertd__V1__Report *report,
                             const xpd_timeline_t *timeline);

#endif
