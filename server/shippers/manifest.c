/*
 * Manifests, as proto/wire.h lays them out. Only the choices that a reader has travel, and its
 * counts and row numbers are made again from them. Neither a client nor a peer is trusted.
 */
#include "server/shippers/span.h"

#include <string.h>

uint64_t xpd_manifest_capacity(const xpd_shape_t *shape, uint32_t readers)
{
    uint64_t token = sizeof(xpd_wire_token_t) + shape->top_k * sizeof(xpd_wire_choice_t);
    return readers * (sizeof(xpd_wire_reader_t) + shape->max_tokens * token + 8) +
           XPD_ENCLOSED_BYTES;
}

static char *put(char *to, const void *from, size_t bytes)
{
    memcpy(to, from, bytes);
    return to + bytes;
}

static char *write_routes(const xpd_view_t *view, xpd_flag_t *inbox, uint32_t tokens, char *to)
{
    for (uint32_t number = 0; number < tokens; number++) {
        const xpd_route_t *route = xpd_route(view, inbox, number);
        xpd_wire_token_t token = {(uint16_t)route->head.token, (uint16_t)route->head.row,
                                  __atomic_load_n(&route->head.mask, __ATOMIC_RELAXED) &
                                      xpd_top_k_mask(view)};
        to = put(to, &token, sizeof token);
        for (uint32_t left = token.mask; left; left &= left - 1) {
            const xpd_route_t *each = &route[1 + __builtin_ctz(left)];
            xpd_wire_choice_t choice = {each->choice.expert, each->choice.weight};
            to = put(to, &choice, sizeof choice);
        }
    }
    return to;
}

void xpd_manifest_write(const xpd_member_t *source, const xpd_node_t *node, uint32_t slot,
                        char *manifest, uint64_t *sizes)
{
    const xpd_view_t *view = &source->view;
    uint64_t total = 0;
    for (uint32_t i = 0; i < node->count; i++) {
        const xpd_label_t *label = &xpd_inbox_to(view, slot, node->first_seat + i)->label;
        uint64_t bytes = __atomic_load_n(&label->bytes, __ATOMIC_RELAXED);
        bytes = i > 0 && (label->flags & XPD_LABEL_SHARED) ? 0 : bytes;
        total += sizes[1 + i] = bytes < view->parcel_bytes ? bytes : view->parcel_bytes;
    }
    bool encloses = total <= XPD_ENCLOSED_BYTES && !source->group->direct && !node->direct;

    char *to = manifest;
    for (uint32_t i = 0; i < node->count; i++) {
        xpd_flag_t *inbox = xpd_inbox_to(view, slot, node->first_seat + i);
        uint32_t tokens = __atomic_load_n(&inbox->parcel.tokens, __ATOMIC_RELAXED);
        const xpd_wire_reader_t reader = {inbox->parcel.signature,
                                          xpd_min(tokens, view->shape.max_tokens),
                                          inbox->parcel.origin,
                                          (inbox->label.flags & XPD_LABEL_WHOLE) != 0,
                                          encloses ? (uint32_t)sizes[1 + i] : 0,
                                          inbox->tag,
                                          inbox->dropped};
        to = write_routes(view, inbox, reader.tokens, put(to, &reader, sizeof reader));
        if (!reader.enclosed)
            continue;
        put(to, xpd_parcel_to(view, slot, node->first_seat + i), reader.enclosed);
        to += xpd_round_up(reader.enclosed, 8);
        sizes[1 + i] = 0;
    }
    sizes[0] = (uint64_t)(to - manifest);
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

static bool read_routes(const xpd_view_t *view, xpd_flag_t *inbox, uint32_t tokens, cursor_t *from)
{
    uint32_t *counts = xpd_counts(inbox), choices = 0;
    memset(counts, 0, view->local_experts * sizeof *counts);
    for (uint32_t number = 0; number < tokens; number++) {
        xpd_route_t *route = xpd_route(view, inbox, number);
        xpd_wire_token_t token;
        if (!take(from, &token, sizeof token) || (token.mask & ~xpd_top_k_mask(view)))
            return false;
        route[0] = (xpd_route_t){.head = {token.token, token.mask, choices, token.row}};
        for (uint32_t left = token.mask; left; left &= left - 1, choices++) {
            xpd_wire_choice_t choice;
            if (!take(from, &choice, sizeof choice) || choice.expert >= view->local_experts)
                return false;
            route[1 + __builtin_ctz(left)] =
                (xpd_route_t){.choice = {choice.expert, counts[choice.expert]++, choice.weight, 0}};
        }
    }
    inbox->label.choices = choices;
    return true;
}

bool xpd_manifest_read(const xpd_group_state_t *group, uint32_t seat, uint32_t slot,
                       const char *manifest, uint64_t bytes, bool *whole)
{
    cursor_t from = {manifest, manifest + bytes};
    for (uint32_t i = 0; i < group->locals; i++) {
        const xpd_member_t *member = xpd_member_at(group, i);
        const xpd_view_t *view = &member->view;
        xpd_flag_t *inbox = member->gpu ? xpd_landed_inbox(view, slot, seat)
                                        : xpd_inbox_from(view, slot, group->tables.seated[seat]);
        xpd_wire_reader_t reader;
        if (!take(&from, &reader, sizeof reader) || reader.tokens > view->shape.max_tokens ||
            !read_routes(view, inbox, reader.tokens, &from))
            return false;
        inbox->parcel = (xpd_parcel_t){reader.signature, reader.tokens, reader.origin};
        inbox->tag = reader.tag;
        inbox->dropped = reader.dropped;
        *whole = reader.whole;
        if (!reader.enclosed)
            continue;
        uint64_t padding;
        if (group->direct || reader.enclosed > view->parcel_bytes ||
            !take(&from, xpd_parcel_from(view, slot, seat), reader.enclosed) ||
            !take(&from, &padding, -reader.enclosed % 8))
            return false;
    }
    return from.at == from.end;
}
