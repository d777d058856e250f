/*
 * The CPU kernels of one rank. The daemon starts a step only when it need not wait, so they keep
 * their progress in the control page alone.
 */
#ifndef XPD_KERNELS_CPU_RUNNER_H
#define XPD_KERNELS_CPU_RUNNER_H

#include "base/wait.h"
#include "kernels/collective.h"
#include "kernels/cpu/rows.h"
#include "kernels/cpu/yield.h"
#include "kernels/terms.h"
#include "proto/record.h"

/* Routing a choice takes about as long as copying this many bytes. */
#define XPD_CHOICE_COST 128UL

typedef struct xpd_cpu_runner xpd_cpu_runner_t;

/* What a thread needs to move a runner's rows. */
typedef struct {
    const xpd_cpu_runner_t *runner;
    xpd_yield_t yield;
    /* In a dispatch's collect: by expert, the rows of so many sources. XPD_NONE starts afresh. */
    uint32_t counted, earlier[XPD_MAX_EXPERTS];
    xpd_columns_t columns;
    /* For the partial sums of one token: at most one for each choice, and half as many again. */
    alignas(64) char sums[XPD_MAX_HIDDEN * sizeof(float) * XPD_MAX_TOP_K * 3 / 2];
    /* In a quantised combine, whose unpacked terms take the place of sums by rank. */
    alignas(64) char unpacked[XPD_MAX_HIDDEN * sizeof(float)], packed[2 * XPD_MAX_HIDDEN];
} xpd_cpu_worker_t;

/* Addresses whose bytes have yet to land. */
typedef struct {
    const char *first, *end;
} xpd_gap_t;

/* How far early collects have come in each run of an epoch's. A daemon's successor starts afresh.
 */
typedef struct {
    uint64_t epoch;
    uint32_t reached[XPD_MAX_RANKS];
} xpd_head_start_t;

struct xpd_cpu_runner {
    xpd_view_t view;
    const xpd_view_t *latest; /* It may gain in-place areas. */
    const xpd_cpu_rows_t *rows;
    uint32_t threads;

    /* The step being taken. */
    uint64_t epoch, origin;
    uint32_t slot, chunk;
    xpd_job_t side; /* A combine's job for its side data. */
    xpd_fault_t skipped;
    bool streams;                         /* What it writes is too large for the cache. */
    uint32_t lacking[XPD_MAX_RANKS / 32]; /* A bit for each rank. Fixed as the step starts. */
    uint32_t lacking_terms[XPD_MAX_RANKS / 32];
    bool early; /* It is a first collect, of which only a part can be done. */
    uint32_t gap_count;
    xpd_gap_t gaps[XPD_MAX_RANKS];
    xpd_head_start_t head_starts[XPD_MAX_DEPTH];

    /* Scratch, which workers only read. */
    uint32_t by_expert[XPD_MAX_EXPERTS], starts[XPD_MAX_EXPERTS];
    uint32_t tokens[XPD_MAX_RANKS], choices[XPD_MAX_RANKS], by_node[XPD_MAX_RANKS];
    xpd_run_t runs[XPD_MAX_RANKS], node_runs[XPD_MAX_RANKS];
    xpd_intake_t intakes[XPD_MAX_RANKS];
    xpd_portion_t portions[XPD_MAX_COUNTED_RANKS];

    xpd_cpu_worker_t own; /* The executor's. */
};

/* workers.c */
/* A step's rows: runs of items, which threads may take in any order. */
typedef struct {
    const xpd_run_t *runs;
    uint32_t run_count;
    uint64_t item_bytes; /* About what one moves. */
    void (*take)(xpd_cpu_worker_t *, const xpd_job_t *, uint32_t run, uint32_t item);
    /* If there are other nodes, it is called for each item in order, once that has been taken. */
    void (*ship)(const xpd_cpu_runner_t *, const xpd_job_t *, uint32_t run, uint32_t item);
} xpd_cpu_work_t;

void xpd_cpu_do(xpd_cpu_runner_t *runner, const xpd_job_t *job, xpd_cpu_work_t work);

/* early.c */
void xpd_cpu_find_gaps(xpd_cpu_runner_t *runner, const xpd_job_t *job);
bool xpd_cpu_has_landed(const xpd_cpu_runner_t *runner, const xpd_job_t *job, const char *row);
/* Cuts one of a collect's runs down to what is not yet done, and if it is early, to what can be. */
xpd_run_t xpd_cpu_due(xpd_cpu_runner_t *runner, const xpd_job_t *job, uint32_t run, xpd_run_t items,
                      bool (*has_landed)(const xpd_cpu_runner_t *, const xpd_job_t *, uint32_t run,
                                         uint32_t item));

static inline uint32_t xpd_run_length(xpd_run_t run)
{
    return run.first < run.end ? run.end - run.first : 0;
}

/*
 * One step of an operation each. The first publish heads every reader's parcel. A collect starts
 * with the headers checked, and returns false if it has failed the rank.
 */
