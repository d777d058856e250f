#include "client/ctl/bench/routing.h"

#include "client/ctl/bench/hash.h"
#include "proto/shape.h"

#include <stdlib.h>

static bool padded(const xpd_routing_t *routing)
{
    return routing->cell.layout == XPD_LAYOUT_BY_EXPERT_PADDED;
}

static size_t tokens_per_set(const xpd_cell_t *cell)
{
    return (size_t)cell->ranks * cell->tokens;
}

static void place_experts(xpd_routing_t *routing)
{
    const xpd_cell_t *cell = &routing->cell;
    int expert = 0;
    for (int rank = 0; rank < cell->ranks; rank++) {
        int count = cell->experts / cell->ranks + (rank < cell->experts % cell->ranks);
        while (count--)
            routing->owner[expert++] = rank;
        routing->first_expert[rank + 1] = expert;
    }
}

/* Gives each expert a seeded place in the order of popularity, and sums their shares. */
static void rank_by_popularity(xpd_routing_t *routing)
{
    uint64_t key = xpd_hash_key(routing->cell.seed, XPD_KEY_POPULARITY);
    double *shares = routing->shares;
    for (int e = 0; e < routing->cell.experts; e++) { /* A shuffle from the inside out. */
        uint64_t other = xpd_hash(key, e) % (uint64_t)(e + 1);
        shares[e] = shares[other];
        shares[other] = 1.0 / (e + 1);
    }
    for (int e = 1; e < routing->cell.experts; e++)
        shares[e] += shares[e - 1];
}

