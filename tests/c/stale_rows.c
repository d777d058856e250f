/*
 * Preloaded into a daemon, it leaves out the end of one in a thousand copies of $STALE_BYTES bytes.
 * Where that is a row on the CPU, its last cache line keeps what the slot held before.
 */
#include <stdatomic.h>
#include <stdlib.h>

void *memmove(void *to, const void *from, size_t bytes);
void *memcpy(void *to, const void *from, size_t bytes);

static size_t row_bytes;
/* Or the compiler would turn the call below back into one of memcpy(). */
static void *(*volatile move)(void *, const void *, size_t) = memmove;

__attribute__((constructor)) static void configure(void)
{
    const char *text = getenv("STALE_BYTES");
    row_bytes = text ? strtoul(text, NULL, 10) : 0;
}

void *memcpy(void *to, const void *from, size_t bytes)
{
    static atomic_uint rows;
    if (bytes == row_bytes && bytes > 64 && ++rows % 1000 == 0)
        bytes -= 64;
    return move(to, from, bytes);
}
