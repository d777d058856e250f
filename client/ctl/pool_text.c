/* Pools as text, for status, stats and top. */
#include "client/ctl/pool_text.h"

#include "client/ctl/commands.h"
#include "client/ctl/table.h"

#include <stdlib.h>

/* A shard without a server has a line too. */
typedef struct {
    const Expertd__V1__Shard *shard;
    const Expertd__V1__Server *server;
} line_t;

const Expertd__V1__Work *xpd_recent_work(const Expertd__V1__Server *server)
{
    static const Expertd__V1__Work none = EXPERTD__V1__WORK__INIT;
    return server->recent ? server->recent : &none;
}

static void describe(const void *lines, size_t index, xpd_row_t *row)
{
    const line_t *line = (const line_t *)lines + index;
    const Expertd__V1__Server *server = line->server;
    xpd_row_add(row, "%u%s", line->shard->shard, line->shard->hot ? " (hot)" : "");
    if (!server) {
        xpd_row_add(row, "NO SERVER");
        return;
    }
    const Expertd__V1__Work *work = xpd_recent_work(server);
    xpd_row_add(row, "%s/%u", server->label, server->pid);
    xpd_row_add(row, "%s", server->node);
    xpd_row_add(row, "%s", server->device);
    xpd_row_add(row, "%s%s", server->state, server->slow ? " (slow)" : "");
    xpd_row_add(row, "%u", server->queued_requests);
    xpd_row_add(row, "%.0f", work->tokens);
    xpd_row_add(row, "%.1f", work->batches > 0 ? work->tokens / work->batches : 0);
    xpd_row_add(row, "%.0f%%", 100 * work->busy_seconds);
}

int xpd_write_pool(FILE *to, const Expertd__V1__Pool *pool, size_t most_lines)
{
    static const xpd_table_t table = {
        {"SHARD", "SERVER", "NODE", "DEVICE", "STATE", "QUEUE", "TOKENS/S", "BATCH", "BUSY"},
        .describe = describe};
    size_t count = 0;
    for (size_t s = 0; s < pool->n_shards; s++)
        count += pool->shards[s]->n_servers ? pool->shards[s]->n_servers : 1;
    line_t *lines = calloc(count + 1, sizeof *lines), *next = lines;
    for (size_t s = 0; lines && s < pool->n_shards; s++) {
        const Expertd__V1__Shard *shard = pool->shards[s];
        for (size_t i = 0; i == 0 || i < shard->n_servers; i++)
            *next++ = (line_t){shard, shard->n_servers ? shard->servers[i] : NULL};
    }
    size_t shown = !lines ? 0 : count < most_lines ? count : most_lines;
    fputc('\n', to);
    xpd_write_line(to, "Pool %s: model %s, %u experts, %u client%s (%u here)", pool->name,
                   pool->model, pool->experts, pool->clients, pool->clients == 1 ? "" : "s",
                   pool->local_clients);
    xpd_table_write(to, &table, lines, shown);
    free(lines);
    if (shown < count)
        fprintf(to, "and %zu more\n", count - shown);
    int written = 3 + (int)shown + (shown < count);
    for (size_t s = 0; s < pool->n_shards; s++) {
        const Expertd__V1__Shard *shard = pool->shards[s];
        if (shard->waiting_requests)
            xpd_write_line(to, "  shard %u: %u waiting for a server, for up to %s", shard->shard,
                           shard->waiting_requests, XPD_TIME(shard->waiting_ns));
        written += shard->waiting_requests > 0;
    }
    return written;
}

int xpd_write_reported_pools(FILE *to, const Expertd__V1__Report *report, size_t most_lines)
{
    int written = 0;
    for (size_t i = 0; report->n_nodes && i < report->nodes[0]->n_pools; i++)
        written += xpd_write_pool(to, report->nodes[0]->pools[i], most_lines);
    return written;
}
