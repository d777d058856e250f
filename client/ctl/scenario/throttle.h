/* A loopback interface of this process's own, and a limit on its rate. Needs no root and no tc. */
#ifndef XPD_CLIENT_CTL_SCENARIO_THROTTLE_H
#define XPD_CLIENT_CTL_SCENARIO_THROTTLE_H

#include "base/error.h"

#define XPD_THROTTLE_OPEN UINT32_MAX

/* Moves this process, which must have one thread, and its later children to a new network. */
xpd_status_t xpd_throttle_enter(void);

/* Queues packets, and drops none. It can reach no network but that one. */
xpd_status_t xpd_throttle_set(uint32_t bytes_per_second);

#endif
