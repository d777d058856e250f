/* Memory for one reply, freed all at once. Like gRPC's own, it aborts when there is none. */
#ifndef XPD_SERVER_ARENA_H
#define XPD_SERVER_ARENA_H

#include <protobuf-c/protobuf-c.h>

typedef struct {
    struct xpd_block *blocks;
} xpd_arena_t;

void *xpd_arena_take(xpd_arena_t *arena, size_t bytes);
/* A printable copy, because a protobuf string must be UTF-8. */
char *xpd_arena_text(xpd_arena_t *arena, const char *text);
void *xpd_arena_message(xpd_arena_t *arena, const ProtobufCMessageDescriptor *type);
#define XPD_NEW(arena, type) xpd_arena_message(arena, &expertd__v1__##type##__descriptor)
/* Appends a new message to a repeated field, and returns it. */
void *xpd_arena_append(xpd_arena_t *arena, const ProtobufCMessageDescriptor *type, void *list,
                       size_t *count);
#define XPD_APPEND(arena, parent, field, type)                                                     \
    xpd_arena_append(arena, &expertd__v1__##type##__descriptor, (void *)&(parent)->field,          \
                     &(parent)->n_##field)
/* Takes over a message that protobuf-c has unpacked, to free it with the rest. */
void xpd_arena_adopt(xpd_arena_t *arena, ProtobufCMessage *message);
void xpd_arena_free(xpd_arena_t *arena);

#endif
