/* --net-devices: RDMA devices, RDMA ports and one TCP interface, split by commas or spaces. */
#ifndef XPD_SERVER_NICS_NAMED_H
#define XPD_SERVER_NICS_NAMED_H

#include "server/nics/interfaces.h"
#include "server/nics/inventory.h"

/* False for NULL and for a list without a name, as a template may leave in a variable. */
bool xpd_named_any(const char *devices);

/* Marks the named ports as used, and fills `interface`, which starts empty, if one is named. */
xpd_status_t xpd_named_choose(const char *devices, const struct ifaddrs *interfaces,
                              xpd_inventory_t *inventory, char interface[XPD_NIC_NAME]);

#endif
