/*
 * Works out from a resumed group's regions where its shipping stood. Whatever was not acknowledged
 * is shipped again, in both directions, so it is enough never to claim too much.
 */
#include "base/wait.h"
#include "server/groups/flags.h"
#include "server/shippers/span.h"

/* A rank that has published an epoch had found the one before it in that slot acknowledged. */
static void recover_acknowledgements(xpd_group_state_t *group, uint32_t slot)
{
    uint64_t depth = group->shape.depth, released = 0;
    for (uint32_t seat = 0; seat < group->locals; seat++) {
        uint64_t published = xpd_seat_epoch(group, seat);
        if (published >= slot + depth)
            released = xpd_larger(released, published - (published - slot) % depth - depth);
        released = xpd_larger(released,
                              xpd_acquire(xpd_released(&xpd_member_at(group, seat)->view, slot)));
    }
    group->released[slot] = released;
    for (uint32_t node = 1; node < group->node_count; node++)
        group->nodes[node].acknowledged[slot] = released;
    for (uint32_t seat = 0; seat < group->locals; seat++) /* Pairs with begin_publish(). */
        xpd_release(xpd_released(&xpd_member_at(group, seat)->view, slot), released);
}

/* A GPU may be reading a parcel whose flag is up, so that one must not land again. */
static uint64_t recover_gpu_flags(const xpd_group_state_t *group, uint32_t slot, uint32_t source)
{
    uint64_t landed = 0;
    for (uint32_t seat = 0; seat < group->locals; seat++)
        landed = xpd_larger(
            landed,
            xpd_acquire(&xpd_landed_inbox(&xpd_member_at(group, seat)->view, slot, source)->epoch));
    for (uint32_t seat = 0; seat < group->locals; seat++) /* Pairs with fetch(). */
        xpd_release(&xpd_landed_inbox(&xpd_member_at(group, seat)->view, slot, source)->epoch,
                    landed);
    return landed;
}

static void recover_landings(xpd_span_t *span, uint32_t slot, uint64_t collected)
{
    xpd_group_state_t *group = span->group;
    bool on_gpu = group->shape.device == XPD_DEVICE_CUDA;
    for (uint32_t source = group->locals; source < group->shape.ranks; source++) {
        xpd_member_t *member = xpd_member_at(group, source);
        xpd_debt_t *debt = &span->debts[group->tables.ranks[member->rank].node];
        member->landed[slot] = on_gpu ? recover_gpu_flags(group, slot, source) : collected;
        debt->told[slot] = collected;
        xpd_raise(&debt->newest[false], member->landed[slot]);
        /* A publish that was cut short runs again, and its routes are not sound meanwhile. */
        for (uint32_t seat = 0; !on_gpu && seat < group->locals; seat++)
            xpd_release(&xpd_inbox_to(&xpd_member_at(group, seat)->view, slot, source)->epoch, 0);
    }
}

void xpd_span_recover(xpd_span_t *span)
{
    xpd_group_state_t *group = span->group;
    uint32_t depth = group->shape.depth;
    xpd_duty_read_collects(span->duties);
    for (uint32_t slot = 0; slot < depth; slot++) {
        recover_acknowledgements(group, slot);
        recover_landings(span, slot, span->duties->collected[slot]);
    }
    for (xpd_duty_t *duty = span->duties; duty < span->duties + xpd_self.n_rails; duty++) {
        for (xpd_stream_t *stream = duty->streams; stream < duty->streams + duty->stream_count;
             stream++) {
            uint64_t published = xpd_seat_epoch(group, stream->source->view.seat);
            stream->epoch = published > depth ? published - depth + 1 : 1;
        }
    }
}
