/* Ships each stream's chunks, a piece at a time. */
#include "base/wait.h"
#include "server/groups/groups.h"
#include "server/settings.h"
#include "server/shippers/shipping.h"
#include "server/state/progress.h"

/* A source's mirror is with one of the node's ranks, and is filled by that rank's rail. */
static uint32_t far_rail(const xpd_group_state_t *group, const xpd_stream_t *stream)
{
    const xpd_node_t *node = &group->nodes[stream->node];
    if (!node->peer->rdma)
        return (uint32_t)xpd_tcp_rail(node->peer->card);
    uint32_t holder = (node->our_vrank + stream->source->view.vrank) % node->count;
    return xpd_member_at(group, node->first_vrank + holder)->rail;
}

/* Returns whether the stream has just got its link, which the rail's next pass opens. */
static bool attach(xpd_channel_t *channel, xpd_stream_t *stream)
{
    const xpd_group_state_t *group = channel->shipping->group;
    const xpd_node_t *node = &group->nodes[stream->node];
    if (stream->link && stream->link->peer != node->peer) { /* Its daemon has a successor. */
        stream->link->streams--;
        stream->link = NULL;
        stream->mark = 0;
    }
    if (stream->link || !node->ready || node->gone)
        return false;
    xpd_link_t *link = xpd_link_to(channel->rail, node->peer, far_rail(group, stream));
    if (!link)
        return false;
    xpd_link_use(link);
    stream->link = link;
    stream->resets = link->resets - 1; /* So it starts from what is not acknowledged. */
    return true;
}

static void move_to(xpd_stream_t *stream, uint64_t epoch, uint32_t step)
{
    stream->shipped =
        step == XPD_STEP_DONE ? xpd_position(epoch + 1, 0) : xpd_position(epoch, step);
    stream->pieces = 0;
}

static void rewind_stream(xpd_channel_t *channel, xpd_stream_t *stream)
{
    uint32_t depth = channel->shipping->group->shape.depth;
    stream->resets = stream->link->resets;
    stream->put = 0;
    /* An epoch is shipped before it has been published. */
    stream->fresh_from = xpd_vrank_epoch(channel->shipping->group, stream->source->view.vrank) + 2;
    uint64_t epoch = xpd_epoch_at(stream->shipped);
    move_to(stream, epoch > depth ? epoch - depth : 1, 0);
    channel->shipping->acks[stream->node].must_repeat = true;
}

static void stamp_flags(xpd_stream_t *stream, uint64_t published, uint32_t depth)
{
    int64_t now = xpd_now_ns();
    for (uint32_t back = 0; back < depth && back < published - stream->seen; back++)
        stream->seen_at[(published - back) % depth] = now;
    stream->seen = published;
}

static uint32_t slot_of(const xpd_stream_t *stream)
{
    return (uint32_t)(xpd_epoch_at(stream->shipped) % stream->source->view.shape.depth);
}

static xpd_inbox_t *inbox_of(const xpd_stream_t *stream, uint32_t reader)
{
    uint32_t vrank = stream->source->group->nodes[stream->node].first_vrank + reader;
    return xpd_inbox_to(&stream->source->view, slot_of(stream), vrank);
}

static bool has_reached(const xpd_stream_t *stream, uint32_t step)
{
    return xpd_vrank_position(stream->source->group, stream->source->view.vrank, slot_of(stream)) >=
           xpd_position(xpd_epoch_at(stream->shipped), step);
}

/*
 * A daemon's successor takes a step again, and the receiver keeps the pieces that have landed. If a
 * rank was masked meanwhile, a relay or its sums would then differ from those.
 */
static bool repeats_alike(const xpd_shape_t *shape)
{
    return !xpd_masks(shape) || !xpd_folds_nodes(shape) || shape->executor == XPD_EXECUTOR_INLINE;
}

/* Whether the source has ended that step, or is writing a long chunk in it. */
static bool can_begin(const xpd_stream_t *stream, uint32_t step)
{
    /* Pairs with xpd_cpu_begin_shipping() and deal_in_waves(). */
    return has_reached(stream, step) ||
           (xpd_acquire(&inbox_of(stream, 0)->progress) ==
                xpd_position(xpd_epoch_at(stream->shipped), step) &&
            repeats_alike(&stream->source->view.shape) &&
            xpd_chunk_bytes(stream, slot_of(stream), xpd_step_chunk(step)) > XPD_PIECE_BYTES);
}

/* These two read the header, so the source must have begun the epoch. */
static uint32_t awaited_step(const xpd_stream_t *stream)
{
    uint32_t after = xpd_step_at(stream->shipped);
    bool header_first = !after && xpd_folds_nodes(&stream->source->view.shape) &&
                        (XPD_ONCE(inbox_of(stream, 0)->header.details.flags) & XPD_PARCEL_RELAYED);
    return header_first ? xpd_publish_step(0) : xpd_relay_step(xpd_next_chunk(after));
}

