#include "server/shippers/pacing.h"

#include <stdbool.h>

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
