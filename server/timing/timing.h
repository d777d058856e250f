/* The records of operations, as the rest of the daemon sees them. No data path waits for these. */
#ifndef XPD_SERVER_TIMING_TIMING_H
#define XPD_SERVER_TIMING_TIMING_H

#include "server/arena.h"
#include "server/groups/group.h"

#include <report.pb-c.h>

/* The times between the daemons' stamps of a parcel. See Shipment in report.proto. */
typedef struct {
    uint64_t bytes, waking_ns, queued_ns, sending_ns, flight_ns;
    uint32_t from_rail, to_rail;
} xpd_shipment_t;

/* For the rail that lands a remote rank's parcel, before it raises the flags. Takes no lock. */
void xpd_timing_landed(xpd_group_state_t *group, uint32_t rank, uint64_t epoch,
                       const xpd_shipment_t *shipment);

/* For a shipper: when a local CPU rank published, by this node's clock. 0 if that is not known. */
int64_t xpd_timing_published(const xpd_member_t *member, uint64_t epoch);

/* Adds the groups of that name, or all if it is empty, with up to `records` for each rank. */
void xpd_timing_report(xpd_arena_t *arena, const char *name, uint32_t records,
                       Expertd__V1__NodeReport *report);

#endif
