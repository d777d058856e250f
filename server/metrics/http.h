/* Serves /metrics, on a thread of its own that waits for no one scraper. */
#ifndef XPD_SERVER_METRICS_HTTP_H
#define XPD_SERVER_METRICS_HTTP_H

#include "base/options.h"

/* Logs where it serves. */
xpd_status_t xpd_metrics_start(xpd_address_t address);
/* Call it after a failed start too. Does nothing without any. */
void xpd_metrics_stop(void);

#endif
