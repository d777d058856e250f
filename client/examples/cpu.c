/*
 * One rank of a small MoE layer on the CPU. Start expertd, then one process for each rank:
 *
 *   export EXPERTD_SOCKET=/tmp/expertd.sock EXPERTD_JOB=example
 *   expertd &
 *   example_cpu 0 2 & example_cpu 1 2
 */
#include <expertd.h>

#include <stdio.h>
#include <stdlib.h>

enum { EXPERTS = 8, TOP_K = 2, HIDDEN = 64, TOKENS = 16, MOST_RANKS = 8 };
enum { CAPACITY = MOST_RANKS * TOKENS * TOP_K };

static float x[TOKENS][HIDDEN], weights[TOKENS][TOP_K], result[TOKENS][HIDDEN];
static int32_t ids[TOKENS][TOP_K];

static void check(xpd_status_t status)
{
    if (status != XPD_OK) {
        fprintf(stderr, "%s: %s\n", xpd_status_name(status), xpd_last_error());
        exit(1);
    }
}

/* Expert e multiplies its rows by e + 1. */
static void run_layer(xpd_group_t *group)
{
    xpd_group_info_t info = {.size = sizeof info};
    check(xpd_group_info(group, &info));
    /* Any memory will do, but the daemon's own saves a copy. */
    void *memory;
    check(xpd_alloc(group, sizeof(float[CAPACITY][HIDDEN]), &memory));
    float(*rows)[HIDDEN] = memory;

    int32_t counts[EXPERTS], offsets[EXPERTS];
    xpd_handle_t handle;
    xpd_dispatch_in_t tokens = {
        .size = sizeof tokens, .tokens = TOKENS, .rows = x, .ids = ids, .weights = &weights[0][0]};
    xpd_dispatch_out_t batch = {.size = sizeof batch,
                                .capacity = CAPACITY,
                                .rows = rows,
                                .counts = counts,
                                .offsets = offsets};
    check(xpd_dispatch(group, &tokens, &batch, NULL, &handle));

    for (int e = 0; e < info.local_expert_count; e++)
        for (int row = offsets[e]; row < offsets[e] + counts[e]; row++)
            for (int i = 0; i < HIDDEN; i++)
                rows[row][i] *= (float)(info.local_experts[e] + 1);

    xpd_combine_in_t answers = {.size = sizeof answers, .handle = handle, .rows = rows};
    xpd_combine_out_t sums = {.size = sizeof sums, .rows = result};
    check(xpd_combine(group, &answers, &sums, NULL));
    check(xpd_handle_release(group, handle));
    check(xpd_free(memory));
}

static int32_t number(const char *text)
{
    char *end;
    long value = strtol(text, &end, 10);
    return end != text && !*end && value >= 0 && value <= MOST_RANKS ? (int32_t)value : -1;
}

int main(int argc, char **argv)
{
    if (argc != 3 || number(argv[1]) < 0 || number(argv[2]) < 0) {
        fprintf(stderr, "usage: %s RANK RANKS (at most %d)\n", argv[0], MOST_RANKS);
        return 2;
    }
    xpd_config_t config = {
        .size = sizeof config,
        .name = "example",
        .rank = number(argv[1]),
        .ranks = number(argv[2]),
        .experts = EXPERTS,
        .top_k = TOP_K,
        .hidden = HIDDEN,
        .max_tokens = TOKENS,
        .dtype = XPD_FP32,
    };
    for (int t = 0; t < TOKENS; t++) {
        for (int i = 0; i < HIDDEN; i++)
            x[t][i] = (float)((config.rank * TOKENS + t) * HIDDEN + i);
        for (int k = 0; k < TOP_K; k++) {
            ids[t][k] = (config.rank + t + 3 * k) % EXPERTS;
            weights[t][k] = k ? 0.25F : 0.75F;
        }
    }

    xpd_group_t *group;
    check(xpd_join(&config, &group));
    run_layer(group);
    xpd_leave(group);

    /* These numbers need no rounding, so the result is exact. */
    int wrong = 0;
    for (int t = 0; t < TOKENS; t++) {
        float gain = 0;
        for (int k = 0; k < TOP_K; k++)
            gain += weights[t][k] * (float)(ids[t][k] + 1);
        for (int i = 0; i < HIDDEN; i++)
            wrong += result[t][i] != gain * x[t][i];
    }
    printf("rank %d: %d tokens, %d wrong values\n", config.rank, TOKENS, wrong);
    return wrong != 0;
}
