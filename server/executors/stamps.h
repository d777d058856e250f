/* The daemon executor waits in place of its kernels, so it stamps the waits into their records. */
#ifndef XPD_SERVER_EXECUTORS_STAMPS_H
#define XPD_SERVER_EXECUTORS_STAMPS_H

#include "server/groups/group.h"

/* For a job just taken off the ring. Returns the skew: the rank's clock, less the node's. */
int64_t xpd_stamp_taken(const xpd_member_t *member, const xpd_job_t *job, uint64_t epoch,
                        uint64_t posted_ns);
/* For a publish that seat `held_by` has kept waiting, as it starts. */
void xpd_stamp_freed(const xpd_member_t *member, uint64_t epoch, int64_t skew_ns, uint32_t held_by);
/* For a collect or count, as it starts. */
void xpd_stamp_arrivals(const xpd_member_t *member, uint64_t epoch, int64_t skew_ns);
/* For a later step that a seat has kept waiting so long. Its parcel counts as that much later. */
void xpd_stamp_held(const xpd_member_t *member, uint64_t epoch, uint32_t seat, int64_t ns);

#endif
