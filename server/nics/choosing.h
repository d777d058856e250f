/* What the files of this folder share. */
#ifndef XPD_SERVER_NICS_CHOOSING_H
#define XPD_SERVER_NICS_CHOOSING_H

#include "server/nics/nics.h"

#include <infiniband/verbs.h>
#include <stdint.h>

/* gid.c: which entry of a port's GID table is its source address. */
typedef struct {
    struct ibv_context *context;
    uint8_t port;
    int length;
} xpd_gid_table_t;

/* Sets the port's GID to the best RoCE v2 entry, if there is one. */
void xpd_gid_choose(const xpd_gid_table_t *table, const struct in6_addr *listen, xpd_port_t *port);

/* Sets the port's GID to that entry, or else sets its gid_fault. */
void xpd_gid_take(const xpd_gid_table_t *table, int32_t index, xpd_port_t *port);

/* named.c: --net-devices has RDMA devices, ports and one TCP interface, by commas or spaces. */
/* False for NULL and for a list without a name, as a template may leave in a variable. */
bool xpd_named_any(const char *devices);

/* Marks the named ports as used, and fills `interface`, which starts empty, if one is named. */
xpd_status_t xpd_named_choose(const char *devices, const struct ifaddrs *interfaces,
                              xpd_inventory_t *inventory, char interface[XPD_NIC_NAME]);

/* pause.c: pause frames, which only an Ethernet driver's ethtool statistics count. */
/* Those received, for the whole link or for a priority. Returns whether the driver counts them. */
bool xpd_pause_frames(const char *interface, uint64_t *frames);

#endif
