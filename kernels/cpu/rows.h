/* Arithmetic on one row, for each SIMD level. All levels give the same bits as the GPU. */
#ifndef XPD_KERNELS_CPU_ROWS_H
#define XPD_KERNELS_CPU_ROWS_H

#include "proto/formats.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Rows need only be aligned to their element. Nothing outside a row is read or written. */
typedef struct {
    const char *name; /* portable, avx2 or avx512. */
    /* Writes xpd_row_bytes() and xpd_scale_words(). `format` is one that quantises. */
    void (*quantise)(const void *row, uint32_t dtype, uint32_t hidden, uint32_t format,
                     float global_scale, uint8_t *to, uint32_t *scales);
    /* The reverse, for XPD_COMBINE_FORMAT. */
    void (*unpack)(const uint8_t *codes, const uint8_t *exponents, uint32_t dtype, uint32_t hidden,
                   void *to);
    /*
     * to = sum of weights[i] * rows[i], as float32 fused multiply-adds in order from +0, rounded
     * to nearest even. A NaN result has every bit set but the sign. `count` may be 0. If it
     * `streams`, it may write as xpd_stream() does.
     */
    void (*sum)(const void *const *rows, const float *weights, uint32_t count, uint32_t dtype,
                uint32_t hidden, void *to, bool streams);
} xpd_cpu_rows_t;

/* The named level, or NULL if this processor or build lacks it. */
const xpd_cpu_rows_t *xpd_cpu_rows_named(const char *name);

/* The level in use: the best that the processor has, unless xpd_cpu_rows_choose() named one. */
const xpd_cpu_rows_t *xpd_cpu_rows(void);
/* Takes "auto" or a level. Call it before any kernel runs. */
xpd_status_t xpd_cpu_rows_choose(const char *name);

/*
 * Column-major scales. A row's words land in a line each, which its neighbours share, but those
 * come much later. So rows wait in batches, and a batch fills each of its lines at once.
 */
#define XPD_BATCH_ROWS 16 /* The words in a line. */
#define XPD_BATCHES 1021  /* A prime, so that experts a power of two apart take different ones. */

typedef struct {
    uint32_t count, first_row;
    uint32_t *to[XPD_BATCH_ROWS];
    const uint32_t *from[XPD_BATCH_ROWS];
} xpd_column_batch_t;

/* It starts zeroed. Set `words` and `step` before the first row. */
typedef struct {
    uint64_t words, step; /* A row's, and from one of them to the next. */
    uint32_t used_count;
    uint16_t used[XPD_BATCHES];
    xpd_column_batch_t batches[XPD_BATCHES];
} xpd_columns_t;

/* Copies an output row's scales, which must stay until xpd_columns_end(). */
void xpd_columns_put(xpd_columns_t *columns, uint32_t row, uint32_t *to, const uint32_t *scales);
void xpd_columns_end(xpd_columns_t *columns);

/*
 * Copies that bypass the cache. An ordinary store first reads its line from memory, which is wasted
 * when an operation writes more than the cache can keep for the reader.
 */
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
