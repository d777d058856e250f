/* Flights between two simulated nodes, whose true times are known. */
#include "base/wait.h"
#include "server/shippers/pacing.h"
#include "tests/c/check.h"

#define BASE_NS (10 * XPD_US)

typedef struct {
    int64_t offset, ppm;
    xpd_flights_t flights;
} node_t;

static int64_t true_ns;
static node_t a, b;

static int64_t clock_of(const node_t *node)
{
    return node->offset + true_ns + true_ns / 1000 * node->ppm / 1000;
}

static int64_t fly(const node_t *from, node_t *to, int64_t ns)
{
    uint64_t sent_at = (uint64_t)clock_of(from);
    true_ns += ns;
    return xpd_flight_measure(&to->flights, clock_of(to), sent_at, from->flights.least_lag);
}

static void round_trip(void)
{
    fly(&a, &b, BASE_NS);
    fly(&b, &a, BASE_NS);
}

/* As a link opens: the first round trip is slowed by the handshake. */
static void connect_clocks(int64_t offset, int64_t ppm)
{
    true_ns = 0;
    a = (node_t){.offset = 86400 * XPD_SECOND};
    b = (node_t){.offset = a.offset + offset, .ppm = ppm};
    fly(&a, &b, 100 * XPD_MS);
    fly(&b, &a, 3 * XPD_MS);
    round_trip();
}

#define assert_near(ns, expected, error)                                                           \
    assert_in_range((ns) - (expected) + (error), 0, 2 * (error))

static void the_offset_cancels_from_the_first_parcel(UNUSED void **state)
{
    const int64_t offsets[] = {0, 1, -86399 * XPD_SECOND, INT64_MAX / 2};
    for (size_t i = 0; i < COUNT(offsets); i++) {
        connect_clocks(offsets[i], 0);
        assert_int_equal(fly(&a, &b, 7 * XPD_MS), 7 * XPD_MS);
        assert_int_equal(fly(&b, &a, BASE_NS), BASE_NS);
        assert_int_equal(a.flights.round_trip_ns, 2 * BASE_NS);
        assert_int_equal(b.flights.round_trip_ns, 2 * BASE_NS);
    }
}

static void a_lasting_queue_is_charged_to_its_own_direction(UNUSED void **state)
{
    connect_clocks(XPD_SECOND, 0);
    while (true_ns < 60 * XPD_SECOND) {
        assert_int_equal(fly(&a, &b, 80 * XPD_MS), 80 * XPD_MS);
        assert_int_equal(fly(&b, &a, BASE_NS), BASE_NS);
    }
}

static void a_delay_that_never_clears_comes_to_be_shared(UNUSED void **state)
{
    connect_clocks(XPD_SECOND, 0);
    while (true_ns < 11 * XPD_SECOND) {
        fly(&a, &b, XPD_MS + BASE_NS);
        fly(&b, &a, BASE_NS);
    }
    assert_int_equal(fly(&a, &b, XPD_MS + BASE_NS), XPD_MS / 2 + BASE_NS);
    assert_int_equal(fly(&b, &a, BASE_NS), XPD_MS / 2 + BASE_NS);
}

static void drift_does_not_build_up(UNUSED void **state)
{
    /* The last two are clocks that NTP is slewing. */
    const int64_t drifts[] = {50, -50, 500, -500};
    for (size_t i = 0; i < COUNT(drifts); i++) {
        connect_clocks(-XPD_SECOND, drifts[i]);
        for (; true_ns < 600 * XPD_SECOND; true_ns += XPD_MS) {
            assert_near(fly(&a, &b, BASE_NS), BASE_NS, i < 2 ? 100 : BASE_NS + XPD_US);
            assert_near(fly(&b, &a, BASE_NS), BASE_NS, i < 2 ? 100 : BASE_NS + XPD_US);
        }
    }
}

/* Only pings and their receipts pass, once a second, and parcels go one way. */
static void after_idleness_the_error_is_a_heartbeat_of_drift(UNUSED void **state)
{
    for (int64_t ppm = -20; ppm <= 20; ppm += 40) {
        connect_clocks(XPD_SECOND, ppm);
        for (int beat = 0; beat < 3600; beat++) {
            true_ns += XPD_SECOND;
            if (beat % 100 == 99)
                assert_near(fly(&a, &b, 5 * XPD_MS), 5 * XPD_MS, 21 * XPD_US);
            round_trip();
        }
        true_ns += 86400 * XPD_SECOND; /* With no group. The next one begins with a ping. */
        round_trip();
        assert_near(fly(&a, &b, BASE_NS), BASE_NS, 100);
    }
}

static void a_clock_that_jumps_is_followed(UNUSED void **state)
{
    connect_clocks(0, 0);
    b.offset += 30 * XPD_SECOND;
    round_trip();
    assert_int_equal(fly(&a, &b, BASE_NS), BASE_NS);
    assert_int_equal(fly(&b, &a, BASE_NS), BASE_NS);
}

static void nonsense_is_bounded_and_forgotten(UNUSED void **state)
{
    const uint64_t words[] = {0, 1, INT64_MAX, 1ULL << 63, UINT64_MAX, 1ULL << 62, 3ULL << 62};
    const size_t count = COUNT(words);
    for (size_t i = 0; i < count * count; i++) {
        connect_clocks(XPD_SECOND, 0);
        assert_in_range(
            xpd_flight_measure(&b.flights, clock_of(&b), words[i / count], words[i % count]), 0,
            true_ns);
        assert_in_range(b.flights.round_trip_ns, 0, true_ns);
        assert_in_range(fly(&b, &a, BASE_NS), 0, true_ns);
        round_trip();
        assert_int_equal(fly(&a, &b, XPD_MS), XPD_MS);
        assert_int_equal(fly(&b, &a, BASE_NS), BASE_NS);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_offset_cancels_from_the_first_parcel),
        cmocka_unit_test(a_lasting_queue_is_charged_to_its_own_direction),
        cmocka_unit_test(a_delay_that_never_clears_comes_to_be_shared),
        cmocka_unit_test(drift_does_not_build_up),
        cmocka_unit_test(after_idleness_the_error_is_a_heartbeat_of_drift),
        cmocka_unit_test(a_clock_that_jumps_is_followed),
        cmocka_unit_test(nonsense_is_bounded_and_forgotten),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
