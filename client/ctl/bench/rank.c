#include "client/ctl/bench/rank.h"

#include "proto/shape.h"

#include <stdlib.h>
#include <string.h>

#define TIMEOUT_MS 60000
#define PAST_CACHE_BYTES ((size_t)256 << 20) /* Rotating over more than this changes nothing. */

xpd_status_t xpd_bench_rank_copy(const xpd_bench_rank_t *rank, void *to, const void *from,
                                 size_t bytes)
{
    if (bytes && rank->gpu)
        return XPD_CUDA(MemcpyAsync, (uintptr_t)to, (uintptr_t)from, bytes, rank->stream);
    if (bytes && to != from)
        memcpy(to, from, bytes);
    return XPD_OK;
}

static xpd_status_t spoil(const xpd_bench_rank_t *rank, void *memory, size_t bytes)
{
    if (bytes && rank->gpu)
        return XPD_CUDA(MemsetD8Async, (uintptr_t)memory, XPD_POISON, bytes, rank->stream);
    if (bytes)
        memset(memory, XPD_POISON, bytes);
    return XPD_OK;
}

static xpd_status_t finish(const xpd_bench_rank_t *rank)
{
    return rank->gpu ? XPD_CUDA(StreamSynchronize, rank->stream) : XPD_OK;
}

/* The bytes of an array in the in-place area, or 0. Rank 0 has the most experts. */
static size_t area_bytes(const xpd_workload_t *work, int array)
{
    size_t rows = xpd_round_up(xpd_routing_room(&work->routing, 0), 16); /* For the alignment. */
    if (array == XPD_ARRAY_EXPERT_ROWS && work->cell.in_place)
        return rows * work->pool.plain_bytes;
    return array == XPD_ARRAY_ROWS && work->cell.dispatch_in_place ? rows * work->pool.sent_bytes
                                                                   : 0;
}

static xpd_status_t join(xpd_bench_rank_t *rank, const char *name)
{
    const xpd_cell_t *cell = &rank->work.cell;
    int node = xpd_nodes_of_rank(rank->nodes, rank->work.rank, cell->ranks);
    xpd_config_t config = {.size = sizeof config,
                           .name = name,
                           .job = XPD_OWN_JOB,
                           .socket = rank->nodes->sockets[node],
                           .rank = rank->work.rank,
                           .ranks = cell->ranks,
                           .experts = cell->experts,
                           .top_k = cell->top_k,
                           .hidden = cell->hidden,
                           .max_tokens = cell->max_tokens,
                           .dtype = (xpd_dtype_t)cell->dtype,
                           .device = (xpd_device_t)cell->device,
                           .executor = (xpd_executor_t)cell->executor,
                           .on_failure = (xpd_on_failure_t)cell->on_failure,
                           .memory_budget = (size_t)cell->memory_budget,
                           .folded_only = !cell->unfolded,
                           .node_folding = cell->node_folding,
                           .gpu = rank->gpu ? rank->gpu->ordinal : 0,
                           .sms = cell->sms,
                           .join_timeout_ms = rank->nodes->join_timeout_ms,
                           .timeout_ms = TIMEOUT_MS,
                           .interrupted = xpd_team_stopping,
                           .context = rank->team};
    config.in_place_bytes =
        area_bytes(&rank->work, XPD_ARRAY_EXPERT_ROWS) + area_bytes(&rank->work, XPD_ARRAY_ROWS);
    return xpd_join(&config, &rank->group);
}

static xpd_status_t allocate(const xpd_bench_rank_t *rank, size_t bytes, uint8_t **memory)
{
    void *made;
    XPD_TRY(xpd_alloc(rank->group, bytes, &made));
    *memory = made;
    return XPD_OK;
}

