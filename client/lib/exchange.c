/*
 * The public exchange. A job has one input and one output, so each side's arrays are given as
 * offsets in the span that covers them all. If the daemon cannot reach that span, they are staged.
 */
#include "client/lib/group.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    const char *name;
    const xpd_transfer_t *transfers;
    uint32_t count, pages;
    xpd_move_t *moves;
    uint64_t base, bytes; /* The span. */
    bool staged;
    /* By peer. */
    uint32_t counts[XPD_MAX_RANKS];
    uint64_t ends[XPD_MAX_RANKS];
} side_t;

static xpd_status_t check_transfer(const side_t *side, uint32_t index, uint32_t ranks)
{
    const xpd_transfer_t *transfer = &side->transfers[index];
    if ((uint32_t)transfer->peer >= ranks)
        return xpd_fail(XPD_ERR_INVALID, "%s[%u] has peer %d, but the ranks are 0 to %u",
                        side->name, index, transfer->peer, ranks - 1);
    if (transfer->bytes && !transfer->data)
        return xpd_fail(XPD_ERR_INVALID, "%s[%u] is NULL, but has %zu bytes", side->name, index,
                        transfer->bytes);
    return xpd_check_range("reserved", transfer->reserved, 0, 0);
}

/* Checks the transfers, counts each peer's, and finds their span. */
static xpd_status_t survey(const xpd_shape_t *shape, side_t *side)
{
    memset(side->counts, 0, shape->ranks * sizeof *side->counts);
    uint64_t low = UINT64_MAX, high = 0;
    for (uint32_t i = 0; i < side->count; i++) {
        XPD_TRY(check_transfer(side, i, shape->ranks));
        uint64_t data = (uint64_t)side->transfers[i].data, bytes = side->transfers[i].bytes;
        int32_t peer = side->transfers[i].peer;
        uint64_t place = side->counts[peer]++ ? xpd_next_place(side->ends[peer]) : 0;
        if (bytes > shape->exchange_bytes || place + bytes > shape->exchange_bytes)
            return xpd_fail(XPD_ERR_INVALID,
                            "%s[%u] has %" PRIu64 " bytes for rank %d, after %" PRIu64
                            " that earlier ones take, but this group's limit for one peer is %u "
                            "(exchange_bytes)",
                            side->name, i, bytes, peer, place, shape->exchange_bytes);
        side->ends[peer] = place + bytes;
        low = bytes && data < low ? data : low;
        high = bytes && data + bytes > high ? data + bytes : high;
    }
    side->base = high ? low : 0;
    side->bytes = high - side->base;
    return XPD_OK;
}

/* Lists the moves by peer, keeping each peer's in order. `offset` holds the address for now. */
static void sort_moves(uint32_t ranks, side_t *side)
{
    uint32_t *next = side->counts;
    for (uint32_t peer = 0, before = 0; peer < ranks; peer++) {
        uint32_t count = next[peer];
        next[peer] = before;
        before += count;
    }
    for (const xpd_transfer_t *t = side->transfers; t != side->transfers + side->count; t++)
        side->moves[next[t->peer]++] = (xpd_move_t){
            .offset = (uint64_t)t->data, .bytes = (uint32_t)t->bytes, .peer = (uint32_t)t->peer};
}

static void list_moves(const xpd_group_t *group, side_t *side)
{
    const xpd_shape_t *shape = &group->extents.shape;
    side->staged = shape->executor == XPD_EXECUTOR_DAEMON && side->bytes &&
                   !xpd_buffer_reference(group, side->base, side->bytes);
    side->pages = 0;
    if (side->count == 0)
        return;
    sort_moves(shape->ranks, side);
    uint64_t packed = 0;
    for (xpd_move_t *move = side->moves; move < side->moves + side->count; move++) {
        if (move > side->moves && move[-1].peer == move->peer)
            move->place = (uint32_t)xpd_next_place(move[-1].place + move[-1].bytes);
        move->first_page = side->pages;
        side->pages += xpd_ceil_div(move->bytes, XPD_PAGE);
        move->offset = side->staged || !move->bytes ? packed : move->offset - side->base;
        packed += side->staged ? xpd_round_up(move->bytes, 16) : 0;
    }
    side->bytes = side->staged ? packed : side->bytes;
}

static xpd_status_t grow_table(xpd_group_t *group, size_t count)
{
    if (count <= group->move_room)
        return XPD_OK;
    xpd_move_t *moves = realloc(group->moves, 2 * count * sizeof *moves);
    if (!moves)
        return xpd_fail(XPD_ERR_NO_MEMORY, "cannot list %zu sends and receives", count);
    group->moves = moves;
    group->move_room = 2 * count;
    return XPD_OK;
}

