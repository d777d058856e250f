/* A device's own counters, under names that do not depend on its driver. */
#ifndef XPD_SERVER_NICS_COUNTERS_H
#define XPD_SERVER_NICS_COUNTERS_H

#include "server/nics/nics.h"

typedef enum {
    XPD_PORT_BYTES_SENT,
    XPD_PORT_BYTES_RECEIVED,
    XPD_PORT_ECN_MARKS,
    XPD_PORT_CONGESTION_NOTICES,
    XPD_PORT_PAUSE,
    XPD_PORT_RETRANSMITS,
    XPD_PORT_SEQUENCE_ERRORS,
    XPD_PORT_COUNTERS
} xpd_port_counter_t;

extern const char *const xpd_port_counter_names[XPD_PORT_COUNTERS];

typedef struct {
    int64_t at;
    const char *state;  /* Of an RDMA port. */
    uint32_t rate_mbps; /* 0 if unknown. */
    bool present[XPD_PORT_COUNTERS];
    uint64_t totals[XPD_PORT_COUNTERS];
} xpd_reading_t;

/* As xpd_port_state_name(), of the port as it is now. */
const char *xpd_port_state(const xpd_nic_t *port);

/* These may wait for the device's firmware, so no shipper calls them. */
xpd_reading_t xpd_port_read(const xpd_nic_t *port);
xpd_reading_t xpd_interface_read(const char *interface);

#endif
