/*
 * A GPU cannot wake a thread, so a rank's control page is polled. For the ranks that are idle, one
 * thread does that, and their connections' threads sleep.
 */
#ifndef XPD_SERVER_CONNECTIONS_DOZING_H
#define XPD_SERVER_CONNECTIONS_DOZING_H

#include "proto/control.h"

#include <sys/queue.h>

typedef struct xpd_dozer {
    LIST_ENTRY(xpd_dozer) link;
    const xpd_control_t *control;
    uint64_t signs;
    uint32_t next_mark;
    int look_ms, wake_fd;
} xpd_dozer_t;

/* Changes when the rank does anything but mark. Take it before the look that finds it idle. */
uint64_t xpd_signs_of_life(const xpd_control_t *control);

/* In between, its eventfd is written at the first sign of life, within `look_ms`. */
void xpd_doze_begin(xpd_dozer_t *dozer);
void xpd_doze_end(xpd_dozer_t *dozer);

/* Returns how many milliseconds until the next call. */
int xpd_dozers_look(void);

#endif
