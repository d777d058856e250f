/*
 * Priorities among the daemon's threads. While a higher level is active in this process, a CPU
 * kernel offers its core every few rows, to an executor, a shipper or a client that has just woken.
 *
 * Nice values cannot do this: without privileges one can be neither raised above the normal nor
 * taken back, so a group would lose even when it is alone. And where cores are spare, an offer
 * costs only a system call.
 */
#ifndef XPD_KERNELS_CPU_YIELD_H
#define XPD_KERNELS_CPU_YIELD_H

#include "proto/priority.h"

/* Between two looks at the clock. */
#define XPD_YIELD_BYTES (64U << 10)

/* One thread's. */
typedef struct {
    xpd_level_t level;
    bool shares;        /* A shipper needs a core meanwhile, so it offers its own in any case. */
    uint64_t bytes;     /* Moved since the last look. */
    int64_t keep_until; /* No offer before this. */
} xpd_yield_t;

/* Any thread. Says that a group of this level has work. */
void xpd_yield_claim(xpd_level_t level, int64_t now);

/* Renews the thread's own claim, and says whether it should offer its core now. */
bool xpd_yield_is_due(const xpd_yield_t *yield, int64_t now);
/* The longer it was without its core, the longer it may now keep it. */
void xpd_yield_resume(xpd_yield_t *yield, int64_t offered_at, int64_t now);
/* Both of those, around the offer. */
void xpd_yield_offer(xpd_yield_t *yield);

/* Kernels call it as they go. */
static inline void xpd_yield_count(xpd_yield_t *yield, uint64_t bytes)
{
    yield->bytes += bytes;
    if (yield->bytes >= XPD_YIELD_BYTES)
        xpd_yield_offer(yield);
}

#endif
