/* expertctl demo */
#include "client/ctl/bench/cell.h"
#include "client/ctl/bench/measure.h"
#include "client/ctl/bench/site.h"
#include "client/ctl/commands.h"
#include "client/ctl/scenario/scenario.h"
#include "proto/shape.h"

static const char about[] =
    "Starts private daemons and some ranks. They dispatch tokens to each other's experts and\n"
    "combine the results, in several layouts and formats, and check what they get.\n"
    "With --scenario they act out a slowdown instead, and the daemons' records explain it.\n"
    "With --pool, clients share servers of experts, of which one is killed under load.";

static const struct {
    xpd_dtype_t dtype;
    xpd_format_t format;
    xpd_layout_t layout;
    bool unfolded;
} rounds[] = {
    {XPD_BF16, XPD_FORMAT_PLAIN, XPD_LAYOUT_BY_EXPERT, false},
    {XPD_BF16, XPD_FORMAT_FP8, XPD_LAYOUT_BY_EXPERT_PADDED, false},
    {XPD_FP16, XPD_FORMAT_FP8_UE8M0, XPD_LAYOUT_BY_EXPERT_PADDED, true},
    {XPD_BF16, XPD_FORMAT_PREQUANTISED, XPD_LAYOUT_BY_TOKEN, false},
    {XPD_FP32, XPD_FORMAT_PLAIN, XPD_LAYOUT_BY_EXPERT, true},
};

enum { ROUNDS = sizeof rounds / sizeof *rounds };

static xpd_status_t plan(const xpd_bench_flags_t *flags, int32_t ranks, xpd_result_t *results)
{
    if (flags->socket && flags->nodes > 1)
        return xpd_fail(XPD_ERR_INVALID, "--nodes starts private daemons, so it excludes --socket; "
                                         "expertctl bench --node-rank spans running ones");
    if (!ranks)
        ranks = flags->nodes > 4 ? flags->nodes : 4;
    for (int i = 0; i < ROUNDS; i++) {
        results[i] = (xpd_result_t){.cell = {.nodes = flags->nodes,
                                             .ranks = ranks,
                                             .tokens = 32,
                                             .max_tokens = 32,
                                             .hidden = 2048,
                                             .experts = 32,
                                             .top_k = 4,
                                             .dtype = (int32_t)rounds[i].dtype,
                                             .format = (int32_t)rounds[i].format,
                                             .layout = (int32_t)rounds[i].layout,
                                             .unfolded = rounds[i].unfolded,
                                             .device = flags->device,
                                             .sets = 2,
                                             .pairs = 2,
                                             .replays = 3,
                                             .seed = i}};
        XPD_TRY(xpd_cell_complete(&results[i].cell));
    }
    return XPD_OK;
}

static xpd_status_t print_table(const xpd_result_t *results)
{
    const xpd_cell_t *cell = &results->cell;
    if (cell->nodes == 1)
        printf("One expertd");
    else
        printf("%d nodes, each an expertd on loopback,", cell->nodes);
    printf(" and %d rank %s on %s.\n", cell->ranks, cell->ranks == 1 ? "process" : "processes",
           results->setup.device_name);
    printf("Each rank sends %d tokens of %d channels, each to %d of %d experts, and combines the "
           "results.\n\n",
           cell->tokens, cell->hidden, cell->top_k, cell->experts);
    puts("dtype     sent as       layout            combine      pair_us  result");
    for (const xpd_result_t *result = results; result < results + ROUNDS; result++) {
        cell = &result->cell;
        printf("%-9s %-13s %-17s %-9s %10.1f  correct\n", xpd_dtype_names[cell->dtype],
               xpd_format_names[cell->format], xpd_layout_names[cell->layout],
               xpd_report_combine_names[cell->unfolded], result->us[XPD_STEP_PAIR]);
    }
    puts("\nEvery rank's rows, scales and sums match an independent reference.");
    if (cell->device == XPD_DEVICE_CUDA && !results->setup.mps && cell->ranks > 1)
        puts("Without MPS, processes that share a GPU take turns, which costs milliseconds.");
    printf("To measure speed: expertctl bench --device %s\n", xpd_device_names[cell->device]);
    return xpd_report_flush();
}

static int play_scenario(const char *name, const xpd_bench_flags_t *flags, int32_t ranks)
{
    const xpd_scenario_t *scenario;
    xpd_status_t status = xpd_scenario_find(name, &scenario);
    if (status == XPD_OK &&
        (ranks || flags->nodes > 1 || flags->socket || flags->device != XPD_DEVICE_CPU))
        status = xpd_fail(XPD_ERR_INVALID, "--scenario has its own daemons and CPU ranks, so it "
                                           "excludes --ranks, --nodes, --socket and --device");
    return status == XPD_OK ? xpd_scenario_play(scenario, flags->json) : xpd_bench_refuse("demo");
}

int xpd_ctl_demo(int argc, char **argv)
{
    xpd_bench_flags_t flags = {0};
    int32_t ranks = 0;
    const char *scenario = NULL;
    bool pool = false;
    const xpd_option_t options[] = {
        {"ranks", XPD_OPTION_NUMBER, &ranks, "N",
         "In all. Default: 4, or the nodes if they are more.", .low = 1,
         .high = XPD_CELL_MAX_RANKS},
        {"scenario", XPD_OPTION_TEXT, &scenario, "NAME",
         .help = "idle, slow-link, late-rank, ring or marks; or A to E for those."},
        {"pool", XPD_OPTION_SWITCH, &pool, .help = "Kill a pool's server under checked load."},
        {.name = NULL},
    };
    int exit_status;
    if (!xpd_bench_parse(&flags, options, about, argc, argv, &exit_status))
        return exit_status;
    if (pool && (scenario || ranks || flags.json || flags.device != XPD_DEVICE_CPU ||
                 (flags.socket && flags.nodes > 1))) {
        xpd_set_error("--pool has its own CPU processes, so it takes only --nodes or --socket");
        return xpd_bench_refuse(argv[0]);
    }
    if (pool)
        return xpd_ctl_pool_demo(flags.nodes, flags.socket);
    if (scenario)
        return play_scenario(scenario, &flags, ranks);
    xpd_result_t results[ROUNDS];
    if (plan(&flags, ranks, results) != XPD_OK)
        return xpd_bench_refuse(argv[0]);

    xpd_site_t site;
    xpd_status_t status = xpd_site_open(&site, flags.nodes, flags.socket, 0, false);
    if (status == XPD_OK)
        status = xpd_measure(&site.nodes, 0, results, ROUNDS);
    if (status == XPD_OK)
        status = flags.json ? xpd_report_json(results, ROUNDS) : print_table(results);
    return xpd_site_close(&site, argv[0], status);
}
