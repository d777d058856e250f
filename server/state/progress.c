#include "server/state/progress.h"

#include "base/wait.h"

uint64_t xpd_vrank_position(const xpd_group_state_t *group, uint32_t vrank, uint32_t slot)
{
    const xpd_member_t *member = xpd_member_at(group, vrank);
    /* Pairs with the kernels' release, on the CPU or a GPU. */
    return vrank < group->locals ? xpd_acquire(&xpd_member_control(member)->progress[slot])
                                 : member->landed[slot];
}

static uint64_t next_in_slot(uint64_t epoch, uint32_t slot, uint32_t depth)
{
    return epoch || !slot ? epoch + depth : slot;
}

uint64_t xpd_next_landing(const xpd_member_t *member, uint32_t slot)
{
    return next_in_slot(xpd_epoch_at(member->landed[slot]), slot, member->group->shape.depth);
}

uint64_t xpd_vrank_epoch(const xpd_group_state_t *group, uint32_t vrank)
{
    const xpd_member_t *member = xpd_member_at(group, vrank);
    if (vrank < group->locals)
        return xpd_published(xpd_member_control(member));
    uint64_t missing = UINT64_MAX;
    for (uint32_t slot = 0; slot < group->shape.depth; slot++) {
        uint64_t next = xpd_next_landing(member, slot);
        missing = next < missing ? next : missing;
    }
    return missing - 1;
}

/* The oldest position of a vrank's that is short of an operation's end, or 0. */
static uint64_t unfinished(const xpd_group_state_t *group, uint32_t vrank)
{
    uint64_t oldest = 0;
    for (uint32_t slot = 0; slot < group->shape.depth; slot++) {
        uint64_t position = xpd_vrank_position(group, vrank, slot);
        if (position && xpd_step_at(position) != XPD_STEP_DONE && (!oldest || position < oldest))
            oldest = position;
    }
    return oldest;
}

/* The epoch in which a vrank has yet to write its neighbours' rows, if any. */
static uint64_t unpushed(const xpd_group_state_t *group, uint32_t vrank)
{
    if (vrank >= group->locals)
        return UINT64_MAX;
    uint64_t epoch = xpd_acquire(&xpd_member_control(xpd_member_at(group, vrank))->pushing_epoch);
    uint64_t position = xpd_vrank_position(group, vrank, (uint32_t)(epoch % group->shape.depth));
    return epoch && position < xpd_position(epoch, XPD_STEP_READ) ? epoch : UINT64_MAX;
}

uint64_t xpd_first_owed(const xpd_group_state_t *group, uint32_t vrank)
{
    const xpd_shape_t *shape = &group->shape;
    uint64_t unpublished = xpd_vrank_epoch(group, vrank) + 1, open = unfinished(group, vrank);
    /* A publish is all that others need of a rank, unless its collect sends or lends rows too. */
    bool may_reuse = xpd_masks(shape) || xpd_member_at(group, vrank)->lives_on;
    bool owes_more = xpd_collects_in_order(shape) || (may_reuse && shape->in_place_bytes);
    uint64_t owed = xpd_smaller(unpublished, unpushed(group, vrank));
    return owes_more && open ? xpd_smaller(xpd_epoch_at(open), owed) : owed;
}

uint64_t xpd_first_owed_by_node(const xpd_group_state_t *group, const xpd_node_t *node)
{
    uint64_t owed = UINT64_MAX;
    for (uint32_t i = 0; i < node->count; i++)
        owed = xpd_smaller(owed, xpd_first_owed(group, node->first_vrank + i));
    /* Its own rows may all have come, while a rank here waits for room to send the rest. */
    for (uint32_t slot = 0; xpd_streams(&group->shape) && slot < group->shape.depth; slot++) {
        uint64_t taken = node->acknowledged[slot], epoch = xpd_epoch_at(taken);
        bool is_open = taken && xpd_step_at(taken) != XPD_STEP_DONE;
        owed = xpd_smaller(owed, is_open ? epoch : next_in_slot(epoch, slot, group->shape.depth));
    }
    return owed;
}

