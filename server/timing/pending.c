#include "server/timing/timing.h"

void xpd_timing_landed(xpd_group_state_t *group, uint32_t rank, uint64_t epoch,
                       const xpd_shipment_t *shipment)
{
    (void)group, (void)rank, (void)epoch, (void)shipment;
}

int64_t xpd_timing_published(const xpd_member_t *member, uint64_t epoch)
{
    (void)member, (void)epoch;
    return 0;
}

void xpd_timing_report(xpd_arena_t *arena, const char *name, uint32_t records,
                       Expertd__V1__NodeReport *report)
{
    (void)arena, (void)name, (void)records, (void)report;
}
