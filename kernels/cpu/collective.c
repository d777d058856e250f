/* A barrier, a step of an all-reduce, or an exchange. */
#include "kernels/cpu/runner.h"

#include <string.h>

#define REDUCED_AT_ONCE (32U << 10) /* Bytes, between which a higher group can have the core. */

static void copy_page(xpd_cpu_worker_t *worker, xpd_copy_t copy)
{
    if (copy.bytes && !copy.from)
        memset((void *)copy.to, 0, copy.bytes);
    else if (copy.bytes)
        memcpy((void *)copy.to, (const void *)copy.from, copy.bytes);
    xpd_yield_count(&worker->yield, copy.bytes);
}

static void publish_page(xpd_cpu_worker_t *worker, const xpd_job_t *job, uint32_t run,
                         uint32_t page)
{
    (void)run;
    copy_page(worker, xpd_publish_page(&worker->runner->view, job, worker->runner->slot, page));
}

static void collect_page(xpd_cpu_worker_t *worker, const xpd_job_t *job, uint32_t run,
                         uint32_t page)
{
    (void)run;
    const xpd_cpu_runner_t *runner = worker->runner;
    xpd_copy_t copy = xpd_collect_page(&runner->view, job, runner->slot, page);
    copy.from = xpd_cpu_lacks(runner, copy.source) ? 0 : copy.from;
    copy_page(worker, copy);
}

void xpd_cpu_collective_publish(xpd_cpu_runner_t *runner, const xpd_job_t *job)
{
    const xpd_view_t *view = &runner->view;
    xpd_run_t pages = {0, xpd_publish_pages(view, job)};
    xpd_cpu_do(runner, job, (xpd_cpu_work_t){&pages, 1, XPD_PAGE, publish_page, NULL});
    for (uint32_t send = 0; send < xpd_move_count(job, XPD_SENDS); send++)
        xpd_write_size(view, job, runner->slot, send);
    for (uint32_t vrank = 0; vrank < view->shape.ranks; vrank++)
        xpd_head_collective(view, job, runner->slot, vrank);
}

/* Forced inline, so that a whole block's constant length and width let it be vectorised. */
static inline __attribute__((always_inline)) void max_block(const void *const *terms,
                                                            uint32_t ranks, bool wide,
                                                            int32_t infinity, size_t at,
                                                            size_t length, void *to)
{
    int32_t keys[XPD_BLOCK];
    for (size_t i = 0; i < length; i++)
        keys[i] = INT32_MIN;
    for (uint32_t source = 0; source < ranks; source++) {
        for (size_t i = 0; i < length; i++) {
            uint32_t bits = wide ? ((const uint32_t *)terms[source])[at + i]
                                 : (uint32_t)((const uint16_t *)terms[source])[at + i] << 16;
            int32_t key = xpd_max_key((int32_t)bits, infinity);
            keys[i] = key > keys[i] ? key : keys[i];
        }
    }
    for (size_t i = 0; i < length; i++) {
        uint32_t bits = (uint32_t)xpd_flip_negative(keys[i]);
        if (wide)
            ((uint32_t *)to)[at + i] = bits;
        else
            ((uint16_t *)to)[at + i] = (uint16_t)(bits >> 16);
    }
}

/* A max only picks, so it needs no conversion: 16-bit floats are compared in a word's top half. */
static void take_max(const void *const *terms, uint32_t ranks, uint32_t dtype, size_t count,
                     void *to)
{
    int32_t infinity = dtype == XPD_FP16 ? 0x7c000000 : 0x7f800000;
    size_t at = 0;
    for (; at + XPD_BLOCK <= count; at += XPD_BLOCK)
        if (dtype == XPD_FP32)
            max_block(terms, ranks, true, infinity, at, XPD_BLOCK, to);
        else
            max_block(terms, ranks, false, infinity, at, XPD_BLOCK, to);
    max_block(terms, ranks, dtype == XPD_FP32, infinity, at, count - at, to);
}

static void reduce_block(xpd_cpu_worker_t *worker, const xpd_job_t *job, uint32_t run,
                         uint32_t block)
{
    (void)run;
    const xpd_cpu_runner_t *runner = worker->runner;
    const void *terms[XPD_MAX_RANKS];
    float ones[XPD_MAX_RANKS];
    uint32_t ranks = 0, dtype = job->dtype, at = block * REDUCED_AT_ONCE;
    for (uint32_t source = 0; source < runner->view.shape.ranks; source++) {
        if (xpd_cpu_lacks(runner, source))
            continue;
        terms[ranks] = xpd_vector_from(&runner->view, job, runner->slot, source) + at;
        ones[ranks++] = 1;
    }
    uint32_t bytes = xpd_min((uint32_t)job->out_bytes - at, REDUCED_AT_ONCE);
    uint32_t count = bytes / xpd_dtype_bytes(dtype);
    void *to = (char *)job->at[XPD_ARG_OUT_ROWS] + at;
    if (job->reduce.op == XPD_REDUCE_MAX)
        take_max(terms, ranks, dtype, count, to);
    else
        runner->rows->sum(terms, ones, ranks, dtype, count, to, false);
    xpd_yield_count(&worker->yield, (uint64_t)ranks * bytes);
}

bool xpd_cpu_collective_collect(xpd_cpu_runner_t *runner, const xpd_job_t *job)
{
    const xpd_view_t *view = &runner->view;
    for (uint32_t receive = 0; receive < xpd_move_count(job, XPD_RECEIVES); receive++) {
        if (xpd_cpu_lacks(runner, xpd_move(view, job, XPD_RECEIVES, receive).peer) ||
            xpd_size_matches(view, job, runner->slot, receive))
            continue;
        return xpd_cpu_fail(runner,
                            xpd_size_fault(view, job, runner->slot, runner->epoch, receive));
    }
    xpd_run_t pages = {0, xpd_collect_pages(view, job)};
    xpd_run_t blocks = {0, xpd_ceil_div((uint32_t)job->out_bytes, REDUCED_AT_ONCE)};
    uint64_t block_bytes = (uint64_t)view->shape.ranks * REDUCED_AT_ONCE;
    xpd_cpu_do(runner, job,
               xpd_reduces(job) ? (xpd_cpu_work_t){&blocks, 1, block_bytes, reduce_block, NULL}
                                : (xpd_cpu_work_t){&pages, 1, XPD_PAGE, collect_page, NULL});
    return true;
}
