/*
 * Dispatch and combine on MPI_Alltoallv, written to be a fair rival. A token is quantised once and
 * sent once to each rank that needs it, experts' rows are folded before they return, and a rank's
 * own tokens bypass MPI. It uses expertd's SIMD rows and copies, and allocates only as it opens.
 */
#ifndef XPD_TESTS_BASELINES_ALLTOALL_H
#define XPD_TESTS_BASELINES_ALLTOALL_H

#include "client/ctl/bench/workload.h"
#include "kernels/cpu/rows.h"

#include <mpi.h>

/* What a dispatch leaves for its combine. */
typedef struct {
    int sent[XPD_CELL_MAX_RANKS], received[XPD_CELL_MAX_RANKS]; /* Tokens, by rank. */
    int32_t *rows;  /* [ranks, tokens, top_k]: output rows of the received tokens, or -1. */
    float *weights; /* Likewise. */
} alltoall_handle_t;

/* Buffers give each rank room for all tokens, so packing needs no pass to count them first. */
typedef struct {
    const xpd_workload_t *work;
    size_t scales_at, ids_at, weights_at, record_bytes; /* A record starts with its row. */
    MPI_Datatype record_type, row_type;
    int starts[XPD_CELL_MAX_RANKS];
    uint8_t *records_out, *records_in, *sums_out, *sums_in;
    alltoall_handle_t handles[XPD_CELL_MAX_SETS];
    xpd_columns_t columns;
} alltoall_t;

/* Page-aligned memory that is already faulted in. Ends the job if there is none. */
void *alltoall_alloc(size_t bytes);

/* For FP8 rows, BY_EXPERT_PADDED and a folded combine. MPI's errors end the job. */
void alltoall_open(alltoall_t *all, const xpd_workload_t *work);
void alltoall_close(alltoall_t *all);

/* These read and write the workload's host arrays. */
void alltoall_dispatch(alltoall_t *all, int set);
void alltoall_combine(alltoall_t *all, int set);

#endif
