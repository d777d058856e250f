/* Hands a group to the rails, and takes it back. */
#include "server/shippers/shipping.h"

#include "base/wait.h"
#include "server/process.h"
#include "server/settings.h"
#include "server/state/progress.h"

#include <inttypes.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/mman.h>

#define STOP_SECONDS 2
#define FLAGS_BYTES (64U << 10) /* Whole pages of any size. */
/* With no core to spare, only a publish this long is worth waking the shipper for. */
#define LONG_PUBLISH_BYTES (8U << 20)
#define LONG_PUBLISH_NS (20 * XPD_MS) /* By then, receipts keep waking it. */
#define GIVE_WAY_NS XPD_MS

/* Hands out one mapping piece by piece. With no memory yet, it only adds up the sizes. */
static void *carve(xpd_shipping_t *shipping, uint64_t count, uint64_t size)
{
    void *piece = shipping->memory ? shipping->memory + shipping->memory_bytes : NULL;
    shipping->memory_bytes += xpd_round_up(count * size, 64);
    return piece;
}

/* A successor may have other lanes than the daemon that has begun a chunk. */
static uint32_t settle_lanes(const xpd_member_t *source, const xpd_rail_t *rail)
{
    uint32_t *kept = &xpd_member_control(source)->lanes;
    if (rail->rdma)
        return 0;
    if (!source->group->resumed)
        xpd_release(kept, rail->worker->lanes);
    return xpd_min(xpd_acquire(kept), XPD_MAX_LANES);
}

static void lay_out_channel(xpd_shipping_t *shipping, xpd_channel_t *channel)
{
    const xpd_group_state_t *group = shipping->group;
    channel->outboxes = carve(shipping, group->locals, sizeof *channel->outboxes);
    channel->mirrors = carve(shipping, group->locals, sizeof *channel->mirrors);
    channel->streams =
        carve(shipping, (uint64_t)group->locals * group->node_count, sizeof *channel->streams);
    channel->stream_count = 0;
    for (uint32_t index = 1; index < group->node_count; index++) {
        const xpd_node_t *node = &group->nodes[index];
        for (uint32_t vrank = 0; vrank < group->locals; vrank++) {
            xpd_stream_t stream = {.source = xpd_member_at(group, vrank),
                                   .node = index,
                                   .shipped = xpd_position(1, 0)};
            if (xpd_rail_for(stream.source, node) != channel->rail->index)
                continue;
            stream.lanes = settle_lanes(stream.source, channel->rail);
            stream.sections = carve(shipping, 1 + node->count, sizeof *stream.sections);
            stream.manifests =
                carve(shipping, (uint64_t)group->shape.depth * xpd_open_per_slot(&group->shape),
                      xpd_manifest_capacity(shipping->view, node->count));
            if (channel->streams)
                channel->streams[channel->stream_count++] = stream;
        }
    }
}

static void lay_out(xpd_shipping_t *shipping)
{
    const xpd_group_state_t *group = shipping->group;
    uint64_t manifest = xpd_manifest_capacity(shipping->view, group->locals);
    uint32_t parcels = xpd_remotes(shipping->view) * group->shape.depth;
    uint32_t landings = parcels * xpd_open_per_slot(&group->shape);
    shipping->most_pieces = manifest / XPD_PIECE_BYTES + 1 + XPD_MAX_LANES + 1 +
                            group->locals * (shipping->view->parcel_bytes / XPD_PIECE_BYTES + 2);
    shipping->memory_bytes = 0;
    shipping->flags = carve(shipping, FLAGS_BYTES, 1);
    shipping->acks = carve(shipping, group->node_count, sizeof *shipping->acks);
    shipping->parcel_bytes = carve(shipping, parcels, sizeof *shipping->parcel_bytes);
    shipping->granted = carve(shipping, xpd_remotes(shipping->view), sizeof *shipping->granted);
    shipping->landings = carve(shipping, landings, sizeof *shipping->landings);
    for (uint32_t i = 0; i < landings; i++) {
        xpd_landing_t landing = {0};
        landing.by_piece = carve(shipping, shipping->most_pieces, sizeof *landing.by_piece);
        landing.manifest = carve(shipping, manifest, 1);
        if (shipping->landings)
            shipping->landings[i] = landing;
    }
    for (uint32_t rail = 0; rail < xpd_self.n_rails; rail++) {
        shipping->channels[rail] = (xpd_channel_t){.shipping = shipping, .rail = &xpd_rails[rail]};
        lay_out_channel(shipping, &shipping->channels[rail]);
    }
}

