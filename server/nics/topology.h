/* Where devices sit in the PCIe tree. `root` goes before /sys, and is "" outside tests. */
#ifndef XPD_SERVER_NICS_TOPOLOGY_H
#define XPD_SERVER_NICS_TOPOLOGY_H

#include "server/nics/nics.h"

/* Sets pci_path from the device's folder under /sys/class/infiniband. */
void xpd_topology_locate(const char *class_folder, xpd_nic_t *port);

int xpd_topology_nearest(const char *root, const xpd_nics_t *nics, const char *gpu_bus_id,
                         uint32_t turn);

#endif
