#include "client/ctl/bench/measure.h"

#include "client/ctl/bench/rank.h"

#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

/* Shared by the ranks and the caller. */
typedef struct {
    const xpd_nodes_t *nodes;
    int first_rank, ranks; /* The team's. */
    int first_cell;
    int64_t rank_ns[XPD_CELL_MAX_RANKS];
    int count;
    xpd_result_t results[];
} sheet_t;

/* Every rank gets the time of the team's slowest. */
static xpd_status_t run_slowest(sheet_t *sheet, const xpd_replay_t *replay, int64_t *slowest)
{
    const xpd_workload_t *work = &replay->rank->work;
    XPD_TRY(xpd_replay_run(replay, &sheet->rank_ns[work->rank]));
    *slowest = 0;
    for (int r = 0; r < work->cell.ranks; r++)
        *slowest = sheet->rank_ns[r] > *slowest ? sheet->rank_ns[r] : *slowest;
    return XPD_OK;
}

static xpd_status_t run_timed(sheet_t *sheet, const xpd_replay_t *replay, double *us)
{
    const xpd_cell_t *cell = &replay->rank->work.cell;
    int64_t ns[XPD_CELL_MAX_REPLAYS];
    for (int i = -xpd_cell_warm_ups(cell); i < cell->replays; i++)
        XPD_TRY(run_slowest(sheet, replay, &ns[i < 0 ? 0 : i]));
    XPD_TRY(xpd_bench_rank_slowest(replay->rank, ns, cell->replays));
    *us = xpd_cell_median_us(cell, ns);
    return XPD_OK;
}

/* Runs pairs on poisoned outputs, and checks what the last one leaves. */
static xpd_status_t run_checked(const xpd_replay_t *replay)
{
    const xpd_bench_rank_t *rank = replay->rank;
    int set = (replay->first_set + replay->steps - 1) % rank->work.cell.sets;
    int64_t ns;
    XPD_TRY(xpd_bench_rank_poison(rank, set));
    XPD_TRY(xpd_replay_run(replay, &ns));
    XPD_TRY(xpd_bench_rank_fetch(rank, set));
    return xpd_workload_check(&rank->work, set);
}

static xpd_status_t time_step(sheet_t *sheet, const xpd_bench_rank_t *rank, xpd_step_t step,
                              xpd_handle_t *kept, xpd_result_t *result)
{
    xpd_replay_t replay = {.rank = rank, .step = step, .steps = result->cell.pairs, .kept = kept};
    xpd_status_t status = xpd_replay_prepare(&replay);
    if (status == XPD_OK)
        status = run_timed(sheet, &replay, &result->us[step]);
    if (status == XPD_OK && step == XPD_STEP_PAIR)
        status = run_checked(&replay);
    xpd_replay_free(&replay);
    return status;
}

static xpd_status_t run_once(xpd_replay_t replay)
{
    int64_t ns;
    xpd_status_t status = xpd_replay_prepare(&replay);
    if (status == XPD_OK)
        status = replay.step == XPD_STEP_PAIR ? run_checked(&replay) : xpd_replay_run(&replay, &ns);
    xpd_replay_free(&replay);
    return status;
}

static xpd_status_t check_sets(const xpd_bench_rank_t *rank, int except)
{
    for (int set = 0; set < rank->work.cell.sets; set++)
        if (set != except)
            XPD_TRY(run_once(
                (xpd_replay_t){.rank = rank, .step = XPD_STEP_PAIR, .first_set = set, .steps = 1}));
    return XPD_OK;
}

static xpd_status_t time_and_check(sheet_t *sheet, const xpd_bench_rank_t *rank,
                                   xpd_result_t *result)
{
    int sets = result->cell.sets;
    xpd_handle_t kept[XPD_CELL_MAX_SETS];
    /* This also faults in every page that the timed calls write. */
    XPD_TRY(run_once(
        (xpd_replay_t){.rank = rank, .step = XPD_STEP_DISPATCH, .steps = sets, .kept = kept}));
    XPD_TRY(time_step(sheet, rank, XPD_STEP_COMBINE, kept, result));
    for (int set = 0; set < sets; set++)
        XPD_TRY(xpd_handle_release(rank->group, kept[set]));
    XPD_TRY(time_step(sheet, rank, XPD_STEP_DISPATCH, NULL, result));
    XPD_TRY(time_step(sheet, rank, XPD_STEP_PAIR, NULL, result));
    XPD_TRY(time_step(sheet, rank, XPD_STEP_FLOOR, NULL, result));
    return check_sets(rank, (result->cell.pairs - 1) % sets); /* The timed pairs' last is done. */
}

static void name_cpu(char name[XPD_DEVICE_NAME_BYTES])
{
    char line[256];
    snprintf(name, XPD_DEVICE_NAME_BYTES, "CPU");
    FILE *file = fopen("/proc/cpuinfo", "re");
    if (!file)
        return;
    while (fgets(line, sizeof line, file) && sscanf(line, "model name : %127[^\n]", name) != 1)
        continue;
    fclose(file);
}

