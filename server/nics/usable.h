/* Whether the devices that were chosen at start-up still work. */
#ifndef XPD_SERVER_NICS_USABLE_H
#define XPD_SERVER_NICS_USABLE_H

#include "server/nics/nics.h"

/* Fails with the first used port or interface that is down or gone. */
xpd_status_t xpd_nics_check(const xpd_nics_t *nics);

#endif
