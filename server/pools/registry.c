/* The pools that have a client or server here, and their servers on every node. */
#include "base/text.h"
#include "base/wait.h"
#include "server/events.h"
#include "server/groups/groups.h"
#include "server/pools/broker.h"
#include "server/settings.h"
#include "server/shippers/shippers.h"

#include <openssl/crypto.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* A pool's last member can leave, here or elsewhere, sooner than the news travels. */
#define DOUBT_NS (300 * XPD_MS)
#define DOUBT_STEP_NS (10 * XPD_MS)
/* For so long, a reply tells a server's load better than a card. */
#define FRESH_NS (200 * XPD_MS)

static bool has_digest(const Expertd__V1__PoolCard *card, const uint8_t *digest)
{
    return card->digest.len == XPD_DIGEST_BYTES &&
           CRYPTO_memcmp(card->digest.data, digest, XPD_DIGEST_BYTES) == 0;
}

static xpd_pool_shape_t shape_of(const Expertd__V1__PoolCard *card)
{
    xpd_pool_shape_t shape = {0};
    if (card->shape.len == sizeof shape)
        memcpy(&shape, card->shape.data, sizeof shape);
    shape.model[XPD_MAX_NAME] = '\0';
    xpd_make_printable(shape.model);
    return shape;
}

static xpd_status_t compare_card(const Expertd__V1__PoolCard *card, const char *name,
                                 const xpd_pool_shape_t *ours)
{
    xpd_pool_shape_t theirs = shape_of(card);
    return xpd_pool_compare(name, ours, &theirs);
}

static xpd_status_t deny(const xpd_group_state_t *group)
{
    return xpd_fail(XPD_ERR_DENIED, "pool \"%s\" has another secret", group->name);
}

typedef struct {
    const xpd_group_state_t *group;
    bool found, namesake;
    xpd_status_t status;
} inquiry_t;

static void inquire(const xpd_peer_t *peer, void *context)
{
    inquiry_t *inquiry = context;
    const xpd_group_state_t *group = inquiry->group;
    for (size_t i = 0; !peer->refused && !inquiry->status && i < peer->state->n_pools; i++) {
        const Expertd__V1__PoolCard *card = peer->state->pools[i];
        if (!has_digest(card, group->digest)) {
            inquiry->namesake |= strcmp(card->name, group->name) == 0;
            continue;
        }
        inquiry->found = true;
        inquiry->status = compare_card(card, group->name, &group->pool.shape);
    }
}

static xpd_pool_t *find_pool(const char *name)
{
    xpd_pool_t *pool;
    LIST_FOREACH (pool, &xpd_broker.pools, link)
        if (!pool->ended && strcmp(pool->name, name) == 0)
            break;
    return pool;
}

typedef struct {
    const char *name;
    uint32_t shards;
} search_t;

static void search_cards(const xpd_peer_t *peer, void *context)
{
    search_t *search = context;
    for (size_t i = 0; !peer->refused && i < peer->state->n_pools; i++)
        if (strcmp(peer->state->pools[i]->name, search->name) == 0)
            search->shards = shape_of(peer->state->pools[i]).shards;
}

uint32_t xpd_pool_shards(const char *name)
{
    search_t search = {name, 0};
    xpd_membership_visit(search_cards, &search);
    XPD_HOLD(&xpd_broker.lock);
    const xpd_pool_t *pool = find_pool(name);
    return pool ? pool->shape.shards : search.shards;
}

static xpd_status_t create_pool(const xpd_group_state_t *group, xpd_pool_t **created)
{
    const xpd_pool_shape_t *shape = &group->pool.shape;
    xpd_pool_t *pool = *created = calloc(1, sizeof *pool + shape->shards * sizeof *pool->shards);
    if (!pool)
        return xpd_fail(XPD_ERR_NO_MEMORY, "the daemon cannot allocate a pool");
    memcpy(pool->name, group->name, sizeof pool->name);
    memcpy(pool->digest, group->digest, sizeof pool->digest);
    pool->shape = *shape;
    pool->request_stride = xpd_pool_job(shape, XPD_KIND_DISPATCH).stride;
    pool->answer_stride = xpd_pool_job(shape, XPD_KIND_COMBINE).stride;
    pool->since_ns = UINT64_MAX;
    LIST_INSERT_HEAD(&xpd_broker.pools, pool, link);
    if (!xpd_broker.last_id) /* So that no reply to an earlier daemon's request fits one of ours. */
        xpd_broker.last_id = xpd_random_id() >> 1;
    return XPD_OK;
}