static xpd_status_t allocate_arrays(xpd_bench_rank_t *rank)
{
    xpd_workload_t *work = &rank->work;
    size_t in_area = 0;
    for (int a = 0; a < XPD_ARRAY_COUNT; a++) {
        if (!work->bytes[a])
            continue;
        if (area_bytes(work, a)) {
            if (!rank->area)
                XPD_TRY(xpd_in_place_area(rank->group, &rank->area));
            rank->device[a] = (uint8_t *)rank->area + in_area;
            in_area += area_bytes(work, a);
        } else {
            XPD_TRY(allocate(rank, work->bytes[a], &rank->device[a]));
        }
        work->host[a] = rank->gpu ? calloc(1, work->bytes[a]) : rank->device[a];
        if (!work->host[a])
            return xpd_fail(XPD_ERR_NO_MEMORY, "no %zu bytes of host memory", work->bytes[a]);
    }
    return XPD_OK;
}

static xpd_status_t allocate_floor(xpd_bench_rank_t *rank)
{
    xpd_floor_t *floor = &rank->floor;
    /* A copy reads and writes each of its bytes. */
    floor->bytes[0] = xpd_workload_dispatch_bytes(&rank->work) / 2;
    floor->bytes[1] = xpd_workload_combine_bytes(&rank->work) / 2;
    for (int i = 0; i < 2; i++)
        floor->part_bytes[i] = xpd_round_up(floor->bytes[i], 4096);
    size_t slot = floor->part_bytes[0] + floor->part_bytes[1];
    floor->sources = 1;
    while (floor->sources < rank->work.cell.sets && floor->sources * slot < PAST_CACHE_BYTES)
        floor->sources++;
    XPD_TRY(allocate(rank, (floor->sources + 1) * slot, &floor->slots));
    return spoil(rank, floor->slots, (floor->sources + 1) * slot); /* Faults its pages in. */
}

static xpd_status_t upload(const xpd_bench_rank_t *rank)
{
    const xpd_workload_t *work = &rank->work;
    for (int a = 0; a < XPD_ARRAY_EXPERT_ROWS; a++)
        XPD_TRY(xpd_bench_rank_copy(rank, rank->device[a], work->host[a], work->bytes[a]));
    for (int i = 0; i < xpd_routing_run_count(&work->routing, work->rank); i++) {
        xpd_row_run_t run = xpd_routing_longest_run(&work->routing, work->rank, i);
        size_t at = run.first * work->pool.plain_bytes;
        XPD_TRY(xpd_bench_rank_copy(rank, rank->device[XPD_ARRAY_EXPERT_ROWS] + at,
                                    work->host[XPD_ARRAY_EXPERT_ROWS] + at,
                                    run.count * work->pool.plain_bytes));
    }
    return finish(rank);
}

xpd_status_t xpd_bench_rank_open(xpd_bench_rank_t *rank, const char *name)
{
    if (rank->gpu) {
        XPD_TRY(XPD_CUDA(StreamCreate, &rank->stream, XPD_CU_STREAM_NON_BLOCKING));
        XPD_TRY(XPD_CUDA(EventCreate, &rank->start, 0));
        XPD_TRY(XPD_CUDA(EventCreate, &rank->end, 0));
    }
    XPD_TRY(join(rank, name));
    XPD_TRY(allocate_arrays(rank));
    XPD_TRY(allocate_floor(rank));
    if (xpd_nodes_apart(rank->nodes))
        XPD_TRY(allocate(rank, rank->work.cell.replays * sizeof(float), &rank->times));
    xpd_workload_fill(&rank->work);
    return upload(rank);
}

void xpd_bench_rank_close(xpd_bench_rank_t *rank)
{
    xpd_leave(rank->group); /* First, because it ends any kernel that still waits. */
    for (int a = 0; a < XPD_ARRAY_COUNT; a++) {
        if (!area_bytes(&rank->work, a))
            xpd_free(rank->device[a]);
        if (rank->gpu)
            free(rank->work.host[a]);
    }
    xpd_free(rank->area);
    xpd_free(rank->floor.slots);
    xpd_free(rank->times);
    if (rank->start)
        xpd_cuda.EventDestroy(rank->start);
    if (rank->end)
        xpd_cuda.EventDestroy(rank->end);
    if (rank->stream)
        xpd_cuda.StreamDestroy(rank->stream);
}

