/* Sums of rows, which a combine's steps share. */
#ifndef XPD_KERNELS_CPU_SUMS_H
#define XPD_KERNELS_CPU_SUMS_H

#include "kernels/cpu/runner.h"

typedef struct {
    const void *rows[XPD_MAX_TERMS];
    float weights[XPD_MAX_TERMS];
    uint32_t count;
} xpd_sum_t;

/* Leaves out a NULL row. Only a client that cheats can make too many. */
static inline void xpd_add_term(xpd_sum_t *sum, const void *row, float weight)
{
    if (!row || sum->count == XPD_MAX_TERMS)
        return;
    sum->rows[sum->count] = row;
    sum->weights[sum->count++] = weight;
}

static inline void xpd_cpu_sum(xpd_cpu_runner_t *runner, const xpd_job_t *job, const xpd_sum_t *sum,
                               void *to, bool streams)
{
    runner->rows->sum(sum->rows, sum->weights, sum->count, job->dtype, job->hidden, to, streams);
    xpd_courtesy_count(&runner->courtesy, (1ULL + sum->count) * job->row_bytes);
}

#endif
