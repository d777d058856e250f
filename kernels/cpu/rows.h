/* Arithmetic on one row, for each SIMD level. All levels give the same bits as the GPU. */
#ifndef XPD_KERNELS_CPU_ROWS_H
#define XPD_KERNELS_CPU_ROWS_H

#include "proto/shape.h"

/* Rows need only be aligned to their element. Nothing outside a row is read or written. */
typedef struct {
    const char *name; /* portable, avx2 or avx512. */
    /* Writes `hidden` FP8 values and xpd_scale_words() words. `format` is one that quantises. */
    void (*quantise)(const void *row, uint32_t dtype, uint32_t hidden, uint32_t format, uint8_t *to,
                     uint32_t *scales);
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

#endif
