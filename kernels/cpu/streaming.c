/* Writing large outputs without reading their lines first. */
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

static void write_batch(const xpd_columns_t *columns, xpd_column_batch_t *batch)
{
    uint32_t count = batch->count;
    for (uint64_t w = 0, words = columns->words, step = columns->step; w < words; w++)
        for (uint32_t i = 0; i < count; i++)
            batch->to[i][w * step] = batch->from[i][w];
    batch->count = 0;
}

void xpd_columns_put(xpd_columns_t *columns, uint32_t row, uint32_t *to, const uint32_t *scales)
{
    if (columns->step == 1) {
        memcpy(to, scales, columns->words * sizeof *to);
        return;
    }
    uint32_t number = row / XPD_BATCH_ROWS % XPD_BATCHES, first_row = row - row % XPD_BATCH_ROWS;
    xpd_column_batch_t *batch = &columns->batches[number];
    if (batch->count == 0)
        columns->used[columns->used_count++] = (uint16_t)number;
    else if (batch->first_row != first_row || batch->count == XPD_BATCH_ROWS)
        write_batch(columns, batch);
    batch->first_row = first_row;
    batch->to[batch->count] = to;
    batch->from[batch->count++] = scales;
}

void xpd_columns_end(xpd_columns_t *columns)
{
    while (columns->used_count)
        write_batch(columns, &columns->batches[columns->used[--columns->used_count]]);
}
