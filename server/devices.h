/* Whether the GPUs and NICs that the daemon depends on can be used. */
#ifndef XPD_SERVER_DEVICES_H
#define XPD_SERVER_DEVICES_H

#include "base/error.h"

/* For --require-gpu. It makes no context, which would take memory from the GPUs' workloads. */
xpd_status_t xpd_devices_require_gpu(void);

/* Looks every second, on a thread that calls `changed` when a fault comes or goes. */
xpd_status_t xpd_devices_watch(void (*changed)(void));
/* Also after a start that failed, or none. */
void xpd_devices_stop(void);

/* Fails with the first fault that was found at the last look. */
xpd_status_t xpd_devices_status(void);

#endif