static bool is_last(const xpd_stream_t *stream, uint32_t step)
{
    uint32_t last = xpd_streams(&stream->source->view.shape)
                        ? XPD_ONCE(inbox_of(stream, 0)->header.contents.last_chunk)
                        : 0;
    return step >= xpd_relay_step(xpd_min(last, XPD_MAX_CALL_TOKENS));
}

/* Moves past what has been acknowledged, and says whether a chunk is then waiting. */
static bool has_chunk(const xpd_group_state_t *group, xpd_stream_t *stream)
{
    const xpd_node_t *node = &group->nodes[stream->node];
    uint64_t published = xpd_vrank_epoch(group, stream->source->view.vrank);
    uint32_t depth = group->shape.depth;
    if (published > stream->seen)
        stamp_flags(stream, published, depth);
    /* A rewind leaves `depth` to pass. Clients that cheat on both nodes could leave any number. */
    for (uint32_t moves = 0; moves <= 2 * depth; moves++) {
        uint64_t epoch = xpd_epoch_at(stream->shipped), taken = node->acknowledged[slot_of(stream)];
        if (xpd_lacks(group->abort_from, epoch) || xpd_lacks(stream->source->masked_from, epoch))
            return false;
        uint32_t chunk = xpd_next_chunk(xpd_step_at(stream->shipped));
        if (taken >= xpd_position(epoch, XPD_STEP_DONE)) {
            move_to(stream, epoch, XPD_STEP_DONE);
        } else if (taken >= xpd_position(epoch, xpd_collect_step(chunk))) {
            uint32_t step = xpd_relay_step(xpd_step_chunk(xpd_step_at(taken)));
            move_to(stream, epoch, is_last(stream, step) ? XPD_STEP_DONE : step);
        } else { /* Only a client that cheats finds no room. */
            return taken >= xpd_step_need(epoch, xpd_publish_step(chunk), depth).position &&
                   (published >= epoch ? can_begin(stream, awaited_step(stream))
                                       : can_begin(stream, xpd_relay_step(0)));
        }
    }
    return false;
}

static char *manifest_of(const xpd_group_state_t *group, const xpd_stream_t *stream)
{
    return stream->manifests +
           xpd_open_chunk(&group->shape, stream->shipped) *
               xpd_manifest_capacity(&stream->source->view, group->nodes[stream->node].count);
}

/*
 * Each lane gets a share of a short chunk, and the rail takes the last. A chunk that is shipped
 * again must be cut as before, since the receiver keeps the pieces that have landed.
 */
static uint32_t choose_piece_bytes(const xpd_stream_t *stream, uint32_t readers)
{
    uint64_t bytes = 0;
    if (!stream->lanes)
        return XPD_PIECE_BYTES;
    for (uint32_t i = 1; i <= readers; i++)
        bytes += stream->sections[i].bytes;
    uint64_t share = xpd_round_up(bytes / (stream->lanes + 1) + 1, XPD_LINE);
    return (uint32_t)xpd_smaller(xpd_larger(share, XPD_LEAST_LANE_BYTES), XPD_PIECE_BYTES);
}

static uint32_t piece_bytes_of(const xpd_stream_t *stream, uint32_t section)
{
    return section ? stream->piece_bytes : XPD_PIECE_BYTES;
}

static void pack(const xpd_group_state_t *group, xpd_stream_t *stream)
{
    stream->step = awaited_step(stream);
    xpd_manifest_write(stream, manifest_of(group, stream));
    stream->piece = stream->section = 0;
    stream->offset = 0;
    stream->piece_bytes = choose_piece_bytes(stream, group->nodes[stream->node].count);
    for (uint32_t i = 0; i <= group->nodes[stream->node].count; i++) {
        const xpd_section_t *section = &stream->sections[i];
        uint64_t most = piece_bytes_of(stream, i);
        uint64_t unwrapped = xpd_smaller(section->bytes, section->ring_bytes - section->offset);
        stream->pieces += (uint32_t)((xpd_round_up(unwrapped, most) +
                                      xpd_round_up(section->bytes - unwrapped, most)) /
                                     most);
    }
    if (xpd_step_at(stream->shipped) == xpd_publish_step(0)) /* Its wait for neighbours is over. */
        stream->seen_at[slot_of(stream)] = xpd_now_ns();
}

static xpd_packet_t *begin_packet(xpd_channel_t *channel, const xpd_stream_t *stream, uint16_t kind)
{
    xpd_packet_t *packet = xpd_packet_take(stream->link, channel);
    if (!packet)
        return NULL;
    packet->header = (xpd_wire_header_t){
        .kind = kind, .key = channel->shipping->group->key, .source = stream->source->rank};
    xpd_acknowledgements_write(channel, stream->node, &packet->header);
    return packet;
}

