/*
 * How long messages are on their way, between two clocks that are not synchronised.
 *
 * A message's lag is our clock when it arrives, less the sender's when it left: its flight plus the
 * clocks' offset. Each end tells the other the least lag that it has lately seen. The offset
 * cancels in the sum of the two, which leaves the round trip of a clear link. A flight is half of
 * that, plus what its own lag has above the least. Lags wrap, so any two clocks will do.
 */
#ifndef XPD_SERVER_SHIPPERS_FLIGHT_H
#define XPD_SERVER_SHIPPERS_FLIGHT_H

#include <stdint.h>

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

#endif
