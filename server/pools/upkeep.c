/* The pools' thread: it follows the peers' cards, reviews open requests, and writes this node's. */
#include "base/wait.h"
#include "server/groups/groups.h"
#include "server/pools/broker.h"
#include "server/process.h"
#include "server/settings.h"
#include "server/shippers/shippers.h"

#include <string.h>

#define TICK_NS (20 * XPD_MS)
#define RECENT_SECONDS 10
#define LEAST_BATCHES 0.001 /* A second. Below this, a server counts as idle. */

static pthread_t thread;
static bool started;
static uint32_t nudges;
static atomic_bool stopping;
static xpd_arena_t cards;

static void blend(double *recent, double total, double *before, double seconds)
{
    double weight = seconds < RECENT_SECONDS ? seconds / RECENT_SECONDS : 1;
    *recent += ((total - *before) / seconds - *recent) * weight;
    *before = total;
}

static void update_rates(xpd_server_t *server, double seconds)
{
    xpd_effort_t *recent = &server->recent, *before = &server->queue->before;
    const xpd_effort_t *total = &server->total;
    xpd_broker.changed |=
        recent->batches || total->batches != before->batches || server->queued_requests;
    blend(&recent->batches, total->batches, &before->batches, seconds);
    blend(&recent->requests, total->requests, &before->requests, seconds);
    blend(&recent->tokens, total->tokens, &before->tokens, seconds);
    blend(&recent->rows, total->rows, &before->rows, seconds);
    blend(&recent->busy_seconds, total->busy_seconds, &before->busy_seconds, seconds);
    if (recent->batches < LEAST_BATCHES)
        *recent = (xpd_effort_t){0};
}

static void update_all_rates(double seconds)
{
    xpd_pool_t *pool;
    xpd_server_t *server;
    bool any_work = !TAILQ_EMPTY(&xpd_broker.requests);
    LIST_FOREACH (pool, &xpd_broker.pools, link)
        for (uint32_t shard = 0; shard < pool->shape.shards; shard++)
            LIST_FOREACH (server, &pool->shards[shard].servers, link) {
                if (server->queue)
                    update_rates(server, seconds);
                any_work |= server->recent.batches > 0;
            }
    if (!any_work)
        xpd_payloads_trim();
}

static ProtobufCBinaryData copy_bytes(xpd_arena_t *arena, const void *from, size_t bytes)
{
    return (ProtobufCBinaryData){bytes, memcpy(xpd_arena_take(arena, bytes), from, bytes)};
}

static void write_card(xpd_arena_t *arena, const xpd_pool_t *pool, Expertd__V1__PoolCard *card)
{
    const xpd_server_t *server;
    card->name = xpd_arena_text(arena, pool->name);
    card->digest = copy_bytes(arena, pool->digest, sizeof pool->digest);
    card->shape = copy_bytes(arena, &pool->shape, sizeof pool->shape);
    card->since_ns = pool->since_ns;
    card->clients = pool->clients;
    for (uint32_t shard = 0; shard < pool->shape.shards; shard++)
        LIST_FOREACH (server, &pool->shards[shard].servers, link)
            if (server->queue)
                xpd_server_describe(arena, server, XPD_APPEND(arena, card, servers, server));
}

/* Returns whether there is any pool. */
static bool tend(int64_t now)
{
    static int64_t rated_at;
    xpd_arena_t arena = {0};
    Expertd__V1__PeerState state = EXPERTD__V1__PEER_STATE__INIT;
    xpd_pools_survey();
    pthread_mutex_lock(&xpd_broker.lock);
    xpd_requests_review(now);
    bool any = !LIST_EMPTY(&xpd_broker.pools);
    if (now - rated_at >= XPD_SECOND || !any) {
        update_all_rates(now - rated_at < 2 * XPD_SECOND ? (double)(now - rated_at) / XPD_SECOND
                                                         : 1);
        rated_at = now;
    }
    bool tells = xpd_broker.changed && xpd_settings.peers;
    xpd_broker.changed = false;
    const xpd_pool_t *pool;
    LIST_FOREACH (pool, &xpd_broker.pools, link)
        if (tells && !pool->ended)
            write_card(&arena, pool, XPD_APPEND(&arena, &state, pools, pool_card));
    pthread_mutex_unlock(&xpd_broker.lock);
    if (tells) {
        xpd_membership_advertise(state.pools, state.n_pools);
        xpd_arena_free(&cards);
        cards = arena;
    }
    return any;
}

static void *run(void *unused)
{
    for (;;) {
        uint32_t seen = xpd_acquire(&nudges);
        if (stopping)
            return unused;
        xpd_sleep_while(&nudges, seen, tend(xpd_now_ns()) ? TICK_NS : -1);
    }
}

static void nudge(void)
{
    __atomic_fetch_add(&nudges, 1, __ATOMIC_RELEASE);
    xpd_wake(&nudges);
}

xpd_status_t xpd_upkeep_wake(void)
{
    XPD_HOLD(&xpd_broker.lock);
    if (!started)
        XPD_TRY(xpd_thread_start(&thread, "pools", run, NULL));
    started = true;
    nudge();
    return XPD_OK;
}

void xpd_pools_listen(void)
{
    xpd_pipes_listen(xpd_broker_hear);
}

void xpd_pools_stop(void)
{
    stopping = true;
    nudge();
    if (started)
        pthread_join(thread, NULL);
    xpd_membership_advertise(NULL, 0);
    xpd_arena_free(&cards);
}
