/*
 * The contents of rows. Each row is a stretch of one small random pool, starting at a block that
 * a hash picks, so gigabytes of rows are made and checked at the speed of a copy. The arithmetic
 * here is the reference: it follows expertd.h and shares nothing with the kernels.
 */
#ifndef XPD_CTL_BENCH_POOL_H
#define XPD_CTL_BENCH_POOL_H

#include "client/ctl/bench/cell.h"

/* Of nvfp4. It brings the pool's largest value close to the largest that the format has. */
#define XPD_POOL_GLOBAL_SCALE 550.0F
/* The most bytes of scales that so many channels have. */
#define XPD_POOL_SCALE_BYTES(channels) ((channels) / 16)

typedef struct {
    uint8_t values[XPD_BLOCK], scales[XPD_POOL_SCALE_BYTES(XPD_BLOCK)];
} xpd_pool_block_t;

typedef struct {
    xpd_cell_t cell;
    uint32_t traits;    /* Of the format that its rows are in. */
    size_t plain_bytes; /* Of a row in the group's dtype. */
    size_t sent_bytes;  /* Of a row as it arrives. */
    size_t scale_words; /* That arrive with it. */
    size_t scale_bytes; /* The part of those words that holds scales. */
    float *floats;
    uint8_t *plain;              /* The same values in the group's dtype. */
    xpd_pool_block_t *quantised; /* Each block, unless a scale spans the row. */
} xpd_pool_t;

/* Free it even if this fails. */
xpd_status_t xpd_pool_make(xpd_pool_t *pool, const xpd_cell_t *cell);
void xpd_pool_free(xpd_pool_t *pool);

/* The first block of a token's row, and of a row of the experts' output. */
size_t xpd_pool_token(const xpd_pool_t *pool, int set, int rank, int token);
size_t xpd_pool_expert_row(const xpd_pool_t *pool, int rank, size_t row);

const float *xpd_pool_floats(const xpd_pool_t *pool, size_t block);
const void *xpd_pool_plain(const xpd_pool_t *pool, size_t block);
/* Writes the row and its scales as a dispatch delivers them. */
void xpd_pool_sent(const xpd_pool_t *pool, size_t block, uint8_t *row, uint8_t *scales);

/* Converts `count` elements of `dtype`. */
void xpd_widen(int32_t dtype, const void *from, size_t count, float *to);

#endif
