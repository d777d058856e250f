/* A step's rows, shared with helpers that serve all groups. */
#include "kernels/cpu/runner.h"

#include "base/helpers.h"

/* A step of that many could keep a shipper off its core until the link runs dry. */
#define LONG_BYTES (4U << 20)

static xpd_helpers_t helpers = XPD_HELPERS("cpu-helper", sizeof(xpd_cpu_worker_t));

typedef struct {
    xpd_cpu_runner_t *runner;
    const xpd_job_t *job;
    const xpd_cpu_work_t *work;
    bool ships, shares;
} step_t;

/* Takes the items with a `worker`, if there is one, and tells the shipper if it `ships`. */
static void visit(const step_t *step, uint64_t first, uint64_t end, xpd_cpu_worker_t *worker,
                  bool ships)
{
    const xpd_cpu_work_t *work = step->work;
    uint64_t skip = first, left = end - first;
    for (uint32_t run = 0; left; run++) {
        xpd_run_t items = work->runs[run];
        uint64_t skipped = xpd_smaller(skip, xpd_run_length(items));
        skip -= skipped;
        for (uint64_t item = items.first + skipped; left && item < items.end; item++, left--) {
            if (worker)
                work->take(worker, step->job, run, (uint32_t)item);
            if (ships)
                work->ship(step->runner, step->job, run, (uint32_t)item);
        }
    }
}

static void take(const void *context, uint64_t first, uint64_t end, void *helper)
{
    const step_t *step = context;
    xpd_cpu_worker_t *worker = helper ? helper : &step->runner->own;
    worker->runner = step->runner;
    worker->yield.level = xpd_level(&step->runner->view.shape);
    worker->yield.shares = step->shares;
    worker->counted = XPD_NONE;
    worker->columns.words = step->job->scale_words;
    worker->columns.step = step->job->scale_step;
    visit(step, first, end, worker, step->ships && !helper);
    xpd_columns_end(&worker->columns);
    xpd_stream_end();
    worker->yield.shares = false;
}

void xpd_cpu_do(xpd_cpu_runner_t *runner, const xpd_job_t *job, xpd_cpu_work_t work)
{
    step_t step = {runner, job, &work, .ships = work.ship && xpd_spans_nodes(&runner->view)};
    xpd_work_t shared = {.item_bytes = work.item_bytes,
                         .threads = runner->threads,
                         .priority = xpd_level(&runner->view.shape),
                         .take = take,
                         .context = &step};
    for (uint32_t run = 0; run < work.run_count; run++)
        shared.items += xpd_run_length(work.runs[run]);
    step.shares = (step.ships || runner->early) && shared.items * work.item_bytes >= LONG_BYTES;
    uint64_t helped_from = xpd_work_share(&helpers, &shared);
    if (step.ships)
        visit(&step, helped_from, shared.items, NULL, true);
}
