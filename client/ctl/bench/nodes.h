/* The daemons that a run spans, and which ranks each takes. */
#ifndef XPD_CTL_BENCH_NODES_H
#define XPD_CTL_BENCH_NODES_H

#include "client/ctl/bench/cell.h"

/* Runs tell their groups apart by name. */
#define XPD_OWN_JOB "expertctl"
#define XPD_MAX_NODES XPD_CELL_MAX_RANKS
#define XPD_RUN_NAME_BYTES 64

typedef struct {
    int count;
    int first, end; /* This process runs the ranks of these nodes; other instances, the rest. */
    const char *sockets[XPD_MAX_NODES]; /* Of those. */
    char name[XPD_RUN_NAME_BYTES];      /* Starts groups' names. Other runs may share a daemon. */
    int32_t join_timeout_ms;
} xpd_nodes_t;

/* Each node takes a run of ranks, which ends at the next node's first. */
static inline int xpd_nodes_first_rank(const xpd_nodes_t *nodes, int node, int ranks)
{
    return (node * ranks + nodes->count - 1) / nodes->count;
}

static inline int xpd_nodes_of_rank(const xpd_nodes_t *nodes, int rank, int ranks)
{
    return rank * nodes->count / ranks;
}

/* Whether other instances run some of the ranks. */
static inline bool xpd_nodes_apart(const xpd_nodes_t *nodes)
{
    return nodes->end - nodes->first < nodes->count;
}

#endif
