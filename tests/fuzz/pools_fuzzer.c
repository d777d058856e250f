/*
 * A pool whose servers answer each row with itself. One client writes anything to its own memory,
 * and servers are replaced. The other client's answers must be right, and never reach the first.
 * The echo, if there is one, has the same servers.
 */
#include "base/wait.h"
#include "server/executors/schedule.h"
#include "server/pools/broker.h"
#include "tests/fuzz/calls.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define SHARDS 2
#define EXPERTS 4
#define HIDDEN 4
#define MOST_MOVES 200
#define MOST_ROUNDS 400

typedef struct {
    player_t player;
    xpd_schedule_t schedule;
    xpd_proxy_t *proxy;
    xpd_job_t dispatch, combine; /* It posts them by turns. */
} actor_t;

static actor_t actors[2 + SHARDS];
static actor_t *const honest = actors, *const rogue = actors + 1, *const servers = actors + 2;
static actor_t *const end = actors + 2 + SHARDS;

static xpd_pool_shape_t common = {"m", SHARDS, EXPERTS, .hidden = HIDDEN, .dtype = XPD_FP32};
static thread_t upkeep;
static uint32_t layout, deaths, answers;
static bool spans, damaged;
static float secret[HIDDEN]; /* Each of the honest client's rows. No input could know it. */

static void *array_of(const actor_t *actor, const xpd_job_t *job, xpd_arg_t arg)
{
    return actor->player.buffers.mappings[(job->at[arg] >> XPD_REFERENCE_SHIFT) - 1].base;
}

static xpd_job_t make_job(actor_t *actor, uint32_t kind, uint32_t tokens)
{
    const xpd_shape_t *shape = &actor->player.member->view.shape;
    xpd_job_t job = xpd_pool_job(&common, kind);
    job.phases = XPD_PHASE_PUBLISH | XPD_PHASE_COLLECT;
    job.flags = XPD_JOB_WHOLE;
    job.tokens = tokens;
    job.max_tokens = shape->max_tokens;
    job.max_received = shape->ranks * shape->max_tokens;
    job.layout = layout;
    job.capacity = actor >= servers ? shape->max_tokens * shape->top_k : 0;
    furnish(&actor->player, &job);
    return job;
}

static void give_tokens(const actor_t *client)
{
    const xpd_job_t *job = &client->dispatch;
    for (size_t token = 0; token < job->tokens; token++) {
        if (client == honest)
            memcpy((float *)array_of(client, job, XPD_ARG_ROWS) + token * HIDDEN, secret,
                   sizeof secret);
        for (size_t i = token * job->top_k; i < (token + 1) * job->top_k; i++) {
            ((int32_t *)array_of(client, job, XPD_ARG_IDS))[i] =
                (int32_t)((take_below(EXPERTS + 1) + 1) % (EXPERTS + 1)) - 1;
            ((float *)array_of(client, job, XPD_ARG_WEIGHTS))[i] = 1;
        }
    }
}

static void join(actor_t *actor)
{
    static xpd_applicant_t applicant = {.join.name = "fuzzed"};
    xpd_join_t *join = &applicant.join;
    bool serves = actor >= servers;
    join->pool = (xpd_pool_join_t){serves ? XPD_POOL_SERVER : XPD_POOL_CLIENT,
                                   serves ? (uint32_t)(actor - servers) : 0,
                                   .patience_ms = 2000,
                                   .linger_us = 100 * take_below(2),
                                   .idle_ms = 100,
                                   .shape = common};
    join->rank = xpd_pool_rank(join->pool.role);
    join->shape = (xpd_shape_t){
        .max_tokens = common.top_k + take_below(6), .executor = XPD_EXECUTOR_DAEMON, .depth = 2};
    REQUIRE(xpd_pool_fit_group(&join->pool, &join->shape) == XPD_OK);
    for (uint32_t e = 0; e < EXPERTS; e++) {
        uint32_t shard = (e + (actor == rogue && take_below(4) == 3)) % SHARDS;
        join->placement[e] = (int32_t)(serves ? shard == join->pool.shard : 1 + shard);
    }
    player_t *player = &actor->player;
    player->sequence = 0;
    REQUIRE(arrive(&applicant, &player->member) == XPD_OK);
    attend(player->member);
    REQUIRE(xpd_proxy_open(player->member, &actor->proxy) == XPD_OK);
    REQUIRE(xpd_schedule_open(&actor->schedule, player->member, &player->buffers) == XPD_OK);
    give_handle(player);
    uint32_t tokens = serves ? 0 : join->shape.max_tokens - take_below(join->shape.max_tokens);
    actor->dispatch = make_job(actor, XPD_KIND_DISPATCH, tokens);
    actor->combine = make_job(actor, XPD_KIND_COMBINE, tokens);
    actor->combine.at[XPD_ARG_BIAS_0] = actor->combine.at[XPD_ARG_BIAS_1] = 0;
    if (serves)
        actor->combine.at[XPD_ARG_ROWS] = actor->dispatch.at[XPD_ARG_OUT_ROWS];
    give_tokens(actor);
}

static void leave(actor_t *actor)
{
    xpd_proxy_close(actor->proxy);
    xpd_schedule_close(&actor->schedule);
    xpd_buffers_reap(&actor->player.buffers, true);
    depart(actor->player.member, XPD_OK);
}

