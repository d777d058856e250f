/* Ships each stream's parcels, a chunk at a time. */
#include "base/wait.h"
#include "server/groups/flags.h"
#include "server/groups/registry.h"
#include "server/settings.h"
#include "server/shippers/span.h"

/* A source's mirror is with one of the node's ranks, and is filled by that rank's rail. */
static uint32_t far_rail(const xpd_group_state_t *group, const xpd_stream_t *stream)
{
    const xpd_node_t *node = &group->nodes[stream->node];
    if (!node->peer->rdma)
        return (uint32_t)xpd_tcp_rail(node->peer->card);
    uint32_t holder = (node->our_seat + stream->source->view.seat) % node->count;
    return xpd_member_at(group, node->first_seat + holder)->rail;
}

/* Returns whether the stream has just got its link, which the rail's next pass opens. */
static bool attach(xpd_duty_t *duty, xpd_stream_t *stream)
{
    const xpd_group_state_t *group = duty->span->group;
    const xpd_node_t *node = &group->nodes[stream->node];
    if (stream->link && stream->link->peer != node->peer) { /* Its daemon has a successor. */
        stream->link->streams--;
        stream->link = NULL;
        stream->mark = 0;
    }
    if (stream->link || !node->ready || node->gone)
        return false;
    xpd_link_t *link = xpd_link_to(duty->rail, node->peer, far_rail(group, stream));
    if (!link)
        return false;
    xpd_link_use(link);
    stream->link = link;
    stream->resets = link->resets - 1; /* So it starts from what is not acknowledged. */
    return true;
}

static void rewind_stream(xpd_duty_t *duty, xpd_stream_t *stream)
{
    uint32_t depth = duty->span->group->shape.depth;
    stream->resets = stream->link->resets;
    stream->epoch = stream->epoch > depth ? stream->epoch - depth : 1;
    stream->chunks = 0;
    duty->span->debts[stream->node].must_repeat = true;
}

static void stamp_flags(xpd_stream_t *stream, uint64_t published, uint32_t depth)
{
    int64_t now = xpd_now_ns();
    for (uint32_t back = 0; back < depth && back < published - stream->seen; back++)
        stream->seen_at[(published - back) % depth] = now;
    stream->seen = published;
}

/* Whether a CPU rank is writing the rows of a long parcel. */
static bool is_filling(const xpd_stream_t *stream, const xpd_node_t *node, uint64_t epoch)
{
    const xpd_view_t *view = &stream->source->view;
    const xpd_flag_t *inbox =
        xpd_inbox_to(view, (uint32_t)(epoch % view->shape.depth), node->first_seat);
    /* Pairs with xpd_cpu_begin_shipping(). */
    return view->shape.device == XPD_DEVICE_CPU && xpd_acquire(&inbox->epoch) == epoch &&
           xpd_acquire(&inbox->label.bytes) > XPD_CHUNK_BYTES;
}

/* Moves past what has been acknowledged, and says whether a parcel is then waiting. */
static bool has_parcel(const xpd_group_state_t *group, xpd_stream_t *stream)
{
    const xpd_node_t *node = &group->nodes[stream->node];
    uint64_t published = xpd_seat_epoch(group, stream->source->view.seat), from = group->abort_from;
    uint32_t depth = group->shape.depth;
    if (published > stream->seen)
        stamp_flags(stream, published, depth);
    uint64_t newest = published + is_filling(stream, node, published + 1);
    /* A rewind leaves `depth` to pass. Clients that cheat on both nodes could leave any number. */
    if (newest > stream->epoch + depth)
        newest = stream->epoch + depth;
    for (; stream->epoch <= newest && !xpd_lacks(from, stream->epoch) &&
           !xpd_lacks(stream->source->masked_from, stream->epoch);
         stream->epoch++) {
        uint64_t acknowledged = node->acknowledged[stream->epoch % depth];
        if (acknowledged < stream->epoch) /* Only a client that cheats finds the slot taken. */
            return acknowledged + depth >= stream->epoch;
        stream->chunks = 0;
    }
    return false;
}

static char *manifest_of(const xpd_group_state_t *group, const xpd_stream_t *stream)
{
    return stream->manifests +
           stream->epoch % group->shape.depth *
               xpd_manifest_capacity(&group->shape, group->nodes[stream->node].count);
}

