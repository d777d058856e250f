#include "kernels/cpu/rows.h"

#include <string.h>

#ifdef __x86_64__
#include <emmintrin.h>

#define LINE 64
#define PREFETCH_BYTES 1024

/* Line by line to all places, so that the stores hide the time that the reads take. */
void xpd_stream(char *const *to, uint32_t count, const char *from, size_t bytes)
{
    /* Only whole lines: streaming part of one is far slower than storing it. */
    for (size_t line = 0; line < bytes; line += LINE) {
        __builtin_prefetch(from + line + PREFETCH_BYTES);
        for (uint32_t place = 0; place < count; place++) {
            size_t at = line + -(uintptr_t)to[place] % LINE;
            if (at + LINE > bytes)
                continue;
            const __m128i *source = (const __m128i *)(from + at);
            __m128i *target = (__m128i *)(to[place] + at);
#pragma GCC unroll 4
            for (size_t i = 0; i < LINE / sizeof *source; i++)
                _mm_stream_si128(target + i, _mm_loadu_si128(source + i));
        }
    }
    for (uint32_t place = 0; place < count; place++) {
        size_t head = -(uintptr_t)to[place] % LINE;
        head = head < bytes ? head : bytes;
        size_t tail = (bytes - head) % LINE;
        memcpy(to[place], from, head);
        memcpy(to[place] + bytes - tail, from + bytes - tail, tail);
    }
}

void xpd_stream_end(void)
{
    _mm_sfence();
}
#else
void xpd_stream(char *const *to, uint32_t count, const char *from, size_t bytes)
{
    for (uint32_t place = 0; place < count; place++)
        memcpy(to[place], from, bytes);
}

void xpd_stream_end(void)
{
}
#endif
