/*
 * Manifests, as proto/wire.h lays them out. Only the choices that a reader has travel. Neither a
 * client nor a peer is trusted.
 */
#include "base/wait.h"
#include "server/shippers/shipping.h"

#include <string.h>

uint64_t xpd_manifest_capacity(const xpd_view_t *view, uint32_t readers)
{
    return readers * (sizeof(xpd_wire_reader_t) + sizeof(xpd_header_t) + view->counts_bytes +
                      view->routes_bytes) +
           XPD_ENCLOSED_BYTES;
}

static bool fits_ring(const xpd_view_t *view, const xpd_wire_reader_t *reader)
{
    return reader->top_k <= XPD_MAX_TOP_K && reader->routes.first <= reader->routes.end &&
           reader->routes.end - reader->routes.first <= reader->ring_tokens &&
           reader->ring_tokens <= view->routes_bytes / (16 * (reader->top_k + 1));
}

static uint32_t top_k_mask(const xpd_wire_reader_t *reader)
{
    return (uint32_t)((1ULL << reader->top_k) - 1);
}

static char *write_routes(const xpd_view_t *view, xpd_inbox_t *inbox,
                          const xpd_wire_reader_t *reader, char *to)
{
    for (uint32_t number = reader->routes.first; number < reader->routes.end; number++) {
        xpd_received_t *route = xpd_route(view, inbox, reader->top_k, reader->ring_tokens, number);
        xpd_received_t head = XPD_LOAD(xpd_received_t, route);
        head.mask &= top_k_mask(reader);
        to = mempcpy(to, &head, sizeof head);
        for (uint32_t left = head.mask; left; left &= left - 1)
            to = mempcpy(to, xpd_choices(route) + __builtin_ctz(left), sizeof(xpd_wire_choice_t));
    }
    return to;
}

/* A parcel that the node's readers share is its first one's. */
static xpd_section_t find_section(const xpd_stream_t *stream, uint32_t slot, uint32_t chunk,
                                  uint32_t reader)
{
    const xpd_view_t *view = &stream->source->view;
    uint32_t vrank = stream->source->group->nodes[stream->node].first_vrank + reader;
    xpd_inbox_t *inbox = xpd_inbox_to(view, slot, vrank);
    if (reader > 0 && (XPD_ONCE(inbox->header.details.flags) & XPD_PARCEL_SHARED))
        return (xpd_section_t){0};
    xpd_remote_t ring = XPD_LOAD(xpd_remote_t, &inbox->header.remote);
    xpd_run_t rows = XPD_LOAD(xpd_label_t, xpd_label(inbox, chunk)).rows;
    uint64_t bytes = (uint64_t)ring.stride * ring.ring_rows;
    if (!bytes || bytes > view->parcel_bytes)
        return (xpd_section_t){0};
    return (xpd_section_t){(uint64_t)(rows.first % ring.ring_rows) * ring.stride,
                           (uint64_t)xpd_min(rows.end - rows.first, ring.ring_rows) * ring.stride,
                           bytes, rows.first, ring.stride};
}

uint64_t xpd_chunk_bytes(const xpd_stream_t *stream, uint32_t slot, uint32_t chunk)
{
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < stream->source->group->nodes[stream->node].count; i++)
        bytes += find_section(stream, slot, chunk, i).bytes;
    return bytes;
}

/* Those of a relay go ahead, while it may be writing all else. */
static bool has_only_headers(const xpd_stream_t *stream)
{
    return stream->step == xpd_publish_step(0);
}

/* Returns whether they are so short that the manifest can enclose them. */
static bool find_sections(const xpd_stream_t *stream, const xpd_node_t *node, uint32_t slot,
                          uint32_t chunk)
{
    uint64_t total = 0;
    bool wraps = false;
    for (uint32_t i = 0; i < node->count; i++) {
        xpd_section_t *section = &stream->sections[1 + i];
        *section =
            has_only_headers(stream) ? (xpd_section_t){0} : find_section(stream, slot, chunk, i);
        total += section->bytes;
        wraps |= section->offset + section->bytes > section->ring_bytes;
    }
    return total <= XPD_ENCLOSED_BYTES && !wraps && !stream->source->group->network.direct &&
           !node->direct;
}

/* The words of counts that a message brings a reader. */
static uint32_t count_words(const xpd_stream_t *stream, const xpd_member_t *reader,
                            const xpd_header_t *header)
{
    const xpd_view_t *view = &stream->source->view;
    const xpd_extents_t extents = {.shape = view->shape,
                                   .local_experts = reader->view.local_experts};
    uint32_t words = 0;
    if (xpd_signed_kind(&header->signature) == XPD_KIND_DISPATCH && !xpd_step_at(stream->shipped))
        words = xpd_experts_here(&extents, reader->rank, xpd_signed_experts(&header->signature));
    else if ((header->details.flags & XPD_PARCEL_RELAYED) && xpd_masks(&view->shape) &&
             !has_only_headers(stream))
        words = view->locals;
    return xpd_min(words, view->counts_bytes / sizeof(uint32_t));
}

