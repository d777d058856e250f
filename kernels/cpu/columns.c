#include "kernels/cpu/rows.h"

#include <string.h>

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
