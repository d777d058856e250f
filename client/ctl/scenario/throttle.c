#include "client/ctl/scenario/throttle.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/pkt_sched.h>
#include <linux/rtnetlink.h>
#include <net/if.h>
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#define LOOPBACK 1             /* Its index in every network namespace. */
#define BURST_BYTES (66 << 10) /* A packet that is larger could never pass. */
#define QUEUE_BYTES (64 << 20)

static int routing = -1; /* Opened in the new namespace, to which it stays bound. */

/* Like the next, leaves the cause in errno. */
static bool map_id(const char *path, const char *text)
{
    int fd = open(path, O_WRONLY | O_CLOEXEC);
    bool written = fd >= 0 && write(fd, text, strlen(text)) > 0;
    if (fd >= 0)
        close(fd);
    return written;
}

static bool request(struct nlmsghdr *message, size_t bytes, uint16_t type, uint16_t flags)
{
    struct {
        struct nlmsghdr header;
        struct nlmsgerr outcome;
    } reply;
    *message = (struct nlmsghdr){.nlmsg_len = (uint32_t)bytes,
                                 .nlmsg_type = type,
                                 .nlmsg_flags = NLM_F_REQUEST | NLM_F_ACK | flags};
    if (send(routing, message, bytes, 0) < 0 || recv(routing, &reply, sizeof reply, 0) < 0)
        return false;
    errno = -reply.outcome.error;
    return errno == 0;
}

static bool enter_as_user(void)
{
    char user[32], group[32];
    snprintf(user, sizeof user, "%u %u 1", geteuid(), geteuid());
    snprintf(group, sizeof group, "%u %u 1", getegid(), getegid());
    return unshare(CLONE_NEWUSER | CLONE_NEWNET) == 0 && map_id("/proc/self/uid_map", user) &&
           map_id("/proc/self/setgroups", "deny") && map_id("/proc/self/gid_map", group);
}

xpd_status_t xpd_throttle_enter(void)
{
    struct {
        struct nlmsghdr header;
        struct ifinfomsg link;
    } up = {.link = {.ifi_index = LOOPBACK, .ifi_flags = IFF_UP, .ifi_change = IFF_UP}};
    if (unshare(CLONE_NEWNET) == 0 || enter_as_user())
        routing = socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_ROUTE);
    if (routing < 0 || !request(&up.header, sizeof up, RTM_NEWLINK, 0))
        return xpd_fail(XPD_ERR_UNSUPPORTED,
                        "cannot make a network namespace to slow a link in: %m. That takes "
                        "unprivileged user namespaces, or root with CAP_SYS_ADMIN and "
                        "CAP_NET_ADMIN");
    return xpd_throttle_set(XPD_THROTTLE_OPEN);
}

xpd_status_t xpd_throttle_set(uint32_t bytes_per_second)
{
    struct options {
        struct rtattr parameters_header;
        struct tc_tbf_qopt parameters;
        struct rtattr burst_header;
        uint32_t burst;
    };
    /* Every member is a multiple of netlink's alignment. */
    struct {
        struct nlmsghdr header;
        struct tcmsg queue;
        struct rtattr kind_header;
        char kind[4];
        struct rtattr options_header;
        struct options options;
    } message = {
        .queue = {.tcm_ifindex = LOOPBACK, .tcm_handle = 1 << 16, .tcm_parent = TC_H_ROOT},
        .kind_header = {RTA_LENGTH(sizeof message.kind), TCA_KIND},
        .kind = "tbf",
        .options_header = {RTA_LENGTH(sizeof(struct options)), TCA_OPTIONS},
        .options = {{RTA_LENGTH(sizeof(struct tc_tbf_qopt)), TCA_TBF_PARMS},
                    {.rate = {.linklayer = TC_LINKLAYER_ETHERNET, .rate = bytes_per_second},
                     .limit = QUEUE_BYTES},
                    {RTA_LENGTH(sizeof(uint32_t)), TCA_TBF_BURST},
                    bytes_per_second == XPD_THROTTLE_OPEN ? QUEUE_BYTES : BURST_BYTES}};
    if (!request(&message.header, sizeof message, RTM_NEWQDISC, NLM_F_CREATE | NLM_F_REPLACE))
        return xpd_fail(XPD_ERR_UNSUPPORTED,
                        "cannot limit the private network's rate: %m. That takes the kernel's "
                        "token bucket filter, sch_tbf");
    return XPD_OK;
}
