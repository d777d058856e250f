/* What happens to groups and peers. Each event is logged, and streamed to those who watch. */
#ifndef XPD_SERVER_EVENTS_H
#define XPD_SERVER_EVENTS_H

typedef enum {
    XPD_EVENT_GROUP_STARTED,
    XPD_EVENT_GROUP_ENDED,  /* A rank left of its own accord, or the daemon was stopped. */
    XPD_EVENT_GROUP_FAILED, /* Its records are written out; likewise for the next. */
    XPD_EVENT_STALL,
    XPD_EVENT_STALL_OVER
} xpd_event_kind_t;

/* Any thread may call it, under any lock of the groups'. It never waits for a watcher or a disk. */
void xpd_event(xpd_event_kind_t kind, const char *group, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

#endif
