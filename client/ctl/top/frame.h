/* One frame of top: what happened between two reports. */
#ifndef XPD_CLIENT_CTL_TOP_FRAME_H
#define XPD_CLIENT_CTL_TOP_FRAME_H

#include "client/ctl/report_source.h"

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

#endif
