#include "client/ctl/bench/cell.h"

#include "base/wait.h"
#include "proto/shape.h"

#include <stdlib.h>

const char *const xpd_routing_names[] = {"uniform", "zipf", "one_rank", NULL};

xpd_cell_t xpd_cell_default(void)
{
    return (xpd_cell_t){.nodes = 1,
                        .hidden = 7168,
                        .experts = 256,
                        .top_k = 8,
                        .dtype = XPD_BF16,
                        .format = XPD_FORMAT_FP8,
                        .layout = XPD_LAYOUT_BY_EXPERT_PADDED,
                        .seed = 1};
}

static void choose_method(xpd_cell_t *cell)
{
    bool prefill = cell->tokens > XPD_DECODE_TOKENS;
    bool gpu = cell->device == XPD_DEVICE_CUDA;
    if (!cell->max_tokens)
        cell->max_tokens = prefill ? cell->tokens : XPD_DECODE_TOKENS;
    if (!cell->sets)
        cell->sets = prefill ? 2 : 8;
    if (!cell->pairs && gpu)
        cell->pairs = prefill ? 8 : 48;
    if (!cell->pairs)
        cell->pairs = prefill ? 2 : 8;
    if (!cell->replays)
        cell->replays = gpu ? 21 : 7;
    if (!gpu)
        cell->eager = true;
}

xpd_status_t xpd_cell_complete(xpd_cell_t *cell)
{
    choose_method(cell);
    if (cell->nodes > cell->ranks)
        return xpd_fail(XPD_ERR_INVALID,
                        "--nodes %d is more than --ranks %d, but every node needs a rank",
                        cell->nodes, cell->ranks);
    if (cell->tokens > cell->max_tokens)
        return xpd_fail(XPD_ERR_INVALID, "--tokens %d is more than --max-tokens %d", cell->tokens,
                        cell->max_tokens);
    if (cell->top_k > cell->experts)
        return xpd_fail(XPD_ERR_INVALID,
                        "--top-k %d is more than --experts %d, but a token's experts are distinct",
                        cell->top_k, cell->experts);
    int32_t first_run = (int32_t)xpd_ceil_div(cell->experts, cell->ranks);
    if (cell->routing == XPD_ROUTING_ONE_RANK && cell->top_k > first_run)
        return xpd_fail(
            XPD_ERR_INVALID,
            "--routing one_rank needs %d distinct experts on rank 0, but with %d ranks it has %d",
            cell->top_k, cell->ranks, first_run);
    if (cell->unfolded && cell->layout == XPD_LAYOUT_BY_TOKEN)
        return xpd_fail(XPD_ERR_INVALID, "--combine unfolded needs a row for each choice, which "
                                         "--layout by_token does not have");
    xpd_shape_t shape = {.ranks = (uint32_t)cell->ranks,
                         .experts = (uint32_t)cell->experts,
                         .top_k = (uint32_t)cell->top_k,
                         .hidden = (uint32_t)cell->hidden,
                         .max_tokens = (uint32_t)cell->max_tokens,
                         .dtype = (uint32_t)cell->dtype,
                         .device = (uint32_t)cell->device,
                         .executor = (uint32_t)cell->executor,
                         .on_failure = (uint32_t)cell->on_failure,
                         .depth = 1};
    return xpd_shape_check(&shape, NULL);
}

int xpd_cell_warm_ups(const xpd_cell_t *cell)
{
    return cell->device == XPD_DEVICE_CUDA ? 3 : 1;
}

double xpd_cell_median_us(const xpd_cell_t *cell, int64_t *replay_ns)
{
    xpd_sort_times((uint64_t *)replay_ns, (size_t)cell->replays);
    int64_t twice = replay_ns[(cell->replays - 1) / 2] + replay_ns[cell->replays / 2];
    return (double)twice / 2000 / cell->pairs;
}
