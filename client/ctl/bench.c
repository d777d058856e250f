/* expertctl bench */
#include "base/text.h"
#include "base/wait.h"
#include "client/ctl/bench/cell.h"
#include "client/ctl/bench/measure.h"
#include "client/ctl/bench/meeting.h"
#include "client/ctl/bench/site.h"
#include "client/ctl/commands.h"
#include "proto/shape.h"

static const char about[] =
    "Times dispatch and combine for each number of ranks and tokens, and checks the results.\n"
    "A time is the median over the replays of the slowest rank's, per call. The floor is a plain\n"
    "copy that moves the fewest bytes that a pair must read and write.\n\n"
    "To span machines, run it on each with the same flags, and its own --socket and --node-rank.";

typedef struct {
    xpd_bench_flags_t shared;
    xpd_list_t ranks, tokens;
    xpd_cell_t cell;
    bool processes, mps;
    int32_t node; /* -1 if not given. */
    const char *group;
    int64_t join_timeout_ns;
    xpd_terms_t terms;
} flags_t;

static void choose_ranks(flags_t *flags)
{
    int32_t nodes = flags->shared.nodes;
    if (nodes == 1)
        flags->ranks = (xpd_list_t){{1, 2, 4}, 3};
    else
        flags->ranks = (xpd_list_t){{nodes, 2 * nodes}, 2 * nodes <= XPD_CELL_MAX_RANKS ? 2 : 1};
}

/* Every flag that bears on the figures. The join of the meeting compares --nodes. */
static void state_terms(flags_t *flags, const xpd_option_t *options)
{
    xpd_terms_add(&flags->terms, &(xpd_option_t){"device", XPD_OPTION_CHOICE, &flags->shared.device,
                                                 .choices = xpd_device_names});
    for (const xpd_option_t *option = options; option->value != &flags->node; option++)
        xpd_terms_add(&flags->terms, option);
}

