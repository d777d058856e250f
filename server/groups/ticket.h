/*
 * A ticket: what a daemon's successor needs, beside a rank's request and regions, to take a running
 * group over. Every rank keeps one without reading it. Fields are only appended.
 */
#ifndef XPD_SERVER_GROUPS_TICKET_H
#define XPD_SERVER_GROUPS_TICKET_H

#include <stdint.h>

/*
 * Ranks keep their memory and their kernels through an upgrade. So raise this with any change to
 * what the regions hold: proto/layout.h, record.h, collective.h, or the control page.
 */
#define XPD_LAYOUT_VERSION 6

typedef struct {
    uint32_t layout; /* Never 0. */
    uint32_t executor, host_windows, direct;
    uint64_t share, seating, key;
} xpd_ticket_t;

#endif
