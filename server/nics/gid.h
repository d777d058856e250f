/* Which entry of a port's GID table is its source address. */
#ifndef XPD_SERVER_NICS_GID_H
#define XPD_SERVER_NICS_GID_H

#include "server/nics/inventory.h"

#include <infiniband/verbs.h>

typedef struct {
    struct ibv_context *context;
    uint8_t port;
    int length;
} xpd_gid_table_t;

/* Sets the port's GID to the best RoCE v2 entry, if there is one. */
void xpd_gid_choose(const xpd_gid_table_t *table, const struct in6_addr *listen, xpd_port_t *port);

/* Sets the port's GID to that entry, or else sets its gid_fault. */
void xpd_gid_take(const xpd_gid_table_t *table, int32_t index, xpd_port_t *port);

#endif
