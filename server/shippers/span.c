/* Hands a group to the rails, and takes it back. */
#include "server/shippers/span.h"

#include "base/wait.h"
#include "server/groups/flags.h"
#include "server/log.h"
#include "server/settings.h"

#include <inttypes.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>

#define STOP_SECONDS 2
/* With no core to spare, only a publish this long is worth waking the shipper for. */
#define LONG_PUBLISH_BYTES (8U << 20)
#define LONG_PUBLISH_NS (20 * XPD_MS) /* By then, receipts keep waking it. */
#define GIVE_WAY_NS XPD_MS

/* Hands out one mapping piece by piece. With no memory yet, it only adds up the sizes. */
static void *carve(xpd_span_t *span, uint64_t count, uint64_t size)
{
    void *piece = span->memory ? span->memory + span->memory_bytes : NULL;
    span->memory_bytes += xpd_round_up(count * size, 64);
    return piece;
}

static void lay_out_duty(xpd_span_t *span, xpd_duty_t *duty)
{
    const xpd_group_state_t *group = span->group;
    duty->outboxes = carve(span, group->locals, sizeof *duty->outboxes);
    duty->mirrors = carve(span, group->locals, sizeof *duty->mirrors);
    duty->streams = carve(span, (uint64_t)group->locals * group->node_count, sizeof *duty->streams);
    duty->stream_count = 0;
    for (uint32_t index = 1; index < group->node_count; index++) {
        const xpd_node_t *node = &group->nodes[index];
        for (uint32_t seat = 0; seat < group->locals; seat++) {
            xpd_stream_t stream = {
                .source = xpd_member_at(group, seat), .node = index, .shipped = xpd_position(1, 0)};
            if (xpd_rail_for(stream.source, node) != duty->rail->index)
                continue;
            stream.sections = carve(span, 1 + node->count, sizeof *stream.sections);
            stream.manifests =
                carve(span, (uint64_t)group->shape.depth * xpd_open_per_slot(&group->shape),
                      xpd_manifest_capacity(span->view, node->count));
            if (duty->streams)
                duty->streams[duty->stream_count++] = stream;
        }
    }
}

static void lay_out(xpd_span_t *span)
{
    const xpd_group_state_t *group = span->group;
    uint64_t manifest = xpd_manifest_capacity(span->view, group->locals);
    uint32_t parcels = xpd_remotes(span->view) * group->shape.depth;
    uint32_t landings = parcels * xpd_open_per_slot(&group->shape);
    span->most_pieces = manifest / XPD_PIECE_BYTES + 1 +
                        group->locals * (span->view->parcel_bytes / XPD_PIECE_BYTES + 2);
    span->memory_bytes = 0;
    span->debts = carve(span, group->node_count, sizeof *span->debts);
    span->parcel_bytes = carve(span, parcels, sizeof *span->parcel_bytes);
    span->landings = carve(span, landings, sizeof *span->landings);
    for (uint32_t i = 0; i < landings; i++) {
        xpd_landing_t landing = {.begun = carve(span, span->most_pieces, 1)};
        landing.manifest = carve(span, manifest, 1);
        if (span->landings)
            span->landings[i] = landing;
    }
    for (uint32_t rail = 0; rail < xpd_self.n_rails; rail++) {
        span->duties[rail] = (xpd_duty_t){.span = span, .rail = &xpd_rails[rail]};
        lay_out_duty(span, &span->duties[rail]);
    }
}

static xpd_status_t register_region(const xpd_duty_t *duty, const xpd_member_t *member,
                                    xpd_role_t role, xpd_bytes_t *memory)
{
    const xpd_group_state_t *group = member->group;
    const xpd_mapping_t *mapping = &group->mappings[role];
    if (memory->registration)
        return XPD_OK;
    *memory = (xpd_bytes_t){mapping->base + member->view.seat * mapping->stride, mapping->stride,
                            .on_gpu = group->direct};
    int entered = xpd_gpu_enter(member->gpu);
    xpd_status_t status = xpd_worker_register(duty->rail->worker, memory);
    xpd_gpu_exit(member->gpu, entered);
    if (status == XPD_OK)
        return XPD_OK;
    char hint[96] = "";
    uint64_t limit = xpd_shippers_nics()->locked_memory_limit;
    if (group->direct)
        snprintf(hint, sizeof hint, "; --gpu-path host does without this");
    else if (duty->rail->rdma && limit != UINT64_MAX)
        snprintf(hint, sizeof hint, "; the locked-memory limit is %" PRIu64 " bytes", limit);
    return xpd_fail(status, "cannot register %zu bytes of %s memory with %s: %s%s", memory->bytes,
                    group->direct ? "GPU" : "host", xpd_self.rails[duty->rail->index]->device,
                    xpd_last_error(), hint);
}

static xpd_status_t prepare(xpd_span_t *span)
{
    lay_out(span);
    /* Manifests have room for the worst routing, but take pages only as they are used. */
    void *memory = mmap(NULL, span->memory_bytes, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED)
        return xpd_fail(XPD_ERR_NO_MEMORY,
                        "cannot allocate %zu bytes of host memory for manifests: %m",
                        span->memory_bytes);
    span->memory = memory;
    lay_out(span);
    for (const xpd_duty_t *duty = span->duties; duty < span->duties + xpd_self.n_rails; duty++) {
        for (uint32_t i = 0; i < duty->stream_count; i++) {
            const xpd_member_t *member = duty->streams[i].source;
            uint32_t seat = member->view.seat;
            XPD_TRY(register_region(duty, member, XPD_ROLE_OUTBOX, &duty->outboxes[seat]));
            XPD_TRY(register_region(duty, member, XPD_ROLE_MIRRORS, &duty->mirrors[seat]));
        }
    }
    return XPD_OK;
}

