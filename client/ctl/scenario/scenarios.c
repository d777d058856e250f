/* The scenarios. Each causes its trouble from outside the daemon, and every figure is measured. */
#include "base/wait.h"
#include "client/ctl/commands.h"
#include "client/ctl/report_text.h"
#include "client/ctl/scenario/scenario.h"
#include "client/ctl/scenario/throttle.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define HIDDEN 7168
#define ROW_BYTES (2 * HIDDEN)

static xpd_status_t dispatch(xpd_player_t *player)
{
    int tokens = player->act->tokens;
    const xpd_dispatch_in_t in = {
        .size = sizeof in, .tokens = tokens, .rows = player->in, .ids = player->ids};
    const xpd_dispatch_out_t out = {.size = sizeof out, .capacity = tokens, .rows = player->out};
    xpd_handle_t handle;
    XPD_TRY(xpd_dispatch(player->group, &in, &out, NULL, &handle));
    return xpd_handle_release(player->group, handle);
}

/* A: idleness. */

static xpd_status_t lie_idle(xpd_player_t *player, int round)
{
    if (player->group)
        xpd_sleep_ns(60 * XPD_MS + (player->rank + round) % 4 * 4 * XPD_MS);
    return XPD_OK;
}

static void conclude_idle(const xpd_outcomes_t *acts)
{
    const xpd_outcome_t *warm = &acts[0].all, *cold = &acts[1].all;
    printf("Waiting for a peer goes from %s to %s, and moving data from %s to %s.\n",
           XPD_TIME(warm->peer_ns), XPD_TIME(cold->peer_ns), XPD_TIME(warm->moving_ns),
           XPD_TIME(cold->moving_ns));
}

static const xpd_scenario_t idle = {
    "idle",
    "A. Four ranks dispatch back to back, and then after 60 ms of idleness each time, from which\n"
    "they wake up to 12 ms apart, in turns.",
    .nodes = 1,
    .ranks = 4,
    .hidden = HIDDEN,
    .max_tokens = 8,
    .acts = {{"back to back", 4, 100, .tokens = 8, .call = dispatch},
             {"after idleness", 0, 20, .tokens = 8, .prepare = lie_idle, .call = dispatch}},
    .conclude = conclude_idle};

/* B: a slow link. */

#define SMALL_BATCH 16
#define LARGE_BATCH 2048

static xpd_status_t congest(xpd_player_t *player, int round)
{
    bool slows = !player->group && round % 2;
    XPD_TRY(xpd_team_barrier(player->team)); /* The round before has ended. */
    if (slows)
        XPD_TRY(xpd_throttle_set(5000000));
    XPD_TRY(xpd_team_barrier(player->team));
    if (!slows)
        return XPD_OK;
    xpd_sleep_ns(30 * XPD_MS);
    return xpd_throttle_set(XPD_THROTTLE_OPEN);
}

static void conclude_slow_link(const xpd_outcomes_t *acts)
{
    const xpd_outcome_t *small = &acts[0].all, *large = &acts[1].all;
    printf("Small batches move %.3f GB/s, and large ones %.3f GB/s: one pause weighs more on a "
           "short call.\nSmall batches spend %.0f%% of their time waiting for the network.\n",
           SMALL_BATCH * ROW_BYTES / small->stopwatch_mean_ns,
           LARGE_BATCH * ROW_BYTES / large->stopwatch_mean_ns,
           100 * small->network_ns / small->total_ns);
}

static const xpd_scenario_t slow_link = {
    "slow-link",
    "B. Two nodes dispatch to each other, in a private network. As every other dispatch begins,\n"
    "their link falls to 5 MB/s for 30 ms.",
    .nodes = 2,
    .ranks = 2,
    .hidden = HIDDEN,
    .max_tokens = LARGE_BATCH,
    .set_up = xpd_throttle_enter,
    .acts = {{"16 tokens", 4, 60, SMALL_BATCH, .prepare = congest, .call = dispatch},
             {"2,048 tokens", 2, 8, LARGE_BATCH, .prepare = congest, .call = dispatch}},
    .conclude = conclude_slow_link};

/* C: a late rank. */

static xpd_status_t delay_rank_2(xpd_player_t *player, int round)
{
    (void)round;
    if (player->rank == 2)
        xpd_sleep_ns(80 * XPD_MS);
    return XPD_OK;
}

static xpd_status_t all_reduce(xpd_player_t *player)
{
    const xpd_all_reduce_t call = {
        .size = sizeof call, .in = player->in, .out = player->out, .count = 32 * HIDDEN};
    return xpd_all_reduce(player->group, &call, NULL);
}

