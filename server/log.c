#include "server/process.h"

#include "base/quote.h"
#include "base/text.h"
#include "base/wait.h"

#include <limits.h>
#include <poll.h>
#include <stdarg.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

/* How long a reader that has kept up so far gets to make room. */
#define PATIENCE_MS 20

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static unsigned long dropped;
static bool as_json;

void xpd_log_as_json(void)
{
    as_json = true;
}

static int add_field(char *line, int length, const char *name, const char *value)
{
    char quoted[XPD_QUOTED_BYTES(XPD_LOG_BYTES)];
    if (!*value)
        return length;
    return length +
           sprintf(line + length, ",\"%s\":%s", name, xpd_quote(value, quoted, sizeof quoted));
}

/* A line always fits in PIPE_BUF, which a pipe that has any room takes whole and at once. */
static int format_line(char line[PIPE_BUF], const char *kind, const char *group, const char *job,
                       const char *text)
{
    struct timespec now;
    struct tm utc;
    char stamp[32];
    clock_gettime(CLOCK_REALTIME, &now);
    strftime(stamp, sizeof stamp, "%FT%T", gmtime_r(&now.tv_sec, &utc));
    long ms = now.tv_nsec / 1000000;
    if (!as_json) {
        int length = sprintf(line, "%s.%03ldZ %.*s", stamp, ms, XPD_LOG_BYTES, text);
        if (*job)
            length += sprintf(line + length, " (job %s)", job);
        xpd_make_printable(line);
        return length + sprintf(line + length, "\n");
    }
    int length = sprintf(line, "{\"time\":\"%s.%03ldZ\"", stamp, ms);
    length = add_field(line, length, "event", kind);
    length = add_field(line, length, "group", group);
    length = add_field(line, length, "job", job);
    length = add_field(line, length, "message", text);
    return length + sprintf(line + length, "}\n");
}

static bool write_line(const char *kind, const char *group, const char *job, const char *text)
{
    char line[PIPE_BUF];
    int length = format_line(line, kind, group, job, text);
    struct pollfd log = {.fd = STDERR_FILENO, .events = POLLOUT};
    return poll(&log, 1, dropped ? 0 : PATIENCE_MS) != 0 &&
           write(STDERR_FILENO, line, (size_t)length) == length;
}

void xpd_log_event(const char *kind, const char *group, const char *job, const char *text)
{
    XPD_HOLD(&lock);
    if (dropped) {
        char note[96];
        snprintf(note, sizeof note, "the log could not be written, and has lost %lu lines",
                 dropped);
        if (write_line("", "", "", note))
            dropped = 0;
    }
    if (dropped || !write_line(kind, group, job, text))
        dropped++;
}

void xpd_log(const char *format, ...)
{
    char text[XPD_LOG_BYTES];
    va_list values;
    va_start(values, format);
    vsnprintf(text, sizeof text, format, values);
    va_end(values);
    xpd_log_event("", "", "", text);
}
