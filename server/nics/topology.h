/* Where devices sit in the PCIe tree. `root` goes before /sys, and is "" outside tests. */
#ifndef XPD_SERVER_NICS_TOPOLOGY_H
#define XPD_SERVER_NICS_TOPOLOGY_H

#include "server/nics/nics.h"

#include <sched.h>

/* Sets pci_path from the device's folder under /sys/class/infiniband. */
void xpd_topology_locate(const char *class_folder, xpd_nic_t *port);

/* The cores beside a device, given its folder under /sys/class. Empty if that is unknown. */
cpu_set_t xpd_topology_cores(const char *class_folder);

int xpd_topology_nearest(const char *root, const xpd_nics_t *nics, const char *gpu_bus_id,
                         uint32_t turn);

#endif
