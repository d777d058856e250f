/* expertctl demo --pool: clients check every answer, while a server is killed and another joins. */
#include "base/wait.h"
#include "client/ctl/bench/site.h"
#include "client/ctl/commands.h"

#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum { CLIENTS = 3, SHARDS = 2, SERVERS = 2 * SHARDS, EXPERTS = 16, TOP_K = 4, HIDDEN = 256 };
enum { TOKENS = 8, BATCH_TOKENS = CLIENTS * TOKENS, ROWS = BATCH_TOKENS * TOP_K, LAYERS = 4 };
enum { ALL_SERVE, ONE_KILLED, ONE_ADDED, PHASES };

#define PHASE_NS (500 * XPD_MS)
#define LEAST_REQUESTS 20 /* In each phase. */
#define TIMEOUT_NS (30 * XPD_SECOND)

/* The processes share it. */
typedef struct {
    atomic_int phase;
    atomic_int doomed; /* 1 tells server 0 to keep its next batch, and 2 that it has. */
    atomic_long batches[SERVERS + 1];
    struct {
        atomic_long requests, longest_ns;
    } clients[CLIENTS][PHASES];
    char name[XPD_RUN_NAME_BYTES];
} play_t;

static int is_stopping(void *unused)
{
    (void)unused;
    return xpd_stop_signal();
}

static xpd_pool_config_t configure(const play_t *play, const char *socket, int32_t max_tokens)
{
    return (xpd_pool_config_t){.size = sizeof(xpd_pool_config_t),
                               .name = play->name,
                               .socket = socket,
                               .model = "multiply",
                               .shards = SHARDS,
                               .experts = EXPERTS,
                               .top_k = TOP_K,
                               .hidden = HIDDEN,
                               .max_tokens = max_tokens,
                               .dtype = XPD_FP32,
                               .interrupted = is_stopping};
}

/* All numbers are small and whole, so every sum is exact. */
static float factor(int32_t expert, int32_t layer)
{
    return (float)(1 + expert + layer);
}

static xpd_status_t serve(play_t *play, int number, const char *socket)
{
    static float rows[ROWS][HIDDEN];
    int32_t counts[EXPERTS / SHARDS];
    xpd_pool_config_t config = configure(play, socket, BATCH_TOKENS);
    config.shard = number % SHARDS;
    const xpd_dispatch_out_t out = {
        .size = sizeof out, .capacity = ROWS, .rows = rows, .counts = counts};
    xpd_group_t *server;
    XPD_TRY(xpd_serve(&config, &server));
    while (!xpd_stop_signal()) {
        xpd_taken_t taken;
        XPD_TRY(xpd_take(server, &out, &taken, NULL));
        if (number == 0 && taken.tokens && play->doomed)
            for (play->doomed = 2; !xpd_stop_signal();)
                pause();
        for (int local = 0, row = 0; local < EXPERTS / SHARDS; local++)
            for (int end = row + counts[local]; row < end; row++)
                for (int i = 0; i < HIDDEN; i++)
                    rows[row][i] *= factor(config.shard * EXPERTS / SHARDS + local, taken.tag);
        XPD_TRY(xpd_answer(server, rows, NULL));
        play->batches[number] += taken.tokens > 0;
    }
    xpd_leave(server);
    return XPD_OK;
}

static xpd_status_t request(xpd_group_t *client, uint32_t seed, int64_t *ns)
{
    float x[TOKENS][HIDDEN], sums[TOKENS][HIDDEN], factors[TOKENS] = {0};
    int32_t ids[TOKENS][TOP_K], layer = (int32_t)(seed % LAYERS);
    for (int token = 0; token < TOKENS; token++) {
        for (int i = 0; i < HIDDEN; i++)
            x[token][i] = (float)((seed + token + i) % 17);
        for (int k = 0; k < TOP_K; k++) {
            ids[token][k] = (int32_t)((seed + token * TOP_K + k) * 2654435761U >> 16) % EXPERTS;
            factors[token] += factor(ids[token][k], layer);
        }
    }
    const xpd_dispatch_in_t in = {
        .size = sizeof in, .tokens = TOKENS, .rows = x, .ids = ids, .tag = layer};
    const xpd_combine_out_t out = {.size = sizeof out, .rows = sums};
    int64_t began = xpd_now_ns();
    XPD_TRY(xpd_run(client, &in, &out, NULL));
    *ns = xpd_now_ns() - began;
    for (int token = 0; token < TOKENS; token++)
        for (int i = 0; i < HIDDEN; i++)
            if (sums[token][i] != x[token][i] * factors[token])
                return xpd_fail(XPD_ERR_MISMATCH, "token %d of request %u is wrong", token, seed);
    return XPD_OK;
}

static xpd_status_t run_client(play_t *play, int number, const char *socket)
{
    const xpd_pool_config_t config = configure(play, socket, TOKENS);
    xpd_group_t *client;
    int64_t ns;
    XPD_TRY(xpd_connect(&config, &client));
    XPD_TRY(request(client, 0, &ns)); /* It waits for the first servers. */
    for (uint32_t seed = (uint32_t)number << 24; !xpd_stop_signal(); seed++) {
        XPD_TRY(request(client, seed, &ns));
        int phase = play->phase;
        if (phase >= PHASES)
            break;
        play->clients[number][phase].requests++;
        if (ns > play->clients[number][phase].longest_ns)
            play->clients[number][phase].longest_ns = ns;
    }
    xpd_leave(client);
    return XPD_OK;
}

