/* Every rank's random choices of experts, and the rows in which they must arrive. */
#ifndef XPD_CTL_BENCH_ROUTING_H
#define XPD_CTL_BENCH_ROUTING_H

#include "client/ctl/bench/cell.h"

typedef struct {
    int32_t expert;
    int32_t row; /* In the dispatch output of the expert's rank. */
    float weight;
} xpd_choice_t;

/* Adjacent rows of a dispatch output that are in use. */
typedef struct {
    size_t first, count;
} xpd_row_run_t;

typedef struct {
    xpd_cell_t cell;
    int32_t capacity;                             /* As in xpd_dispatch_out_t, on every rank. */
    int32_t first_expert[XPD_CELL_MAX_RANKS + 1]; /* Of each rank. */
    int32_t owner[XPD_MAX_EXPERTS];
    double shares[XPD_MAX_EXPERTS]; /* For Zipf: of the experts up to each. */
    xpd_choice_t *choices;          /* [sets, ranks, tokens, top_k] */
    int32_t *counts;                /* [sets, experts] */
    int32_t *received;              /* [sets, ranks] rows. */
} xpd_routing_t;

/* Free it even if this fails. */
xpd_status_t xpd_routing_make(xpd_routing_t *routing, const xpd_cell_t *cell);
void xpd_routing_free(xpd_routing_t *routing);

/* A token's top_k choices. */
const xpd_choice_t *xpd_routing_choices(const xpd_routing_t *routing, int set, int rank, int token);
int xpd_routing_local_experts(const xpd_routing_t *routing, int rank);
/* The rows that a rank's dispatch output has room for. */
size_t xpd_routing_room(const xpd_routing_t *routing, int rank);

int xpd_routing_run_count(const xpd_routing_t *routing, int rank);
xpd_row_run_t xpd_routing_run(const xpd_routing_t *routing, int set, int rank, int index);
/* The same run, as long as any set makes it. */
xpd_row_run_t xpd_routing_longest_run(const xpd_routing_t *routing, int rank, int index);

#endif
