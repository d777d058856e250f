/*
 * One core cannot use all of the memory's bandwidth, so helper threads share a large step's rows.
 *
 * The executor takes parts from the front, and helpers from the back. So the rows that are shipped
 * first are written first, and a step never waits for a helper that has not begun. All groups share
 * the helpers, which start when they are needed and end when they have been idle for a while.
 */
#include "kernels/cpu/runner.h"

#include <errno.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/queue.h>

/* Waking a thread takes about half as long as moving this much. */
#define THREAD_BYTES (1U << 20)
/* Few, because parts of a dispatch's output share the lines of its column-major scales. */
#define PARTS_PER_THREAD 4
#define IDLE_SECONDS 5

typedef struct task {
    TAILQ_ENTRY(task) link;
    const xpd_cpu_runner_t *runner;
    const xpd_job_t *job;
    const xpd_cpu_work_t *work;
    uint64_t items;
    uint32_t parts;
    /* Under the lock. */
    uint32_t front, back; /* The parts between them are not taken yet. */
    uint32_t wanted, helping;
    pthread_cond_t helped;
} task_t;

/* It also orders a step's preparation before the helpers' work, and that before the step's end. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t posted = PTHREAD_COND_INITIALIZER;
static TAILQ_HEAD(, task) tasks = TAILQ_HEAD_INITIALIZER(tasks);
static uint32_t helpers, wanted;

static xpd_level_t level_of(const task_t *task)
{
    return xpd_level(&task->runner->view.shape);
}

/* Does the items of parts [first, end), with a `worker`, and tells the shipper if it `ships`. */
static void do_parts(const task_t *task, uint32_t first, uint32_t end, xpd_cpu_worker_t *worker,
                     bool ships)
{
    const xpd_cpu_work_t *work = task->work;
    uint64_t skip = task->items * first / task->parts;
    uint64_t left = task->items * end / task->parts - skip;
    if (worker) {
        worker->runner = task->runner;
        worker->yield.level = level_of(task);
        worker->counted = XPD_NONE;
        worker->columns.words = task->job->scale_words;
        worker->columns.step = xpd_scale_step(task->job);
    }
    for (uint32_t run = 0; left; run++) {
        xpd_run_t items = work->runs[run];
        uint64_t skipped = xpd_smaller(skip, xpd_run_length(items));
        skip -= skipped;
        for (uint64_t item = items.first + skipped; left && item < items.end; item++, left--) {
            if (worker)
                work->take(worker, task->job, run, (uint32_t)item);
            if (ships)
                work->ship(task->runner, task->job, run, (uint32_t)item);
        }
    }
    if (!worker)
        return;
    xpd_columns_end(&worker->columns);
    xpd_stream_end();
}

/* The oldest of the highest priority. */
static task_t *find_task(void)
{
    task_t *found = NULL;
    for (task_t *task = TAILQ_FIRST(&tasks); task; task = TAILQ_NEXT(task, link))
        if (task->helping < task->wanted && task->front < task->back &&
            (!found || level_of(task) > level_of(found)))
            found = task;
    return found;
}

static void *help(void *worker)
{
    pthread_setname_np(pthread_self(), "cpu-helper");
    pthread_mutex_lock(&lock);
    for (bool idle = false;;) {
        task_t *task = find_task();
        if (!task && idle)
            break;
        if (!task) {
            struct timespec until = xpd_deadline(IDLE_SECONDS * XPD_SECOND);
            idle = pthread_cond_timedwait(&posted, &lock, &until) == ETIMEDOUT;
            continue;
        }
        idle = false;
        uint32_t part = --task->back;
        task->helping++;
        pthread_mutex_unlock(&lock);
        do_parts(task, part, part + 1, worker, false);
        pthread_mutex_lock(&lock);
        if (--task->helping == 0)
            pthread_cond_signal(&task->helped);
    }
    helpers--;
    pthread_mutex_unlock(&lock);
    munmap(worker, sizeof(xpd_cpu_worker_t));
    return NULL;
}

/* Without it, the step is only slower. */
static bool start_helper(void)
{
    pthread_t thread;
    void *worker = xpd_cpu_scratch(sizeof(xpd_cpu_worker_t));
    if (worker && pthread_create(&thread, NULL, help, worker) == 0)
        return pthread_detach(thread) == 0;
    if (worker)
        munmap(worker, sizeof(xpd_cpu_worker_t));
    return false;
}

/* Returns the first part that helpers have taken, once they are through. */
static uint32_t lead(task_t *task, xpd_cpu_worker_t *own, bool ships)
{
    uint32_t most = (uint32_t)xpd_larger(xpd_core_count() - 1, task->wanted);
    pthread_cond_init(&task->helped, NULL);
    pthread_mutex_lock(&lock);
    TAILQ_INSERT_TAIL(&tasks, task, link);
    wanted += task->wanted;
    while (helpers < xpd_min(wanted, most) && start_helper())
        helpers++;
    for (uint32_t i = 0; i < task->wanted; i++)
        pthread_cond_signal(&posted);
    while (task->front < task->back) {
        uint32_t part = task->front++;
        pthread_mutex_unlock(&lock);
        do_parts(task, part, part + 1, own, ships);
        pthread_mutex_lock(&lock);
    }
    while (task->helping)
        pthread_cond_wait(&task->helped, &lock);
    wanted -= task->wanted;
    TAILQ_REMOVE(&tasks, task, link);
    pthread_mutex_unlock(&lock);
    pthread_cond_destroy(&task->helped);
    return task->back;
}

void xpd_cpu_do(xpd_cpu_runner_t *runner, const xpd_job_t *job, xpd_cpu_work_t work)
{
    task_t task = {.runner = runner, .job = job, .work = &work, .parts = 1};
    for (uint32_t run = 0; run < work.run_count; run++)
        task.items += xpd_run_length(work.runs[run]);
    uint64_t worth = xpd_smaller(task.items * work.item_bytes / THREAD_BYTES, task.items);
    uint32_t threads = (uint32_t)xpd_smaller(runner->threads, worth);
    bool ships = work.ship && xpd_spans_nodes(&runner->view);
    if (threads <= 1) {
        do_parts(&task, 0, 1, &runner->own, ships);
        return;
    }
    task.wanted = threads - 1;
    task.parts = task.back = threads * PARTS_PER_THREAD;
    uint32_t helped_from = lead(&task, &runner->own, ships);
    if (ships) /* NOLINT(clang-analyzer-core.StackAddressEscape): lead() has unlisted it. */
        do_parts(&task, helped_from, task.parts, NULL, true);
}

void *xpd_cpu_scratch(size_t bytes)
{
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return memory == MAP_FAILED ? NULL : memory;
}
