/* Times and checks one cell of `expertctl bench --device cpu` on MPI. Start it with mpirun. */
#include "base/options.h"
#include "base/wait.h"
#include "client/ctl/bench/rank.h"
#include "kernels/cpu/rows.h"
#include "tests/baselines/alltoall.h"

#include <stdlib.h>
#include <string.h>

enum { DISPATCH = 1, COMBINE = 2 };

static void require(xpd_status_t status, int rank)
{
    if (status == XPD_OK)
        return;
    fprintf(stderr, "mpi_pair: rank %d: %s\n", rank, xpd_last_error());
    MPI_Abort(MPI_COMM_WORLD, 1);
    abort();
}

static xpd_status_t parse(xpd_cell_t *cell, int *spoil, int argc, char **argv)
{
    static const char *const outputs[] = {"nothing", "rows", "scales", "counts", "combined", NULL};
    static const int arrays[] = {-1, XPD_ARRAY_ROWS, XPD_ARRAY_SCALES, XPD_ARRAY_COUNTS,
                                 XPD_ARRAY_COMBINED};
    int32_t output = 0;
    const xpd_option_t options[] = {
        {"tokens", XPD_OPTION_NUMBER, &cell->tokens, .low = 1, .high = XPD_MAX_TOKENS},
        {"hidden", XPD_OPTION_NUMBER, &cell->hidden, .low = 1, .high = XPD_MAX_HIDDEN},
        {"experts", XPD_OPTION_NUMBER, &cell->experts, .low = 1, .high = XPD_MAX_EXPERTS},
        {"top-k", XPD_OPTION_NUMBER, &cell->top_k, .low = 1, .high = XPD_MAX_TOP_K},
        {"pairs", XPD_OPTION_NUMBER, &cell->pairs, .low = 1, .high = XPD_CELL_MAX_PAIRS},
        {"replays", XPD_OPTION_NUMBER, &cell->replays, .low = 1, .high = XPD_CELL_MAX_REPLAYS},
        {"sets", XPD_OPTION_NUMBER, &cell->sets, .low = 1, .high = XPD_CELL_MAX_SETS},
        {"seed", XPD_OPTION_NUMBER, &cell->seed, .low = 0, .high = INT32_MAX},
        /* Flips one bit of an output, to test the check that this shares with expertctl. */
        {"spoil", XPD_OPTION_CHOICE, &output, .choices = outputs},
        {.name = NULL},
    };
    XPD_TRY(xpd_options_parse(options, argc, argv));
    *spoil = arrays[output];
    XPD_TRY(xpd_check_range("ranks", cell->ranks, 1, XPD_CELL_MAX_RANKS));
    return xpd_cell_complete(cell);
}

static void run_step(alltoall_t *all, int step, int set)
{
    if (step & DISPATCH)
        alltoall_dispatch(all, set);
    if (step & COMBINE)
        alltoall_combine(all, set);
}

static double time_step(alltoall_t *all, int step)
{
    const xpd_cell_t *cell = &all->work->cell;
    int64_t slowest[XPD_CELL_MAX_REPLAYS];
    for (int replay = -xpd_cell_warm_ups(cell); replay < cell->replays; replay++) {
        MPI_Barrier(MPI_COMM_WORLD);
        int64_t start = xpd_now_ns();
        for (int i = 0; i < cell->pairs; i++)
            run_step(all, step, i % cell->sets);
        int64_t ns = xpd_now_ns() - start;
        MPI_Allreduce(&ns, &slowest[replay < 0 ? 0 : replay], 1, MPI_INT64_T, MPI_MAX,
                      MPI_COMM_WORLD);
    }
    return xpd_cell_median_us(cell, slowest);
}

static xpd_status_t check(alltoall_t *all, int spoil)
{
    const xpd_workload_t *work = all->work;
    for (int set = 0; set < work->cell.sets; set++) {
        for (int a = XPD_ARRAY_ROWS; a < XPD_ARRAY_COUNT; a++)
            memset(work->host[a], XPD_POISON, work->bytes[a]);
        run_step(all, DISPATCH | COMBINE, set);
        if (spoil >= 0 && work->bytes[spoil] > 1)
            work->host[spoil][1] ^= 0x40;
        XPD_TRY(xpd_workload_check(work, set));
    }
    return XPD_OK;
}

static void measure(alltoall_t *all, int spoil)
{
    const xpd_cell_t *cell = &all->work->cell;
    for (int set = 0; set < cell->sets; set++)
        alltoall_dispatch(all, set);
    double combine = time_step(all, COMBINE);
    double dispatch = time_step(all, DISPATCH);
    double pair = time_step(all, DISPATCH | COMBINE);
    require(check(all, spoil), all->work->rank);
    MPI_Barrier(MPI_COMM_WORLD);
    if (all->work->rank == 0)
        printf("{\"results\": [{\"ranks\": %d, \"tokens\": %d, \"dispatch_us\": %.3f, "
               "\"combine_us\": %.3f, \"pair_us\": %.3f, \"checked\": true, \"simd\": \"%s\"}]}\n",
               cell->ranks, cell->tokens, dispatch, combine, pair, xpd_cpu_rows()->name);
}

int main(int argc, char **argv)
{
    static xpd_workload_t work;
    static alltoall_t all;
    xpd_cell_t cell = xpd_cell_default();
    cell.tokens = XPD_DECODE_TOKENS;
    int rank, spoil;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &cell.ranks);
    require(parse(&cell, &spoil, argc, argv), rank);
    require(xpd_workload_make(&work, &cell, rank), rank);
    for (int a = 0; a < XPD_ARRAY_COUNT; a++)
        work.host[a] = alltoall_alloc(work.bytes[a]);
    xpd_workload_fill(&work);
    alltoall_open(&all, &work);

    measure(&all, spoil);

    alltoall_close(&all);
    for (int a = 0; a < XPD_ARRAY_COUNT; a++)
        free(work.host[a]);
    xpd_workload_free(&work);
    MPI_Finalize();
    return 0;
}
