/* What status, reports and peers are told of pools. */
#include "base/wait.h"
#include "server/pools/broker.h"
#include "server/settings.h"

#include <stdlib.h>
#include <string.h>

#define MARKEDLY 2
#define LEAST_BATCHES 10          /* In all. A server's first are slow. */
#define LEAST_BATCH_SECONDS 0.001 /* Below this, the scheduler decides. */

static Expertd__V1__Work *describe_effort(xpd_arena_t *arena, const xpd_effort_t *effort)
{
    Expertd__V1__Work *shown = XPD_NEW(arena, work);
    shown->batches = effort->batches;
    shown->requests = effort->requests;
    shown->tokens = effort->tokens;
    shown->rows = effort->rows;
    shown->busy_seconds = effort->busy_seconds;
    return shown;
}

void xpd_server_describe(xpd_arena_t *arena, const xpd_server_t *server, Expertd__V1__Server *shown)
{
    shown->id = server->id;
    shown->shard = server->shard;
    shown->node = xpd_arena_text(arena, xpd_server_node(server, xpd_settings.node));
    shown->label = xpd_arena_text(arena, server->label);
    shown->pid = server->pid;
    shown->local = !server->peer;
    shown->device = (char *)xpd_device_names[server->device];
    shown->max_tokens = server->max_tokens;
    shown->state = server->peer && !server->peer->pipe ? "unreachable"
                   : server->stuck                     ? "stuck"
                                                       : "serving";
    shown->queued_requests = server->queued_requests;
    shown->queued_tokens = server->queued_tokens;
    shown->total = describe_effort(arena, &server->total);
    shown->recent = describe_effort(arena, &server->recent);
}

static void describe_batches(xpd_arena_t *arena, const xpd_server_t *server,
                             Expertd__V1__Server *shown)
{
    uint64_t count = (uint64_t)server->total.batches;
    int64_t to_unix = xpd_unix_ns() - xpd_now_ns();
    for (uint64_t i = count - xpd_smaller(count, XPD_KEPT_BATCHES); i < count; i++) {
        const xpd_batch_t *batch = &server->queue->batches[i % XPD_KEPT_BATCHES];
        Expertd__V1__BatchRecord *record = XPD_APPEND(arena, shown, batches, batch_record);
        record->taken_unix_ns = batch->taken_at + to_unix;
        record->busy_ns = (uint64_t)batch->busy_ns;
        record->tag = batch->tag;
        record->requests = batch->requests;
        record->tokens = batch->tokens;
        record->queued_tokens = batch->queued_tokens;
    }
}

static int by_place(const void *a, const void *b)
{
    const Expertd__V1__Server *x = *(Expertd__V1__Server *const *)a,
                              *y = *(Expertd__V1__Server *const *)b;
    int order = strverscmp(x->node, y->node);
    order = order ? order : strverscmp(x->label, y->label);
    return order ? order : (x->pid > y->pid) - (x->pid < y->pid);
}

static void describe_pool(xpd_arena_t *arena, const xpd_pool_t *pool, bool batches,
                          Expertd__V1__Pool *shown)
{
    shown->name = xpd_arena_text(arena, pool->name);
    shown->model = xpd_arena_text(arena, pool->shape.model);
    shown->experts = pool->shape.experts;
    shown->top_k = pool->shape.top_k;
    shown->hidden = pool->shape.hidden;
    shown->dtype = (char *)xpd_dtype_names[pool->shape.dtype];
    shown->clients = pool->clients + pool->far_clients;
    shown->local_clients = pool->clients;
    for (uint32_t number = 0; number < pool->shape.shards; number++) {
        Expertd__V1__Shard *shard = XPD_APPEND(arena, shown, shards, shard);
        shard->shard = number;
        const xpd_server_t *server;
        LIST_FOREACH (server, &pool->shards[number].servers, link) {
            if (server->gone)
                continue;
            Expertd__V1__Server *one = XPD_APPEND(arena, shard, servers, server);
            xpd_server_describe(arena, server, one);
            if (batches && server->queue)
                describe_batches(arena, server, one);
        }
        if (shard->n_servers)
            qsort((void *)shard->servers, shard->n_servers, sizeof(void *), by_place);
    }
    int64_t now = xpd_now_ns();
    const xpd_request_t *request;
    TAILQ_FOREACH (request, &xpd_broker.requests, link) {
        if (request->pool != pool || request->server)
            continue;
        Expertd__V1__Shard *shard = shown->shards[request->shard];
        shard->waiting_requests++;
        shard->waiting_ns = xpd_larger(shard->waiting_ns, (uint64_t)(now - request->offered_at));
    }
}

static void add_work(xpd_effort_t *sum, const Expertd__V1__Work *work)
{
    sum->batches += work->batches;
    sum->rows += work->rows;
    sum->busy_seconds += work->busy_seconds;
}

/* A full batch takes longer, and a nearly empty one longer for each row. A slow server's does both.
 */
static bool is_slow(const Expertd__V1__Server *server, const xpd_effort_t *all)
{
    const Expertd__V1__Work *own = server->recent;
    double busy = own->busy_seconds, others_busy = all->busy_seconds - busy;
    return server->total->batches >= LEAST_BATCHES && busy > LEAST_BATCH_SECONDS * own->batches &&
           busy * (all->batches - own->batches) > MARKEDLY * others_busy * own->batches &&
           busy * (all->rows - own->rows) > MARKEDLY * others_busy * own->rows;
}

static void judge(Expertd__V1__Pool *pool)
{
    xpd_effort_t by_device[2] = {{0}}, by_shard[XPD_MAX_SHARDS] = {{0}};
    for (size_t s = 0; s < pool->n_shards; s++)
        for (size_t i = 0; i < pool->shards[s]->n_servers; i++) {
            const Expertd__V1__Server *server = pool->shards[s]->servers[i];
            add_work(&by_device[server->device != xpd_device_names[0]], server->recent);
            add_work(&by_shard[s], server->recent);
        }
    double rows = by_device[0].rows + by_device[1].rows;
    for (size_t s = 0; s < pool->n_shards; s++) {
        Expertd__V1__Shard *shard = pool->shards[s];
        shard->hot = by_shard[s].batches >= 1 && by_shard[s].rows * (double)(pool->n_shards - 1) >
                                                     MARKEDLY * (rows - by_shard[s].rows);
        for (size_t i = 0; i < shard->n_servers; i++) {
            Expertd__V1__Server *server = shard->servers[i];
            server->slow = is_slow(server, &by_device[server->device != xpd_device_names[0]]);
        }
    }
}

Expertd__V1__Pool **xpd_pools_report(xpd_arena_t *arena, const char *name, bool batches,
                                     size_t *count)
{
    struct {
        Expertd__V1__Pool **pools;
        size_t n_pools;
    } list = {0};
    XPD_HOLD(&xpd_broker.lock);
    const xpd_pool_t *pool;
    LIST_FOREACH (pool, &xpd_broker.pools, link) {
        if (pool->ended || (*name && strcmp(name, pool->name) != 0))
            continue;
        Expertd__V1__Pool *shown = XPD_APPEND(arena, &list, pools, pool);
        describe_pool(arena, pool, batches, shown);
        judge(shown);
    }
    *count = list.n_pools;
    return list.pools;
}
