#include "server/arena.h"

#include "base/text.h"

#include <stdlib.h>
#include <string.h>

struct xpd_block {
    struct xpd_block *next;
    ProtobufCMessage *adopted;
    max_align_t bytes[];
};

void *xpd_arena_take(xpd_arena_t *arena, size_t bytes)
{
    struct xpd_block *block = calloc(1, sizeof *block + bytes);
    if (!block)
        abort();
    block->next = arena->blocks;
    arena->blocks = block;
    return block->bytes;
}

char *xpd_arena_text(xpd_arena_t *arena, const char *text)
{
    size_t bytes = strlen(text) + 1;
    char *copy = memcpy(xpd_arena_take(arena, bytes), text, bytes);
    xpd_make_printable(copy);
    return copy;
}

void *xpd_arena_message(xpd_arena_t *arena, const ProtobufCMessageDescriptor *type)
{
    void *message = xpd_arena_take(arena, type->sizeof_message);
    protobuf_c_message_init(type, message);
    return message;
}

void *xpd_arena_append(xpd_arena_t *arena, const ProtobufCMessageDescriptor *type, void *list,
                       size_t *count)
{
    char *items;
    memcpy((void *)&items, list, sizeof items);
    if ((*count & (*count - 1)) == 0) { /* It is full at 0 and at each power of two. */
        char *larger = xpd_arena_take(arena, (2 * *count + 1) * sizeof(void *));
        items = *count ? memcpy(larger, items, *count * sizeof(void *)) : larger;
        memcpy(list, (void *)&items, sizeof items);
    }
    void *message = xpd_arena_message(arena, type);
    memcpy(items + (*count)++ * sizeof message, (void *)&message, sizeof message);
    return message;
}

void xpd_arena_adopt(xpd_arena_t *arena, ProtobufCMessage *message)
{
    xpd_arena_take(arena, 0);
    arena->blocks->adopted = message;
}

void xpd_arena_free(xpd_arena_t *arena)
{
    for (struct xpd_block *block; (block = arena->blocks); free(block)) {
        arena->blocks = block->next;
        protobuf_c_message_free_unpacked(block->adopted, NULL);
    }
}
