#include "server/shippers/shippers.h"

#include "server/groups/groups.h"
#include "server/nics/nics.h"

#include <stdlib.h>
#include <string.h>

typedef struct {
    xpd_arena_t *arena;
    Expertd__V1__NetworkReport *report;
} draft_t;

static void add_peer(const xpd_peer_t *peer, void *context)
{
    const draft_t *draft = context;
    if (peer->refused || peer->replaced)
        return;
    Expertd__V1__PeerStats *stats = XPD_APPEND(draft->arena, draft->report, peers, peer_stats);
    stats->node = xpd_arena_text(draft->arena, peer->card->node);
    stats->transport = xpd_transport_name(peer->rdma);
    stats->reason = xpd_arena_text(draft->arena, peer->reason);
    stats->fell_back =
        !peer->rdma && (xpd_idle_rdma || xpd_self.rails[0]->rdma || peer->card->rails[0]->rdma);
    stats->bytes_sent = peer->bytes_sent;
    stats->bytes_received = peer->bytes_received;
    stats->resets = peer->own_resets;
    stats->round_trip_ns = (uint64_t)peer->round_trip_ns;
}

static int by_node(const void *a, const void *b)
{
    return strverscmp((*(Expertd__V1__PeerStats *const *)a)->node,
                      (*(Expertd__V1__PeerStats *const *)b)->node);
}

static Expertd__V1__DeviceStats *add_device(const draft_t *draft, uint32_t index, const char *name)
{
    double per_second[XPD_PORT_COUNTERS];
    xpd_reading_t reading = xpd_rates_read(index, per_second);
    Expertd__V1__DeviceStats *stats =
        XPD_APPEND(draft->arena, draft->report, devices, device_stats);
    stats->name = xpd_arena_text(draft->arena, name);
    stats->state = (char *)reading.state;
    stats->rate_mbps = reading.rate_mbps;
    for (int i = 0; i < XPD_PORT_COUNTERS; i++) {
        Expertd__V1__PortCounter *counter = XPD_APPEND(draft->arena, stats, counters, port_counter);
        counter->name = (char *)xpd_port_counter_names[i];
        counter->missing = !reading.present[i];
        counter->total = reading.totals[i];
        counter->per_second = per_second[i];
    }
    return stats;
}

static void add_rail(Expertd__V1__DeviceStats *stats, uint32_t rail)
{
    const xpd_rail_counters_t *counters = xpd_rail_counters(rail);
    stats->bytes_sent = counters->bytes_sent;
    stats->bytes_received = counters->bytes_received;
    for (int kind = 0; kind < XPD_DROP_KINDS; kind++)
        stats->dropped += counters->dropped[kind];
}

Expertd__V1__NetworkReport *xpd_network_report(xpd_arena_t *arena)
{
    draft_t draft = {arena, XPD_NEW(arena, network_report)};
    xpd_membership_visit(add_peer, &draft);
    if (draft.report->n_peers)
        qsort((void *)draft.report->peers, draft.report->n_peers, sizeof(void *), by_node);
    const xpd_nics_t *nics = &xpd_nics;
    uint32_t rail = 0;
    for (uint32_t i = 0; i < nics->count; i++) {
        Expertd__V1__DeviceStats *stats = add_device(&draft, i, nics->ports[i].name);
        stats->transport = "rdma";
        stats->unused_reason = xpd_arena_text(arena, nics->ports[i].unused_reason);
        if (nics->ports[i].used)
            add_rail(stats, rail++);
    }
    if (nics->tcp_device[0]) {
        Expertd__V1__DeviceStats *stats = add_device(&draft, nics->count, nics->tcp_device);
        stats->transport = "tcp";
        add_rail(stats, rail);
    }
    return draft.report;
}