uint64_t xpd_newest_published(const xpd_group_state_t *group)
{
    uint64_t newest = 0;
    for (uint32_t vrank = 0; vrank < group->locals; vrank++)
        newest = xpd_larger(newest, xpd_vrank_epoch(group, vrank));
    return newest;
}

/* Acknowledgements come from whole nodes, so all the ranks of one that owes one are behind. */
static bool is_behind(const xpd_group_state_t *group, uint32_t vrank, xpd_need_t need)
{
    const xpd_member_t *member = xpd_member_at(group, vrank);
    uint64_t epoch = xpd_epoch_at(need.position);
    uint32_t slot = (uint32_t)(epoch % group->shape.depth);
    if (need.from == XPD_FROM_SOURCES)
        return xpd_vrank_position(group, vrank, slot) < need.position &&
               !xpd_lacks(member->masked_from, epoch);
    if (vrank >= group->locals)
        return need.from == XPD_FROM_READERS && !member->masked_from &&
               group->nodes[group->tables.ranks[member->rank].node].acknowledged[slot] <
                   need.position;
    bool returning =
        need.from == XPD_FROM_NEIGHBOURS && xpd_step_at(need.position) == XPD_STEP_READ;
    return xpd_vrank_position(group, vrank, slot) < need.position && !member->masked_from &&
           !(returning && member->lost && unpushed(group, vrank) != epoch);
}

static uint32_t next_behind(const xpd_group_state_t *group, uint32_t vrank, xpd_need_t need)
{
    for (; vrank < (need.from == XPD_FROM_SOURCES ? group->shape.ranks : group->locals); vrank++)
        if (is_behind(group, vrank, need))
            return vrank;
    uint64_t slot = xpd_epoch_at(need.position) % group->shape.depth;
    bool awaits_nodes = need.from == XPD_FROM_READERS && group->locals < group->shape.ranks;
    return awaits_nodes && group->network.released[slot] < need.position ? vrank : XPD_NONE;
}

uint32_t xpd_first_behind(const xpd_group_state_t *group, xpd_need_t need)
{
    return next_behind(group, 0, need);
}

static xpd_need_t first_collect(const xpd_group_state_t *group, uint64_t epoch)
{
    return xpd_step_need(epoch, xpd_collect_step(0), group->shape.depth);
}

uint64_t xpd_arrival_mark(const xpd_group_state_t *group, uint64_t epoch)
{
    xpd_need_t need = first_collect(group, epoch);
    uint64_t mark = 0;
    for (uint32_t vrank = 0; (vrank = next_behind(group, vrank, need)) != XPD_NONE; vrank++) {
        uint64_t arriving = xpd_member_at(group, vrank)->arriving[epoch % group->shape.depth];
        if (xpd_epoch_at(arriving) != epoch)
            return 0;
        mark += XPD_STEP_DONE + 1 - xpd_step_at(arriving);
    }
    return mark;
}

bool xpd_member_is_last(const xpd_member_t *member, uint64_t epoch)
{
    xpd_need_t need = first_collect(member->group, epoch);
    return next_behind(member->group, 0, need) == member->view.vrank &&
           next_behind(member->group, member->view.vrank + 1, need) == XPD_NONE;
}

void xpd_note_raised(xpd_member_t *member, uint64_t epoch)
{
    uint32_t slot = (uint32_t)(epoch % member->group->shape.depth);
    atomic_store_explicit(&member->raised[slot].ns, xpd_now_ns(), memory_order_relaxed);
    atomic_store_explicit(&member->raised[slot].epoch, epoch, memory_order_release);
}

void xpd_wake_blocked(const xpd_group_state_t *group, xpd_need_t met)
{
    /* With the executor's fence: it either sees the flag, or we see that it is blocked. */
    atomic_thread_fence(memory_order_seq_cst);
    if (group->executor != XPD_EXECUTOR_DAEMON)
        return;
    /* A rank skips empty steps, so a later one may have met several needs. */
    bool has_later_steps = xpd_collects_in_order(&group->shape) || group->shape.in_place_bytes;
    if (!has_later_steps && xpd_first_behind(group, met) != XPD_NONE)
        return;
    for (uint32_t vrank = 0; vrank < group->locals; vrank++)
        if (xpd_member_at(group, vrank)->blocked)
            xpd_control_ring(xpd_member_control(xpd_member_at(group, vrank)));
}

