#include "client/ctl/bench/workload.h"

#include "proto/shape.h"

#include <string.h>

#define SET_ALIGNMENT 256 /* As if each set were allocated apart. */

static bool prequantised(const xpd_workload_t *work)
{
    return work->cell.format == XPD_FORMAT_PREQUANTISED;
}

static size_t token_bytes(const xpd_workload_t *work)
{
    return prequantised(work) ? work->pool.sent_bytes : work->pool.plain_bytes;
}

static size_t token_scale_bytes(const xpd_workload_t *work)
{
    return prequantised(work) ? work->pool.scale_bytes : 0;
}

static void size_per_set(xpd_workload_t *work, xpd_bench_array_t array, size_t per_token)
{
    work->set_bytes[array] = xpd_round_up(work->cell.tokens * per_token, SET_ALIGNMENT);
    work->bytes[array] = work->cell.sets * work->set_bytes[array];
}

static void size_arrays(xpd_workload_t *work)
{
    const xpd_cell_t *cell = &work->cell;
    const xpd_pool_t *pool = &work->pool;
    size_t room = xpd_routing_room(&work->routing, work->rank);
    size_t experts = (size_t)xpd_routing_local_experts(&work->routing, work->rank);
    size_per_set(work, XPD_ARRAY_TOKENS, token_bytes(work));
    size_per_set(work, XPD_ARRAY_TOKEN_SCALES, token_scale_bytes(work));
    size_per_set(work, XPD_ARRAY_IDS, cell->top_k * sizeof(int64_t));
    size_per_set(work, XPD_ARRAY_WEIGHTS, cell->top_k * sizeof(float));
    work->bytes[XPD_ARRAY_GLOBAL_SCALE] = pool->traits & XPD_IS_TWO_LEVEL ? sizeof(float) : 0;
    work->bytes[XPD_ARRAY_EXPERT_ROWS] = room * pool->plain_bytes;
    work->bytes[XPD_ARRAY_ROWS] = room * pool->sent_bytes;
    work->bytes[XPD_ARRAY_SCALES] = room * pool->scale_words * sizeof(uint32_t);
    work->bytes[XPD_ARRAY_COUNTS] = experts * sizeof(int32_t);
    work->bytes[XPD_ARRAY_COMBINED] = cell->tokens * pool->plain_bytes;
    if (cell->layout == XPD_LAYOUT_BY_EXPERT)
        work->bytes[XPD_ARRAY_OFFSETS] = experts * sizeof(int32_t);
    if (cell->layout == XPD_LAYOUT_BY_TOKEN) {
        work->bytes[XPD_ARRAY_LOCAL_IDS] = room * cell->top_k * sizeof(int64_t);
        work->bytes[XPD_ARRAY_LOCAL_WEIGHTS] = room * cell->top_k * sizeof(float);
    }
}

xpd_status_t xpd_workload_make(xpd_workload_t *work, const xpd_cell_t *cell, int rank)
{
    *work = (xpd_workload_t){.cell = *cell, .rank = rank};
    XPD_TRY(xpd_routing_make(&work->routing, cell));
    XPD_TRY(xpd_pool_make(&work->pool, cell));
    size_arrays(work);
    return XPD_OK;
}

void xpd_workload_free(xpd_workload_t *work)
{
    xpd_routing_free(&work->routing);
    xpd_pool_free(&work->pool);
}

static void *input(const xpd_workload_t *work, xpd_bench_array_t array, int set, size_t offset)
{
    return work->host[array] + set * work->set_bytes[array] + offset;
}

static void fill_token(const xpd_workload_t *work, int set, int token)
{
    size_t block = xpd_pool_token(&work->pool, set, work->rank, token);
    void *row = input(work, XPD_ARRAY_TOKENS, set, token * token_bytes(work));
    if (prequantised(work))
        xpd_pool_sent(&work->pool, block, row,
                      input(work, XPD_ARRAY_TOKEN_SCALES, set, token * token_scale_bytes(work)));
    else
        memcpy(row, xpd_pool_plain(&work->pool, block), token_bytes(work));

    const xpd_choice_t *choices = xpd_routing_choices(&work->routing, set, work->rank, token);
    int64_t *ids = input(work, XPD_ARRAY_IDS, set, 0);
    float *weights = input(work, XPD_ARRAY_WEIGHTS, set, 0);
    for (int k = 0; k < work->cell.top_k; k++) {
        ids[token * work->cell.top_k + k] = choices[k].expert;
        weights[token * work->cell.top_k + k] = choices[k].weight;
    }
}

void xpd_workload_fill(const xpd_workload_t *work)
{
    const xpd_pool_t *pool = &work->pool;
    for (int set = 0; set < work->cell.sets; set++)
        for (int token = 0; token < work->cell.tokens; token++)
            fill_token(work, set, token);
    if (work->bytes[XPD_ARRAY_GLOBAL_SCALE])
        *(float *)work->host[XPD_ARRAY_GLOBAL_SCALE] = XPD_POOL_GLOBAL_SCALE;
    for (int i = 0; i < xpd_routing_run_count(&work->routing, work->rank); i++) {
        xpd_row_run_t run = xpd_routing_longest_run(&work->routing, work->rank, i);
        for (size_t row = run.first; row < run.first + run.count; row++)
            memcpy(work->host[XPD_ARRAY_EXPERT_ROWS] + row * pool->plain_bytes,
                   xpd_pool_plain(pool, xpd_pool_expert_row(pool, work->rank, row)),
                   pool->plain_bytes);
    }
}

size_t xpd_workload_scale_index(const xpd_workload_t *work, size_t row, size_t word)
{
    size_t words = work->pool.scale_words, capacity = (size_t)work->routing.capacity;
    if (work->cell.layout != XPD_LAYOUT_BY_EXPERT_PADDED)
        return row * words + word;
    return (row / capacity * words + word) * capacity + row % capacity;
}

static size_t received_bytes(const xpd_workload_t *work, size_t per_row)
{
    size_t rows = 0;
    for (int set = 0; set < work->cell.sets; set++)
        rows += (size_t)work->routing.received[set * work->cell.ranks + work->rank];
    return rows * per_row / (size_t)work->cell.sets;
}

size_t xpd_workload_dispatch_bytes(const xpd_workload_t *work)
{
    return work->cell.tokens * (token_bytes(work) + token_scale_bytes(work)) +
           received_bytes(work, work->pool.sent_bytes + work->pool.scale_bytes);
}

size_t xpd_workload_combine_bytes(const xpd_workload_t *work)
{
    return received_bytes(work, work->pool.plain_bytes) + work->bytes[XPD_ARRAY_COMBINED];
}
