/* The signals that stop the daemon. */
#ifndef XPD_SERVER_SIGNALS_H
#define XPD_SERVER_SIGNALS_H

#include "base/error.h"

/* Gives a descriptor that the main thread can poll. Call it before the daemon starts a thread. */
xpd_status_t xpd_signals_take(int *fd);

#endif
