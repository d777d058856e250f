/* unserved_shard, stuck_server, slow_server and hot_shard */
#include "client/ctl/diagnose/inquiry.h"
#include "client/ctl/pool_text.h"

#include <string.h>

static void place(xpd_inquiry_t *inquiry, const Expertd__V1__Pool *pool, uint32_t shard)
{
    xpd_field_text(inquiry, "pool", pool->name);
    xpd_field_number(inquiry, "shard", shard);
}

static xpd_words_t say_server(const Expertd__V1__Pool *pool, const Expertd__V1__Server *server)
{
    return xpd_say("Server %s (pid %u, on node %s) of shard %u of pool %s", server->label,
                   server->pid, server->node, server->shard, pool->name);
}

static void blame(xpd_inquiry_t *inquiry, const Expertd__V1__Pool *pool,
                  const Expertd__V1__Server *server)
{
    place(inquiry, pool, server->shard);
    xpd_field_text(inquiry, "node", server->node);
    xpd_field_text(inquiry, "label", server->label);
    xpd_field_number(inquiry, "pid", server->pid);
    xpd_evidence(inquiry, "It has %u requests to answer.", server->queued_requests);
}

static void examine_server(xpd_inquiry_t *inquiry, const Expertd__V1__Pool *pool,
                           const Expertd__V1__Server *server)
{
    const Expertd__V1__Work *work = xpd_recent_work(server);
    if (strcmp(server->state, "stuck") == 0) {
        xpd_find(inquiry, "stuck_server", "%s does not answer.", say_server(pool, server).text);
        blame(inquiry, pool, server);
        xpd_next_step(inquiry, "Look at that process, or restart it. Its requests go to the "
                               "shard's other servers, if there are any.");
    } else if (server->slow && work->batches > 0) {
        xpd_find(inquiry, "slow_server", "%s takes over twice as long as the pool's others.",
                 say_server(pool, server).text);
        blame(inquiry, pool, server);
        xpd_evidence(inquiry, "Of late a batch of %.0f rows takes it %s.",
                     work->rows / work->batches,
                     XPD_TIME(1e9 * work->busy_seconds / work->batches));
        xpd_next_step(inquiry, "Check its GPU's clocks, its CPU limit and what shares its node. "
                               "Or start another server of that shard, and stop this one.");
    }
}

static void examine_shard(xpd_inquiry_t *inquiry, const Expertd__V1__Pool *pool,
                          const Expertd__V1__Shard *shard)
{
    size_t reached = 0;
    double rows = 0, busy = 0;
    for (size_t i = 0; i < shard->n_servers; i++) {
        examine_server(inquiry, pool, shard->servers[i]);
        reached += strcmp(shard->servers[i]->state, "unreachable") != 0;
        rows += xpd_recent_work(shard->servers[i])->rows;
        busy += xpd_recent_work(shard->servers[i])->busy_seconds;
    }
    if (!reached) {
        xpd_find(inquiry, "unserved_shard", "Shard %u of pool %s has no server%s.", shard->shard,
                 pool->name, shard->n_servers ? " that this node reaches" : "");
        place(inquiry, pool, shard->shard);
        xpd_evidence(inquiry, "%u requests of this node wait for one, the oldest for %s.",
                     shard->waiting_requests, XPD_TIME(shard->waiting_ns));
        xpd_next_step(inquiry, "Start one. If one runs, check that it has this pool's name, tenant "
                               "and secret, and that expertctl status lists its node as live.");
    } else if (shard->hot) {
        xpd_find(inquiry, "hot_shard",
                 "Shard %u of pool %s gets over twice the rows of the others.", shard->shard,
                 pool->name);
        place(inquiry, pool, shard->shard);
        xpd_evidence(inquiry, "It gets %.0f rows a second, and its %zu servers are %.0f%% busy.",
                     rows, shard->n_servers, 100 * busy / (double)shard->n_servers);
        xpd_next_step(inquiry, "Start more servers of that shard.");
    }
}

void xpd_examine_pools(xpd_inquiry_t *inquiry, cJSON *examined)
{
    const Expertd__V1__Report *report = inquiry->report;
    for (size_t i = 0; report->n_nodes && i < report->nodes[0]->n_pools; i++) {
        const Expertd__V1__Pool *pool = report->nodes[0]->pools[i];
        for (size_t s = 0; s < pool->n_shards; s++)
            examine_shard(inquiry, pool, pool->shards[s]);
        xpd_inquiry_add(inquiry, examined, NULL, xpd_printable_json(pool->name));
    }
}