static xpd_status_t try_to_enter(const xpd_group_state_t *group, xpd_pool_t **entered)
{
    inquiry_t inquiry = {.group = group};
    if (!group->resumed) /* That may be the older, which the survey settles. */
        xpd_membership_visit(inquire, &inquiry);
    XPD_HOLD(&xpd_broker.lock);
    xpd_pool_t *pool = find_pool(group->name);
    if (pool ? CRYPTO_memcmp(pool->digest, group->digest, XPD_DIGEST_BYTES) != 0
             : inquiry.namesake && !inquiry.found)
        return deny(group);
    XPD_TRY(pool ? xpd_pool_compare(pool->name, &group->pool.shape, &pool->shape) : inquiry.status);
    if (!pool)
        XPD_TRY(create_pool(group, &pool));
    pool->since_ns = xpd_smaller(pool->since_ns, group->nodes->revision);
    pool->members++;
    pool->clients += group->pool.role == XPD_POOL_CLIENT;
    xpd_broker.changed = true;
    *entered = pool;
    return XPD_OK;
}

xpd_status_t xpd_pool_enter(const xpd_member_t *member, xpd_pool_t **pool)
{
    xpd_status_t status;
    for (int64_t end = xpd_now_ns() + DOUBT_NS;
         (status = try_to_enter(member->group, pool)) != XPD_OK && xpd_now_ns() < end;)
        xpd_sleep_ns(DOUBT_STEP_NS);
    return status;
}

static void unlink_server(xpd_server_t *server)
{
    LIST_REMOVE(server, link);
    server->gone = true;
}

static void forget(xpd_server_t *server)
{
    unlink_server(server);
    xpd_requests_recall(server);
    xpd_peer_release(server->peer);
    free(server);
}

/* Forgets other nodes' servers that no survey from that one on has seen. */
static void sweep(xpd_pool_t *pool, uint64_t survey)
{
    for (xpd_shard_t *shard = pool->shards; shard < pool->shards + pool->shape.shards; shard++)
        for (xpd_server_t *server = LIST_FIRST(&shard->servers), *next; server; server = next) {
            next = LIST_NEXT(server, link);
            if (server->peer && server->surveyed < survey)
                forget(server);
        }
}

void xpd_pool_leave(const xpd_member_t *member, xpd_pool_t *pool)
{
    XPD_HOLD(&xpd_broker.lock);
    xpd_broker.changed = true;
    pool->clients -= member->group->pool.role == XPD_POOL_CLIENT;
    if (--pool->members)
        return;
    sweep(pool, UINT64_MAX);
    LIST_REMOVE(pool, link);
    free(pool);
}

void xpd_server_add(xpd_server_t *server)
{
    XPD_HOLD(&xpd_broker.lock);
    LIST_INSERT_HEAD(&server->pool->shards[server->shard].servers, server, link);
    xpd_broker.changed = true;
    xpd_event(XPD_EVENT_SERVER_JOINED, server->pool->name, "",
              "server %s (pid %u) serves shard %u of pool \"%s\"", server->label, server->pid,
              server->shard, server->pool->name);
    xpd_requests_review(xpd_now_ns());
}

void xpd_server_remove(xpd_server_t *server)
{
    const xpd_group_state_t *group = server->queue->member->group;
    xpd_works_t done = TAILQ_HEAD_INITIALIZER(done);
    XPD_HOLD(&xpd_broker.lock);
    bool crashed = !TAILQ_EMPTY(&server->queue->held) && !group->handed_over;
    unlink_server(server);
    xpd_broker.changed = true;
    xpd_queue_empty(server, crashed, &done);
    xpd_works_reply(server, &done);
    xpd_requests_recall(server);
    if (!group->handed_over)
        xpd_event(XPD_EVENT_SERVER_LEFT, server->pool->name, "",
                  "server %s (pid %u) of shard %u of pool \"%s\" has gone%s", server->label,
                  server->pid, server->shard, server->pool->name,
                  crashed ? " without answering its batch" : "");
}

