/*
 * The jobs that an earlier daemon had taken and not finished. A step that was cut short runs again
 * from its start: a publish has changed no input, and a collect has not acknowledged its chunk.
 */
#ifndef XPD_SERVER_EXECUTORS_RECOVERY_H
#define XPD_SERVER_EXECUTORS_RECOVERY_H

#include "server/executors/buffers.h"
#include "server/groups/group.h"

typedef struct {
    xpd_job_t job; /* Not checked. */
    uint32_t sequence;
    bool published;
    uint64_t epoch;
} xpd_unfinished_t;

/* Lists them oldest first, and mends what kernels left half done. Nothing may be running. */
xpd_status_t xpd_recover_jobs(const xpd_member_t *member, const xpd_buffers_t *buffers,
                              xpd_unfinished_t jobs[XPD_RING_CELLS], uint32_t *count);

/* For an epoch that the rank could have written. From one that passes, counting never wraps. */
xpd_status_t xpd_check_noted_epoch(uint64_t epoch);

#endif