static bool mark_behind(const xpd_group_state_t *group, xpd_need_t need, bool late[XPD_MAX_RANKS])
{
    bool any = false;
    for (uint32_t vrank = 0; vrank < group->shape.ranks; vrank++)
        if (!xpd_member_at(group, vrank)->masked_from && is_behind(group, vrank, need))
            any = late[group->tables.rank_at[vrank]] = true;
    return any;
}

typedef enum { FOR_NOBODY, FOR_HEADERS, FOR_STEP, FOR_SLOT } cause_t;

static cause_t find_cause(const xpd_member_t *member, bool late[XPD_MAX_RANKS], uint64_t *epoch)
{
    const xpd_group_state_t *group = member->group;
    uint32_t depth = group->shape.depth;
    uint64_t open = unfinished(group, member->view.vrank);
    bool lacks_header = false;
    *epoch = xpd_vrank_epoch(group, member->view.vrank);
    if (member->masked_from)
        return FOR_NOBODY;
    for (uint32_t vrank = 0; vrank < group->shape.ranks; vrank++)
        if (!xpd_member_at(group, vrank)->masked_from && xpd_vrank_epoch(group, vrank) < *epoch)
            lacks_header = late[group->tables.rank_at[vrank]] = true;
    uint64_t held = xpd_acquire(&xpd_member_control(member)->held_epoch);
    if (lacks_header)
        return FOR_HEADERS;
    if (held > *epoch &&
        mark_behind(group, xpd_step_need(held, xpd_publish_step(0), depth), late)) {
        *epoch = held;
        return FOR_SLOT;
    }
    *epoch = xpd_epoch_at(open);
    return open && mark_behind(group, xpd_step_need(*epoch, xpd_step_at(open) + 1, depth), late)
               ? FOR_STEP
               : FOR_NOBODY;
}

uint64_t xpd_member_awaits(const xpd_member_t *member, bool late[XPD_MAX_RANKS])
{
    uint64_t epoch;
    return find_cause(member, late, &epoch) == FOR_NOBODY ? 0 : epoch;
}

void xpd_member_culprits(const xpd_member_t *member, bool overdue, bool culprits[XPD_MAX_RANKS])
{
    const xpd_group_state_t *group = member->group;
    uint64_t marks[XPD_MAX_RANKS], least = UINT64_MAX, epoch;
    cause_t cause = find_cause(member, culprits, &epoch);
    for (uint32_t vrank = 0; vrank < group->shape.ranks; vrank++) {
        uint32_t rank = group->tables.rank_at[vrank], slot = (uint32_t)(epoch % group->shape.depth);
        marks[rank] = cause == FOR_STEP ? xpd_vrank_position(group, vrank, slot)
                                        : xpd_vrank_epoch(group, vrank);
        least = culprits[rank] ? xpd_smaller(least, marks[rank]) : least;
    }
    for (uint32_t rank = 0; rank < group->shape.ranks; rank++) {
        uint32_t node = group->tables.ranks[rank].node;
        bool known = cause == FOR_HEADERS || !node ||
                     (cause == FOR_SLOT ? group->nodes[node].count == 1 : overdue);
        culprits[rank] &= known && marks[rank] == least && rank != member->rank;
    }
}

bool xpd_member_trails(const xpd_member_t *member)
{
    const xpd_group_state_t *group = member->group;
    uint64_t open = unfinished(group, member->view.vrank), epoch = xpd_epoch_at(open);
    for (uint32_t vrank = 0; open && vrank < group->shape.ranks; vrank++) {
        uint64_t theirs = xpd_vrank_position(group, vrank, (uint32_t)(epoch % group->shape.depth));
        if (theirs > open && theirs < xpd_position(epoch, XPD_STEP_READ))
            return true;
    }
    return false;
}

uint32_t xpd_list_ranks(const bool *marked, uint32_t ranks, uint32_t list[XPD_MAX_RANKS])
{
    uint32_t count = 0;
    for (uint32_t r = 0; r < ranks; r++)
        if (marked[r])
            list[count++] = r;
    return count;
}