typedef xpd_status_t role_t(play_t *play, int number, const char *socket);

static xpd_status_t start(play_t *play, const xpd_nodes_t *nodes, role_t *role, int number,
                          pid_t *pid)
{
    XPD_TRY(xpd_child_fork(pid));
    if (*pid)
        return XPD_OK;
    xpd_status_t status =
        role(play, number, nodes->sockets[(number + number / SHARDS) % nodes->count]);
    if (status != XPD_OK && !xpd_stop_signal())
        fprintf(stderr, "expertctl demo: %s\n", xpd_last_error());
    _exit(status != XPD_OK && !xpd_stop_signal());
}

static bool has_done_enough(const play_t *play)
{
    for (int i = 0; i < CLIENTS; i++)
        if (play->clients[i][play->phase].requests < LEAST_REQUESTS)
            return false;
    return play->phase != ONE_ADDED || play->batches[SERVERS];
}

static bool holds_batch(const play_t *play)
{
    return play->doomed == 2;
}

static xpd_status_t await(const play_t *play, int64_t least_ns, bool (*is_over)(const play_t *))
{
    for (int64_t began = xpd_now_ns(); xpd_now_ns() < began + least_ns || !is_over(play);
         xpd_sleep_ns(100 * XPD_US))
        if (xpd_stop_signal() || xpd_now_ns() > began + TIMEOUT_NS)
            return xpd_fail(XPD_ERR_TIMEOUT, "the clients have stopped");
    return XPD_OK;
}

static xpd_status_t act(play_t *play, const xpd_nodes_t *nodes, pid_t *clients, pid_t *servers)
{
    for (int i = 0; i < SERVERS; i++)
        XPD_TRY(start(play, nodes, serve, i, &servers[i]));
    for (int i = 0; i < CLIENTS; i++)
        XPD_TRY(start(play, nodes, run_client, i, &clients[i]));
    XPD_TRY(await(play, PHASE_NS, has_done_enough));
    play->phase = ONE_KILLED;
    play->doomed = 1;
    XPD_TRY(await(play, 0, holds_batch));
    kill(servers[0], SIGKILL);
    xpd_child_reap(servers[0]);
    servers[0] = 0;
    XPD_TRY(await(play, PHASE_NS, has_done_enough));
    play->phase = ONE_ADDED;
    XPD_TRY(start(play, nodes, serve, SERVERS, &servers[SERVERS]));
    return await(play, PHASE_NS, has_done_enough);
}

/* Clients go first, while there are servers for their last requests. */
static xpd_status_t reap(const pid_t *pids, int count, bool servers, xpd_status_t status)
{
    for (const pid_t *pid = pids; pid < pids + count; pid++) {
        if (*pid <= 0)
            continue;
        if (status != XPD_OK || servers)
            kill(*pid, SIGTERM);
        int ending = xpd_child_reap(*pid);
        status =
            status == XPD_OK ? xpd_child_status(servers ? "a server" : "a client", ending) : status;
    }
    return status;
}

static void print(const play_t *play)
{
    static const char *const names[] = {"two servers for each shard", "one killed, holding a batch",
                                        "a new one joined"};
    printf("%d clients share a pool of %d experts in %d shards, and check every answer.\n\n",
           CLIENTS, EXPERTS, SHARDS);
    printf("%-28s %9s %11s  result\n", "phase", "requests", "longest_ms");
    for (int phase = 0; phase < PHASES; phase++) {
        long requests = 0, longest_ns = 0;
        for (int i = 0; i < CLIENTS; i++) {
            requests += play->clients[i][phase].requests;
            if (play->clients[i][phase].longest_ns > longest_ns)
                longest_ns = play->clients[i][phase].longest_ns;
        }
        printf("%-28s %9ld %11.2f  correct\n", names[phase], requests, (double)longest_ns / XPD_MS);
    }
    printf("\nNo client saw an error. The new server answered %ld batches.\n",
           (long)play->batches[SERVERS]);
}

int xpd_ctl_pool_demo(int nodes, const char *socket)
{
    xpd_site_t site;
    play_t *play = NULL;
    pid_t clients[CLIENTS] = {0}, servers[SERVERS + 1] = {0};
    xpd_status_t status = xpd_site_open(&site, nodes, socket, 0, false);
    if (status == XPD_OK)
        status = xpd_team_share(sizeof *play, (void **)&play);
    if (status == XPD_OK) {
        xpd_site_name(&site, "demo");
        snprintf(play->name, sizeof play->name, "%s", site.nodes.name);
        status = act(play, &site.nodes, clients, servers);
        play->phase = PHASES;
        status = reap(servers, SERVERS + 1, true, reap(clients, CLIENTS, false, status));
        if (status == XPD_OK)
            print(play);
        munmap(play, sizeof *play);
    }
    return xpd_site_close(&site, "demo", status);
}
