/*
 * Column-major scales. A row's words land in a line each, which its neighbours share, but those
 * come much later. So rows wait in batches, and a batch fills each of its lines at once.
 */
#ifndef XPD_KERNELS_CPU_COLUMNS_H
#define XPD_KERNELS_CPU_COLUMNS_H

#include <stdint.h>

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

#endif
