#include "server/nics/nics.h"

#include <fnmatch.h>
#include <linux/ethtool.h>
#include <linux/sockios.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

/* The kernel writes as many as there are by then, whatever room it was given. */
#define SPARE_STATISTICS 16384

static bool counts_pauses(const uint8_t *string)
{
    static const char *const patterns[] = {
        "rx_pause_ctrl_phy", "rx_prio[0-7]_pause",         /* mlx5 */
        "rx_pause_frames",   "rx_pfc_frames",              /* bnxt_en */
        "link_xoff_rx.nic",  "rx_priority_[0-7]_xoff.nic", /* ice */
    };
    char name[ETH_GSTRING_LEN + 1];
    snprintf(name, sizeof name, "%.*s", ETH_GSTRING_LEN, (const char *)string);
    for (size_t i = 0; i < sizeof patterns / sizeof *patterns; i++)
        if (fnmatch(patterns[i], name, 0) == 0)
            return true;
    return false;
}

static bool ask(int fd, const char *interface, void *command)
{
    struct ifreq request = {.ifr_data = command};
    return snprintf(request.ifr_name, IFNAMSIZ, "%s", interface) < IFNAMSIZ &&
           ioctl(fd, SIOCETHTOOL, &request) == 0;
}

static bool sum(int fd, const char *interface, uint32_t count, uint64_t *frames)
{
    size_t room = (size_t)count + SPARE_STATISTICS;
    struct ethtool_gstrings *names = malloc(sizeof *names + room * ETH_GSTRING_LEN);
    struct ethtool_stats *values = malloc(sizeof *values + room * sizeof(uint64_t));
    bool found = false;
    if (names && values) {
        *names = (struct ethtool_gstrings){ETHTOOL_GSTRINGS, ETH_SS_STATS, .len = count};
        *values = (struct ethtool_stats){ETHTOOL_GSTATS, .n_stats = count};
        bool read = ask(fd, interface, names) && ask(fd, interface, values) &&
                    names->len == count && values->n_stats == count;
        for (size_t i = 0; read && i < count; i++) {
            if (counts_pauses(names->data + i * ETH_GSTRING_LEN)) {
                *frames += values->data[i];
                found = true;
            }
        }
    }
    free(names);
    free(values);
    return found;
}

bool xpd_pause_frames(const char *interface, uint64_t *frames)
{
    *frames = 0;
    int fd = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return false;
    struct ethtool_drvinfo driver = {.cmd = ETHTOOL_GDRVINFO};
    bool found =
        ask(fd, interface, &driver) && driver.n_stats && sum(fd, interface, driver.n_stats, frames);
    close(fd);
    return found;
}
