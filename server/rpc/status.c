/* expertd.v1.Control/Status */
#include "kernels/backend.h"
#include "kernels/cpu/rows.h"
#include "server/groups/groups.h"
#include "server/pools/pools.h"
#include "server/rpc/handlers.h"
#include "server/settings.h"
#include "server/shippers/shippers.h"
#include "server/transports/ucx/library.h"

#include <stdlib.h>
#include <string.h>

static void describe_peer(const xpd_peer_t *peer, void *context)
{
    xpd_status_report_t *report = context;
    xpd_arena_t *arena = &report->arena;
    Expertd__V1__PeerStatus *shown = XPD_APPEND(arena, &report->reply, peers, peer_status);
    shown->address = xpd_arena_text(arena, peer->address);
    shown->state = peer->refused ? "refused" : "live";
    shown->node = xpd_arena_text(arena, peer->card->node);
    shown->version = xpd_arena_text(arena, peer->card->version);
    if (!peer->refused)
        shown->transport = xpd_transport_name(peer->rdma);
    shown->reason = xpd_arena_text(arena, peer->reason);
    if (peer->replaced) {
        shown->state = "unreachable";
        shown->reason = "another daemon now answers at its address";
    }
    shown->bytes_sent = peer->bytes_sent;
    shown->bytes_received = peer->bytes_received;
    shown->resets = peer->own_resets;
}

/* A peer whose calls fail shows as unreachable at once, though its groups wait out the grace. */
static void describe_failure(const char *address, const char *fault, void *context)
{
    xpd_status_report_t *report = context;
    bool known = false;
    for (size_t i = 0; i < report->reply.n_peers; i++)
        known = known || strcmp(report->reply.peers[i]->address, address) == 0;
    if (!known) {
        Expertd__V1__PeerStatus *added =
            XPD_APPEND(&report->arena, &report->reply, peers, peer_status);
        added->address = xpd_arena_text(&report->arena, address);
    }
    for (size_t i = 0; i < report->reply.n_peers; i++) {
        Expertd__V1__PeerStatus *shown = report->reply.peers[i];
        if (strcmp(shown->address, address) == 0) {
            shown->state = "unreachable";
            shown->reason = xpd_arena_text(&report->arena, fault);
        }
    }
}

static int by_address(const void *a, const void *b)
{
    return strverscmp((*(Expertd__V1__PeerStatus *const *)a)->address,
                      (*(Expertd__V1__PeerStatus *const *)b)->address);
}

static void describe_rail(xpd_arena_t *arena, uint32_t index, Expertd__V1__Rail *shown)
{
    const xpd_rail_counters_t *counters = xpd_rail_counters(index);
    shown->device = xpd_arena_text(arena, xpd_self.rails[index]->device);
    shown->transport = xpd_transport_name(xpd_self.rails[index]->rdma);
    shown->bytes_sent = counters->bytes_sent;
    shown->bytes_received = counters->bytes_received;
    shown->dropped = XPD_NEW(arena, drops);
    shown->dropped->truncated = counters->dropped[XPD_DROP_TRUNCATED];
    shown->dropped->too_long = counters->dropped[XPD_DROP_TOO_LONG];
    shown->dropped->repeated = counters->dropped[XPD_DROP_REPEATED];
    shown->dropped->unknown_group = counters->dropped[XPD_DROP_UNKNOWN_GROUP];
    shown->dropped->malformed = counters->dropped[XPD_DROP_MALFORMED];
}

static void describe_nic(xpd_arena_t *arena, const xpd_nic_t *nic, Expertd__V1__Nic *shown)
{
    shown->name = xpd_arena_text(arena, nic->name);
    shown->state = (char *)nic->state;
    shown->link_layer = (char *)nic->link_layer;
    shown->rate_mbps = nic->rate_mbps;
    shown->gid_index = nic->gid_index;
    shown->gid = xpd_arena_text(arena, nic->gid);
    shown->unused_reason = xpd_arena_text(arena, nic->unused_reason);
}

static void add_network(xpd_status_report_t *report)
{
    xpd_arena_t *arena = &report->arena;
    Expertd__V1__StatusResponse *reply = &report->reply;
    const xpd_nics_t *nics = &xpd_nics;
    reply->ucx_version = (char *)xpd_ucx_version();
    reply->no_rdma_reason = xpd_arena_text(arena, nics->no_rdma_reason);
    reply->locked_memory_limit =
        nics->locked_memory_limit == UINT64_MAX ? 0 : nics->locked_memory_limit;
    xpd_membership_visit(describe_peer, report);
    xpd_caller_visit_failures(describe_failure, report);
    if (reply->n_peers)
        qsort((void *)reply->peers, reply->n_peers, sizeof(void *), by_address);
    for (uint32_t i = 0; i < xpd_self.n_rails; i++)
        describe_rail(arena, i, XPD_APPEND(arena, reply, rails, rail));
    for (uint32_t i = 0; i < nics->count; i++)
        describe_nic(arena, &nics->ports[i], XPD_APPEND(arena, reply, nics, nic));
}

grpc_status_code xpd_handle_status(xpd_call_t *call, const ProtobufCMessage *request)
{
    (void)request;
    xpd_status_report_t report = {.reply = EXPERTD__V1__STATUS_RESPONSE__INIT};
    Expertd__V1__StatusResponse *reply = &report.reply;
    reply->node = (char *)xpd_settings.node;
    reply->version = XPD_VERSION;
    reply->socket = xpd_arena_text(&report.arena, xpd_settings.socket);
    reply->cpu_kernels = (char *)xpd_cpu_rows()->name;
    reply->cuda_kernels = xpd_has_cuda_kernels();
    reply->draining = xpd_is_draining();
    xpd_status_add_groups(&report);
    reply->pools = xpd_pools_report(&report.arena, "", false, &reply->n_pools);
    if (xpd_settings.peers)
        add_network(&report);
    xpd_call_reply(call, &reply->base);
    xpd_arena_free(&report.arena);
    return GRPC_STATUS_OK;
}