static void pack(const xpd_group_state_t *group, xpd_stream_t *stream)
{
    const xpd_node_t *node = &group->nodes[stream->node];
    xpd_manifest_write(stream->source, node, (uint32_t)(stream->epoch % group->shape.depth),
                       manifest_of(group, stream), stream->sizes);
    stream->chunk = stream->section = 0;
    stream->offset = 0;
    for (uint32_t section = 0; section <= node->count; section++)
        stream->chunks +=
            (uint32_t)((stream->sizes[section] + XPD_CHUNK_BYTES - 1) / XPD_CHUNK_BYTES);
}

static xpd_letter_t *begin_letter(xpd_duty_t *duty, const xpd_stream_t *stream, uint16_t kind)
{
    xpd_letter_t *letter = xpd_letter_take(stream->link, duty);
    if (!letter)
        return NULL;
    letter->header = (xpd_wire_header_t){.kind = kind,
                                         .generation = XPD_GENERATION,
                                         .key = duty->span->group->key,
                                         .source = stream->source->rank};
    xpd_acknowledgements_write(duty, stream->node, &letter->header);
    return letter;
}

static uint32_t ticks(int64_t from, int64_t to)
{
    uint64_t count = from > 0 && from < to ? (uint64_t)(to - from) / XPD_TICK_NS : 0;
    return count < UINT32_MAX ? (uint32_t)count : UINT32_MAX;
}

/* Call it just before each chunk is sent. */
static void stamp_chunk(xpd_stream_t *stream, xpd_wire_header_t *header)
{
    if (header->chunk == 0)
        stream->begun_at = xpd_now_ns();
    if (header->chunk + 1 < header->chunks)
        return;
    int64_t seen_at = stream->seen_at[header->epoch % stream->source->group->shape.depth];
    header->waking = ticks(xpd_timing_published(stream->source, header->epoch), seen_at);
    header->queued = ticks(seen_at, stream->begun_at);
    int64_t since = stream->begun_at > seen_at ? stream->begun_at : seen_at;
    header->sending = header->chunk ? ticks(since, xpd_now_ns()) : 0;
}

/* The last chunk waits for the flag, so that a parcel which has landed has been published. */
static bool is_written(const xpd_stream_t *stream, const xpd_node_t *node, uint64_t bytes)
{
    const xpd_view_t *view = &stream->source->view;
    if (stream->epoch <= stream->seen)
        return true;
    if (stream->chunk + 1 == stream->chunks)
        return false;
    uint32_t slot = (uint32_t)(stream->epoch % view->shape.depth);
    /* Pairs with xpd_cpu_filled(). */
    return stream->section == 0 ||
           xpd_acquire(&xpd_inbox_to(view, slot, node->first_seat + stream->section - 1)->filled) >=
               stream->offset + bytes;
}

static bool ship_chunk(xpd_duty_t *duty, xpd_stream_t *stream)
{
    const xpd_group_state_t *group = duty->span->group;
    const xpd_node_t *node = &group->nodes[stream->node];
    const xpd_view_t *view = &stream->source->view;
    if (!stream->chunks) {
        pack(group, stream);
        /* After the publish is seen, so that the parcel carries every collect before it. */
        xpd_duty_read_collects(duty);
    }
    for (; stream->offset == stream->sizes[stream->section]; stream->offset = 0)
        stream->section++;
    uint64_t left = stream->sizes[stream->section] - stream->offset;
    uint64_t bytes = left < XPD_CHUNK_BYTES ? left : XPD_CHUNK_BYTES;
    if (!is_written(stream, node, bytes) ||
        !xpd_link_has_room(stream->link, xpd_duty_level(duty), bytes))
        return false;
    xpd_letter_t *letter = begin_letter(duty, stream, XPD_WIRE_CHUNK);
    if (!letter)
        return false;
    xpd_wire_header_t *header = &letter->header;
    header->epoch = stream->epoch;
    header->section = stream->section;
    header->offset = stream->offset;
    header->chunk = stream->chunk;
    header->chunks = stream->chunks;

    xpd_bytes_t data = {.at = manifest_of(group, stream)};
    xpd_send_mode_t mode = XPD_SEND_EAGER;
    if (stream->section > 0) {
        data = duty->outboxes[view->seat];
        data.at = xpd_parcel_to(view, (uint32_t)(stream->epoch % group->shape.depth),
                                node->first_seat + stream->section - 1);
        mode = stream->chunk + 1 < stream->chunks ? XPD_SEND_BULK : XPD_SEND_AUTO;
        mode = group->direct || node->direct ? XPD_SEND_RENDEZVOUS : mode;
    }
    data.at = (char *)data.at + stream->offset;
    data.bytes = bytes;
    stamp_chunk(stream, header);
    xpd_link_send(letter, &data, mode);

    stream->mark = stream->link->sent;
    stream->offset += data.bytes;
    if (++stream->chunk == stream->chunks) {
        stream->chunks = 0;
        stream->epoch++;
    }
    return true;
}

