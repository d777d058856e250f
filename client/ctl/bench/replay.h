/* A row of calls that is timed as one: a CUDA graph, or the same calls made eagerly. */
#ifndef XPD_CTL_BENCH_REPLAY_H
#define XPD_CTL_BENCH_REPLAY_H

#include "client/ctl/bench/rank.h"

typedef enum {
    XPD_STEP_DISPATCH,
    XPD_STEP_COMBINE,
    XPD_STEP_PAIR,
    XPD_STEP_FLOOR,
    XPD_STEP_COUNT
} xpd_step_t;

typedef struct {
    const xpd_bench_rank_t *rank;
    xpd_step_t step;
    int first_set, steps; /* Each step takes the next set. */
    /*
     * [sets] or NULL. Combines alone use these handles. Dispatches alone leave theirs here for the
     * caller to release, so there must be one step for each set.
     */
    xpd_handle_t *kept;
    void *graph;
} xpd_replay_t;

/* Captures the graph, unless the cell is eager. Free it even if this fails. */
xpd_status_t xpd_replay_prepare(xpd_replay_t *replay);
void xpd_replay_free(xpd_replay_t *replay);

/*
 * Runs it on all ranks at once, between barriers, and gives this rank's time. No rank's kernel
 * waits outside this call, so anywhere else a thread may make calls that synchronise the GPU.
 */
xpd_status_t xpd_replay_run(const xpd_replay_t *replay, int64_t *ns);

#endif