static xpd_effort_t read_effort(const Expertd__V1__Work *work)
{
    if (!work)
        return (xpd_effort_t){0};
    return (xpd_effort_t){work->batches, work->requests, work->tokens, work->rows,
                          work->busy_seconds};
}

static xpd_server_t *find_or_add(xpd_pool_t *pool, xpd_peer_t *peer,
                                 const Expertd__V1__Server *told)
{
    xpd_server_t *server;
    LIST_FOREACH (server, &pool->shards[told->shard].servers, link)
        if (server->id == told->id && server->peer == peer)
            return server;
    if (!(server = malloc(sizeof *server)))
        return NULL;
    *server = (xpd_server_t){.pool = pool,
                             .id = told->id,
                             .shard = told->shard,
                             .pid = told->pid,
                             .max_tokens = told->max_tokens,
                             .device = strcmp(told->device, xpd_device_names[XPD_DEVICE_CUDA]) == 0,
                             .peer = xpd_peer_hold(peer)};
    snprintf(server->label, sizeof server->label, "%s", told->label);
    xpd_make_printable(server->label);
    LIST_INSERT_HEAD(&pool->shards[told->shard].servers, server, link);
    xpd_pipe_open(peer);
    return server;
}

static void follow(xpd_server_t *server, const Expertd__V1__Server *told)
{
    if (server->pipe != server->peer->pipe) /* Its late answers may have been lost. */
        server->stuck = false;
    server->pipe = server->peer->pipe;
    if (xpd_now_ns() - server->heard_at > FRESH_NS)
        server->others_tokens =
            told->queued_tokens - xpd_smaller(told->queued_tokens, server->owed_tokens);
    server->queued_requests = told->queued_requests;
    server->queued_tokens = told->queued_tokens;
    server->total = read_effort(told->total);
    server->recent = read_effort(told->recent);
}

/* Both may have begun before either heard of the other. */
static void settle(xpd_pool_t *pool, const xpd_peer_t *peer, const Expertd__V1__PoolCard *card)
{
    if (card->since_ns != pool->since_ns ? card->since_ns > pool->since_ns
                                         : peer->card->daemon > xpd_self.daemon)
        return;
    snprintf(pool->cause, sizeof pool->cause, "on node %s, where it began earlier, %.300s",
             peer->card->node, xpd_last_error());
    pool->ended = true;
}

static void survey_peer(const xpd_peer_t *peer, void *context)
{
    uint64_t survey = *(const uint64_t *)context;
    XPD_HOLD(&xpd_broker.lock);
    for (size_t i = 0; !peer->refused && i < peer->state->n_pools; i++) {
        const Expertd__V1__PoolCard *card = peer->state->pools[i];
        xpd_pool_t *pool = find_pool(card->name);
        if (!pool || !has_digest(card, pool->digest))
            continue;
        if (compare_card(card, pool->name, &pool->shape) != XPD_OK) {
            settle(pool, peer, card);
            continue;
        }
        pool->counted_clients += card->clients;
        for (size_t s = 0; s < card->n_servers; s++) {
            const Expertd__V1__Server *told = card->servers[s];
            xpd_server_t *server = told->shard < pool->shape.shards
                                       ? find_or_add(pool, (xpd_peer_t *)peer, told)
                                       : NULL;
            if (!server)
                continue;
            server->surveyed = survey;
            follow(server, told);
        }
    }
}

void xpd_pools_survey(void)
{
    static uint64_t survey;
    survey++;
    xpd_membership_visit(survey_peer, &survey);
    XPD_HOLD(&xpd_broker.lock);
    xpd_pool_t *pool;
    LIST_FOREACH (pool, &xpd_broker.pools, link) {
        sweep(pool, survey);
        pool->far_clients = pool->counted_clients;
        pool->counted_clients = 0;
    }
}