static bool ship_acknowledgements(xpd_duty_t *duty, const xpd_stream_t *stream)
{
    const xpd_span_t *span = duty->span;
    bool due = span->debts[stream->node].must_repeat;
    for (uint32_t slot = 0; slot < span->group->shape.depth; slot++)
        due = due || xpd_acknowledgement_is_due(span, stream->node, duty->collected[slot]);
    xpd_letter_t *letter = due ? begin_letter(duty, stream, XPD_WIRE_ACKNOWLEDGEMENTS) : NULL;
    if (letter)
        xpd_link_send(letter, &(xpd_bytes_t){0}, XPD_SEND_EAGER);
    return letter;
}

static void report_silence(const xpd_duty_t *duty, const xpd_stream_t *stream)
{
    xpd_group_state_t *group = duty->span->group;
    xpd_link_t *link = stream->link;
    char fate[XPD_MESSAGE_BYTES];
    snprintf(
        fate, sizeof fate, "answers gRPC, but %s from %s to its %s has not worked for %g s (%s)",
        duty->rail->rdma ? "RDMA" : "TCP", xpd_self.rails[duty->rail->index]->device,
        link->peer->card->rails[link->far_rail]->device, (double)xpd_settings.grace_ns / XPD_SECOND,
        link->last_fault ? link->last_fault : "no reply");
    xpd_group_lose_node(group, &group->nodes[stream->node], fate);
}

/* Returns whether the stream can send. */
static bool tend(xpd_duty_t *duty, xpd_stream_t *stream)
{
    const xpd_node_t *node = &duty->span->group->nodes[stream->node];
    if (!stream->link)
        return false;
    if (!stream->reported && !stream->link->peer->lost && xpd_link_is_silent(stream->link)) {
        report_silence(duty, stream);
        stream->reported = true;
    }
    if (stream->resets != stream->link->resets)
        rewind_stream(duty, stream);
    return !node->gone && xpd_link_can_send(stream->link);
}

bool xpd_duty_ship(xpd_duty_t *duty)
{
    const xpd_group_state_t *group = duty->span->group;
    xpd_stream_t *end = duty->streams + duty->stream_count;
    bool busy = false;
    for (xpd_stream_t *stream = duty->streams; stream < end; stream++) {
        busy |= attach(duty, stream);
        bool usable = tend(duty, stream);
        /* The flags are read even so, because a parcel is queued from when its flag is seen. */
        if (has_parcel(group, stream) && usable)
            busy |= ship_chunk(duty, stream);
    }
    if (!duty->stream_count)
        return false;
    /* In every pass, or one could wait for the end of a long parcel. */
    xpd_duty_read_collects(duty);
    for (xpd_stream_t *stream = duty->streams; stream < end; stream++)
        if ((stream == duty->streams || stream[-1].node != stream->node) && stream->link &&
            !group->nodes[stream->node].gone && xpd_link_can_send(stream->link))
            busy |= ship_acknowledgements(duty, stream);
    return busy;
}

bool xpd_duty_is_done(xpd_duty_t *duty)
{
    const xpd_group_state_t *group = duty->span->group;
    bool done = duty->transfers == 0;
    for (uint32_t i = 0; i < duty->stream_count && !duty->rail->abandoned; i++) {
        xpd_stream_t *stream = &duty->streams[i];
        if (group->nodes[stream->node].gone)
            continue;
        if (has_parcel(group, stream)) {
            done = false;
        } else if (stream->link && stream->link->landed < stream->mark) {
            xpd_link_ask_receipt(stream->link, stream->mark);
            done = false;
        }
    }
    return done;
}

bool xpd_duty_is_idle(xpd_duty_t *duty)
{
    const xpd_group_state_t *group = duty->span->group;
    bool idle = !duty->span->closing && !duty->transfers && !duty->landings;
    for (uint32_t i = 0; idle && i < duty->stream_count; i++) {
        xpd_stream_t *stream = &duty->streams[i];
        const xpd_link_t *link = stream->link;
        const xpd_node_t *node = &group->nodes[stream->node];
        idle = node->gone || (link && link->peer == node->peer && xpd_link_can_send(link) &&
                              stream->resets == link->resets && !has_parcel(group, stream));
    }
    return idle;
}
