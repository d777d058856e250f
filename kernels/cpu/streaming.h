/*
 * Copies that bypass the cache. An ordinary store first reads its line from memory, which is wasted
 * when an operation writes more than the cache can keep for the reader.
 */
#ifndef XPD_KERNELS_CPU_STREAMING_H
#define XPD_KERNELS_CPU_STREAMING_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Whether an operation that writes this much should stream it. */
static inline bool xpd_worth_streaming(uint64_t bytes)
{
    return bytes >= 16U << 20;
}

/*
 * Like memcpy(), to `count` places. Other threads may not see them, even after a release, until
 * xpd_stream_end().
 */
void xpd_stream(char *const *to, uint32_t count, const char *from, size_t bytes);
void xpd_stream_end(void);

#endif
