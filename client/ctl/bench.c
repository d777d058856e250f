/* expertctl bench */
#include "client/ctl/bench/flags.h"
#include "client/ctl/bench/report.h"
#include "client/ctl/bench/site.h"
#include "client/ctl/commands.h"
#include "proto/shape.h"

static const char about[] =
    "Times dispatch and combine for each number of ranks and tokens, and checks the results.\n"
    "A time is the median over the replays of the slowest rank's, per call. The floor is a plain\n"
    "copy that moves the fewest bytes that a pair must read and write.";

typedef struct {
    xpd_bench_flags_t shared;
    xpd_list_t ranks, tokens;
    xpd_cell_t cell;
    bool processes, mps;
} flags_t;

static bool parse(flags_t *flags, int argc, char **argv, int *exit_status)
{
    xpd_cell_t *cell = &flags->cell;
    const xpd_option_t options[] = {
        {"ranks", XPD_OPTION_LIST, &flags->ranks, "N,...", "Default: 1,2,4.", .low = 1,
         .high = XPD_CELL_MAX_RANKS},
        {"tokens", XPD_OPTION_LIST, &flags->tokens, "N,...", "Per rank. Default: 1,16,128.",
         .low = 1, .high = XPD_MAX_TOKENS},
        {"max-tokens", XPD_OPTION_NUMBER, &cell->max_tokens, "N",
         "The group's limit. Default: 128, or the tokens if they are more.", .low = 1,
         .high = XPD_MAX_TOKENS},
        {"hidden", XPD_OPTION_NUMBER, &cell->hidden, "N", "Default: 7168.", .low = 1,
         .high = XPD_MAX_HIDDEN},
        {"experts", XPD_OPTION_NUMBER, &cell->experts, "N", "Default: 256.", .low = 1,
         .high = XPD_MAX_EXPERTS},
        {"top-k", XPD_OPTION_NUMBER, &cell->top_k, "N", "Default: 8.", .low = 1,
         .high = XPD_MAX_TOP_K},
        {"dtype", XPD_OPTION_CHOICE, &cell->dtype, .choices = xpd_dtype_names,
         .help = "Default: bfloat16."},
        {"format", XPD_OPTION_CHOICE, &cell->format, .choices = xpd_format_names,
         .help = "How dispatched rows travel. Default: fp8."},
        {"layout", XPD_OPTION_CHOICE, &cell->layout, .choices = xpd_layout_names,
         .help = "Default: by_expert_padded, which gets column-major scales."},
        {"combine", XPD_OPTION_CHOICE, &cell->unfolded, .choices = xpd_report_combine_names,
         .help = "Default: folded."},
        {"executor", XPD_OPTION_CHOICE, &cell->executor, .choices = xpd_executor_names,
         .help = "Default: auto, which is daemon on the CPU and under MPS, and otherwise inline."},
        {"sms", XPD_OPTION_NUMBER, &cell->sms, "N", "Per rank. Default: an equal share of the GPU.",
         .low = 1, .high = 1024},
        {"pairs", XPD_OPTION_NUMBER, &cell->pairs, "N",
         "Calls in a replay. Default: 48 on cuda and 8 on the CPU; past 128 tokens, 8 and 2.",
         .low = 1, .high = XPD_CELL_MAX_PAIRS},
        {"replays", XPD_OPTION_NUMBER, &cell->replays, "N", "Default: 21 on cuda, 7 on the CPU.",
         .low = 1, .high = XPD_CELL_MAX_REPLAYS},
        {"sets", XPD_OPTION_NUMBER, &cell->sets, "N",
         "Inputs that the calls rotate over. Default: 8; past 128 tokens, 2.", .low = 1,
         .high = XPD_CELL_MAX_SETS},
        {"seed", XPD_OPTION_NUMBER, &cell->seed, "N", "Default: 1.", .low = 0, .high = INT32_MAX},
        {"eager", XPD_OPTION_SWITCH, &cell->eager,
         .help = "Make the calls one by one, as on the CPU, instead of replaying a CUDA graph."},
        {"processes", XPD_OPTION_SWITCH, &flags->processes,
         .help = "Make each rank a process, as on the CPU, instead of a thread."},
        {"mps", XPD_OPTION_SWITCH, &flags->mps,
         .help = "Run the daemon and the ranks, as processes, under a private MPS server."},
        {.name = NULL},
    };
    return xpd_bench_parse(&flags->shared, options, about, argc, argv, exit_status);
}

