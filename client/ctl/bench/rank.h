/* One rank of a cell: its group, its stream and its arrays on the device. */
#ifndef XPD_CLIENT_CTL_BENCH_RANK_H
#define XPD_CLIENT_CTL_BENCH_RANK_H

#include "base/gpu.h"
#include "client/ctl/bench/nodes.h"
#include "client/ctl/bench/site.h"
#include "client/ctl/bench/workload.h"

/* rank.c */
/* The plain copies that stand for a dispatch and a combine. */
typedef struct {
    size_t bytes[2];
    size_t part_bytes[2]; /* Those, aligned. A slot holds one part of each. */
    int sources;          /* Slots to read in turn. One more, the last, is written. */
    uint8_t *slots;
} xpd_floor_t;

typedef struct {
    xpd_team_t *team;
    const xpd_nodes_t *nodes;
    const xpd_gpu_t *gpu; /* NULL on the CPU, as are the stream and the events. */
    void *stream, *start, *end;
    xpd_group_t *group;
    xpd_workload_t work;
    uint8_t *device[XPD_ARRAY_COUNT]; /* On the CPU, the same as work.host. */
    void *area;                       /* Some of those may lie in it. */
    xpd_floor_t floor;
    uint8_t *times; /* A float for each replay, if other instances have ranks. */
} xpd_bench_rank_t;

/*
 * Joins, then allocates and fills the arrays. The caller has set `team`, `nodes`, `gpu` and `work`,
 * and zeroed the rest. Close it even if this fails.
 */
xpd_status_t xpd_bench_rank_open(xpd_bench_rank_t *rank, const char *name);
void xpd_bench_rank_close(xpd_bench_rank_t *rank);

/* Queues a copy on the rank's stream, or makes it at once on the CPU. */
xpd_status_t xpd_bench_rank_copy(const xpd_bench_rank_t *rank, void *to, const void *from,
                                 size_t bytes);

/*
 * These three reach the ranks of other instances, and skip that if there are none. The first
 * queues a barrier. The others are called by the whole team, and return with no kernel waiting.
 */
xpd_status_t xpd_bench_rank_line_up(const xpd_bench_rank_t *rank);
/* Replaces each time with the longest on any node, to the precision of a float. */
xpd_status_t xpd_bench_rank_slowest(const xpd_bench_rank_t *rank, int64_t *ns, int count);
/* Succeeds only if every rank has come this far. It is also a barrier of the team. */
xpd_status_t xpd_bench_rank_agree(const xpd_bench_rank_t *rank);

/* Spoils what a pair on `set` must write. */
xpd_status_t xpd_bench_rank_poison(const xpd_bench_rank_t *rank, int set);
/* Brings what it wrote to the host arrays. */
xpd_status_t xpd_bench_rank_fetch(const xpd_bench_rank_t *rank, int set);

/* check.c: compares a rank's outputs with what the routing and the pool say they must be. */
/*
 * Checks the host arrays after a dispatch and combine of `set`. Dispatched rows must have the
 * right bits, and sums must be right within rounding. The error names the first wrong place.
 */
xpd_status_t xpd_workload_check(const xpd_workload_t *work, int set);

#endif
