#include "server/events.h"

#include "base/text.h"
#include "base/wait.h"
#include "server/process.h"

#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>

const char *const xpd_event_names[XPD_EVENT_KINDS] = {
    [XPD_EVENT_GROUP_STARTED] = "group_started",   [XPD_EVENT_GROUP_ENDED] = "group_ended",
    [XPD_EVENT_GROUP_FAILED] = "group_failed",     [XPD_EVENT_STALL] = "stall",
    [XPD_EVENT_STALL_OVER] = "stall_over",         [XPD_EVENT_RECORDS_WRITTEN] = "records_written",
    [XPD_EVENT_PEER_FOUND] = "peer_found",         [XPD_EVENT_PEER_LOST] = "peer_lost",
    [XPD_EVENT_RANK_MASKED] = "rank_masked",       [XPD_EVENT_SERVER_JOINED] = "server_joined",
    [XPD_EVENT_SERVER_LEFT] = "server_left",       [XPD_EVENT_SERVER_STUCK] = "server_stuck",
    [XPD_EVENT_SHARD_UNSERVED] = "shard_unserved",
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* Held only to copy one event. */
static xpd_event_t ring[XPD_KEPT_EVENTS];
static _Atomic uint64_t newest, counts[XPD_EVENT_KINDS];
static void (*tell)(const xpd_event_t *);

void xpd_event(xpd_event_kind_t kind, const char *group, const char *job, const char *format, ...)
{
    xpd_event_t event = {.kind = kind};
    va_list values;
    va_start(values, format);
    vsnprintf(event.text, sizeof event.text, format, values);
    va_end(values);
    xpd_make_printable(event.text);
    snprintf(event.group, sizeof event.group, "%s", group);
    snprintf(event.job, sizeof event.job, "%s", job);
    event.unix_ns = xpd_unix_ns();

    pthread_mutex_lock(&lock);
    counts[kind]++;
    event.sequence = ++newest;
    ring[event.sequence % XPD_KEPT_EVENTS] = event;
    pthread_mutex_unlock(&lock);
    xpd_log_event(xpd_event_names[kind], event.group, event.job, event.text);
    if (tell)
        tell(&event);
}

void xpd_events_listen(void (*listener)(const xpd_event_t *))
{
    tell = listener;
}

uint64_t xpd_events_newest(void)
{
    return newest;
}

bool xpd_events_next(uint64_t sequence, xpd_event_t *event)
{
    if (sequence >= newest)
        return false;
    XPD_HOLD(&lock);
    if (newest - sequence > XPD_KEPT_EVENTS)
        sequence = newest - XPD_KEPT_EVENTS;
    *event = ring[(sequence + 1) % XPD_KEPT_EVENTS];
    return true;
}

uint64_t xpd_events_count(xpd_event_kind_t kind)
{
    return counts[kind];
}
