/* Which step of a rank's jobs runs next. One thread, the rank's executor, owns its schedule. */
#ifndef XPD_SERVER_EXECUTORS_SCHEDULE_H
#define XPD_SERVER_EXECUTORS_SCHEDULE_H

#include "kernels/backend.h"
#include "server/executors/executor.h"

/* schedule.c */
typedef struct {
    xpd_job_t job; /* With references. `phases` holds those still to run. */
    uint32_t sequence;
    uint32_t held_by;   /* The last vrank that kept it from its next step, or XPD_NONE. */
    int64_t held_since; /* If so, and that is a later step. */
    uint64_t epoch;
    bool published;        /* By an earlier daemon. */
    uint32_t begun;        /* The last step that was started. */
    uint64_t arrival_mark; /* As of the last early collect. */
    int64_t skew_ns;
    uint64_t bytes[XPD_ARG_COUNT];
} xpd_job_state_t;

typedef struct {
    xpd_member_t *member;
    xpd_control_t *control;
    xpd_buffers_t *buffers;
    const xpd_backend_t *backend;
    void *runner;

    uint32_t sequence;       /* The last job taken. */
    uint64_t taken, started; /* The last epochs taken and published. */
    uint64_t noted;          /* The last whose flag was seen to come up. */
    uint32_t task_count;
    xpd_job_state_t tasks[XPD_RING_CELLS];
} xpd_schedule_t;

/* In a group that has resumed, it starts with the jobs that the earlier daemon left unfinished. */
xpd_status_t xpd_schedule_open(xpd_schedule_t *schedule, xpd_member_t *member,
                               xpd_buffers_t *buffers);
/* Returns when no kernel of the rank runs any more. */
void xpd_schedule_close(xpd_schedule_t *schedule);

/* Takes new jobs off the ring, and runs the oldest step that can run. Returns whether one did. */
bool xpd_schedule_poll(xpd_schedule_t *schedule);

/*
 * recovery.c
 * Lists, oldest first and unchecked, the jobs that an earlier daemon had taken and not finished,
 * and mends what kernels left half done. A step that was cut short runs again from its start: a
 * publish has changed no input, and a collect has not acknowledged its chunk.
 */
xpd_status_t xpd_recover_jobs(xpd_schedule_t *schedule);

/* For an epoch that the rank could have written. From one that passes, counting never wraps. */
xpd_status_t xpd_check_noted_epoch(uint64_t epoch);

#endif
