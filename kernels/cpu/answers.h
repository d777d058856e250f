/* What a combine's halves share: sums of rows, and a rank's answer to a token that it received. */
#ifndef XPD_KERNELS_CPU_ANSWERS_H
#define XPD_KERNELS_CPU_ANSWERS_H

#include "kernels/cpu/runner.h"

#define XPD_MAX_TERMS (2 + XPD_MAX_TOP_K)

typedef struct {
    const void *rows[XPD_MAX_TERMS];
    float weights[XPD_MAX_TERMS];
    uint32_t count;
} xpd_terms_t;

/* Leaves out a NULL row. Only a client that cheats can make too many. */
static inline void xpd_add_term(xpd_terms_t *terms, const void *row, float weight)
{
    if (!row || terms->count == XPD_MAX_TERMS)
        return;
    terms->rows[terms->count] = row;
    terms->weights[terms->count++] = weight;
}

static inline void xpd_cpu_sum(xpd_cpu_runner_t *runner, const xpd_terms_t *terms, void *to,
                               bool streams)
{
    const xpd_shape_t *shape = &runner->view.shape;
    runner->rows->sum(terms->rows, terms->weights, terms->count, shape->dtype, shape->hidden, to,
                      streams);
    xpd_courtesy_count(&runner->courtesy,
                       (1ULL + terms->count) * xpd_row_bytes(shape, XPD_FORMAT_PLAIN));
}

/* The expert's output for choice k of the handle's received token `index`; NULL if it has none. */
static inline const char *xpd_choice_row(const xpd_view_t *view, const xpd_job_t *job,
                                         uint32_t index, uint32_t k)
{
    return xpd_input_row(view, job, XPD_ONCE(xpd_places(view, job, index)[k].row));
}

/* The token's folded row: in the input if it is there, or else made in `room`. */
static inline const char *xpd_cpu_fold(xpd_cpu_runner_t *runner, const xpd_job_t *job,
                                       uint32_t index, char *room, bool streams)
{
    const xpd_view_t *view = &runner->view;
    if (job->layout == XPD_LAYOUT_BY_TOKEN)
        return xpd_input_row(view, job, index);
    xpd_terms_t terms = {.count = 0};
    for (uint32_t k = 0; k < view->shape.top_k; k++)
        xpd_add_term(&terms, xpd_choice_row(view, job, index, k),
                     xpd_places(view, job, index)[k].weight);
    xpd_cpu_sum(runner, &terms, room, streams);
    return room;
}

#endif