void xpd_cpu_dispatch_publish(xpd_cpu_runner_t *runner, const xpd_job_t *job);
bool xpd_cpu_dispatch_collect(xpd_cpu_runner_t *runner, const xpd_job_t *job);
void xpd_cpu_combine_publish(xpd_cpu_runner_t *runner, const xpd_job_t *job);
void xpd_cpu_combine_relay(xpd_cpu_runner_t *runner, const xpd_job_t *job);
bool xpd_cpu_combine_collect(xpd_cpu_runner_t *runner, const xpd_job_t *job);
void xpd_cpu_weights_publish(xpd_cpu_runner_t *runner, const xpd_job_t *job);
bool xpd_cpu_weights_collect(xpd_cpu_runner_t *runner, const xpd_job_t *job);
void xpd_cpu_collective_publish(xpd_cpu_runner_t *runner, const xpd_job_t *job);
bool xpd_cpu_collective_collect(xpd_cpu_runner_t *runner, const xpd_job_t *job);

/* A combine's last chunk, and the received tokens that it answers of a source in this one. */
uint32_t xpd_cpu_last_chunk(const xpd_cpu_runner_t *runner, const xpd_job_t *job);
xpd_run_t xpd_cpu_answered(const xpd_cpu_runner_t *runner, const xpd_job_t *job, uint32_t source);

static inline bool xpd_cpu_lacks(const xpd_cpu_runner_t *runner, uint32_t rank)
{
    return xpd_has_bit(runner->lacking, rank);
}

/* The handle's choice, with an expert and a rank that exist. */
static inline xpd_sent_t xpd_cpu_sent(const xpd_view_t *view, const xpd_job_t *job, uint32_t token,
                                      uint32_t k)
{
    xpd_sent_t sent = XPD_LOAD(xpd_sent_t, xpd_sent(job, token) + k);
    sent.expert = (int16_t)((uint32_t)sent.expert < job->experts ? sent.expert : -1);
    sent.rank = (uint16_t)xpd_min(sent.rank, view->shape.ranks - 1);
    return sent;
}

/* About what a received token has in a dispatch's output, if routing is even. */
static inline uint64_t xpd_cpu_token_bytes(const xpd_view_t *view, const xpd_job_t *job)
{
    bool one = xpd_layout_is(job->layout, XPD_IS_BY_TOKEN);
    return (uint64_t)job->stride * (one ? 1 : job->top_k / xpd_larger(view->shape.ranks, 1) + 1);
}

static inline bool xpd_cpu_fail(const xpd_cpu_runner_t *runner, xpd_fault_t fault)
{
    xpd_control_fail((xpd_control_t *)runner->view.control, &fault);
    return false;
}

/* Call it once the chunk is labelled, and before its rows are written. */
static inline void xpd_cpu_begin_shipping(const xpd_cpu_runner_t *runner)
{
    const xpd_view_t *view = &runner->view;
    /* Downwards, since the shipper looks at each node's first. Pairs with its acquire. */
    for (uint32_t vrank = view->shape.ranks; vrank-- > view->locals;) {
        xpd_inbox_t *inbox = xpd_inbox_to(view, runner->slot, vrank);
        xpd_release(&inbox->filled, 0);
        xpd_release(&inbox->progress, xpd_position(runner->epoch, xpd_relay_step(runner->chunk)));
    }
}

/* Says that a reader's parcel is written up to that row. */
static inline void xpd_cpu_filled(const xpd_cpu_runner_t *runner, uint32_t vrank, uint32_t end)
{
    if (xpd_is_remote(&runner->view, vrank))
        xpd_release(&xpd_inbox_to(&runner->view, runner->slot, vrank)->filled,
                    xpd_promise(runner->epoch, end));
}

/* Sums of rows, which a combine's steps share. */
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

static inline void xpd_cpu_sum(xpd_cpu_worker_t *worker, const xpd_job_t *job, const xpd_sum_t *sum,
                               void *to, bool streams)
{
    worker->runner->rows->sum(sum->rows, sum->weights, sum->count, job->dtype, job->hidden, to,
                              streams);
    xpd_yield_count(&worker->yield, (1ULL + sum->count) * job->row_bytes);
}

static inline void xpd_cpu_pack(const xpd_cpu_worker_t *worker, const xpd_job_t *job,
                                const char *row, char *to)
{
    worker->runner->rows->quantise(row, job->dtype, job->hidden, XPD_COMBINE_FORMAT, 0,
                                   (uint8_t *)to, (uint32_t *)(to + xpd_exponents_offset(job)));
}

/* A ring's row as a term. If it is packed, that is in `*room`, which moves on. */
static inline const char *xpd_cpu_read(const xpd_cpu_worker_t *worker, const xpd_job_t *job,
                                       const char *row, char **room)
{
    if (!row || !xpd_job_packs(job))
        return row;
    char *to = *room;
    worker->runner->rows->unpack((const uint8_t *)row,
                                 (const uint8_t *)row + xpd_exponents_offset(job), job->dtype,
                                 job->hidden, to);
    *room += xpd_round_up(job->row_bytes, 64);
    return to;
}

/* Sums into a ring's row. */
static inline void xpd_cpu_answer(xpd_cpu_worker_t *worker, const xpd_job_t *job,
                                  const xpd_sum_t *sum, char *to, bool streams)
{
    bool packs = xpd_job_packs(job);
    xpd_cpu_sum(worker, job, sum, packs ? worker->unpacked : to, streams && !packs);
    if (packs)
        xpd_cpu_pack(worker, job, worker->unpacked, to);
}

#endif
