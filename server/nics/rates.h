/* Reads the devices' counters now and then, so that even the first report has their rates. */
#ifndef XPD_SERVER_NICS_RATES_H
#define XPD_SERVER_NICS_RATES_H

#include "server/nics/counters.h"

/* Borrows `nics` until it is stopped. */
xpd_status_t xpd_rates_start(const xpd_nics_t *nics);
/* Also after a start that failed, or none. */
void xpd_rates_stop(void);

/* Reads a port afresh. The index after the last port's is the interface for TCP. */
xpd_reading_t xpd_rates_read(uint32_t index, double per_second[XPD_PORT_COUNTERS]);

#endif