static uint32_t ticks(int64_t from, int64_t to)
{
    uint64_t count = from > 0 && from < to ? (uint64_t)(to - from) / XPD_TICK_NS : 0;
    return count < UINT32_MAX ? (uint32_t)count : UINT32_MAX;
}

/* Call it just before each piece is sent. */
static void stamp_piece(xpd_stream_t *stream, xpd_wire_header_t *header)
{
    bool first = header->piece == 0 && header->after < xpd_relay_step(0);
    if (first)
        stream->begun_at = xpd_now_ns();
    if (header->piece + 1 < header->pieces || header->step != XPD_STEP_DONE)
        return;
    int64_t seen_at = stream->seen_at[header->epoch % stream->source->group->shape.depth];
    bool relayed = header->after && xpd_folds_nodes(&stream->source->view.shape);
    header->waking =
        relayed ? 0 : ticks(xpd_timing_published(stream->source, header->epoch), seen_at);
    header->queued = ticks(seen_at, stream->begun_at);
    int64_t since = stream->begun_at > seen_at ? stream->begun_at : seen_at;
    header->sending = first ? 0 : ticks(since, xpd_now_ns());
}

/* The last piece waits for the step's end, so that a chunk which has landed has been published. */
static bool is_written(const xpd_stream_t *stream, uint64_t bytes)
{
    if (has_reached(stream, stream->step))
        return true;
    if (stream->piece + 1 == stream->pieces)
        return false;
    if (stream->section == 0)
        return true;
    const xpd_section_t *section = &stream->sections[stream->section];
    /* Pairs with xpd_cpu_filled() and promise_rows(). */
    uint64_t rows = xpd_promised_rows(xpd_acquire(&inbox_of(stream, stream->section - 1)->filled),
                                      xpd_epoch_at(stream->shipped));
    return rows * section->stride >=
           (uint64_t)section->first_row * section->stride + stream->offset + bytes;
}

static bool ship_piece(xpd_channel_t *channel, xpd_stream_t *stream)
{
    const xpd_group_state_t *group = channel->shipping->group;
    const xpd_node_t *node = &group->nodes[stream->node];
    const xpd_view_t *view = &stream->source->view;
    if (!stream->pieces) {
        pack(group, stream);
        /* After the publish is seen, so that the chunk carries every collect before it. */
        xpd_channel_read_collects(channel);
    }
    for (; stream->offset == stream->sections[stream->section].bytes; stream->offset = 0)
        stream->section++;
    const xpd_section_t *section = &stream->sections[stream->section];
    uint64_t at = (section->offset + stream->offset) % section->ring_bytes;
    uint64_t bytes =
        xpd_smaller(xpd_smaller(section->bytes - stream->offset, section->ring_bytes - at),
                    piece_bytes_of(stream, stream->section));
    if (!is_written(stream, bytes) ||
        !xpd_link_has_room(stream->link, xpd_channel_level(channel), bytes))
        return false;
    xpd_packet_t *packet = begin_packet(channel, stream, XPD_WIRE_PIECE);
    if (!packet)
        return false;
    xpd_wire_header_t *header = &packet->header;
    uint64_t epoch = header->epoch = xpd_epoch_at(stream->shipped);
    uint32_t step = header->step = is_last(stream, stream->step) ? XPD_STEP_DONE : stream->step;
    header->after = xpd_step_at(stream->shipped);
    header->section = stream->section;
    header->offset = at;
    header->piece = stream->piece;
    header->pieces = stream->pieces;

    xpd_bytes_t data = {.at = manifest_of(group, stream)};
    xpd_send_mode_t mode = XPD_SEND_EAGER;
    if (stream->section > 0) {
        data = channel->outboxes[view->vrank];
        data.at = xpd_parcel_to(view, slot_of(stream), node->first_vrank + stream->section - 1);
        mode = stream->piece + 1 < stream->pieces ? XPD_SEND_BULK : XPD_SEND_AUTO;
        mode = group->network.direct || node->direct ? XPD_SEND_RENDEZVOUS : mode;
    }
    data.at = (char *)data.at + at;
    data.bytes = bytes;
    xpd_signature_t signature = XPD_LOAD(xpd_signature_t, &inbox_of(stream, 0)->header.signature);
    xpd_timing_sent(stream->source, xpd_signed_kind(&signature), sizeof *header + bytes);
    stamp_piece(stream, header);
    if (stream->section && stream->put && epoch >= stream->fresh_from) {
        const xpd_wire_grant_t *grant = &stream->grant;
        at += slot_of(stream) * grant->slot_bytes + (stream->section - 1) * view->parcel_bytes;
        xpd_link_put(packet, &data, &(xpd_put_t){&grant->mirror, &grant->flag, at, ++stream->put});
    } else {
        xpd_link_send(packet, &data, mode);
    }

    stream->mark = stream->link->sent;
    stream->offset += bytes;
    if (++stream->piece == stream->pieces)
        move_to(stream, epoch, step);
    return true;
}

