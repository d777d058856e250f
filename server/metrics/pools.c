/* The metrics of pools. Each daemon counts its own clients and servers. */
#include "expertd.h"
#include "server/metrics/metrics.h"

#include <stdio.h>
#include <string.h>

#define MOST_POOLS 32

static const xpd_family_t clients = {"pool_clients", XPD_GAUGE, "pool", "Its clients here."};
static const xpd_family_t servers = {"pool_servers", XPD_GAUGE, "pool shard state",
                                     "The shard's servers on all nodes, as this one sees them: "
                                     "serving, slow, stuck or unreachable."};
static const xpd_family_t hot = {"pool_shard_hot", XPD_GAUGE, "pool shard",
                                 "1 if it gets over twice the rows of the other shards."};
static const xpd_family_t waiting = {"pool_unserved_seconds", XPD_GAUGE, "pool shard",
                                     "How long the oldest request here has had no server."};
static const xpd_family_t queued = {"pool_queued_requests", XPD_GAUGE, "pool shard",
                                    "Requests that the servers here have yet to answer."};
static const xpd_family_t batches = {"pool_batches_total", XPD_COUNTER, "pool shard server",
                                     "Batches that a server here has answered."};
static const xpd_family_t tokens = {"pool_tokens_total", XPD_COUNTER, "pool shard server",
                                    "Their tokens."};
static const xpd_family_t busy = {"pool_busy_seconds_total", XPD_COUNTER, "pool shard server",
                                  "Their time, from taking to answering."};

static void add_shard(xpd_page_t *page, const char *pool, const Expertd__V1__Shard *shard)
{
    char number[16], name[XPD_MAX_NAME + 16];
    snprintf(number, sizeof number, "%u", shard->shard);
    xpd_page_add(page, &servers, XPD_LABELS(pool, number, "serving"), 0);
    xpd_page_add(page, &hot, XPD_LABELS(pool, number), shard->hot);
    xpd_page_add(page, &waiting, XPD_LABELS(pool, number), xpd_seconds(shard->waiting_ns));
    for (size_t i = 0; i < shard->n_servers; i++) {
        const Expertd__V1__Server *server = shard->servers[i];
        bool slow = server->slow && strcmp(server->state, "serving") == 0;
        xpd_page_add(page, &servers, XPD_LABELS(pool, number, slow ? "slow" : server->state), 1);
        if (!server->local)
            continue;
        snprintf(name, sizeof name, "%s/%u", server->label, server->pid);
        xpd_page_add(page, &queued, XPD_LABELS(pool, number), server->queued_requests);
        xpd_page_add(page, &batches, XPD_LABELS(pool, number, name), server->total->batches);
        xpd_page_add(page, &tokens, XPD_LABELS(pool, number, name), server->total->tokens);
        xpd_page_add(page, &busy, XPD_LABELS(pool, number, name), server->total->busy_seconds);
    }
}

void xpd_metrics_add_pools(xpd_page_t *page, const Expertd__V1__NodeReport *node)
{
    for (size_t i = 0; i < node->n_pools && i < MOST_POOLS; i++) {
        const Expertd__V1__Pool *pool = node->pools[node->n_pools - 1 - i]; /* Oldest first. */
        xpd_page_add(page, &clients, XPD_LABELS(pool->name), pool->local_clients);
        for (size_t s = 0; s < pool->n_shards; s++)
            add_shard(page, pool->name, pool->shards[s]);
    }
}