static void free_span(xpd_span_t *span)
{
    for (uint32_t rail = 0; span->memory && rail < xpd_self.n_rails; rail++) {
        for (uint32_t seat = 0; seat < span->group->locals; seat++) {
            const xpd_gpu_t *gpu = xpd_member_at(span->group, seat)->gpu;
            int entered = xpd_gpu_enter(gpu);
            xpd_worker_unregister(xpd_rails[rail].worker, &span->duties[rail].outboxes[seat]);
            xpd_worker_unregister(xpd_rails[rail].worker, &span->duties[rail].mirrors[seat]);
            xpd_gpu_exit(gpu, entered);
        }
    }
    if (span->memory)
        munmap(span->memory, span->memory_bytes);
    sem_destroy(&span->left);
    free(span);
}

xpd_status_t xpd_span_open(xpd_group_state_t *group)
{
    xpd_span_t *span = calloc(1, sizeof *span + xpd_self.n_rails * sizeof *span->duties);
    if (!span)
        return xpd_fail(XPD_ERR_NO_MEMORY, "cannot allocate the shippers' part of it");
    span->group = group;
    span->view = &xpd_member_at(group, 0)->view;
    span->spins = xpd_group_spins(group);
    sem_init(&span->left, 0, 0);
    xpd_status_t status = prepare(span);
    if (status != XPD_OK) {
        free_span(span);
        return status;
    }
    if (group->resumed)
        xpd_span_recover(span);
    group->span = span;
    for (xpd_duty_t *duty = span->duties; duty < span->duties + xpd_self.n_rails; duty++) {
        duty->next = duty->rail->new_duties;
        while (!atomic_compare_exchange_weak(&duty->rail->new_duties, &duty->next, duty))
            continue;
        xpd_rail_wake(duty->rail);
    }
    return XPD_OK;
}

static bool has_shipped(const xpd_span_t *span, const xpd_member_t *member, uint64_t position)
{
    for (const xpd_duty_t *duty = span->duties; duty < span->duties + xpd_self.n_rails; duty++)
        for (uint32_t i = 0; i < duty->stream_count; i++)
            if (duty->streams[i].source == member && duty->streams[i].shipped < position)
                return false;
    return true;
}

/* Or the rank could keep the shipper's core for its collect, and the nodes would work in turns. */
static void give_way(const xpd_span_t *span, const xpd_member_t *member, uint64_t position)
{
    for (int64_t end = xpd_now_ns() + GIVE_WAY_NS;
         !has_shipped(span, member, position) && xpd_now_ns() < end;)
        sched_yield();
}

void xpd_span_prepare(const xpd_member_t *member, uint64_t bytes)
{
    const xpd_group_state_t *group = member->group;
    if (!group->span || group->shape.device != XPD_DEVICE_CPU)
        return;
    bool is_long = bytes >= LONG_PUBLISH_BYTES;
    bool spare = group->span->spins || xpd_settings.pollers == XPD_POLLERS_HOT;
    if (is_long)
        group->span->filling_until = xpd_now_ns() + LONG_PUBLISH_NS;
    for (uint32_t node = 1; node < group->node_count && (is_long || spare); node++)
        xpd_duty_wake(&group->span->duties[xpd_rail_for(member, &group->nodes[node])]);
}

void xpd_span_notify(const xpd_member_t *member, uint64_t epoch, uint32_t step)
{
    const xpd_group_state_t *group = member->group;
    xpd_action_t action = xpd_step_action(step);
    bool sends = action == XPD_PUBLISHING || action == XPD_RELAYING;
    uint64_t reached =
        xpd_seat_position(group, member->view.seat, (uint32_t)(epoch % group->shape.depth));
    /* With raise_flags(): either this sees the newest parcel, or its rail sees this collect. */
    atomic_thread_fence(memory_order_seq_cst);
    for (uint32_t node = 1; node < group->node_count; node++)
        if (sends || xpd_acknowledgement_is_due(group->span, node, reached))
            xpd_duty_wake(&group->span->duties[xpd_rail_for(member, &group->nodes[node])]);
    uint64_t sent = xpd_position(epoch, xpd_relay_step(xpd_step_chunk(step)));
    if (sends && reached >= sent && !group->span->spins)
        give_way(group->span, member, sent);
}

void xpd_span_review(xpd_group_state_t *group)
{
    for (uint32_t slot = 0; slot < group->shape.depth; slot++)
        xpd_release_slot(group, slot);
    for (uint32_t rail = 0; rail < xpd_self.n_rails; rail++)
        xpd_duty_wake(&group->span->duties[rail]);
}

bool xpd_span_close(xpd_group_state_t *group)
{
    xpd_span_t *span = group->span;
    if (!span)
        return true;
    span->closing = true;
    for (uint32_t rail = 0; rail < xpd_self.n_rails; rail++)
        xpd_duty_wake(&span->duties[rail]);
    for (size_t left = xpd_self.n_rails; left;) {
        bool stopping = xpd_rails[0].abandoned;
        struct timespec deadline;
        clock_gettime(CLOCK_REALTIME, &deadline);
        deadline.tv_sec += STOP_SECONDS;
        if (sem_timedwait(&span->left, &deadline) == 0) {
            left--;
        } else if (stopping) {
            xpd_log("the network has not let go of group \"%s\"", group->name);
            return false;
        }
    }
    free_span(span);
    group->span = NULL;
    return true;
}