static int shortest_of(const xpd_outcomes_t *act)
{
    int shortest = 0;
    for (int rank = 1; rank < XPD_MOST_PLAYERS; rank++)
        if (act->ranks[rank].total_ns < act->ranks[shortest].total_ns)
            shortest = rank;
    return shortest;
}

static void conclude_late_rank(const xpd_outcomes_t *acts)
{
    const xpd_outcome_t *all = &acts->all, *shortest = &acts->ranks[shortest_of(acts)];
    printf(
        "Rank %d has the shortest time: waiting for a peer takes %s on it, and %s on the others.\n",
        shortest_of(acts), XPD_TIME(shortest->peer_ns),
        XPD_TIME((XPD_MOST_PLAYERS * all->peer_ns - shortest->peer_ns) / (XPD_MOST_PLAYERS - 1)));
}

static const xpd_scenario_t late_rank = {
    "late-rank",
    "C. Four ranks all-reduce 448 KiB. One of them spends 80 ms on something else before each "
    "call.",
    .nodes = 1,
    .ranks = XPD_MOST_PLAYERS,
    .hidden = HIDDEN,
    .max_tokens = 32,
    .acts = {{"all-reduce", 2, 16, .prepare = delay_rank_2, .call = all_reduce}},
    .conclude = conclude_late_rank};

/* D: a ring step. */

#define RING_RANKS 4
#define RING_BLOCKS 2
#define BLOCK_BYTES (2 * ROW_BYTES)

/* One exchange, in which this rank sends and receives the blocks whose bits are set. */
static xpd_status_t pass_on(xpd_player_t *player, unsigned to_send, unsigned to_receive)
{
    xpd_transfer_t sends[RING_BLOCKS], receives[RING_BLOCKS];
    xpd_exchange_t call = {.size = sizeof call, .sends = sends, .receives = receives};
    for (int block = 0; block < RING_BLOCKS; block++) {
        if (to_send >> block & 1)
            sends[call.send_count++] =
                (xpd_transfer_t){(char *)player->in + block * BLOCK_BYTES, BLOCK_BYTES,
                                 .peer = (player->rank + 1) % RING_RANKS};
        if (to_receive >> block & 1)
            receives[call.receive_count++] =
                (xpd_transfer_t){(char *)player->out + block * BLOCK_BYTES, BLOCK_BYTES,
                                 .peer = (player->rank + RING_RANKS - 1) % RING_RANKS};
    }
    return xpd_exchange(player->group, &call, NULL);
}

/* Even ranks send first and odd ranks receive first, as blocking calls in a ring must. */
static xpd_status_t step_in_turns(xpd_player_t *player)
{
    for (int turn = 0; turn < 2 * RING_BLOCKS; turn++) {
        unsigned block = 1U << turn / 2;
        bool sending = turn % 2 == player->rank % 2;
        XPD_TRY(pass_on(player, sending ? block : 0, sending ? 0 : block));
    }
    return XPD_OK;
}

static xpd_status_t step_at_once(xpd_player_t *player)
{
    return pass_on(player, ~0U, ~0U);
}

static void conclude_ring(const xpd_outcomes_t *acts)
{
    const xpd_outcome_t *apart = &acts[0].all, *batch = &acts[1].all;
    printf(
        "The bytes are the same, but each operation is a meeting of its own: %.0f against %.0f.\n"
        "So a step waits %s against %s, and moves data for %s against %s.\n",
        apart->operations, batch->operations, XPD_TIME(apart->peer_ns + apart->network_ns),
        XPD_TIME(batch->peer_ns + batch->network_ns), XPD_TIME(apart->moving_ns),
        XPD_TIME(batch->moving_ns));
}

static const xpd_scenario_t ring = {
    "ring",
    "D. Four ranks on two nodes each pass two blocks of 28 KiB to the next: first with every send\n"
    "and receive as an operation of its own, and then as one exchange.",
    .nodes = 2,
    .ranks = RING_RANKS,
    .hidden = HIDDEN,
    .max_tokens = RING_BLOCKS * BLOCK_BYTES / ROW_BYTES,
    .acts = {{"separate", 4, 128, .call = step_in_turns},
             {"batched", 4, 128, .call = step_at_once}},
    .conclude = conclude_ring};

/* E: marks. */

static xpd_status_t report_stalls_sooner(void)
{
    if (setenv("EXPERTD_STALL_AFTER", "1s", 1) != 0)
        return xpd_fail(XPD_ERR_NO_MEMORY, "cannot set a variable: %m");
    return XPD_OK;
}