static xpd_status_t register_region(const xpd_channel_t *channel, const xpd_member_t *member,
                                    xpd_role_t role, xpd_bytes_t *memory)
{
    const xpd_group_state_t *group = member->group;
    const xpd_mapping_t *mapping = &group->memory.mappings[role];
    if (memory->registration)
        return XPD_OK;
    *memory = (xpd_bytes_t){mapping->base + member->view.vrank * mapping->stride, mapping->stride,
                            .on_gpu = group->network.direct};
    int entered = xpd_gpu_enter(member->gpu);
    xpd_status_t status = xpd_worker_register(channel->rail->worker, memory);
    xpd_gpu_exit(member->gpu, entered);
    if (status == XPD_OK)
        return XPD_OK;
    char hint[96] = "";
    uint64_t limit = xpd_nics.locked_memory_limit;
    if (group->network.direct)
        snprintf(hint, sizeof hint, "; --gpu-path host does without this");
    else if (channel->rail->rdma && limit != UINT64_MAX)
        snprintf(hint, sizeof hint, "; the locked-memory limit is %" PRIu64 " bytes", limit);
    return xpd_fail(status, "cannot register %zu bytes of %s memory with %s: %s%s", memory->bytes,
                    group->network.direct ? "GPU" : "host",
                    xpd_self.rails[channel->rail->index]->device, xpd_last_error(), hint);
}

static xpd_status_t prepare(xpd_shipping_t *shipping)
{
    lay_out(shipping);
    /* Manifests have room for the worst routing, but take pages only as they are used. */
    void *memory = mmap(NULL, shipping->memory_bytes, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED)
        return xpd_fail(XPD_ERR_NO_MEMORY,
                        "cannot allocate %zu bytes of host memory for manifests: %m",
                        shipping->memory_bytes);
    shipping->memory = memory;
    lay_out(shipping);
    for (xpd_channel_t *channel = shipping->channels;
         channel < shipping->channels + xpd_self.n_rails; channel++) {
        channel->flags = (xpd_bytes_t){.at = shipping->flags, .bytes = FLAGS_BYTES};
        if (channel->stream_count && xpd_channel_takes_puts(channel))
            XPD_TRY(xpd_worker_register(channel->rail->worker, &channel->flags));
        for (uint32_t i = 0; i < channel->stream_count; i++) {
            const xpd_member_t *member = channel->streams[i].source;
            uint32_t vrank = member->view.vrank;
            XPD_TRY(register_region(channel, member, XPD_ROLE_OUTBOX, &channel->outboxes[vrank]));
            XPD_TRY(register_region(channel, member, XPD_ROLE_MIRRORS, &channel->mirrors[vrank]));
        }
    }
    return XPD_OK;
}

static void free_shipping(xpd_shipping_t *shipping)
{
    for (uint32_t rail = 0; shipping->memory && rail < xpd_self.n_rails; rail++) {
        xpd_worker_unregister(xpd_rails[rail].worker, &shipping->channels[rail].flags);
        for (uint32_t vrank = 0; vrank < shipping->group->locals; vrank++) {
            const xpd_gpu_t *gpu = xpd_member_at(shipping->group, vrank)->gpu;
            int entered = xpd_gpu_enter(gpu);
            xpd_worker_unregister(xpd_rails[rail].worker,
                                  &shipping->channels[rail].outboxes[vrank]);
            xpd_worker_unregister(xpd_rails[rail].worker, &shipping->channels[rail].mirrors[vrank]);
            xpd_gpu_exit(gpu, entered);
        }
    }
    if (shipping->memory)
        munmap(shipping->memory, shipping->memory_bytes);
    sem_destroy(&shipping->left);
    free(shipping);
}

