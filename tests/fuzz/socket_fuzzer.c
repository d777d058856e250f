/*
 * One connection's bytes, through the join's checks to a running group of one rank. The first byte
 * says how many descriptors come with them, and the next two how many bytes come before those.
 */
#include "server/connections/client.h"
#include "server/groups/table.h"
#include "server/settings.h"
#include "server/timing/timing.h"
#include "tests/fuzz/fuzz.h"

#include <fcntl.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#define MOST_DESCRIPTORS 8
#define WATCHED_DESCRIPTORS 32

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's names.
ssize_t __real_sendmsg(int socket, const struct msghdr *packet, int flags);

/* Nobody reads the daemon's replies, so they are dropped once ASan has seen them. */
ssize_t __wrap_sendmsg(int socket, const struct msghdr *packet, int flags)
{
    (void)socket, (void)flags;
    static char reply[1 << 16];
    REQUIRE(packet->msg_iovlen == 1 && packet->msg_iov->iov_len <= sizeof reply);
    memcpy(reply, packet->msg_iov->iov_base, packet->msg_iov->iov_len);
    return (ssize_t)packet->msg_iov->iov_len;
}
// NOLINTEND(bugprone-reserved-identifier)

static void send_input(int socket)
{
    union {
        struct cmsghdr rights;
        char bytes[CMSG_SPACE(MOST_DESCRIPTORS * sizeof(int))];
    } space = {.bytes = {0}}; /* All are descriptor 0. */
    size_t rights = take_below(MOST_DESCRIPTORS + 1) * sizeof(int), bytes = 1 << 16;
    size_t before = take_below(1 << 16);
    const void *start = take_span(&before);
    REQUIRE(send(socket, start, before, MSG_DONTWAIT) == (ssize_t)before);
    struct iovec data = {(void *)take_span(&bytes), 0};
    data.iov_len = bytes;
    space.rights = (struct cmsghdr){
        .cmsg_len = CMSG_LEN(rights), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    const struct msghdr packet = {.msg_iov = &data,
                                  .msg_iovlen = 1,
                                  .msg_control = &space,
                                  .msg_controllen = rights ? CMSG_SPACE(rights) : 0};
    REQUIRE(__real_sendmsg(socket, &packet, MSG_DONTWAIT) == (ssize_t)bytes);
    shutdown(socket, SHUT_WR);
}

static int open_descriptors(void)
{
    int count = 0;
    for (int fd = 0; fd < WATCHED_DESCRIPTORS; fd++)
        count += fcntl(fd, F_GETFD) >= 0;
    return count;
}

void fuzz(void)
{
    static const atomic_bool stopping;
    int before = open_descriptors(), pair[2];
    xpd_settings.node = "here";
    xpd_settings.is_private = true;
    REQUIRE(socketpair(AF_UNIX, SOCK_STREAM, 0, pair) == 0);
    send_input(pair[0]);
    xpd_tenants_parse(NULL, "unused");
    xpd_serve_rank(pair[1], xpd_tenants, &stopping);
    REQUIRE(!xpd_tenants->used[XPD_QUOTA_MEMORY] && !xpd_tenants->used[XPD_QUOTA_GROUPS]);
    close(pair[0]);
    close(pair[1]);
    xpd_timing_clear();
    REQUIRE(!xpd_table.groups && open_descriptors() == before);
}