static bool parse(flags_t *flags, int argc, char **argv, int *exit_status)
{
    xpd_cell_t *cell = &flags->cell;
    const xpd_option_t options[] = {
        {"ranks", XPD_OPTION_LIST, &flags->ranks, "N,...",
         "In all. Default: 1,2,4; with several nodes, one and two for each.", .low = 1,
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
        {"fp8-combine", XPD_OPTION_SWITCH, &cell->fp8_combine,
         .help = "Send the combine's rows as FP8."},
        {"in-place", XPD_OPTION_SWITCH, &cell->in_place,
         .help = "Let a node's ranks read each other's expert outputs where they lie."},
        {"dispatch-in-place", XPD_OPTION_SWITCH, &cell->dispatch_in_place,
         .help = "Let them write by_token rows straight to each other's outputs."},
        {"node-folding", XPD_OPTION_SWITCH, &cell->node_folding,
         .help = "Sum within each node first."},
        {"routing", XPD_OPTION_CHOICE, &cell->routing, .choices = xpd_routing_names,
         .help = "Default: uniform. With one_rank, every token goes to rank 0 alone."},
        {"executor", XPD_OPTION_CHOICE, &cell->executor, .choices = xpd_executor_names,
         .help = "Default: auto, which is daemon on the CPU, and inline on a GPU."},
        {"sms", XPD_OPTION_NUMBER, &cell->sms, "N",
         "Per rank. Default, and limit: an equal share among this command's ranks on the GPU.",
         .low = 1, .high = 1024},
        {"on-failure", XPD_OPTION_CHOICE, &cell->on_failure, .choices = xpd_policy_names,
         .help = "Default: fail."},
        {"memory-budget", XPD_OPTION_BYTES, &cell->memory_budget, "SIZE",
         "For each rank. Default: none.", .high = INT32_MAX},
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
        /* Instances may differ from here on. */
        {"node-rank", XPD_OPTION_NUMBER, &flags->node, "I",
         "Run only node I's ranks, on --socket. Other instances run those of the other --nodes.",
         .low = 0, .high = XPD_MAX_NODES - 1},
        {"group", XPD_OPTION_TEXT, &flags->group, "NAME",
         .help = "The name under which the instances find each other. Default: bench."},
        {"join-timeout", XPD_OPTION_TIME, &flags->join_timeout_ns, "TIME",
         "How long to wait for other instances and ranks to join. Default: 120s.", .low = 1,
         .high = 86400000},
        {.name = NULL},
    };
    if (!xpd_bench_parse(&flags->shared, options, about, argc, argv, exit_status))
        return false;
    if (!flags->ranks.count)
        choose_ranks(flags);
    state_terms(flags, options);
    return true;
}

static xpd_status_t check_nodes(const flags_t *flags)
{
    int nodes = flags->shared.nodes;
    if (flags->node >= nodes)
        return xpd_fail(XPD_ERR_INVALID,
                        "--node-rank %d needs more than --nodes %d: it counts from 0", flags->node,
                        nodes);
    if (flags->node >= 0 && !flags->shared.socket)
        return xpd_fail(XPD_ERR_INVALID, "--node-rank needs the --socket of this node's daemon");
    if (flags->node < 0 && flags->shared.socket && nodes > 1)
        return xpd_fail(XPD_ERR_INVALID,
                        "--socket with --nodes %d needs --node-rank, and an instance on each node",
                        nodes);
    if (flags->node < 0 && flags->group)
        return xpd_fail(XPD_ERR_INVALID, "--group needs --node-rank");
    return flags->group ? xpd_check_name("--group", flags->group) : XPD_OK;
}

/* Lays the cells out as [ranks, tokens]. */
static xpd_status_t plan(const flags_t *flags, xpd_result_t *results)
{
    bool gpu = flags->shared.device == XPD_DEVICE_CUDA;
    if (!gpu && (flags->mps || flags->cell.sms))
        return xpd_fail(XPD_ERR_INVALID, "%s needs --device cuda", flags->mps ? "--mps" : "--sms");
    if (flags->mps && flags->shared.socket)
        return xpd_fail(XPD_ERR_INVALID, "--mps starts its own daemon, so it excludes --socket");
    XPD_TRY(check_nodes(flags));
    for (int i = 0; i < flags->ranks.count * flags->tokens.count; i++) {
        results[i] =
            (xpd_result_t){.cell = flags->cell, .threads = gpu && !flags->processes && !flags->mps};
        results[i].cell.device = flags->shared.device;
        results[i].cell.nodes = flags->shared.nodes;
        results[i].cell.ranks = flags->ranks.values[i / flags->tokens.count];
        results[i].cell.tokens = flags->tokens.values[i % flags->tokens.count];
        XPD_TRY(xpd_cell_complete(&results[i].cell));
    }
    return XPD_OK;
}

static void print_heading(const xpd_result_t *result)
{
    const xpd_cell_t *cell = &result->cell;
    printf("%s, %s executor%s, ranks as %s, %s\n", result->setup.device_name,
           xpd_executor_names[result->setup.executor], result->setup.mps ? " under MPS" : "",
           result->threads ? "threads" : "processes", cell->eager ? "eager calls" : "CUDA graphs");
    printf("hidden %d, top-%d of %d, %s sent as %s, %s%s, %s combine%s%s%s, %s routing\n\n",
           cell->hidden, cell->top_k, cell->experts, xpd_dtype_names[cell->dtype],
           xpd_format_names[cell->format], xpd_layout_names[cell->layout],
           cell->dispatch_in_place ? " in place" : "", xpd_report_combine_names[cell->unfolded],
           cell->node_folding ? " by node" : "", cell->in_place ? " in place" : "",
           cell->fp8_combine ? " in FP8" : "", xpd_routing_names[cell->routing]);
    printf("nodes  ranks  tokens  dispatch_us  combine_us     pair_us    floor_us%s\n",
           result->setup.sms ? "  sms" : "");
}

static void print_row(const xpd_result_t *result)
{
    printf("%5d %6d %7d %12.1f %11.1f %11.1f %11.1f", result->cell.nodes, result->cell.ranks,
           result->cell.tokens, result->us[XPD_STEP_DISPATCH], result->us[XPD_STEP_COMBINE],
           result->us[XPD_STEP_PAIR], result->us[XPD_STEP_FLOOR]);
    if (result->setup.sms)
        printf(" %4d", result->setup.sms);
    putchar('\n');
}

static xpd_status_t run(const flags_t *flags, const xpd_nodes_t *nodes, xpd_meeting_t *meeting,
                        xpd_result_t *results)
{
    int per_team = flags->tokens.count, count = flags->ranks.count * per_team;
    if (xpd_nodes_apart(nodes)) /* Or the others would wait for ranks that can never join. */
        XPD_TRY(xpd_meeting_share(meeting, xpd_measure_probe(flags->shared.device), NULL, 0));
    for (int first = 0; first < count; first += per_team) {
        xpd_status_t status = xpd_measure(nodes, first, results + first, per_team);
        status = xpd_meeting_share(meeting, status, results + first, per_team);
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
    flags_t flags = {.tokens = {{1, 16, 128}, 3}, .cell = xpd_cell_default(), .node = -1};
    int exit_status;
    if (!parse(&flags, argc, argv, &exit_status))
        return exit_status;
    if (plan(&flags, results) != XPD_OK)
        return xpd_bench_refuse(argv[0]);

    xpd_site_t site;
    xpd_meeting_t meeting = {0};
    xpd_status_t status = xpd_site_open(&site, flags.shared.nodes, flags.shared.socket,
                                        flags.node < 0 ? 0 : flags.node, flags.mps);
    site.nodes.join_timeout_ms = (int32_t)(flags.join_timeout_ns / XPD_MS);
    if (status == XPD_OK)
        status = xpd_meeting_open(&meeting, flags.group ? flags.group : "bench", &flags.terms,
                                  &site.nodes);
    if (status == XPD_OK)
        status = run(&flags, &site.nodes, &meeting, results);
    xpd_meeting_close(&meeting);
    return xpd_site_close(&site, argv[0], status);
}
