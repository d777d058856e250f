/* The rules of priority, on a simulated link and a simulated core. */
#include "kernels/cpu/yield.h"
#include "proto/wire.h"
#include "server/shippers/pacing.h"
#include "tests/c/check.h"

#define CHUNK ((uint64_t)XPD_PIECE_BYTES)
#define CAP (16 * CHUNK)
#define LOW XPD_LEVEL_LOW
#define NORMAL XPD_LEVEL_NORMAL
#define HIGH XPD_LEVEL_HIGH
#define RING 64

/* Only ever rises, because claims on cores are the whole process's. */
static int64_t now = XPD_SECOND;

typedef struct {
    int64_t chunk_ns, round_trip_ns;
    bool saturates[XPD_LEVELS];
    bool decodes; /* The high level is active, but sends next to nothing. */

    xpd_turns_t turns;
    int64_t free_at, receipt_at[RING];
    uint64_t sent, landed, most_in_flight, by_level[XPD_LEVELS]; /* In chunks. */
} link_t;

static void offer_chunk(link_t *link, xpd_level_t level)
{
    uint64_t in_flight = (link->sent - link->landed) * CHUNK;
    xpd_turns_want(&link->turns, level, now);
    if (in_flight >= CAP || !xpd_turns_allow(&link->turns, level, CHUNK, in_flight, now))
        return;
    xpd_turns_charge(&link->turns, level, CHUNK);
    link->free_at = (link->free_at > now ? link->free_at : now) + link->chunk_ns;
    link->receipt_at[link->sent++ % RING] = link->free_at + link->round_trip_ns;
    link->by_level[level]++;
    if (xpd_turns_is_outranked(&link->turns, level, now))
        xpd_turns_time(&link->turns, link->sent, in_flight + CHUNK, now);
    if (link->sent - link->landed > link->most_in_flight)
        link->most_in_flight = link->sent - link->landed;
}

/* For as long as the link takes to carry that many. It counts afresh. */
static void run(link_t *link, int64_t chunks)
{
    memset(link->by_level, 0, sizeof link->by_level);
    link->most_in_flight = 0;
    for (int64_t end = now + chunks * link->chunk_ns; now < end; now += link->chunk_ns / 16) {
        while (link->landed < link->sent && link->receipt_at[link->landed % RING] <= now)
            xpd_turns_take_receipt(&link->turns, ++link->landed, link->round_trip_ns, now);
        if (link->decodes)
            xpd_turns_want(&link->turns, HIGH, now - 1);
        for (xpd_level_t level = LOW; level < XPD_LEVELS; level++)
            if (link->saturates[level] && xpd_turns_is_owed(&link->turns, level, CHUNK))
                offer_chunk(link, level);
        for (xpd_level_t level = XPD_LEVELS; level-- > LOW;)
            if (link->saturates[level])
                offer_chunk(link, level);
    }
}

static void levels_are_in_order_though_the_values_are_not(UNUSED void **state)
{
    assert_int_equal(xpd_level(&(xpd_shape_t){.priority = XPD_PRIORITY_LOW}), 0);
    assert_int_equal(xpd_level(&(xpd_shape_t){.priority = XPD_PRIORITY_NORMAL}), 1);
    assert_int_equal(xpd_level(&(xpd_shape_t){.priority = XPD_PRIORITY_HIGH}), 2);
}

static void a_prefill_has_the_whole_cap_except_beside_a_higher_level(UNUSED void **state)
{
    for (xpd_level_t level = LOW; level < HIGH; level++) {
        link_t link = {.chunk_ns = XPD_MS, .round_trip_ns = 20 * XPD_US};
        link.saturates[level] = true;
        run(&link, 100);
        assert_int_equal(link.most_in_flight, CAP / CHUNK);

        link.decodes = true;
        run(&link, 100);
        assert_int_equal(link.most_in_flight, 1);
        assert_in_range(link.by_level[level], 75, 100);

        link.decodes = false;
        run(&link, XPD_ACTIVE_NS / XPD_MS - 1);
        assert_int_equal(link.most_in_flight, 1);
        run(&link, 10);
        assert_int_equal(link.most_in_flight, CAP / CHUNK);
    }
}