static xpd_status_t describe(const xpd_bench_rank_t *rank, xpd_result_t *result)
{
    xpd_group_info_t info = {.size = sizeof info};
    XPD_TRY(xpd_group_info(rank->group, &info));
    result->setup.executor = (int32_t)info.executor;
    result->capacity = rank->work.routing.capacity;
    if (!rank->gpu) {
        name_cpu(result->setup.device_name);
        return XPD_OK;
    }
    result->setup.sms = info.sms;
    result->setup.mps = rank->gpu->mps;
    return XPD_CUDA(DeviceGetName, result->setup.device_name, XPD_DEVICE_NAME_BYTES,
                    rank->gpu->ordinal);
}

static xpd_status_t measure_cell(sheet_t *sheet, int index, xpd_bench_rank_t *rank)
{
    xpd_result_t result = sheet->results[index];
    char name[XPD_MAX_NAME + 1];
    snprintf(name, sizeof name, "%s-%d", sheet->nodes->name, sheet->first_cell + index);
    XPD_TRY(xpd_bench_rank_open(rank, name));
    XPD_TRY(describe(rank, &result));
    XPD_TRY(xpd_team_barrier(rank->team));
    XPD_TRY(result.untimed ? check_sets(rank, -1) : time_and_check(sheet, rank, &result));
    XPD_TRY(xpd_bench_rank_agree(rank));
    result.checked = true;
    if (rank->work.rank == sheet->first_rank)
        sheet->results[index] = result;
    return XPD_OK;
}

static xpd_status_t run_cell(sheet_t *sheet, int index, xpd_team_t *team, int number,
                             const xpd_gpu_t *gpu, int sms)
{
    xpd_cell_t cell = sheet->results[index].cell;
    if (gpu && (!cell.sms || cell.sms > sms))
        cell.sms = sms;
    xpd_bench_rank_t rank = {.team = team, .nodes = sheet->nodes, .gpu = gpu};
    xpd_status_t status = xpd_workload_make(&rank.work, &cell, number);
    if (status == XPD_OK)
        status = measure_cell(sheet, index, &rank);
    if (status != XPD_OK) /* Before leaving, or a peer could report the loss and hide its cause. */
        xpd_team_fail(team, xpd_fail(status, "rank %d of %d, with %d tokens: %s", number,
                                     cell.ranks, cell.tokens, xpd_last_error()));
    xpd_bench_rank_close(&rank);
    xpd_workload_free(&rank.work);
    return status == XPD_OK ? xpd_team_barrier(team) : status;
}

/*
 * A daemon shares a GPU only among its own ranks. If those of several daemons each took that much,
 * kernels that wait would leave no SM for the ones that they wait for.
 */
static xpd_status_t share_gpu(int member, int members, const xpd_gpu_t **gpu, int *sms)
{
    int gpus;
    XPD_TRY(xpd_gpu_count(&gpus));
    XPD_TRY(xpd_gpu_open(member % gpus, gpu));
    int sharers = members / gpus + (member % gpus < members % gpus);
    *sms = (*gpu)->sms / sharers;
    if (*sms == 0)
        return xpd_fail(XPD_ERR_INVALID, "%d ranks share a GPU that has only %d SMs", sharers,
                        (*gpu)->sms);
    return XPD_OK;
}

static xpd_status_t run_rank(xpd_team_t *team, int rank, void *context)
{
    sheet_t *sheet = context;
    const xpd_gpu_t *gpu = NULL;
    int sms = 0;
    if (sheet->results[0].cell.device == XPD_DEVICE_CUDA)
        XPD_TRY(share_gpu(rank - sheet->first_rank, sheet->ranks, &gpu, &sms));
    int entered = xpd_gpu_enter(gpu);
    xpd_status_t status = XPD_OK;
    for (int i = 0; i < sheet->count && status == XPD_OK; i++)
        status = run_cell(sheet, i, team, rank, gpu, sms);
    xpd_gpu_exit(gpu, entered);
    return status;
}

static xpd_status_t open_gpu(xpd_team_t *team, int rank, void *context)
{
    (void)team, (void)context;
    const xpd_gpu_t *gpu;
    int sms;
    return share_gpu(rank, 1, &gpu, &sms);
}

xpd_status_t xpd_measure_probe(int32_t device)
{
    return device == XPD_DEVICE_CUDA ? xpd_team_run(0, 1, false, open_gpu, NULL) : XPD_OK;
}

xpd_status_t xpd_measure(const xpd_nodes_t *nodes, int first, xpd_result_t *results, int count)
{
    size_t bytes = count * sizeof *results;
    void *memory;
    XPD_TRY(xpd_team_share(sizeof(sheet_t) + bytes, &memory));
    sheet_t *sheet = memory;
    sheet->nodes = nodes;
    sheet->first_rank = xpd_nodes_first_rank(nodes, nodes->first, results->cell.ranks);
    sheet->ranks = xpd_nodes_first_rank(nodes, nodes->end, results->cell.ranks) - sheet->first_rank;
    sheet->first_cell = first;
    sheet->count = count;
    memcpy(sheet->results, results, bytes);
    xpd_status_t status =
        xpd_team_run(sheet->first_rank, sheet->ranks, results->threads, run_rank, sheet);
    memcpy(results, sheet->results, bytes);
    munmap(sheet, sizeof(sheet_t) + bytes);
    return status;
}
