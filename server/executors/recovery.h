/*
 * The jobs that an earlier daemon had taken and not finished. A phase that was cut short runs again
 * from its start: a publish has changed no input, and a collect has not acknowledged its parcels.
 */
#ifndef XPD_SERVER_EXECUTORS_RECOVERY_H
#define XPD_SERVER_EXECUTORS_RECOVERY_H

#include "server/executors/buffers.h"
#include "server/groups/group.h"

typedef struct {
    xpd_job_t job; /* Not checked. */
    uint32_t sequence;
    uint32_t phases; /* Those still to run. */
    uint64_t epoch;
} xpd_unfinished_t;

/* The last epoch of a job whose first is `epoch`, as far as its kernels have found. */
uint64_t xpd_last_round(const xpd_member_t *member, const xpd_job_t *job, uint64_t epoch);
/* Of one call's epochs, which are collected in order. `last` + 1 if all have been. */
uint64_t xpd_first_uncollected(const xpd_member_t *member, uint64_t first, uint64_t last);

/* Lists them oldest first, and mends what kernels left half done. Nothing may be running. */
xpd_status_t xpd_recover_jobs(const xpd_member_t *member, const xpd_buffers_t *buffers,
                              xpd_unfinished_t jobs[XPD_RING_CELLS], uint32_t *count);

/* For an epoch that the rank could have written. From one that passes, counting never wraps. */
xpd_status_t xpd_check_noted_epoch(uint64_t epoch);

#endif