xpd_status_t xpd_bench_rank_line_up(const xpd_bench_rank_t *rank)
{
    return xpd_nodes_apart(rank->nodes) ? xpd_barrier(rank->group, rank->stream) : XPD_OK;
}

/* Between the team's barriers, because a copy from pageable memory may wait for the whole GPU. */
static xpd_status_t reduce_times(const xpd_bench_rank_t *rank, int count)
{
    const xpd_all_reduce_t call = {sizeof call,   rank->times, rank->times,
                                   (size_t)count, XPD_FP32,    .op = XPD_REDUCE_MAX};
    XPD_TRY(xpd_team_barrier(rank->team));
    XPD_TRY(xpd_all_reduce(rank->group, &call, rank->stream));
    XPD_TRY(xpd_wait(rank->group, rank->stream));
    return xpd_team_barrier(rank->team);
}

xpd_status_t xpd_bench_rank_slowest(const xpd_bench_rank_t *rank, int64_t *ns, int count)
{
    if (!xpd_nodes_apart(rank->nodes))
        return XPD_OK;
    float times[XPD_CELL_MAX_REPLAYS];
    for (int i = 0; i < count; i++)
        times[i] = (float)ns[i];
    XPD_TRY(xpd_bench_rank_copy(rank, rank->times, times, count * sizeof *times));
    XPD_TRY(finish(rank));
    XPD_TRY(reduce_times(rank, count));
    XPD_TRY(xpd_bench_rank_copy(rank, times, rank->times, count * sizeof *times));
    XPD_TRY(finish(rank));
    for (int i = 0; i < count; i++)
        ns[i] = (int64_t)times[i];
    return XPD_OK;
}

xpd_status_t xpd_bench_rank_agree(const xpd_bench_rank_t *rank)
{
    XPD_TRY(xpd_team_barrier(rank->team));
    XPD_TRY(xpd_bench_rank_line_up(rank));
    XPD_TRY(xpd_wait(rank->group, rank->stream));
    return xpd_team_barrier(rank->team);
}

typedef xpd_status_t visit_t(const xpd_bench_rank_t *rank, int array, size_t at, size_t bytes);

/* Visits the outputs, less the unused rows: in a padded layout those are nearly all. */
static xpd_status_t visit_outputs(const xpd_bench_rank_t *rank, int set, visit_t *visit)
{
    const xpd_workload_t *work = &rank->work;
    size_t row_bytes = work->pool.sent_bytes;
    for (int i = 0; i < xpd_routing_run_count(&work->routing, work->rank); i++) {
        xpd_row_run_t run = xpd_routing_run(&work->routing, set, work->rank, i);
        XPD_TRY(visit(rank, XPD_ARRAY_ROWS, run.first * row_bytes, run.count * row_bytes));
    }
    for (int a = XPD_ARRAY_ROWS + 1; a < XPD_ARRAY_COUNT; a++)
        if (work->bytes[a])
            XPD_TRY(visit(rank, a, 0, work->bytes[a]));
    return finish(rank);
}

static xpd_status_t poison_part(const xpd_bench_rank_t *rank, int array, size_t at, size_t bytes)
{
    return spoil(rank, rank->device[array] + at, bytes);
}

static xpd_status_t fetch_part(const xpd_bench_rank_t *rank, int array, size_t at, size_t bytes)
{
    return xpd_bench_rank_copy(rank, rank->work.host[array] + at, rank->device[array] + at, bytes);
}

xpd_status_t xpd_bench_rank_poison(const xpd_bench_rank_t *rank, int set)
{
    return visit_outputs(rank, set, poison_part);
}

xpd_status_t xpd_bench_rank_fetch(const xpd_bench_rank_t *rank, int set)
{
    return visit_outputs(rank, set, fetch_part);
}
