/* The terminal's other screen. However the process ends, short of SIGKILL, it is given back. */
#ifndef XPD_CLIENT_CTL_TOP_TERMINAL_H
#define XPD_CLIENT_CTL_TOP_TERMINAL_H

#include "base/error.h"

typedef enum {
    XPD_TERMINAL_WOKEN, /* The time is up, or it was woken, resized or continued. */
    XPD_TERMINAL_NEXT,  /* Tab. */
    XPD_TERMINAL_QUIT
} xpd_terminal_event_t;

xpd_status_t xpd_terminal_open(void);
void xpd_terminal_close(void);

void xpd_terminal_size(int *width, int *height);

/* Replaces the screen with as much of the lines as fits. Their only escapes may be colours. */
void xpd_terminal_show(const char *lines);

/* Waits for at most `ns`, or without limit if that is negative. */
xpd_terminal_event_t xpd_terminal_await(int64_t ns);
/* Any thread may call it. */
void xpd_terminal_wake(void);

#endif
