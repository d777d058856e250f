/* Pause frames, from a made-up driver that answers the ethtool calls. */
#include "server/nics/nics.h"
#include "tests/c/check.h"

#include <errno.h>
#include <linux/ethtool.h>
#include <net/if.h>
#include <sys/ioctl.h>

static const char *const *names; /* Statistic i has the value 10^i. */
static uint32_t count, growth;

int ioctl(UNUSED int fd, unsigned long request, ...)
{
    va_list arguments;
    va_start(arguments, request);
    const struct ifreq *call = va_arg(arguments, struct ifreq *);
    va_end(arguments);
    void *command = call->ifr_data;
    if (strcmp(call->ifr_name, "eth0") != 0) {
        errno = ENODEV;
        return -1;
    }
    if (*(uint32_t *)command == ETHTOOL_GDRVINFO) {
        ((struct ethtool_drvinfo *)command)->n_stats = count;
    } else if (*(uint32_t *)command == ETHTOOL_GSTRINGS) {
        struct ethtool_gstrings *strings = command;
        strings->len = count;
        for (size_t i = 0; i < count; i++)
            strncpy((char *)strings->data + i * ETH_GSTRING_LEN, names[i], ETH_GSTRING_LEN);
    } else {
        struct ethtool_stats *values = command;
        values->n_stats = count + growth;
        for (uint64_t i = 0, value = 1; i < values->n_stats; i++, value *= 10)
            values->data[i] = value;
    }
    return 0;
}

/* -1 if they are missing. */
static int64_t frames_of(const char *interface, const char *const *statistics)
{
    for (names = statistics, count = 0; names[count];)
        count++;
    uint64_t frames;
    return xpd_pause_frames(interface, &frames) ? (int64_t)frames : -1;
}

#define FRAMES(...) frames_of("eth0", (const char *[]){__VA_ARGS__, NULL})

static void those_received_are_summed_over_priorities(UNUSED void **state)
{
    assert_int_equal(FRAMES("rx_pause_ctrl_phy", "tx_pause_ctrl_phy", "rx_prio3_pause",
                            "rx_prio3_pause_duration", "rx_global_pause"),
                     101);
    assert_int_equal(FRAMES("tx_pfc_frames", "rx_pause_frames", "rx_pfc_frames"), 110);
    assert_int_equal(FRAMES("link_xoff_rx.nic", "link_xon_rx.nic", "rx_priority_7_xoff.nic"), 101);
}

static void they_are_missing_unless_the_driver_counts_them(UNUSED void **state)
{
    assert_int_equal(FRAMES("rx_packets", "a_name_that_fills_all_its_32_b__"), -1);
    assert_int_equal(FRAMES(NULL), -1);
    assert_int_equal(frames_of("eth1", (const char *[]){"rx_pause_frames", NULL}), -1);
}

static void a_list_that_grows_meanwhile_is_not_used(UNUSED void **state)
{
    growth = 4000;
    assert_int_equal(FRAMES("rx_pause_frames"), -1);
    growth = 0;
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(those_received_are_summed_over_priorities),
        cmocka_unit_test(they_are_missing_unless_the_driver_counts_them),
        cmocka_unit_test(a_list_that_grows_meanwhile_is_not_used),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
