#include "kernels/cpu/yield.h"

#include <sched.h>
#include <stdatomic.h>

#define LEAST_TURN_NS (25 * XPD_US)
#define LEAST_SHARED_TURN_NS (100 * XPD_US)
/* A thread that was stopped or throttled has not been giving way all that time. */
#define LONGEST_TURN_NS (10 * XPD_MS)
/* Claims are renewed no more often, so that the threads share their line and seldom write it. */
#define RENEW_NS XPD_MS

/* By level. Only a hint, which orders no other memory. */
static _Atomic int64_t outranked_until[XPD_LEVELS];

static int64_t until(xpd_level_t level)
{
    return atomic_load_explicit(&outranked_until[level], memory_order_relaxed);
}

void xpd_yield_claim(xpd_level_t level, int64_t now)
{
    for (xpd_level_t lower = 0; lower < level; lower++)
        if (until(lower) < now + XPD_ACTIVE_NS - RENEW_NS)
            atomic_store_explicit(&outranked_until[lower], now + XPD_ACTIVE_NS,
                                  memory_order_relaxed);
}

bool xpd_yield_is_due(const xpd_yield_t *yield, int64_t now)
{
    xpd_yield_claim(yield->level, now);
    return (yield->shares || now < until(yield->level)) && now >= yield->keep_until;
}

void xpd_yield_resume(xpd_yield_t *yield, int64_t offered_at, int64_t now)
{
    bool evenly = yield->shares && offered_at >= until(yield->level);
    int64_t turn = (now - offered_at) / (evenly ? 1 : XPD_HIGHER_PARTS);
    int64_t least = evenly ? LEAST_SHARED_TURN_NS : LEAST_TURN_NS;
    turn = turn < LONGEST_TURN_NS ? turn : LONGEST_TURN_NS;
    yield->keep_until = now + (turn > least ? turn : least);
}

void xpd_yield_offer(xpd_yield_t *yield)
{
    int64_t now = xpd_now_ns();
    yield->bytes = 0;
    if (!xpd_yield_is_due(yield, now))
        return;
    sched_yield();
    xpd_yield_resume(yield, now, xpd_now_ns());
}
