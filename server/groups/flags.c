#include "server/groups/flags.h"

#include "base/wait.h"

uint64_t xpd_next_landing(const xpd_member_t *member, uint32_t slot)
{
    uint64_t landed = member->landed[slot];
    return landed || !slot ? landed + member->group->shape.depth : slot;
}

uint64_t xpd_seat_epoch(const xpd_group_state_t *group, uint32_t seat)
{
    const xpd_member_t *member = xpd_member_at(group, seat);
    if (seat < group->locals) /* Pairs with the kernels' release, on the CPU or a GPU. */
        return xpd_acquire(&xpd_member_control(member)->published);
    uint64_t missing = UINT64_MAX;
    for (uint32_t slot = 0; slot < group->shape.depth; slot++) {
        uint64_t next = xpd_next_landing(member, slot);
        missing = next < missing ? next : missing;
    }
    return missing - 1;
}

uint64_t xpd_newest_published(const xpd_group_state_t *group)
{
    uint64_t newest = 0;
    for (uint32_t seat = 0; seat < group->locals; seat++)
        newest = xpd_larger(newest, xpd_seat_epoch(group, seat));
    return newest;
}

static uint32_t next_behind(const xpd_group_state_t *group, uint32_t seat, uint64_t epoch,
                            bool collected)
{
    uint32_t slot = (uint32_t)(epoch % group->shape.depth);
    for (; seat < group->locals; seat++) {
        const xpd_member_t *member = xpd_member_at(group, seat);
        const xpd_control_t *control = xpd_member_control(member);
        /* Pairs with the kernels' releases, on the CPU or a GPU. */
        if (xpd_acquire(collected ? &control->collected[slot] : &control->published) < epoch &&
            !xpd_lacks(member->masked_from, collected ? UINT64_MAX : epoch))
            return seat;
    }
    if (collected)
        return group->node_count > 1 && group->released[slot] < epoch ? seat : XPD_NONE;
    for (; seat < group->shape.ranks; seat++)
        if (xpd_member_at(group, seat)->landed[slot] < epoch &&
            !xpd_lacks(xpd_member_at(group, seat)->masked_from, epoch))
            return seat;
    return XPD_NONE;
}

uint32_t xpd_first_behind(const xpd_group_state_t *group, uint64_t epoch, bool collected)
{
    return next_behind(group, 0, epoch, collected);
}

bool xpd_member_is_last(const xpd_member_t *member, uint64_t epoch)
{
    return xpd_first_behind(member->group, epoch, false) == member->view.seat &&
           next_behind(member->group, member->view.seat + 1, epoch, false) == XPD_NONE;
}

bool xpd_node_has_read(const xpd_group_state_t *group, uint64_t epoch)
{
    for (uint32_t seat = 0; seat < group->locals; seat++) {
        const xpd_member_t *member = xpd_member_at(group, seat);
        const uint64_t *collected = xpd_member_control(member)->collected;
        if (xpd_acquire(&collected[epoch % group->shape.depth]) < epoch && !member->lost)
            return false;
    }
    return true;
}

void xpd_note_raised(xpd_member_t *member, uint64_t epoch)
{
    uint32_t slot = (uint32_t)(epoch % member->group->shape.depth);
    atomic_store_explicit(&member->raised[slot].ns, xpd_now_ns(), memory_order_relaxed);
    atomic_store_explicit(&member->raised[slot].epoch, epoch, memory_order_release);
}

void xpd_wake_blocked(const xpd_group_state_t *group, uint64_t epoch, bool collected)
{
    /* With the executor's fence: it either sees the flag, or we see that it is blocked. */
    atomic_thread_fence(memory_order_seq_cst);
    if (group->executor != XPD_EXECUTOR_DAEMON)
        return;
    bool returns_rows = collected && group->shape.in_place_mib && xpd_node_has_read(group, epoch);
    if (!returns_rows && xpd_first_behind(group, epoch, collected) != XPD_NONE)
        return;
    for (uint32_t seat = 0; seat < group->locals; seat++)
        if (xpd_member_at(group, seat)->blocked)
            xpd_control_ring(xpd_member_control(xpd_member_at(group, seat)));
}

/* Acknowledgements come from whole nodes, so all the ranks of one that owes one are named. */
static bool holds_slot(const xpd_group_state_t *group, uint32_t seat, uint32_t held_by,
                       uint64_t held_epoch)
{
    if (seat < group->locals || held_by != group->locals)
        return seat == held_by;
    const xpd_node_t *node = &group->nodes[group->tables.ranks[group->tables.seated[seat]].node];
    return node->acknowledged[held_epoch % group->shape.depth] + group->shape.depth < held_epoch;
}

static uint32_t find_holder(const xpd_member_t *member, uint64_t held_epoch)
{
    const xpd_group_state_t *group = member->group;
    if (group->executor == XPD_EXECUTOR_INLINE)
        return xpd_acquire(&xpd_member_control(member)->held_by);
    /* An executor sleeps until the last has collected, so the seat that it noted may be stale. */
    uint64_t before = held_epoch - group->shape.depth;
    bool can_collect = xpd_first_behind(group, before, false) == XPD_NONE;
    return can_collect ? xpd_first_behind(group, before, true) : XPD_NONE;
}

uint64_t xpd_member_awaits(const xpd_member_t *member, bool late[XPD_MAX_RANKS])
{
    const xpd_group_state_t *group = member->group;
    const xpd_control_t *control = xpd_member_control(member);
    uint64_t published = xpd_acquire(&control->published), held = xpd_acquire(&control->held_epoch);
    uint32_t held_by = held > published ? find_holder(member, held) : XPD_NONE;
    bool lacks_parcel = false, lacks_slot = false;
    for (uint32_t seat = 0; !member->masked_from && seat < group->shape.ranks; seat++) {
        if (xpd_member_at(group, seat)->masked_from)
            continue;
        if (xpd_seat_epoch(group, seat) < published)
            lacks_parcel = late[group->tables.seated[seat]] = true;
        else if (holds_slot(group, seat, held_by, held))
            lacks_slot = late[group->tables.seated[seat]] = true;
    }
    if (lacks_parcel)
        return published;
    return lacks_slot ? held : 0;
}

void xpd_member_culprits(const xpd_member_t *member, bool culprits[XPD_MAX_RANKS])
{
    const xpd_group_state_t *group = member->group;
    uint64_t epochs[XPD_MAX_RANKS], least = UINT64_MAX,
                                    awaited = xpd_member_awaits(member, culprits);
    bool for_slot = awaited > xpd_seat_epoch(group, member->view.seat);
    for (uint32_t rank = 0; rank < group->shape.ranks; rank++) {
        epochs[rank] = xpd_seat_epoch(group, group->tables.ranks[rank].seat);
        least = culprits[rank] ? xpd_smaller(least, epochs[rank]) : least;
    }
    for (uint32_t rank = 0; rank < group->shape.ranks; rank++) {
        uint32_t node = group->tables.ranks[rank].node;
        /* Only their own daemon knows which of a node's ranks owes an acknowledgement. */
        bool known = for_slot ? !node || group->nodes[node].count == 1 : epochs[rank] < awaited;
        culprits[rank] &= known && epochs[rank] == least && rank != member->rank;
    }
}

uint32_t xpd_list_ranks(const bool *marked, uint32_t ranks, uint32_t list[XPD_MAX_RANKS])
{
    uint32_t count = 0;
    for (uint32_t r = 0; r < ranks; r++)
        if (marked[r])
            list[count++] = r;
    return count;
}
