/* The peers and the devices, as statistics. */
#ifndef XPD_SERVER_SHIPPERS_NETWORK_REPORT_H
#define XPD_SERVER_SHIPPERS_NETWORK_REPORT_H

#include "server/arena.h"

#include <network.pb-c.h>

/* Takes the groups' lock, and reads sysfs. */
Expertd__V1__NetworkReport *xpd_network_report(xpd_arena_t *arena);

#endif