/* By token, a shard answers with one row, however many of its experts the token names. */
static float copies_of(size_t token)
{
    const int32_t *ids = array_of(honest, &honest->dispatch, XPD_ARG_IDS);
    uint32_t choices = 0, shards = 0;
    for (size_t i = token * common.top_k; i < (token + 1) * common.top_k; i++) {
        choices += ids[i] >= 0;
        shards |= ids[i] >= 0 ? 1U << ids[i] % SHARDS : 0;
    }
    return (float)(layout == XPD_LAYOUT_BY_TOKEN ? (uint32_t)__builtin_popcount(shards) : choices);
}

static void check_answer(void)
{
    float *sums = array_of(honest, &honest->combine, XPD_ARG_OUT_ROWS);
    for (size_t i = 0; i < (size_t)honest->combine.tokens * HIDDEN; i++) {
        REQUIRE(sums[i] == secret[i % HIDDEN] * copies_of(i / HIDDEN) || damaged ||
                (isnan(sums[i]) && deaths >= 2));
        sums[i] = -1;
    }
    deaths = 0;
    answers++;
}

static void run_kernels(actor_t *actor)
{
    player_t *player = &actor->player;
    const xpd_control_t *control = xpd_member_control(player->member);
    if (control->cells[player->sequence % XPD_RING_CELLS].done == player->sequence) {
        if (actor == honest && player->sequence && player->sequence % 2 == 0)
            check_answer();
        post(player, player->sequence % 2 ? &actor->combine : &actor->dispatch);
    }
    xpd_schedule_poll(&actor->schedule);
}

static void run_proxy(actor_t *actor)
{
    const xpd_group_state_t *group = actor->player.member->group;
    const xpd_mapping_t *mirrors = &group->memory.mappings[XPD_ROLE_MIRRORS];
    xpd_proxy_poll(actor->proxy, &(int64_t){0});
    if (damaged)
        return;
    if (actor == rogue)
        REQUIRE(!memmem(mirrors->base, region_bytes(mirrors, 0), secret, sizeof secret));
    else
        REQUIRE(!group->abort_from);
}

static void misbehave(void)
{
    const xpd_member_t *member = rogue->player.member;
    const xpd_view_t *view = &member->view;
    xpd_inbox_t *inbox = xpd_inbox_to(view, take_below(2), 1 + take_below(SHARDS));
    uint32_t what = take_below(6), tokens = view->shape.max_tokens;
    if (what == 0)
        scribble(&inbox->header, sizeof inbox->header);
    else if (what == 1)
        scribble(xpd_member_control(member)->progress, 2 * sizeof(uint64_t));
    else if (what == 2)
        scribble_on(member->group, take_bool() ? XPD_ROLE_HOST_BOARD : XPD_ROLE_OUTBOX);
    else if (what == 3)
        inbox->header.contents.tokens = take_below(tokens + 2);
    else
        scribble(xpd_route(view, inbox, common.top_k, tokens, take_below(tokens)),
                 sizeof(xpd_received_t) + common.top_k * sizeof(xpd_route_choice_t));
}

static void run_network(bool damages)
{
    take_turn(&upkeep);
    if (!spans)
        return;
    hear_echo();
    turn_rail();
    for (sent_t *echo; (echo = next_echo(0)); free(echo)) {
        damaged |= damages;
        if (damages)
            deliver_somehow(echo);
        else
            deliver(echo, sizeof echo->header, echo->bytes, false);
    }
}

static void run_all(void)
{
    for (actor_t *actor = actors; actor < end; actor++) {
        run_kernels(actor);
        run_proxy(actor);
    }
    run_network(false);
}

static void move(void)
{
    uint32_t what = take_below(16);
    actor_t *actor = actors + take_below(2 + SHARDS);
    if (what < 4) {
        run_all();
    } else if (what < 6) {
        run_kernels(actor);
    } else if (what < 8) {
        run_proxy(actor);
    } else if (what < 12) { /* Between its publish and the daemon's reading of that. */
        run_kernels(rogue);
        misbehave();
    } else if (what == 12 && actor != honest) {
        deaths += actor >= servers;
        leave(actor);
        join(actor);
    } else if (what == 13) {
        pass_time(XPD_MS << take_below(12));
    } else {
        run_network(what == 15 && take_below(4) == 3);
    }
}

void fuzz(void)
{
    if (!upkeep.loop) {
        xpd_pools_listen();
        catch_next_thread(&upkeep);
        REQUIRE(xpd_upkeep_wake() == XPD_OK);
    }
    static uint32_t inputs;
    for (uint32_t i = 0; i < HIDDEN; i++)
        secret[i] = (float)(++inputs * 2654435761U % 1000003 + 1);
    common.top_k = 1 + take_below(3);
    layout = take_bool() ? XPD_LAYOUT_BY_TOKEN : XPD_LAYOUT_BY_EXPERT;
    spans = take_bool();
    damaged = deaths = 0;
    begin_daemon();
    for (actor_t *actor = actors; actor < end; actor++)
        join(actor);
    for (int moves = 0; moves < MOST_MOVES && input_left(); moves++)
        move();
    answers = 0;
    for (int round = 0; !damaged && answers < 2; round++) {
        REQUIRE(round < MOST_ROUNDS);
        run_all();
        pass_time(20 * XPD_MS);
    }
    for (actor_t *actor = actors; actor < end; actor++)
        leave(actor);
    REQUIRE(LIST_EMPTY(&xpd_broker.pools) && TAILQ_EMPTY(&xpd_broker.requests));
    take_turn(&upkeep);
    end_daemon();
}
