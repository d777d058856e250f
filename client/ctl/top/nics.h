/* Top's table of NICs. */
#ifndef XPD_CLIENT_CTL_TOP_NICS_H
#define XPD_CLIENT_CTL_TOP_NICS_H

#include "client/ctl/top/frame.h"

/* Lists at most `most`: those with trouble, then the busiest. Returns how many lines that took. */
int xpd_top_write_nics(FILE *to, const xpd_frame_t *frame, int most);

#endif
