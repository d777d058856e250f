#include "client/ctl/trace/trace.h"

#include <inttypes.h>

void xpd_trace_begin(xpd_trace_t *trace, FILE *to, int processes)
{
    /* Perfetto takes a thread that has its process's number for the main one. */
    *trace = (xpd_trace_t){.to = to, .separator = "", .threads = processes};
    fputs("{\"displayTimeUnit\":\"ns\",\"traceEvents\":[\n", to);
}

void xpd_trace_end(xpd_trace_t *trace)
{
    fputs("\n]}\n", trace->to);
}

static void write_name(FILE *to, const char *text)
{
    fputs("\"name\":\"", to);
    for (; *text; text++) {
        if (*text == '"' || *text == '\\')
            putc_unlocked('\\', to);
        putc_unlocked(*text, to);
    }
    putc_unlocked('"', to);
}

static void begin_event(xpd_trace_t *trace, char phase, int process, int thread, const char *name)
{
    fprintf(trace->to, "%s{\"ph\":\"%c\",\"pid\":%d,\"tid\":%d,", trace->separator, phase, process,
            thread);
    write_name(trace->to, name);
    trace->separator = ",\n";
}

static void name_track(xpd_trace_t *trace, int process, int thread, const char *name)
{
    begin_event(trace, 'M', process, thread, thread == process ? "process_name" : "thread_name");
    fputs(",\"args\":{", trace->to);
    write_name(trace->to, name);
    fputs("}}", trace->to);
}

void xpd_trace_process(xpd_trace_t *trace, int process, const char *name)
{
    name_track(trace, process, process, name);
}

static void write_slice(const xpd_track_t *track, const char *name, int64_t begin, int64_t end,
                        const char *arguments)
{
    int64_t length = end > begin ? end - begin : 0;
    begin_event(track->trace, 'X', track->process, track->thread, name);
    fprintf(track->trace->to, ",\"ts\":%" PRId64 ".%03d,\"dur\":%" PRId64 ".%03d%s%s%s}",
            begin / 1000, (int)(begin % 1000), length / 1000, (int)(length % 1000),
            *arguments ? ",\"args\":{" : "", arguments, *arguments ? "}" : "");
}

void xpd_track_slice(xpd_track_t *track, const char *name, int64_t begin, int64_t end,
                     const char *arguments)
{
    int lane = 0;
    while (lane < track->lanes && track->lane[lane].end > begin)
        lane++;
    if (lane == track->lanes) {
        char title[XPD_MESSAGE_BYTES + 16];
        snprintf(title, sizeof title, "%s (%d)", track->name, ++track->threads);
        if (lane == XPD_MOST_LANES)
            lane--; /* Its thread is retired. */
        else
            track->lanes++;
        track->lane[lane].thread = ++track->trace->threads;
        name_track(track->trace, track->process, track->trace->threads, lane ? title : track->name);
    }
    track->thread = track->lane[lane].thread;
    track->lane[lane].end = end;
    write_slice(track, name, begin, end, arguments);
}

void xpd_track_part(xpd_track_t *track, const char *name, int64_t begin, int64_t end)
{
    if (end > begin)
        write_slice(track, name, begin, end, "");
}
