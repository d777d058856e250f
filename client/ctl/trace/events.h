/* Events in the Chrome trace format, written as they come: a large trace fits in no tree. */
#ifndef XPD_CLIENT_CTL_TRACE_EVENTS_H
#define XPD_CLIENT_CTL_TRACE_EVENTS_H

#include "base/error.h"

#include <stdio.h>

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

#endif
