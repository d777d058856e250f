#include "tests/baselines/load.h"

#include "base/wait.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define TOP_K 2
#define WARM_UPS 2
#define TIMEOUT_MS 20000

/* A BF16 number from 1 to 2, which two halves add up to exactly. */
static uint16_t value(uint64_t seed)
{
    return (uint16_t)(0x3f80 + seed % 127);
}

static xpd_status_t prepare(load_rank_t *me)
{
    const load_t *load = me->load;
    const xpd_config_t config = {
        .size = sizeof config,
        .name = load->name,
        .job = XPD_OWN_JOB,
        .socket = load->nodes->sockets[xpd_nodes_of_rank(load->nodes, me->rank, load->ranks)],
        .rank = me->rank,
        .ranks = load->ranks,
        .experts = load->ranks,
        .top_k = TOP_K,
        .hidden = LOAD_HIDDEN,
        .max_tokens = load->tokens,
        .folded_only = 1,
        .join_timeout_ms = TIMEOUT_MS,
        .timeout_ms = TIMEOUT_MS,
        .priority = load->priority};
    size_t tokens = (size_t)load->tokens, choices = tokens * TOP_K;
    XPD_TRY(xpd_join(&config, &me->group));
    XPD_TRY(xpd_alloc(me->group, tokens * LOAD_ROW_BYTES, (void **)&me->rows));
    XPD_TRY(xpd_alloc(me->group, choices * LOAD_ROW_BYTES, (void **)&me->received));
    XPD_TRY(xpd_alloc(me->group, tokens * LOAD_ROW_BYTES, (void **)&me->combined));
    XPD_TRY(xpd_alloc(me->group, choices * sizeof *me->ids, (void **)&me->ids));
    XPD_TRY(xpd_alloc(me->group, choices * sizeof *me->weights, (void **)&me->weights));
    for (size_t i = 0; i < tokens * LOAD_HIDDEN; i++)
        me->rows[i] = value(i + (size_t)me->rank);
    for (size_t i = 0; i < choices; i++) {
        me->ids[i] = (me->rank + (int)(i % TOP_K) * load->ranks / 2) % load->ranks;
        me->weights[i] = 1.0F / TOP_K;
    }
    return XPD_OK;
}

static xpd_status_t run_pair(const load_rank_t *me)
{
    int32_t tokens = me->load->tokens;
    const xpd_dispatch_in_t in = {.size = sizeof in,
                                  .tokens = tokens,
                                  .rows = me->rows,
                                  .ids = me->ids,
                                  .weights = me->weights};
    const xpd_dispatch_out_t out = {
        .size = sizeof out, .capacity = TOP_K * tokens, .rows = me->received};
    xpd_combine_in_t answers = {.size = sizeof answers, .rows = me->received};
    const xpd_combine_out_t sums = {.size = sizeof sums, .rows = me->combined};
    XPD_TRY(xpd_dispatch(me->group, &in, &out, NULL, &answers.handle));
    XPD_TRY(xpd_combine(me->group, &answers, &sums, NULL));
    return xpd_handle_release(me->group, answers.handle);
}

static xpd_status_t add_sample(samples_t *samples, int64_t ns)
{
    if (samples->count == samples->capacity) {
        int64_t *grown = realloc(samples->ns, (2 * samples->count + 1024) * sizeof *grown);
        if (!grown)
            return xpd_fail(XPD_ERR_NO_MEMORY, "cannot keep %zu times", samples->count);
        *samples = (samples_t){grown, samples->count, 2 * samples->count + 1024};
    }
    samples->ns[samples->count++] = ns;
    return XPD_OK;
}

static xpd_status_t run_pairs(load_rank_t *me)
{
    load_t *load = me->load;
    if (!me->group)
        XPD_TRY(prepare(me));
    /* No rank ends a pair before rank 0 has begun it, so all learn in time which is the last. */
    for (int64_t pair = 1; pair <= load->last_pair; pair++) {
        if (load->pause_ns)
            xpd_sleep_ns(load->pause_ns);
        for (size_t token = 0; token < (size_t)load->tokens; token++) /* So stale rows show. */
            me->rows[token * LOAD_HIDDEN] = value((uint64_t)load->began_at + pair + token);
        int64_t began_at = xpd_now_ns();
        if (me->rank == 0 && began_at >= load->until)
            load->last_pair = pair;
        XPD_TRY(run_pair(me));
        if (me->rank == 0)
            load->ended_at = xpd_now_ns();
        if (me->rank == 0 && load->samples)
            XPD_TRY(add_sample(load->samples, load->ended_at - began_at));
    }
    return XPD_OK;
}

static void *run_rank(void *argument)
{
    load_rank_t *me = argument;
    me->status = run_pairs(me);
    if (me->status != XPD_OK)
        snprintf(me->cause, sizeof me->cause, "%s", xpd_last_error());
    return NULL;
}

void load_start(load_t *load, int64_t until, samples_t *samples)
{
    load->samples = samples;
    load->until = until;
    load->last_pair = INT64_MAX;
    load->began_at = xpd_now_ns();
    for (load->started = 0; load->started < load->ranks; load->started++) {
        load_rank_t *member = &load->members[load->started];
        member->load = load;
        member->rank = load->started;
        if (pthread_create(&member->thread, NULL, run_rank, member) != 0)
            break;
    }
}

xpd_status_t load_finish(load_t *load)
{
    for (int rank = 0; rank < load->started; rank++)
        pthread_join(load->members[rank].thread, NULL);
    if (load->started < load->ranks)
        return xpd_fail(XPD_ERR_SYSTEM, "cannot start a thread for each rank of %s", load->name);
    for (const load_rank_t *member = load->members; member < load->members + load->ranks; member++)
        if (member->status != XPD_OK)
            return xpd_fail(member->status, "%s", member->cause);
    return XPD_OK;
}

xpd_status_t load_check(const load_t *load)
{
    for (const load_rank_t *member = load->members; member < load->members + load->ranks; member++)
        if (memcmp(member->combined, member->rows, load->tokens * LOAD_ROW_BYTES) != 0)
            return xpd_fail(XPD_ERR_MISMATCH, "rank %d of %s got a wrong result", member->rank,
                            load->name);
    return XPD_OK;
}

xpd_status_t load_open(load_t *load)
{
    for (int i = 0; i < WARM_UPS; i++) {
        load_start(load, 0, NULL);
        XPD_TRY(load_finish(load));
    }
    return XPD_OK;
}

void load_close(load_t *load)
{
    for (load_rank_t *member = load->members; member < load->members + load->ranks; member++) {
        xpd_leave(member->group);
        xpd_free(member->rows);
        xpd_free(member->received);
        xpd_free(member->combined);
        xpd_free(member->ids);
        xpd_free(member->weights);
    }
}