static void the_allowance_keeps_a_fast_link_busy_and_follows_its_rate(UNUSED void **state)
{
    link_t link = {.chunk_ns = 20 * XPD_US, .round_trip_ns = 60 * XPD_US, .decodes = true};
    link.saturates[NORMAL] = true;
    run(&link, 100);
    run(&link, 1000);
    assert_in_range(link.by_level[NORMAL], 990, 1010);
    assert_in_range(link.most_in_flight, 4, 8);

    link.chunk_ns = XPD_MS;
    run(&link, 100);
    run(&link, 100);
    assert_int_equal(link.most_in_flight, 1);
}

static void each_lower_level_gets_its_share_and_no_more(UNUSED void **state)
{
    for (unsigned levels = 1; levels < 1 << XPD_LEVELS; levels++) {
        link_t link = {.chunk_ns = 20 * XPD_US, .round_trip_ns = 60 * XPD_US};
        for (xpd_level_t level = LOW; level < XPD_LEVELS; level++)
            link.saturates[level] = levels >> level & 1;
        run(&link, 6400);
        uint64_t higher = 0;
        for (xpd_level_t level = XPD_LEVELS; level-- > LOW; higher += link.by_level[level])
            if (higher && link.saturates[level])
                assert_in_range(link.by_level[level], higher / 7 - 2, higher / 7 + 2);
        assert_in_range(higher, 6400, 6400 + CAP / CHUNK);
    }
}

static void a_higher_level_goes_first_even_on_an_empty_link(UNUSED void **state)
{
    xpd_turns_t turns = {0};
    xpd_turns_want(&turns, NORMAL, now);
    assert_false(xpd_turns_allow(&turns, LOW, 64, 0, now));
    assert_true(xpd_turns_allow(&turns, LOW, CHUNK, 0, now + 1));
    assert_true(xpd_turns_allow(&turns, NORMAL, CHUNK, CAP - 1, now));
}

static void an_idle_level_saves_up_no_burst(UNUSED void **state)
{
    xpd_turns_t turns = {0};
    for (int i = 0; i < 1000; i++)
        xpd_turns_charge(&turns, HIGH, CHUNK);
    assert_true(xpd_turns_is_owed(&turns, LOW, CHUNK));
    xpd_turns_charge(&turns, LOW, CHUNK);
    assert_false(xpd_turns_is_owed(&turns, LOW, CHUNK));
}

static void a_kernel_gives_way_only_while_a_higher_level_is_active(UNUSED void **state)
{
    for (xpd_level_t active = LOW; active < XPD_LEVELS; active++) {
        for (xpd_level_t level = LOW; level < XPD_LEVELS; level++) {
            const xpd_yield_t kernel = {.level = level};
            xpd_yield_claim(active, now += XPD_SECOND);
            assert_int_equal(xpd_yield_is_due(&kernel, now), level < active);
            assert_false(xpd_yield_is_due(&kernel, now += XPD_ACTIVE_NS));
        }
    }
}

static void a_kernel_that_always_loses_its_core_keeps_an_eighth(UNUSED void **state)
{
    xpd_yield_t kernel = {.level = LOW};
    int64_t began_at = now, ran_ns = 0;
    for (; now - began_at < XPD_SECOND; now += XPD_US, ran_ns += XPD_US) {
        xpd_yield_claim(HIGH, now);
        if (xpd_yield_is_due(&kernel, now)) {
            xpd_yield_resume(&kernel, now, now + 7 * XPD_MS);
            now += 7 * XPD_MS;
        }
    }
    assert_in_range(ran_ns, 124 * XPD_MS, 126 * XPD_MS);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(levels_are_in_order_though_the_values_are_not),
        cmocka_unit_test(a_prefill_has_the_whole_cap_except_beside_a_higher_level),
        cmocka_unit_test(the_allowance_keeps_a_fast_link_busy_and_follows_its_rate),
        cmocka_unit_test(each_lower_level_gets_its_share_and_no_more),
        cmocka_unit_test(a_higher_level_goes_first_even_on_an_empty_link),
        cmocka_unit_test(an_idle_level_saves_up_no_burst),
        cmocka_unit_test(a_kernel_gives_way_only_while_a_higher_level_is_active),
        cmocka_unit_test(a_kernel_that_always_loses_its_core_keeps_an_eighth),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