void xpd_manifest_write(const xpd_stream_t *stream, char *manifest)
{
    const xpd_view_t *view = &stream->source->view;
    const xpd_node_t *node = &stream->source->group->nodes[stream->node];
    uint32_t slot = (uint32_t)(xpd_epoch_at(stream->shipped) % view->shape.depth);
    uint32_t after = xpd_step_at(stream->shipped), chunk = xpd_next_chunk(after);
    bool encloses = find_sections(stream, node, slot, chunk);
    char *to = manifest;
    for (uint32_t i = 0; i < node->count; i++) {
        uint32_t vrank = node->first_vrank + i;
        xpd_inbox_t *inbox = xpd_inbox_to(view, slot, vrank);
        xpd_section_t *section = &stream->sections[1 + i];
        xpd_header_t header = XPD_LOAD(xpd_header_t, &inbox->header);
        xpd_wire_reader_t reader = {
            has_only_headers(stream) ? (xpd_run_t){0}
                                     : XPD_LOAD(xpd_label_t, xpd_label(inbox, chunk)).routes,
            xpd_signed_top_k(&header.signature),
            header.remote.ring_tokens,
            count_words(stream, xpd_member_at(stream->source->group, vrank), &header),
            encloses ? (uint32_t)section->bytes : 0,
            section->offset};
        if (!fits_ring(view, &reader)) /* Only a client that cheats. */
            reader = (xpd_wire_reader_t){.enclosed = reader.enclosed, .offset = reader.offset};
        to = mempcpy(to, &reader, sizeof reader);
        to = mempcpy(to, &header, after ? 0 : sizeof header);
        to = mempcpy(to, xpd_counts(inbox), reader.counts * sizeof(uint32_t));
        to = write_routes(view, inbox, &reader, to);
        to = mempcpy(to, xpd_parcel_to(view, slot, vrank) + reader.offset, reader.enclosed);
        section->bytes -= reader.enclosed;
    }
    uint64_t bytes = (uint64_t)(to - manifest);
    stream->sections[0] = (xpd_section_t){.bytes = bytes, .ring_bytes = bytes};
}

typedef struct {
    const char *at, *end;
} cursor_t;

static bool take(cursor_t *from, void *to, size_t bytes)
{
    if ((size_t)(from->end - from->at) < bytes)
        return false;
    memcpy(to, from->at, bytes);
    from->at += bytes;
    return true;
}

static bool read_routes(const xpd_view_t *view, xpd_inbox_t *inbox, const xpd_wire_reader_t *reader,
                        cursor_t *from)
{
    for (uint32_t number = reader->routes.first; number < reader->routes.end; number++) {
        xpd_received_t *route = xpd_route(view, inbox, reader->top_k, reader->ring_tokens, number);
        xpd_received_t head;
        if (!take(from, &head, sizeof head) || (head.mask & ~top_k_mask(reader)))
            return false;
        *route = head;
        for (uint32_t left = head.mask; left; left &= left - 1) {
            xpd_wire_choice_t choice;
            if (!take(from, &choice, sizeof choice) ||
                choice.expert >= view->counts_bytes / sizeof(uint32_t))
                return false;
            xpd_choices(route)[__builtin_ctz(left)] =
                (xpd_route_choice_t){choice.expert, choice.number, choice.weight};
        }
    }
    return true;
}

bool xpd_manifest_read(const xpd_group_state_t *group, uint32_t vrank, xpd_landing_t *landing)
{
    uint32_t slot = (uint32_t)(xpd_epoch_at(landing->after) % group->shape.depth);
    uint32_t after = xpd_step_at(landing->after);
    cursor_t from = {landing->manifest, landing->manifest + landing->manifest_bytes};
    for (uint32_t i = 0; i < group->locals; i++) {
        const xpd_member_t *member = xpd_member_at(group, i);
        const xpd_view_t *view = &member->view;
        xpd_inbox_t *inbox = xpd_member_inbox(member, slot, vrank);
        xpd_wire_reader_t reader;
        if (!take(&from, &reader, sizeof reader) || !fits_ring(view, &reader) ||
            reader.counts > view->counts_bytes / sizeof(uint32_t) ||
            reader.offset > view->parcel_bytes ||
            reader.enclosed > view->parcel_bytes - reader.offset ||
            (reader.enclosed && group->network.direct) ||
            !take(&from, &inbox->header, after ? 0 : sizeof inbox->header) ||
            !take(&from, xpd_counts(inbox), reader.counts * sizeof(uint32_t)) ||
            !read_routes(view, inbox, &reader, &from) ||
            !take(&from, xpd_parcel_from(view, slot, vrank) + reader.offset, reader.enclosed))
            return false;
        xpd_label(inbox, xpd_next_chunk(after))->routes = reader.routes;
        landing->whole = XPD_ONCE(inbox->header.details.flags) & XPD_PARCEL_WHOLE;
    }
    return from.at == from.end;
}
