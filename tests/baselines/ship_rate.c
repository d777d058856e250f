/*
 * Times one large parcel on its way from one daemon to its peer. Rank 0 routes every token to
 * rank 1, which has published an empty dispatch and waits for the counts. The two are threads.
 */
#include "base/options.h"
#include "base/wait.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#define HIDDEN 8192
#define ROW_BYTES (HIDDEN * sizeof(uint16_t))
#define WARM_UPS 2 /* One for each slot, to fault its pages in. */
#define MAX_REPLAYS 1024

static struct {
    const char *sockets[2];
    int32_t tokens, replays;
} flags = {.tokens = 4096, .replays = 5};

static pthread_barrier_t both;
static struct {
    int64_t began, landed;
} times[WARM_UPS + MAX_REPLAYS];

static void require(xpd_status_t status)
{
    if (status == XPD_OK)
        return;
    fprintf(stderr, "ship_rate: %s\n", xpd_last_error());
    _Exit(1);
}

static xpd_status_t join(int rank, xpd_group_t **group, void **rows)
{
    const xpd_config_t config = {.size = sizeof config,
                                 .name = "ship_rate",
                                 .job = "ship_rate",
                                 .socket = flags.sockets[rank],
                                 .rank = rank,
                                 .ranks = 2,
                                 .experts = 2,
                                 .top_k = 1,
                                 .hidden = HIDDEN,
                                 .max_tokens = flags.tokens,
                                 .folded_only = 1,
                                 .timeout_ms = 60000};
    XPD_TRY(xpd_join(&config, group));
    return xpd_alloc(*group, flags.tokens * ROW_BYTES, rows);
}

static xpd_status_t collect(xpd_group_t *group, xpd_operation_t operation, xpd_handle_t handle,
                            void *rows, int32_t capacity)
{
    const xpd_dispatch_out_t out = {.size = sizeof out, .capacity = capacity, .rows = rows};
    XPD_TRY(xpd_dispatch_collect(group, operation, &out, NULL));
    return xpd_handle_release(group, handle);
}

static uint64_t word_at(int replay, size_t index)
{
    return (uint64_t)replay << 48 | index;
}

static xpd_status_t send_once(xpd_group_t *group, uint64_t *rows, const int32_t *ids, int replay)
{
    const xpd_dispatch_in_t in = {
        .size = sizeof in, .tokens = flags.tokens, .rows = rows, .ids = ids};
    xpd_handle_t handle;
    xpd_operation_t operation;
    for (size_t i = 0; i < flags.tokens * ROW_BYTES / sizeof *rows; i++)
        rows[i] = word_at(replay, i);
    pthread_barrier_wait(&both);
    times[replay].began = xpd_now_ns();
    XPD_TRY(xpd_dispatch_publish(group, &in, NULL, &handle, &operation));
    pthread_barrier_wait(&both); /* Sleeps, to leave the cores to the shippers. */
    return collect(group, operation, handle, NULL, 0);
}

static xpd_status_t receive_once(xpd_group_t *group, uint64_t *rows, int replay)
{
    const xpd_dispatch_in_t nothing = {.size = sizeof nothing};
    xpd_handle_t handle;
    xpd_operation_t operation;
    XPD_TRY(xpd_dispatch_publish(group, &nothing, NULL, &handle, &operation));
    pthread_barrier_wait(&both);
    XPD_TRY(xpd_dispatch_counts(group, operation, NULL, NULL, NULL));
    times[replay].landed = xpd_now_ns();
    pthread_barrier_wait(&both);
    XPD_TRY(collect(group, operation, handle, rows, flags.tokens));
    for (size_t i = 0; i < flags.tokens * ROW_BYTES / sizeof *rows; i++)
        if (rows[i] != word_at(replay, i))
            return xpd_fail(XPD_ERR_MISMATCH, "row %zu arrived wrong",
                            i * sizeof *rows / ROW_BYTES);
    return XPD_OK;
}

static void *run_rank(void *number)
{
    static int32_t ids[XPD_MAX_TOKENS];
    int rank = *(const int *)number;
    xpd_group_t *group;
    void *rows;
    require(join(rank, &group, &rows));
    for (int i = 0; rank == 0 && i < flags.tokens; i++)
        ids[i] = 1;
    for (int i = 0; i < WARM_UPS + flags.replays; i++)
        require(rank == 0 ? send_once(group, rows, ids, i) : receive_once(group, rows, i));
    pthread_barrier_wait(&both);
    xpd_leave(group);
    xpd_free(rows);
    return NULL;
}

int main(int argc, char **argv)
{
    const xpd_option_t options[] = {
        {"from", XPD_OPTION_TEXT, .value = (void *)&flags.sockets[0]},
        {"to", XPD_OPTION_TEXT, .value = (void *)&flags.sockets[1]},
        {"tokens", XPD_OPTION_NUMBER, &flags.tokens, .low = 1, .high = XPD_MAX_TOKENS},
        {"replays", XPD_OPTION_NUMBER, &flags.replays, .low = 1, .high = MAX_REPLAYS},
        {.name = NULL},
    };
    require(xpd_options_parse(options, argc, argv));
    if (!flags.sockets[0] || !flags.sockets[1])
        require(xpd_fail(XPD_ERR_INVALID, "--from and --to must name two daemons' sockets"));
    pthread_t receiver;
    pthread_barrier_init(&both, NULL, 2);
    int error = pthread_create(&receiver, NULL, run_rank, &(int){1});
    if (error)
        require(xpd_fail(XPD_ERR_SYSTEM, "cannot start a thread: %s", strerror(error)));
    run_rank(&(int){0});
    pthread_join(receiver, NULL);

    printf("{\"bytes\": %zu, \"replays_ns\": [", flags.tokens * ROW_BYTES);
    for (int i = WARM_UPS; i < WARM_UPS + flags.replays; i++)
        printf("%s%lld", i > WARM_UPS ? ", " : "", (long long)(times[i].landed - times[i].began));
    puts("]}");
    return 0;
}
