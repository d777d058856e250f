/* What happens to groups, pools and peers. Each event is logged, and streamed to those who watch.
 */
#ifndef XPD_SERVER_EVENTS_H
#define XPD_SERVER_EVENTS_H

#include "base/error.h"

#include <stdbool.h>

#define XPD_KEPT_EVENTS 1024

typedef enum {
    XPD_EVENT_GROUP_STARTED,
    XPD_EVENT_GROUP_ENDED,  /* A rank left of its own accord, or the daemon was stopped. */
    XPD_EVENT_GROUP_FAILED, /* Its records are written out; likewise for the next. */
    XPD_EVENT_STALL,
    XPD_EVENT_STALL_OVER,
    XPD_EVENT_RECORDS_WRITTEN,
    XPD_EVENT_PEER_FOUND,
    XPD_EVENT_PEER_LOST,
    XPD_EVENT_RANK_MASKED,
    XPD_EVENT_SERVER_JOINED,
    XPD_EVENT_SERVER_LEFT,
    XPD_EVENT_SERVER_STUCK,
    XPD_EVENT_SHARD_UNSERVED,
    XPD_EVENT_KINDS
} xpd_event_kind_t;

extern const char *const xpd_event_names[XPD_EVENT_KINDS];

typedef struct {
    uint64_t sequence; /* From 1. */
    int64_t unix_ns;
    xpd_event_kind_t kind;
    char group[XPD_MAX_NAME + 1], job[XPD_MAX_NAME + 1]; /* Empty for a peer's. */
    char text[XPD_MESSAGE_BYTES];
} xpd_event_t;

/* Any thread may call it, under any lock of the groups'. It never waits for a watcher or a disk. */
void xpd_event(xpd_event_kind_t kind, const char *group, const char *job, const char *format, ...)
    __attribute__((format(printf, 4, 5)));

/* Call it before any event. `listener` runs inside xpd_event(), so the same goes for it. */
void xpd_events_listen(void (*listener)(const xpd_event_t *));

/* The newest event's sequence number, or 0. */
uint64_t xpd_events_newest(void);
/* Copies the oldest event that is kept and came after number `sequence`, if there is one. */
bool xpd_events_next(uint64_t sequence, xpd_event_t *event);
/* Since the start. */
uint64_t xpd_events_count(xpd_event_kind_t kind);

#endif