static bool ship_acknowledgements(xpd_channel_t *channel, const xpd_stream_t *stream)
{
    const xpd_shipping_t *shipping = channel->shipping;
    bool due = shipping->acks[stream->node].must_repeat;
    for (uint32_t slot = 0; slot < shipping->group->shape.depth; slot++)
        due = due || xpd_acknowledgement_is_due(shipping, stream->node, channel->collected[slot]);
    xpd_packet_t *packet = due ? begin_packet(channel, stream, XPD_WIRE_ACKNOWLEDGEMENTS) : NULL;
    if (packet)
        xpd_link_send(packet, &(xpd_bytes_t){0}, XPD_SEND_EAGER);
    return packet;
}

static void report_silence(const xpd_channel_t *channel, const xpd_stream_t *stream)
{
    xpd_group_state_t *group = channel->shipping->group;
    xpd_link_t *link = stream->link;
    char fate[XPD_MESSAGE_BYTES];
    snprintf(
        fate, sizeof fate, "answers gRPC, but %s from %s to its %s has not worked for %g s (%s)",
        channel->rail->rdma ? "RDMA" : "TCP", xpd_self.rails[channel->rail->index]->device,
        link->peer->card->rails[link->far_rail]->device, (double)xpd_settings.grace_ns / XPD_SECOND,
        link->last_fault ? link->last_fault : "no reply");
    xpd_group_lose_node(group, &group->nodes[stream->node], fate);
}

/* Returns whether the stream can send. */
static bool tend(xpd_channel_t *channel, xpd_stream_t *stream)
{
    const xpd_node_t *node = &channel->shipping->group->nodes[stream->node];
    if (!stream->link)
        return false;
    if (!stream->reported && !stream->link->peer->lost && xpd_link_is_silent(stream->link)) {
        report_silence(channel, stream);
        stream->reported = true;
    }
    if (stream->resets != stream->link->resets)
        rewind_stream(channel, stream);
    return !node->gone && xpd_link_can_send(stream->link);
}

bool xpd_channel_ship(xpd_channel_t *channel)
{
    const xpd_group_state_t *group = channel->shipping->group;
    xpd_stream_t *end = channel->streams + channel->stream_count;
    bool busy = xpd_puts_look(channel);
    for (xpd_stream_t *stream = channel->streams; stream < end; stream++) {
        busy |= attach(channel, stream);
        bool usable = tend(channel, stream);
        /* The flags are read even so, because a parcel is queued from when its flag is seen. */
        if (has_chunk(group, stream) && usable)
            busy |= ship_piece(channel, stream);
    }
    if (!channel->stream_count)
        return false;
    /* In every pass, or one could wait for the end of a long parcel. */
    xpd_channel_read_collects(channel);
    for (xpd_stream_t *stream = channel->streams; stream < end; stream++)
        if ((stream == channel->streams || stream[-1].node != stream->node) && stream->link &&
            !group->nodes[stream->node].gone && xpd_link_can_send(stream->link))
            busy |= ship_acknowledgements(channel, stream);
    return busy;
}

bool xpd_channel_is_done(xpd_channel_t *channel)
{
    const xpd_group_state_t *group = channel->shipping->group;
    bool done = xpd_grants_revoke(channel) && channel->transfers == 0;
    for (uint32_t i = 0; i < channel->stream_count && !channel->rail->abandoned; i++) {
        xpd_stream_t *stream = &channel->streams[i];
        if (group->nodes[stream->node].gone)
            continue;
        if (has_chunk(group, stream)) {
            done = false;
        } else if (stream->link && stream->link->landed < stream->mark) {
            xpd_link_ask_receipt(stream->link, stream->mark);
            done = false;
        }
    }
    return done;
}

bool xpd_channel_is_idle(xpd_channel_t *channel)
{
    const xpd_group_state_t *group = channel->shipping->group;
    bool idle = !channel->shipping->closing && !channel->transfers && !channel->landings;
    for (uint32_t i = 0; idle && i < channel->stream_count; i++) {
        xpd_stream_t *stream = &channel->streams[i];
        const xpd_link_t *link = stream->link;
        const xpd_node_t *node = &group->nodes[stream->node];
        idle = node->gone || (link && link->peer == node->peer && xpd_link_can_send(link) &&
                              stream->resets == link->resets && !has_chunk(group, stream));
    }
    return idle;
}
