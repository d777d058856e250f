/*
 * A group whose ranks are threads, and repeat a pair: a dispatch and its combine. Each token goes
 * to its own rank and to the opposite one, so with two daemons every token crosses the network.
 */
#ifndef XPD_TESTS_BASELINES_LOAD_H
#define XPD_TESTS_BASELINES_LOAD_H

#include "base/error.h"
#include "client/ctl/bench/nodes.h"

#include <pthread.h>
#include <stdatomic.h>

#define LOAD_MAX_RANKS 16
#define LOAD_HIDDEN 7168
#define LOAD_ROW_BYTES (LOAD_HIDDEN * sizeof(uint16_t))

typedef struct {
    int64_t *ns;
    size_t count, capacity;
} samples_t;

typedef struct {
    struct load *load;
    int rank;
    pthread_t thread;
    xpd_group_t *group;
    uint16_t *rows, *received, *combined;
    int32_t *ids;
    float *weights;
    xpd_status_t status;
    char cause[512];
} load_rank_t;

typedef struct load {
    /* Set these, and zero the rest. */
    const char *name;
    const xpd_nodes_t *nodes;
    int ranks, tokens;
    xpd_priority_t priority;
    int64_t pause_ns; /* Before each pair. */

    samples_t *samples;
    _Atomic int64_t until, last_pair;
    int64_t began_at, ended_at;
    int started;
    load_rank_t members[LOAD_MAX_RANKS];
} load_t;

/* Joins, and runs a few pairs to warm up. Call load_close() even if this fails. */
xpd_status_t load_open(load_t *load);
void load_close(load_t *load);

/*
 * Starts pairs, the last of which is the first to begin after `until`. Rank 0 adds the time of each
 * to `samples`, which may be NULL. Always call load_finish() next.
 */
void load_start(load_t *load, int64_t until, samples_t *samples);
/* Waits for the last pair. `last_pair` is then their number. */
xpd_status_t load_finish(load_t *load);
/* Fails if its result was wrong. */
xpd_status_t load_check(const load_t *load);

#endif
