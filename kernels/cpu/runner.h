/*
 * The CPU kernels of one rank. The daemon starts them only when they need not wait, and they
 * raise their flags at the daemon, so of a board they use only the headers and inboxes.
 */
#ifndef XPD_KERNELS_CPU_RUNNER_H
#define XPD_KERNELS_CPU_RUNNER_H

#include "base/wait.h"
#include "kernels/arrays.h"
#include "kernels/collective.h"
#include "kernels/cpu/columns.h"
#include "kernels/cpu/courtesy.h"
#include "kernels/cpu/rows.h"
#include "kernels/cpu/streaming.h"
#include "kernels/rounds.h"
#include "proto/folding.h"
#include "proto/record.h"

/* Routing a choice takes about as long as copying this many bytes. */
#define XPD_CHOICE_COST 128UL

typedef struct {
    xpd_view_t view;
    const xpd_cpu_rows_t *rows;
    xpd_courtesy_t courtesy;

    /* The operation being run. */
    uint64_t epoch, origin;
    uint32_t slot;
    uint32_t most_tokens; /* Of any rank. Known only in a collect, and only if there are rounds. */
    xpd_fault_t skipped;
    bool streams;                /* What it writes is too large for the cache. */
    bool lacking[XPD_MAX_RANKS]; /* By source. Fixed as a collect starts. */

    /* Scratch. */
    uint32_t by_expert[XPD_MAX_EXPERTS], starts[XPD_MAX_EXPERTS];
    uint32_t tokens[XPD_MAX_RANKS], choices[XPD_MAX_RANKS], by_node[XPD_MAX_RANKS];
    xpd_columns_t columns;
    alignas(64) char row[XPD_MAX_HIDDEN * sizeof(float)];
    alignas(64) char folds[XPD_MAX_HIDDEN * sizeof(float) * XPD_MAX_TOP_K]; /* Only in place. */
} xpd_cpu_runner_t;

/* A publish heads every reader's parcel. A collect starts with each source's token count in
 * `tokens`. */
void xpd_cpu_dispatch_publish(xpd_cpu_runner_t *runner, const xpd_job_t *job);
void xpd_cpu_dispatch_collect(xpd_cpu_runner_t *runner, const xpd_job_t *job);
void xpd_cpu_combine_publish(xpd_cpu_runner_t *runner, const xpd_job_t *job);
void xpd_cpu_combine_collect(xpd_cpu_runner_t *runner, const xpd_job_t *job);
void xpd_cpu_collective_publish(xpd_cpu_runner_t *runner, const xpd_job_t *job);
/* Returns false if it has failed the rank. */
bool xpd_cpu_collective_collect(xpd_cpu_runner_t *runner, const xpd_job_t *job);

static inline xpd_parcel_t xpd_cpu_parcel(const xpd_cpu_runner_t *runner, const xpd_job_t *job,
                                          uint32_t tokens)
{
    uint64_t own_tokens = xpd_has_rounds(&runner->view.shape) ? job->tokens : 0;
    return (xpd_parcel_t){xpd_signature(job), tokens,
                          runner->origin | own_tokens << XPD_ORIGIN_BITS};
}

static inline uint64_t xpd_cpu_masked_from(const xpd_view_t *view, uint32_t rank)
{
    /* The daemon stores it before the executor can see the mask. */
    return xpd_masks(&view->shape) ? XPD_ONCE(((xpd_control_t *)view->control)->masks.from[rank])
                                   : 0;
}

/* Call it once the parcels are headed, and before their rows are written. */
static inline void xpd_cpu_begin_shipping(const xpd_cpu_runner_t *runner)
{
    const xpd_view_t *view = &runner->view;
    /* Downwards, since the shipper looks at each node's first. Pairs with its acquire. */
    for (uint32_t seat = view->shape.ranks; seat-- > view->locals;) {
        xpd_flag_t *inbox = xpd_inbox_to(view, runner->slot, seat);
        xpd_release(&inbox->filled, 0);
        xpd_release(&inbox->epoch, runner->epoch);
    }
}

/* Says that a reader's parcel is written up to `end`. */
static inline void xpd_cpu_filled(const xpd_cpu_runner_t *runner, uint32_t seat, const char *end)
{
    const xpd_view_t *view = &runner->view;
    if (xpd_is_remote(view, seat))
        xpd_release(&xpd_inbox_to(view, runner->slot, seat)->filled,
                    (uint64_t)(end - xpd_parcel_to(view, runner->slot, seat)));
}

#endif
