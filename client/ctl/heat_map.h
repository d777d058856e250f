/* The wait matrix as a heat map. A cell that holds several ranks shows their longest wait. */
#ifndef XPD_CLIENT_CTL_HEAT_MAP_H
#define XPD_CLIENT_CTL_HEAT_MAP_H

#include "client/ctl/report_source.h"

#define XPD_HEAT_MAP_FRAME 3 /* Lines besides the rows. */

typedef struct {
    const xpd_whole_group_t *now;
    const xpd_whole_group_t *before; /* Its waits are subtracted. May be NULL. */
    double full_ns;                  /* A wait of 100%. If 0, the longest one. */
    int width, most_rows;
    bool colour;
} xpd_heat_map_t;

void xpd_heat_map_write(FILE *to, const xpd_heat_map_t *map);

/* Whether standard output is a terminal that can be drawn on, and whether in colour. */
bool xpd_output_is_terminal(void);
bool xpd_output_takes_colour(void);

#endif
