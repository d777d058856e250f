/* Chooses a group's rails, and how its GPUs' parcels reach them. */
#include "server/settings.h"
#include "server/shippers/rail.h"
#include "server/shippers/shippers.h"
#include "server/transports/ucx/library.h"

#include <string.h>

uint32_t xpd_nearest_rail(const xpd_gpu_t *gpu, uint32_t turn)
{
    const xpd_nics_t *nics = &xpd_nics;
    int port = xpd_nics_nearest(nics, gpu ? gpu->bus_id : NULL, turn);
    uint32_t rail = 0;
    for (int i = 0; i < port; i++)
        rail += nics->ports[i].used;
    return rail;
}

#define NO(...) xpd_fail(XPD_ERR_UNSUPPORTED, __VA_ARGS__)

xpd_status_t xpd_check_direct_gpu(const xpd_gpu_t *gpu, uint32_t rail_index, const char *name)
{
    const xpd_rail_t *rail = &xpd_rails[rail_index];
    if (rail->worker->transport != &xpd_ucx_transport)
        return NO("TCP cannot reach %s", name);
    if (rail->rdma && !rail->nic.has_peermem && !(rail->nic.takes_dma_buf && gpu->dma_buf))
        return NO("%s cannot reach %s: nvidia_peermem is not loaded, and %s lacks dma-buf",
                  xpd_self.rails[rail_index]->device, name,
                  gpu->dma_buf ? "the NIC's driver or this UCX" : "the GPU's driver");
    if (!xpd_ucx_takes_gpus())
        return NO("UCX is %s, and GPU memory needs 1.19", xpd_ucx_version());
    if (!rail->worker->takes_gpu_memory)
        return NO("this UCX %s has no CUDA support", xpd_ucx_version());
    if (gpu->needs_flush && !gpu->can_flush)
        return NO("%s can neither order nor flush a NIC's writes", name);
    if (rail->rdma && !gpu->direct)
        return NO("%s lacks GPUDirect RDMA", name);
    return XPD_OK;
}

static xpd_status_t check_gpu(const xpd_member_t *member, const xpd_node_t *node)
{
    char name[32];
    snprintf(name, sizeof name, "rank %u's GPU", member->rank);
    return xpd_check_direct_gpu(member->gpu, xpd_rail_for(member, node), name);
}

static xpd_status_t check_peer(const xpd_peer_t *peer)
{
    for (size_t i = 0; i < peer->card->n_rails; i++)
        if ((bool)peer->card->rails[i]->rdma == peer->rdma && !peer->card->rails[i]->gpus)
            return NO("node %s runs UCX without CUDA", peer->card->node);
    return XPD_OK;
}

/* Fails with what speaks against the direct path. */
static xpd_status_t check_direct(const xpd_group_state_t *group)
{
    if (xpd_settings.gpu_path == XPD_PATH_HOST)
        return NO("the daemon runs with --gpu-path host");
    if (group->memory.windows_reason[0])
        return NO("%s", group->memory.windows_reason);
    if (xpd_masks(&group->shape))
        return NO("under on_failure mask, mirrors must outlive a rank's GPU");
    for (const xpd_node_t *node = group->nodes + 1; node < group->nodes + group->node_count;
         node++) {
        if (xpd_settings.gpu_path == XPD_PATH_AUTO && !node->peer->rdma)
            return NO("node %s is reached by TCP", node->peer->card->node);
        for (uint32_t vrank = 0; vrank < group->locals; vrank++)
            XPD_TRY(check_gpu(xpd_member_at(group, vrank), node));
        XPD_TRY(check_peer(node->peer));
    }
    return XPD_OK;
}

xpd_status_t xpd_shipping_choose_path(xpd_group_state_t *group)
{
    for (uint32_t vrank = 0; vrank < group->locals; vrank++)
        xpd_member_at(group, vrank)->rail =
            xpd_nearest_rail(xpd_member_at(group, vrank)->gpu, vrank);
    if (group->shape.device == XPD_DEVICE_CPU)
        return XPD_OK;
    if (group->pool.role) { /* Its proxy copies the rows, so no NIC has a say. */
        group->network.direct = group->resumed ? group->inherited.ticket.direct
                                               : xpd_settings.gpu_path != XPD_PATH_HOST &&
                                                     !group->memory.windows_reason[0];
        return XPD_OK;
    }
    if (group->resumed) { /* Its outboxes and mirrors stay where they are. */
        group->network.direct = group->inherited.ticket.direct;
        strcpy(group->network.path_reason, "an earlier daemon chose it");
        return group->network.direct && check_direct(group) != XPD_OK
                   ? NO("it takes the direct path, but %s", xpd_last_error())
                   : XPD_OK;
    }
    bool forced = xpd_settings.gpu_path == XPD_PATH_DIRECT;
    group->network.direct = check_direct(group) == XPD_OK;
    if (forced && !group->network.direct)
        return NO("the daemon runs with --gpu-path direct, but %s", xpd_last_error());
    const char *reason =
        forced ? "the daemon runs with --gpu-path direct" : "GPUDirect RDMA is there";
    snprintf(group->network.path_reason, sizeof group->network.path_reason, "%s",
             group->network.direct ? reason : xpd_last_error());
    return XPD_OK;
}
