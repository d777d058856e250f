/* What a link knows of its timing, and whose turn it is. */
#ifndef XPD_SERVER_SHIPPERS_PACING_H
#define XPD_SERVER_SHIPPERS_PACING_H

#include "proto/priority.h"

#include <stdint.h>

/*
 * How long messages are on their way, between two clocks that are not synchronised.
 *
 * A message's lag is our clock when it arrives, less the sender's when it left: its flight plus the
 * clocks' offset. Each end tells the other the least lag that it has lately seen. The offset
 * cancels in the sum of the two, which leaves the round trip of a clear link. A flight is half of
 * that, plus what its own lag has above the least. Lags wrap, so any two clocks will do.
 */
/* One end of a link. It starts as zeros. */
typedef struct {
    uint64_t least_lag;         /* For the other end. 0 until a message has come. */
    int64_t least_at, first_at; /* When that one came, and the first. */
    int64_t round_trip_ns;      /* 0 until it is known. */
} xpd_flights_t;

/*
 * Takes the sender's clock and least lag from a message that arrives `now`, and returns its flight.
 * Whatever they are, that lies between 0 and the time since the first message.
 */
int64_t xpd_flight_measure(xpd_flights_t *flights, int64_t now, uint64_t sent_at,
                           uint64_t its_least_lag);

/*
 * Whose piece may go on a link.
 *
 * What has been sent cannot be overtaken. So while a higher level is active, lower ones get only an
 * allowance of bytes in flight: about what keeps the link busy, and never less than a piece. Each
 * byte of a higher level earns them credit, and with enough they go first, whatever is in flight.
 *
 * `now` is the same throughout one pass of the shipper, which asks for the higher levels first.
 */
/* One link's. It starts as zeros. */
typedef struct {
    int64_t outranked_until[XPD_LEVELS];
    uint64_t credit[XPD_LEVELS]; /* In bytes of the higher levels. */
    uint64_t allowance;          /* Beyond one piece. */
    struct {
        uint64_t mark, in_flight; /* `mark` is 0 while no piece is being timed. */
        int64_t sent_at;
    } timed;
} xpd_turns_t;

/* Call it whenever a level has a piece to send, whether or not that can go. */
void xpd_turns_want(xpd_turns_t *turns, xpd_level_t level, int64_t now);
bool xpd_turns_is_outranked(const xpd_turns_t *turns, xpd_level_t level, int64_t now);
/* Whether a piece of `bytes` should go before those of higher levels. */
bool xpd_turns_is_owed(const xpd_turns_t *turns, xpd_level_t level, uint64_t bytes);
/* Whether it may go, as far as priorities are concerned. The link's cap holds as well. */
bool xpd_turns_allow(const xpd_turns_t *turns, xpd_level_t level, uint64_t bytes,
                     uint64_t in_flight, int64_t now);
void xpd_turns_charge(xpd_turns_t *turns, xpd_level_t level, uint64_t bytes);

/* An outranked piece has gone, asking for the receipt `mark`. `in_flight` includes it. */
void xpd_turns_time(xpd_turns_t *turns, uint64_t mark, uint64_t in_flight, int64_t now);
/* Fits the allowance to how long that took. `round_trip_ns` is of the clear link. */
void xpd_turns_take_receipt(xpd_turns_t *turns, uint64_t mark, int64_t round_trip_ns, int64_t now);

#endif
