#include "proto/message.h"

#include "base/wait.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

static const char *path_beside(const char *socket, char path[PATH_MAX])
{
    snprintf(path, PATH_MAX, "%s.stopped", socket);
    return path;
}

xpd_status_t xpd_absence_begin(const char *socket, int64_t ns)
{
    char path[PATH_MAX];
    xpd_absence_end(socket);
    /* Exclusive, so that it follows no link that a client has put there. */
    int fd = open(path_beside(socket, path), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0644);
    if (fd < 0)
        return xpd_fail(XPD_ERR_SYSTEM, "cannot make %s: %m", path);
    int64_t until = xpd_unix_ns() + ns;
    const struct timespec times[] = {{0, UTIME_OMIT}, {until / XPD_SECOND, until % XPD_SECOND}};
    xpd_status_t status =
        futimens(fd, times) == 0 ? XPD_OK : xpd_fail(XPD_ERR_SYSTEM, "cannot date %s: %m", path);
    close(fd);
    return status;
}

void xpd_absence_end(const char *socket)
{
    char path[PATH_MAX];
    unlink(path_beside(socket, path));
}

int64_t xpd_absence_deadline(const char *socket)
{
    char path[PATH_MAX];
    struct stat file;
    if (lstat(path_beside(socket, path), &file) != 0)
        return 0;
    return xpd_now_ns() + (file.st_mtim.tv_sec * XPD_SECOND + file.st_mtim.tv_nsec - xpd_unix_ns());
}
