/* expertctl size */
#include "client/ctl/commands.h"
#include "client/ctl/rpc.h"
#include "proto/shape.h"

static const char about[] =
    "Prints the memory that a group takes for each rank, as a tenant's quota counts it. It needs\n"
    "no daemon. On a GPU the figure is an upper bound, and includes pinned host memory.";

static void print(const xpd_config_t *config, int32_t node_ranks, size_t bytes, bool json)
{
    size_t node_bytes = bytes * (size_t)node_ranks;
    if (json) {
        printf("{\"rank_bytes\": %zu, \"node_ranks\": %d, \"node_bytes\": %zu}\n", bytes,
               node_ranks, node_bytes);
        return;
    }
    printf("Each rank takes %s (%zu bytes).\n", XPD_SIZE(bytes), bytes);
    printf("A node with %d of the %d ranks takes %s (%zu bytes).\n", node_ranks, config->ranks,
           XPD_SIZE(node_bytes), node_bytes);
}

int xpd_ctl_size(int argc, char **argv)
{
    xpd_config_t config = {.size = sizeof config};
    int32_t node_ranks = 0, dtype = XPD_BF16, device = XPD_DEVICE_CPU;
    int64_t budget = 0, exchange_bytes = 0, in_place_bytes = 0;
    bool folded_only = false, node_folding = false, json = false, help = false;
    const xpd_option_t options[] = {
        {"ranks", XPD_OPTION_NUMBER, &config.ranks, "N", "Required", 1, .high = XPD_MAX_RANKS},
        {"experts", XPD_OPTION_NUMBER, &config.experts, "N", "Required", 1,
         .high = XPD_MAX_EXPERTS},
        {"top-k", XPD_OPTION_NUMBER, &config.top_k, "N", "Required", 1, .high = XPD_MAX_TOP_K},
        {"hidden", XPD_OPTION_NUMBER, &config.hidden, "N", "Required", 1, .high = XPD_MAX_HIDDEN},
        {"max-tokens", XPD_OPTION_NUMBER, &config.max_tokens, "N", "Required", 1,
         .high = XPD_MAX_TOKENS},
        {"node-ranks", XPD_OPTION_NUMBER, &node_ranks, "N", "Ranks on the node. Default: all", 1,
         .high = XPD_MAX_RANKS},
        {"dtype", XPD_OPTION_CHOICE, &dtype, .help = "Default: bfloat16",
         .choices = xpd_dtype_names},
        {"device", XPD_OPTION_CHOICE, &device, .help = "Default: cpu", .choices = xpd_device_names},
        {"depth", XPD_OPTION_NUMBER, &config.depth, "N", "Default: 2", 1, .high = XPD_MAX_DEPTH},
        {"folded-only", XPD_OPTION_SWITCH, &folded_only, .help = "No unfolded combines"},
        {"node-folding", XPD_OPTION_SWITCH, &node_folding,
         .help = "Combines sum within each node first"},
        {"exchange-bytes", XPD_OPTION_BYTES, &exchange_bytes, "SIZE", "Default: up to 1MiB",
         .high = XPD_MAX_EXCHANGE_BYTES >> 10},
        {"in-place-bytes", XPD_OPTION_BYTES, &in_place_bytes, "SIZE",
         "The area for calls in place. Default: none", .high = XPD_MAX_IN_PLACE_BYTES >> 10},
        {"memory-budget", XPD_OPTION_BYTES, &budget, "SIZE", "For each rank. Default: none",
         .high = INT32_MAX},
        {"json", XPD_OPTION_SWITCH, &json, .help = "Print JSON"},
        {"help", XPD_OPTION_SWITCH, &help, .help = "Print this and exit"},
        {.name = NULL},
    };
    xpd_status_t status = xpd_options_parse(options, argc, argv);
    if (help)
        return xpd_ctl_help(argv[0], about, options);
    for (const xpd_option_t *option = options; status == XPD_OK && option->value != &node_ranks;
         option++)
        if (*(const int32_t *)option->value == 0)
            status = xpd_fail(XPD_ERR_INVALID, "size needs --%s", option->name);
    config.dtype = (xpd_dtype_t)dtype;
    config.device = (xpd_device_t)device;
    config.folded_only = folded_only;
    config.node_folding = node_folding;
    config.exchange_bytes = (size_t)exchange_bytes;
    config.in_place_bytes = (size_t)in_place_bytes;
    config.memory_budget = (size_t)budget;
    size_t bytes = 0;
    if (status == XPD_OK)
        status = xpd_group_bytes(&config, node_ranks, &bytes);
    if (status != XPD_OK)
        return xpd_ctl_complain(status == XPD_ERR_INVALID ? XPD_EXIT_USAGE : XPD_EXIT_FAILURE);
    print(&config, node_ranks ? node_ranks : config.ranks, bytes, json);
    return XPD_EXIT_OK;
}
