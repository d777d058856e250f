/* The parts of `expertctl top`. */
#ifndef XPD_CLIENT_CTL_TOP_TOP_H
#define XPD_CLIENT_CTL_TOP_TOP_H

#include "base/error.h"
#include "client/ctl/report_source.h"

/* frame.c: one frame of top: what happened between two reports. */
typedef struct {
    const xpd_report_flags_t *flags;
    Expertd__V1__Report *now;    /* If NULL, `error` says why. */
    Expertd__V1__Report *before; /* If NULL, figures are since each group's start. */
    char error[XPD_MESSAGE_BYTES];
    int width, height; /* A height of 0 has no limit. */
    unsigned page;     /* Of the groups, if they do not all fit. It wraps around. */
    bool colour;
} xpd_frame_t;

void xpd_frame_write(FILE *to, const xpd_frame_t *frame);

/* nics.c: top's table of NICs. */
/* Lists at most `most`: those with trouble, then the busiest. Returns how many lines that took. */
int xpd_top_write_nics(FILE *to, const xpd_frame_t *frame, int most);

/* terminal.c: the terminal's other screen. However the process ends, short of SIGKILL, it is given
 * back. */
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