/* Lays the cells out as [ranks, tokens]. */
static xpd_status_t plan(const flags_t *flags, xpd_result_t *results)
{
    bool gpu = flags->shared.device == XPD_DEVICE_CUDA;
    if (!gpu && (flags->mps || flags->cell.sms))
        return xpd_fail(XPD_ERR_INVALID, "%s needs --device cuda", flags->mps ? "--mps" : "--sms");
    if (flags->mps && flags->shared.socket)
        return xpd_fail(XPD_ERR_INVALID, "--mps starts its own daemon, so it excludes --socket");
    for (int i = 0; i < flags->ranks.count * flags->tokens.count; i++) {
        results[i] =
            (xpd_result_t){.cell = flags->cell, .threads = gpu && !flags->processes && !flags->mps};
        results[i].cell.device = flags->shared.device;
        results[i].cell.ranks = flags->ranks.values[i / flags->tokens.count];
        results[i].cell.tokens = flags->tokens.values[i % flags->tokens.count];
        XPD_TRY(xpd_cell_complete(&results[i].cell));
    }
    return XPD_OK;
}

static void print_heading(const xpd_result_t *result)
{
    const xpd_cell_t *cell = &result->cell;
    printf("%s, %s executor%s, ranks as %s, %s\n", result->device_name,
           xpd_executor_names[result->executor], result->mps ? " under MPS" : "",
           result->threads ? "threads" : "processes", cell->eager ? "eager calls" : "CUDA graphs");
    printf("hidden %d, top-%d of %d, %s sent as %s, %s, %s combine\n\n", cell->hidden, cell->top_k,
           cell->experts, xpd_dtype_names[cell->dtype], xpd_format_names[cell->format],
           xpd_layout_names[cell->layout], xpd_report_combine_names[cell->unfolded]);
    printf("ranks  tokens  dispatch_us  combine_us     pair_us    floor_us%s\n",
           result->sms ? "  sms" : "");
}

static void print_row(const xpd_result_t *result)
{
    printf("%5d %7d %12.1f %11.1f %11.1f %11.1f", result->cell.ranks, result->cell.tokens,
           result->us[XPD_STEP_DISPATCH], result->us[XPD_STEP_COMBINE], result->us[XPD_STEP_PAIR],
           result->us[XPD_STEP_FLOOR]);
    if (result->sms)
        printf(" %4d", result->sms);
    putchar('\n');
}

static xpd_status_t run(const flags_t *flags, const char *socket, xpd_result_t *results)
{
    int per_team = flags->tokens.count, count = flags->ranks.count * per_team;
    for (int first = 0; first < count; first += per_team) {
        xpd_status_t status = xpd_measure(socket, results + first, per_team);
        for (int i = first; !flags->shared.json && i < first + per_team && results[i].checked;
             i++) {
            if (i == 0)
                print_heading(results);
            print_row(&results[i]);
        }
        XPD_TRY(xpd_report_flush());
        XPD_TRY(status);
    }
    return flags->shared.json ? xpd_report_json(results, count) : XPD_OK;
}

int xpd_ctl_bench(int argc, char **argv)
{
    static xpd_result_t results[XPD_LIST_MAX * XPD_LIST_MAX];
    flags_t flags = {
        .ranks = {{1, 2, 4}, 3}, .tokens = {{1, 16, 128}, 3}, .cell = xpd_cell_default()};
    int exit_status;
    if (!parse(&flags, argc, argv, &exit_status))
        return exit_status;
    if (plan(&flags, results) != XPD_OK)
        return xpd_bench_refuse(argv[0]);

    xpd_site_t site;
    xpd_status_t status = xpd_site_open(&site, flags.shared.socket, flags.mps);
    if (status == XPD_OK)
        status = run(&flags, site.socket, results);
    return xpd_site_close(&site, argv[0], status);
}