static uint64_t staged_bytes(const side_t *side)
{
    return side->staged ? side->bytes : 0;
}

/* Copies a staged side's arrays in or out. */
static xpd_status_t copy_side(const xpd_turn_t *turn, side_t *side, bool out)
{
    /* The sort left each peer's count at the end of its moves, so walk back from there. */
    for (uint32_t i = side->staged ? side->count : 0; i-- > 0;) {
        const xpd_transfer_t *transfer = &side->transfers[i];
        char *staged = (char *)side->base + side->moves[--side->counts[transfer->peer]].offset;
        if (transfer->bytes)
            XPD_TRY(xpd_copy(turn->group, out ? transfer->data : staged,
                             out ? staged : transfer->data, transfer->bytes, turn->stream));
    }
    return XPD_OK;
}

/* `memory` has room for the table and then for the staged sides. */
static xpd_status_t run(xpd_turn_t *turn, side_t *sends, side_t *receives, char *memory,
                        size_t table_bytes)
{
    xpd_group_t *group = turn->group;
    uint64_t next = (uint64_t)memory + xpd_round_up(table_bytes, XPD_STAGING_ALIGNMENT);
    if (sends->staged)
        sends->base = next;
    if (receives->staged)
        receives->base = next + staged_bytes(sends);
    if (group->gpu)
        XPD_TRY(
            xpd_launcher_write(&group->launcher, memory, group->moves, table_bytes, turn->stream));
    else
        memcpy(memory, group->moves, table_bytes);
    XPD_TRY(copy_side(turn, sends, false));
    XPD_TRY(xpd_turn_run(turn, (xpd_job_t){.kind = XPD_KIND_EXCHANGE,
                                           .in_bytes = sends->bytes,
                                           .out_bytes = receives->bytes,
                                           .exchange = {{sends->count, receives->count},
                                                        {sends->pages, receives->pages}},
                                           .at = {[XPD_ARG_MOVES] = (uint64_t)memory,
                                                  [XPD_ARG_ROWS] = sends->base,
                                                  [XPD_ARG_OUT_ROWS] = receives->base}}));
    return copy_side(turn, receives, true);
}

static xpd_status_t exchange(xpd_turn_t *turn, side_t *sends, side_t *receives)
{
    xpd_group_t *group = turn->group;
    size_t count = (size_t)sends->count + receives->count;
    if (count == 0)
        return xpd_turn_run(turn, (xpd_job_t){.kind = XPD_KIND_EXCHANGE});
    XPD_TRY(grow_table(group, count));
    sends->moves = group->moves;
    receives->moves = group->moves + sends->count;
    list_moves(group, sends);
    list_moves(group, receives);

    size_t table_bytes = count * sizeof *group->moves;
    uint64_t bytes = xpd_round_up(table_bytes, XPD_STAGING_ALIGNMENT) + staged_bytes(sends) +
                     staged_bytes(receives);
    xpd_staging_t *staging;
    XPD_TRY(xpd_staging_take(group, turn->stream, bytes, bytes, &staging));
    xpd_status_t status = run(turn, sends, receives, staging->memory, table_bytes);
    xpd_staging_return(staging);
    return status;
}

static xpd_status_t read_side(const xpd_group_t *group, const char *name,
                              const xpd_transfer_t *transfers, int32_t count, side_t *side)
{
    side->name = name;
    side->transfers = transfers;
    side->count = (uint32_t)count;
    if (count < 0)
        return xpd_fail(XPD_ERR_INVALID, "the count of %s is %d, but must be 0 or more", name,
                        count);
    if (count && !transfers)
        return xpd_fail(XPD_ERR_INVALID, "%s is NULL, but its count is %d", name, count);
    return survey(&group->extents.shape, side);
}

static xpd_status_t read_and_exchange(xpd_group_t *group, const xpd_exchange_t *call, void *stream)
{
    xpd_exchange_t own;
    side_t sends, receives;
    XPD_TRY(XPD_NEED(group));
    XPD_TRY(XPD_READ_STRUCT(call, &own));
    XPD_TRY(xpd_check_range("reserved", own.reserved, 0, 0));
    XPD_TRY(read_side(group, "sends", own.sends, own.send_count, &sends));
    XPD_TRY(read_side(group, "receives", own.receives, own.receive_count, &receives));
    xpd_turn_t turn = {group, stream, own.lacking, .tag = own.tag};
    XPD_TRY(xpd_turn_begin(&turn, 1));
    return xpd_turn_end(&turn, exchange(&turn, &sends, &receives));
}

xpd_status_t xpd_exchange(xpd_group_t *group, const xpd_exchange_t *call, void *stream)
{
    return xpd_end_call(group, read_and_exchange(group, call, stream));
}
