#include "server/process.h"

#include "base/wait.h"
#include "proto/shape.h"

#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

static void notify(const char *state, const char *meaning)
{
    const char *path = getenv("NOTIFY_SOCKET");
    if (!path || !*path)
        return;
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    size_t length = strnlen(path, sizeof address.sun_path);
    memcpy(address.sun_path, path, length);
    if (*path == '@') /* An abstract name. */
        address.sun_path[0] = '\0';
    int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (fd < 0 || sendto(fd, state, strlen(state), 0, (struct sockaddr *)&address,
                         (socklen_t)(offsetof(struct sockaddr_un, sun_path) + length)) < 0)
        xpd_log("cannot tell NOTIFY_SOCKET %s that the daemon is %s: %m", path, meaning);
    if (fd >= 0)
        close(fd);
}

void xpd_notify_ready(void)
{
    notify("READY=1", "ready");
}

void xpd_notify_alive(void)
{
    notify("WATCHDOG=1", "alive");
}

int64_t xpd_watchdog_ns(void)
{
    const char *limit_us = getenv("WATCHDOG_USEC");
    return limit_us ? (int64_t)xpd_smaller(strtoull(limit_us, NULL, 10), UINT32_MAX) * XPD_US / 4
                    : 0;
}
