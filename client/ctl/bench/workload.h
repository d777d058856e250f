/* One rank's part of a cell: its arrays, and their contents. It does not depend on libexpertd. */
#ifndef XPD_CTL_BENCH_WORKLOAD_H
#define XPD_CTL_BENCH_WORKLOAD_H

#include "client/ctl/bench/pool.h"
#include "client/ctl/bench/routing.h"

/* Inputs come before outputs. Ids are int64, as torch.topk makes them. */
typedef enum {
    XPD_ARRAY_TOKENS, /* This and the next three hold one part for each set. */
    XPD_ARRAY_TOKEN_SCALES,
    XPD_ARRAY_IDS,
    XPD_ARRAY_WEIGHTS,
    XPD_ARRAY_GLOBAL_SCALE,
    XPD_ARRAY_EXPERT_ROWS, /* The combine's input. */
    XPD_ARRAY_ROWS,
    XPD_ARRAY_SCALES,
    XPD_ARRAY_COUNTS,
    XPD_ARRAY_OFFSETS,
    XPD_ARRAY_LOCAL_IDS,
    XPD_ARRAY_LOCAL_WEIGHTS,
    XPD_ARRAY_COMBINED,
    XPD_ARRAY_COUNT
} xpd_bench_array_t;

#define XPD_POISON 0xff /* A NaN in every float type. */

typedef struct {
    xpd_cell_t cell;
    int rank;
    xpd_routing_t routing;
    xpd_pool_t pool;
    size_t bytes[XPD_ARRAY_COUNT];     /* 0 if the cell has no such array. */
    size_t set_bytes[XPD_ARRAY_COUNT]; /* From one set's part to the next; 0 if they share it. */
    uint8_t *host[XPD_ARRAY_COUNT];    /* The caller allocates these. */
} xpd_workload_t;

/* Free it even if this fails. */
xpd_status_t xpd_workload_make(xpd_workload_t *work, const xpd_cell_t *cell, int rank);
void xpd_workload_free(xpd_workload_t *work);

/* Writes the inputs. Of the experts' rows, it touches only those that some set uses. */
void xpd_workload_fill(const xpd_workload_t *work);

/* Where word `word` of row `row` lies in XPD_ARRAY_SCALES: column-major if the layout is padded. */
size_t xpd_workload_scale_index(const xpd_workload_t *work, size_t row, size_t word);

/* The fewest bytes that this rank's operations must read plus write, averaged over the sets. */
size_t xpd_workload_dispatch_bytes(const xpd_workload_t *work);
size_t xpd_workload_combine_bytes(const xpd_workload_t *work);

#endif