xpd_status_t xpd_shipping_open(xpd_group_state_t *group)
{
    xpd_shipping_t *shipping =
        calloc(1, sizeof *shipping + xpd_self.n_rails * sizeof *shipping->channels);
    if (!shipping)
        return xpd_fail(XPD_ERR_NO_MEMORY, "cannot allocate the shippers' part of it");
    shipping->group = group;
    shipping->view = &xpd_member_at(group, 0)->view;
    shipping->spins = xpd_group_spins(group);
    sem_init(&shipping->left, 0, 0);
    xpd_status_t status = prepare(shipping);
    if (status != XPD_OK) {
        free_shipping(shipping);
        return status;
    }
    if (group->resumed)
        xpd_shipping_recover(shipping);
    group->network.shipping = shipping;
    for (xpd_channel_t *channel = shipping->channels;
         channel < shipping->channels + xpd_self.n_rails; channel++) {
        channel->next = channel->rail->new_channels;
        while (!atomic_compare_exchange_weak(&channel->rail->new_channels, &channel->next, channel))
            continue;
        xpd_rail_wake(channel->rail);
    }
    return XPD_OK;
}

static bool has_shipped(const xpd_shipping_t *shipping, const xpd_member_t *member,
                        uint64_t position)
{
    for (const xpd_channel_t *channel = shipping->channels;
         channel < shipping->channels + xpd_self.n_rails; channel++)
        for (uint32_t i = 0; i < channel->stream_count; i++)
            if (channel->streams[i].source == member && channel->streams[i].shipped < position)
                return false;
    return true;
}

/* Or the rank could keep the shipper's core for its collect, and the nodes would work in turns. */
static void give_way(const xpd_shipping_t *shipping, const xpd_member_t *member, uint64_t position)
{
    for (int64_t end = xpd_now_ns() + GIVE_WAY_NS;
         !has_shipped(shipping, member, position) && xpd_now_ns() < end;)
        sched_yield();
}

void xpd_shipping_prepare(const xpd_member_t *member, uint64_t bytes)
{
    const xpd_group_state_t *group = member->group;
    xpd_shipping_t *shipping = group->network.shipping;
    if (!shipping || group->shape.device != XPD_DEVICE_CPU)
        return;
    bool is_long = bytes >= LONG_PUBLISH_BYTES;
    bool spare = shipping->spins || xpd_settings.pollers == XPD_POLLERS_HOT;
    if (is_long)
        shipping->filling_until = xpd_now_ns() + LONG_PUBLISH_NS;
    for (uint32_t node = 1; node < group->node_count && (is_long || spare); node++)
        xpd_channel_wake(&shipping->channels[xpd_rail_for(member, &group->nodes[node])]);
}

void xpd_shipping_notify(const xpd_member_t *member, uint64_t epoch, uint32_t step)
{
    const xpd_group_state_t *group = member->group;
    xpd_shipping_t *shipping = group->network.shipping;
    xpd_action_t action = xpd_step_action(step);
    bool sends = action == XPD_PUBLISHING || action == XPD_RELAYING;
    uint64_t reached =
        xpd_vrank_position(group, member->view.vrank, (uint32_t)(epoch % group->shape.depth));
    /* With raise_flags(): either this sees the newest parcel, or its rail sees this collect. */
    atomic_thread_fence(memory_order_seq_cst);
    for (uint32_t node = 1; node < group->node_count; node++)
        if (sends || xpd_acknowledgement_is_due(shipping, node, reached))
            xpd_channel_wake(&shipping->channels[xpd_rail_for(member, &group->nodes[node])]);
    uint64_t sent = xpd_position(epoch, xpd_relay_step(xpd_step_chunk(step)));
    if (sends && reached >= sent && !shipping->spins)
        give_way(shipping, member, sent);
}

void xpd_shipping_review(xpd_group_state_t *group)
{
    for (uint32_t slot = 0; slot < group->shape.depth; slot++)
        xpd_release_slot(group, slot);
    for (uint32_t rail = 0; rail < xpd_self.n_rails; rail++)
        xpd_channel_wake(&group->network.shipping->channels[rail]);
}

bool xpd_shipping_close(xpd_group_state_t *group)
{
    xpd_shipping_t *shipping = group->network.shipping;
    if (!shipping)
        return true;
    shipping->closing = true;
    for (uint32_t rail = 0; rail < xpd_self.n_rails; rail++)
        xpd_channel_wake(&shipping->channels[rail]);
    for (size_t left = xpd_self.n_rails; left;) {
        bool stopping = xpd_rails[0].abandoned;
        struct timespec deadline = xpd_deadline(STOP_SECONDS * XPD_SECOND);
        if (sem_timedwait(&shipping->left, &deadline) == 0) {
            left--;
        } else if (stopping) {
            xpd_log("the network has not let go of group \"%s\"", group->name);
            return false;
        }
    }
    free_shipping(shipping);
    group->network.shipping = NULL;
    return true;
}
