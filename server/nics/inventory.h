/* Every port of every verbs device. */
#ifndef XPD_SERVER_NICS_INVENTORY_H
#define XPD_SERVER_NICS_INVENTORY_H

#include "server/nics/nics.h"

#include <netinet/in.h>

typedef struct {
    xpd_nic_t nic;       /* It has an unused_reason if it cannot be used. */
    char gid_fault[128]; /* What is wrong with the index that was asked for, if anything. */
} xpd_port_t;

/* Virtual functions can outnumber XPD_MAX_NICS, and any of them may be named. */
typedef struct {
    xpd_port_t *ports; /* The caller frees it, also after a failure. */
    uint32_t count;
    char empty_reason[128];
} xpd_inventory_t;

/* Fails only for want of memory. Devices are in order of their names. */
xpd_status_t xpd_inventory_take(int32_t gid_index, const struct in6_addr *listen,
                                xpd_inventory_t *inventory);

#endif
