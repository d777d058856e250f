/* Collecting while other nodes' rows are still landing, so that it overlaps the wire. */
#include "kernels/cpu/runner.h"

#include <string.h>

void xpd_cpu_find_gaps(xpd_cpu_runner_t *runner, const xpd_job_t *job)
{
    const xpd_view_t *view = &runner->view;
    runner->gap_count = 0;
    for (uint32_t vrank = view->locals; vrank < view->shape.ranks; vrank++) {
        /* Pairs with the shipper's release, after the mirror. */
        uint64_t filled =
            xpd_acquire(&xpd_inbox_from(view, runner->slot, xpd_rank_at(view, vrank))->filled);
        const char *parcel = job->kind == XPD_KIND_DISPATCH
                                 ? xpd_shared_parcel(view, runner->slot, vrank)
                                 : xpd_parcel_from(view, runner->slot, vrank);
        if (filled < view->parcel_bytes)
            runner->gaps[runner->gap_count++] =
                (xpd_gap_t){parcel + filled, parcel + view->parcel_bytes};
    }
}

bool xpd_cpu_has_landed(const xpd_cpu_runner_t *runner, const xpd_job_t *job, const char *row)
{
    for (const xpd_gap_t *gap = runner->gaps; gap < runner->gaps + runner->gap_count; gap++)
        if ((uintptr_t)row + job->stride > (uintptr_t)gap->first &&
            (uintptr_t)row < (uintptr_t)gap->end)
            return false;
    return true;
}

xpd_run_t xpd_cpu_due(xpd_cpu_runner_t *runner, const xpd_job_t *job, uint32_t run, xpd_run_t items,
                      bool (*has_landed)(const xpd_cpu_runner_t *, const xpd_job_t *, uint32_t run,
                                         uint32_t item))
{
    xpd_head_start_t *start = &runner->head_starts[runner->slot];
    if (runner->early && start->epoch != runner->epoch) {
        start->epoch = runner->epoch;
        memset(start->reached, 0, runner->view.shape.ranks * sizeof *start->reached);
    }
    if (runner->chunk || start->epoch != runner->epoch)
        return items;
    items.first = (uint32_t)xpd_larger(items.first, start->reached[run]);
    if (!runner->early)
        return items;
    uint32_t end = items.first;
    while (end < items.end && has_landed(runner, job, run, end))
        end++;
    start->reached[run] = end;
    return (xpd_run_t){items.first, end};
}
