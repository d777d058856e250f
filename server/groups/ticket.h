/*
 * A ticket: what a daemon's successor needs, beside a rank's request and regions, to take a running
 * group over. Every rank keeps one without reading it.
 */
#ifndef XPD_SERVER_GROUPS_TICKET_H
#define XPD_SERVER_GROUPS_TICKET_H

#include <stdint.h>

typedef struct {
    uint32_t given; /* Never 0. */
    uint32_t executor, host_windows, direct;
    uint64_t share, seating, key;
} xpd_ticket_t;

#endif