static xpd_status_t go_on(const xpd_player_t *player)
{
    return xpd_team_stopping(player->team) ? xpd_fail(XPD_ERR_INTERRUPTED, "interrupted") : XPD_OK;
}

static xpd_status_t do_nothing(xpd_player_t *player)
{
    (void)player;
    return XPD_OK;
}

/* A barrier in shared memory, of which expertd sees only the marks. */
static xpd_status_t foreign_barrier(xpd_player_t *player)
{
    uint32_t *arrivals = &player->stage->arrivals, all = ++player->foreign_calls * XPD_MOST_PLAYERS;
    if (__atomic_add_fetch(arrivals, 1, __ATOMIC_ACQ_REL) == all)
        xpd_wake(arrivals);
    for (uint32_t seen; (seen = xpd_acquire(arrivals)) < all;) {
        XPD_TRY(go_on(player));
        xpd_sleep_while(arrivals, seen, 20 * XPD_MS);
    }
    return XPD_OK;
}

static xpd_status_t delay_rank_1(xpd_player_t *player, int round)
{
    (void)round;
    if (player->rank == 1)
        xpd_sleep_ns(25 * XPD_MS);
    return XPD_OK;
}

static void count_stalled(const xpd_whole_group_t *group, void *count)
{
    for (uint32_t rank = 0; rank < group->first->ranks; rank++)
        *(int *)count += group->members[rank] && xpd_is_stalled(group->members[rank]);
}

static xpd_status_t catch_hang(xpd_player_t *player)
{
    int64_t deadline = xpd_now_ns() + 60 * XPD_SECOND;
    for (int stalled = 0; stalled < XPD_MOST_PLAYERS - 1;) {
        XPD_TRY(go_on(player));
        if (xpd_now_ns() > deadline)
            return xpd_fail(XPD_ERR_TIMEOUT, "the daemon did not report the stall");
        xpd_sleep_ns(100 * XPD_MS);
        Expertd__V1__Report *report;
        XPD_TRY(xpd_report_get(&player->stage->source, XPD_SCENARIO_RECORDS, &report));
        protobuf_c_message_free_unpacked((ProtobufCMessage *)player->caught, NULL);
        player->caught = report;
        stalled = 0;
        xpd_report_visit(report, count_stalled, &stalled);
    }
    player->stage->hang_seen = true;
    return XPD_OK;
}

static xpd_status_t hang_rank_3(xpd_player_t *player, int round)
{
    (void)round;
    if (!player->group)
        return catch_hang(player);
    while (player->rank == 3 && !player->stage->hang_seen) {
        XPD_TRY(go_on(player));
        xpd_sleep_ns(5 * XPD_MS);
    }
    return XPD_OK;
}

static void conclude_marks(const xpd_outcomes_t *acts)
{
    printf("A mark costs %s on this CPU: half the median of two around nothing, stopwatch "
           "included.\nRank %d has the shortest spans. The diagnosis below was made during the "
           "hang.\n",
           XPD_TIME(acts[0].all.stopwatch_median_ns / 2), shortest_of(&acts[1]));
}

static const xpd_scenario_t marks = {
    "marks",
    "E. Four ranks put marks around nothing, and then around a barrier that is not expertd's. One\n"
    "is 25 ms late to each call. Then another hangs, until the daemon (--stall-after 1s) notices.",
    .nodes = 1,
    .ranks = XPD_MOST_PLAYERS,
    .hidden = HIDDEN,
    .max_tokens = 1,
    .set_up = report_stalls_sooner,
    .acts = {{"nothing", 0, 128, .mark = "nothing", .call = do_nothing},
             {"foreign call", 0, 24, .mark = "foreign", delay_rank_1, foreign_barrier},
             {"hang", 0, 1, .mark = "foreign", hang_rank_3, foreign_barrier}},
    .conclude = conclude_marks};

/* In the order of their letters. */
static const xpd_scenario_t *const scenarios[] = {&idle, &slow_link, &late_rank,
                                                  &ring, &marks,     NULL};

xpd_status_t xpd_scenario_find(const char *name, const xpd_scenario_t **scenario)
{
    char names[XPD_MESSAGE_BYTES] = "";
    for (int i = 0; (*scenario = scenarios[i]); i++) {
        const char letter[] = {(char)('A' + i), '\0'};
        if (strcmp(name, (*scenario)->name) == 0 || strcasecmp(name, letter) == 0)
            return XPD_OK;
        size_t length = strlen(names);
        snprintf(names + length, sizeof names - length, "%s%s (%s)", i ? ", " : "",
                 (*scenario)->name, letter);
    }
    return xpd_fail(XPD_ERR_INVALID, "--scenario must be one of %s, or its letter", names);
}
