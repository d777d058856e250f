#include "client/ctl/bench/measure.h"

#include "base/wait.h"
#include "client/ctl/bench/check.h"

#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* Shared by the ranks and the caller. */
typedef struct {
    const char *socket;
    char name[64]; /* Other benchmarks may use the same daemon. */
    int64_t rank_ns[XPD_CELL_MAX_RANKS];
    int count;
    xpd_result_t results[];
} sheet_t;

/* Every rank gets the slowest one's time. */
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
    for (int set = 0; set < sets; set++)
        if (set != (result->cell.pairs - 1) % sets) /* The timed pairs' last is done. */
            XPD_TRY(run_once(
                (xpd_replay_t){.rank = rank, .step = XPD_STEP_PAIR, .first_set = set, .steps = 1}));
    return XPD_OK;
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
    result->executor = (int32_t)info.executor;
    result->capacity = rank->work.routing.capacity;
    if (!rank->gpu) {
        name_cpu(result->device_name);
        return XPD_OK;
    }
    result->sms = info.sms;
    result->mps = rank->gpu->mps;
    return XPD_CUDA(DeviceGetName, result->device_name, XPD_DEVICE_NAME_BYTES, rank->gpu->ordinal);
}

static xpd_status_t measure_cell(sheet_t *sheet, int index, xpd_bench_rank_t *rank)
{
    xpd_result_t result = sheet->results[index];
    char name[XPD_MAX_NAME + 1];
    snprintf(name, sizeof name, "%s-%d", sheet->name, index);
    XPD_TRY(xpd_bench_rank_open(rank, sheet->socket, name));
    XPD_TRY(describe(rank, &result));
    XPD_TRY(xpd_team_barrier(rank->team));
    XPD_TRY(time_and_check(sheet, rank, &result));
    XPD_TRY(xpd_team_barrier(rank->team));
    result.checked = true;
    if (rank->work.rank == 0)
        sheet->results[index] = result;
    return XPD_OK;
}

static xpd_status_t run_cell(sheet_t *sheet, int index, xpd_team_t *team, int number,
                             const xpd_gpu_t *gpu)
{
    xpd_cell_t cell = sheet->results[index].cell;
    xpd_bench_rank_t rank = {.team = team, .gpu = gpu};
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

static xpd_status_t run_rank(xpd_team_t *team, int number, void *context)
{
    sheet_t *sheet = context;
    const xpd_gpu_t *gpu = NULL;
    if (sheet->results[0].cell.device == XPD_DEVICE_CUDA) {
        int gpus;
        XPD_TRY(xpd_gpu_count(&gpus));
        XPD_TRY(xpd_gpu_open(number % gpus, &gpu));
    }
    int entered = xpd_gpu_enter(gpu);
    xpd_status_t status = XPD_OK;
    for (int i = 0; i < sheet->count && status == XPD_OK; i++)
        status = run_cell(sheet, i, team, number, gpu);
    xpd_gpu_exit(gpu, entered);
    return status;
}

xpd_status_t xpd_measure(const char *socket, xpd_result_t *results, int count)
{
    size_t bytes = count * sizeof *results;
    void *memory;
    XPD_TRY(xpd_team_share(sizeof(sheet_t) + bytes, &memory));
    sheet_t *sheet = memory;
    sheet->socket = socket;
    sheet->count = count;
    snprintf(sheet->name, sizeof sheet->name, "bench-%d-%llx", (int)getpid(),
             (unsigned long long)xpd_now_ns());
    memcpy(sheet->results, results, bytes);
    xpd_status_t status = xpd_team_run(results->cell.ranks, results->threads, run_rank, sheet);
    memcpy(results, sheet->results, bytes);
    munmap(sheet, sizeof(sheet_t) + bytes);
    return status;
}
