/* What a link learns of its timing, and whose turn it is. */
#include "server/shippers/pacing.h"
#include "proto/wire.h"

/*
 * The least lag gives way to a greater one if clocks that drift by one part in this many could
 * explain the difference. So drift does not build up, and yet a clear link is remembered through
 * idleness or a queue, where a window of fixed length would take the queue for the base.
 */
#define DRIFT 10000

static int64_t clamp(int64_t ns, int64_t most)
{
    if (ns < 0)
        return 0;
    return ns < most ? ns : most;
}

int64_t xpd_flight_measure(xpd_flights_t *flights, int64_t now, uint64_t sent_at,
                           uint64_t its_least_lag)
{
    uint64_t lag = (uint64_t)now - sent_at;
    if (!flights->first_at)
        flights->first_at = now;
    /* No round trip is negative: a clock has jumped or is being slewed, or a stamp was nonsense. */
    bool disproved = its_least_lag && (int64_t)(flights->least_lag + its_least_lag) < 0;
    if (!flights->least_lag || disproved ||
        (int64_t)(lag - flights->least_lag) <= (now - flights->least_at) / DRIFT) {
        flights->least_lag = lag;
        flights->least_at = now;
    }
    int64_t age = now - flights->first_at;
    if (its_least_lag)
        flights->round_trip_ns = clamp((int64_t)(flights->least_lag + its_least_lag), age);
    return clamp(clamp((int64_t)(lag - flights->least_lag), age) + flights->round_trip_ns / 2, age);
}

/* The allowance aims at a queue of one round trip and this, so a late receipt leaves no gap. */
#define QUEUE_NS (30 * XPD_US)
/* More than a piece's worth, or what is earned between two turns would be cut off. */
#define MOST_CREDIT (2ULL * XPD_PIECE_BYTES * XPD_HIGHER_PARTS)

void xpd_turns_want(xpd_turns_t *turns, xpd_level_t level, int64_t now)
{
    for (xpd_level_t lower = 0; lower < level; lower++)
        turns->outranked_until[lower] = now + XPD_ACTIVE_NS;
}

bool xpd_turns_is_outranked(const xpd_turns_t *turns, xpd_level_t level, int64_t now)
{
    return now < turns->outranked_until[level];
}

bool xpd_turns_is_owed(const xpd_turns_t *turns, xpd_level_t level, uint64_t bytes)
{
    return turns->credit[level] > bytes * XPD_HIGHER_PARTS;
}

bool xpd_turns_allow(const xpd_turns_t *turns, xpd_level_t level, uint64_t bytes,
                     uint64_t in_flight, int64_t now)
{
    if (!xpd_turns_is_outranked(turns, level, now) || xpd_turns_is_owed(turns, level, bytes))
        return true;
    bool higher_is_sending = turns->outranked_until[level] == now + XPD_ACTIVE_NS;
    /* To the nearest piece, so that small messages in flight keep none back. */
    return !higher_is_sending &&
           in_flight + bytes <= XPD_PIECE_BYTES + turns->allowance + XPD_PIECE_BYTES / 2;
}

void xpd_turns_charge(xpd_turns_t *turns, xpd_level_t level, uint64_t bytes)
{
    uint64_t *credit = turns->credit, cost = bytes * XPD_HIGHER_PARTS;
    credit[level] -= cost < credit[level] ? cost : credit[level];
    for (xpd_level_t lower = 0; lower < level; lower++)
        credit[lower] = credit[lower] + bytes < MOST_CREDIT ? credit[lower] + bytes : MOST_CREDIT;
}

void xpd_turns_time(xpd_turns_t *turns, uint64_t mark, uint64_t in_flight, int64_t now)
{
    if (turns->timed.mark)
        return;
    turns->timed.mark = mark;
    turns->timed.in_flight = in_flight;
    turns->timed.sent_at = now;
}

void xpd_turns_take_receipt(xpd_turns_t *turns, uint64_t mark, int64_t round_trip_ns, int64_t now)
{
    if (!turns->timed.mark || mark < turns->timed.mark)
        return;
    turns->timed.mark = 0;
    double aim = 2 * (double)round_trip_ns + QUEUE_NS, took = (double)(now - turns->timed.sent_at);
    /* At most twice what was tried, so that it grows only on evidence. */
    uint64_t fits = (uint64_t)((double)turns->timed.in_flight * (2 * took > aim ? aim / took : 2));
    turns->allowance =
        (turns->allowance + (fits > XPD_PIECE_BYTES ? fits - XPD_PIECE_BYTES : 0)) / 2;
}
