#include "kernels/cpu/streaming.h"

#include <string.h>

#ifdef __x86_64__
#include <emmintrin.h>

#define LINE 64

void xpd_stream(void *to, const void *from, size_t bytes)
{
    /* Only whole lines: streaming part of one is far slower than storing it. */
    size_t at = -(uintptr_t)to % LINE;
    at = at < bytes ? at : bytes;
    memcpy(to, from, at);
    for (; at + LINE <= bytes; at += LINE) {
        const __m128i *line = (const __m128i *)((const char *)from + at);
        __m128i *target = (__m128i *)((char *)to + at);
#pragma GCC unroll 4
        for (size_t i = 0; i < LINE / sizeof *line; i++)
            _mm_stream_si128(target + i, _mm_loadu_si128(line + i));
    }
    memcpy((char *)to + at, (const char *)from + at, bytes - at);
}

void xpd_stream_end(void)
{
    _mm_sfence();
}
#else
void xpd_stream(void *to, const void *from, size_t bytes)
{
    memcpy(to, from, bytes);
}

void xpd_stream_end(void)
{
}
#endif