static int32_t draw_expert(const xpd_routing_t *routing, uint64_t hash)
{
    const xpd_cell_t *cell = &routing->cell;
    if (cell->routing == XPD_ROUTING_UNIFORM)
        return (int32_t)(hash % (uint64_t)cell->experts);
    if (cell->routing == XPD_ROUTING_ONE_RANK)
        return (int32_t)(hash % xpd_ceil_div(cell->experts, cell->ranks));
    int32_t low = 0, high = cell->experts - 1;
    for (double point = xpd_hash_fraction(hash) * routing->shares[high]; low < high;) {
        int32_t middle = (low + high) / 2;
        if (routing->shares[middle] <= point)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

/* Draws distinct experts. */
static void choose(const xpd_routing_t *routing, int64_t token, xpd_choice_t *choices)
{
    const xpd_cell_t *cell = &routing->cell;
    uint64_t ids = xpd_hash(xpd_hash_key(cell->seed, XPD_KEY_IDS), token);
    uint64_t weights = xpd_hash(xpd_hash_key(cell->seed, XPD_KEY_WEIGHTS), token);
    for (int k = 0, draw = 0; k < cell->top_k; draw++) {
        int32_t expert = draw_expert(routing, xpd_hash(ids, draw));
        int same = 0;
        while (same < k && choices[same].expert != expert)
            same++;
        if (same < k)
            continue;
        float weight = (0.5F + xpd_hash_fraction(xpd_hash(weights, k))) / (float)cell->top_k;
        choices[k++] = (xpd_choice_t){.expert = expert, .weight = weight};
    }
}

/* Numbers each choice's row within its expert, or for BY_TOKEN within its rank. */
static void number_rows(xpd_routing_t *routing, int set, xpd_choice_t *choices)
{
    const xpd_cell_t *cell = &routing->cell;
    int32_t *counts = routing->counts + (size_t)set * cell->experts;
    int32_t *received = routing->received + (size_t)set * cell->ranks;
    for (int k = 0; k < cell->top_k; k++) {
        int rank = routing->owner[choices[k].expert];
        choices[k].row = counts[choices[k].expert]++;
        if (cell->layout != XPD_LAYOUT_BY_TOKEN) {
            received[rank]++;
            continue;
        }
        int first = 0;
        while (routing->owner[choices[first].expert] != rank)
            first++;
        choices[k].row = first < k ? choices[first].row : received[rank]++;
    }
}

static int32_t largest(const int32_t *values, size_t count)
{
    int32_t most = 1;
    for (size_t i = 0; i < count; i++)
        most = values[i] > most ? values[i] : most;
    return most;
}

static int32_t choose_capacity(const xpd_routing_t *routing)
{
    const xpd_cell_t *cell = &routing->cell;
    if (!padded(routing))
        return largest(routing->received, (size_t)cell->sets * cell->ranks);
    if (cell->max_tokens <= XPD_DECODE_TOKENS)
        return cell->ranks * cell->max_tokens;
    /* Room for the worst routing of a prefill would take tens of gigabytes. */
    return (largest(routing->counts, (size_t)cell->sets * cell->experts) + 3) / 4 * 4;
}

static void add_expert_starts(xpd_routing_t *routing, int set)
{
    const xpd_cell_t *cell = &routing->cell;
    const int32_t *counts = routing->counts + (size_t)set * cell->experts;
    int32_t starts[XPD_MAX_EXPERTS] = {0};
    for (int rank = 0; rank < cell->ranks; rank++) {
        int32_t start = 0;
        for (int e = routing->first_expert[rank]; e < routing->first_expert[rank + 1]; e++) {
            starts[e] = start;
            start += padded(routing) ? routing->capacity : counts[e];
        }
    }
    size_t count = tokens_per_set(cell) * cell->top_k;
    for (size_t i = set * count; i < (set + 1) * count; i++)
        routing->choices[i].row += starts[routing->choices[i].expert];
}

xpd_status_t xpd_routing_make(xpd_routing_t *routing, const xpd_cell_t *cell)
{
    size_t tokens = cell->sets * tokens_per_set(cell);
    *routing = (xpd_routing_t){
        .cell = *cell,
        .choices = calloc(tokens * cell->top_k, sizeof(xpd_choice_t)),
        .counts = calloc((size_t)cell->sets * cell->experts, sizeof(int32_t)),
        .received = calloc((size_t)cell->sets * cell->ranks, sizeof(int32_t)),
    };
    if (!routing->choices || !routing->counts || !routing->received)
        return xpd_fail(XPD_ERR_NO_MEMORY, "no memory for the routing of %zu tokens", tokens);
    place_experts(routing);
    rank_by_popularity(routing);
    for (size_t token = 0; token < tokens; token++) {
        xpd_choice_t *choices = routing->choices + token * cell->top_k;
        choose(routing, (int64_t)token, choices);
        number_rows(routing, (int)(token / tokens_per_set(cell)), choices);
    }
    routing->capacity = choose_capacity(routing);
    for (int set = 0; set < cell->sets && cell->layout != XPD_LAYOUT_BY_TOKEN; set++)
        add_expert_starts(routing, set);
    return XPD_OK;
}

void xpd_routing_free(xpd_routing_t *routing)
{
    free(routing->choices);
    free(routing->counts);
    free(routing->received);
}

const xpd_choice_t *xpd_routing_choices(const xpd_routing_t *routing, int set, int rank, int token)
{
    const xpd_cell_t *cell = &routing->cell;
    return routing->choices +
           (((size_t)set * cell->ranks + rank) * cell->tokens + token) * cell->top_k;
}

int xpd_routing_local_experts(const xpd_routing_t *routing, int rank)
{
    return routing->first_expert[rank + 1] - routing->first_expert[rank];
}

size_t xpd_routing_room(const xpd_routing_t *routing, int rank)
{
    return (size_t)routing->capacity * xpd_routing_run_count(routing, rank);
}

int xpd_routing_run_count(const xpd_routing_t *routing, int rank)
{
    return padded(routing) ? xpd_routing_local_experts(routing, rank) : 1;
}

xpd_row_run_t xpd_routing_run(const xpd_routing_t *routing, int set, int rank, int index)
{
    const xpd_cell_t *cell = &routing->cell;
    int32_t count = padded(routing)
                        ? routing->counts[set * cell->experts + routing->first_expert[rank] + index]
                        : routing->received[set * cell->ranks + rank];
    return (xpd_row_run_t){.first = (size_t)index * routing->capacity, .count = (size_t)count};
}

xpd_row_run_t xpd_routing_longest_run(const xpd_routing_t *routing, int rank, int index)
{
    xpd_row_run_t longest = {0};
    for (int set = 0; set < routing->cell.sets; set++) {
        xpd_row_run_t run = xpd_routing_run(routing, set, rank, index);
        if (run.count >= longest.count)
            longest = run;
    }
    return longest;
}
