/* The batches of pools' servers as a trace's slices. Their own clock is the wall's. */
#include "client/ctl/trace/trace.h"

#include <inttypes.h>

#define LONGEST_NS (1LL << 50) /* So that a damaged file cannot overflow a sum. */

static int64_t bounded(uint64_t ns)
{
    return ns < LONGEST_NS ? (int64_t)ns : LONGEST_NS;
}

static void write_server(xpd_trace_t *trace, const Expertd__V1__Pool *pool,
                         const Expertd__V1__Server *server, int64_t origin)
{
    xpd_track_t track = {.trace = trace, .process = 1};
    snprintf(track.name, sizeof track.name, "pool %.127s shard %u server %.127s/%u", pool->name,
             server->shard, server->label, server->pid);
    for (size_t i = 0; i < server->n_batches; i++) {
        const Expertd__V1__BatchRecord *batch = server->batches[i];
        char name[32], arguments[XPD_MESSAGE_BYTES];
        snprintf(name, sizeof name, "tag %d", batch->tag);
        snprintf(arguments, sizeof arguments,
                 "\"requests\":%u,\"tokens\":%u,\"queued_tokens\":%" PRIu64, batch->requests,
                 batch->tokens, batch->queued_tokens);
        int64_t begin = bounded((uint64_t)batch->taken_unix_ns - (uint64_t)origin);
        xpd_track_slice(&track, name, begin, begin + bounded(batch->busy_ns), arguments);
    }
}

bool xpd_trace_batches(xpd_trace_t *trace, const Expertd__V1__Report *report)
{
    int64_t origin = INT64_MAX;
    for (int writes = 0; writes <= (trace != NULL); writes++)
        for (size_t p = 0; report->n_nodes && p < report->nodes[0]->n_pools; p++) {
            const Expertd__V1__Pool *pool = report->nodes[0]->pools[p];
            for (size_t s = 0; s < pool->n_shards; s++)
                for (size_t i = 0; i < pool->shards[s]->n_servers; i++) {
                    const Expertd__V1__Server *server = pool->shards[s]->servers[i];
                    if (writes)
                        write_server(trace, pool, server, origin);
                    else if (server->n_batches && server->batches[0]->taken_unix_ns < origin)
                        origin = server->batches[0]->taken_unix_ns;
                }
        }
    return origin < INT64_MAX;
}
