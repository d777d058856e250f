#include "server/connections/connections.h"

#include "proto/message.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <unistd.h>

#define ADVICE "choose another path with --socket, or socket= in --tenants"

static bool still_at(const char *path, const struct stat *file)
{
    struct stat now;
    return lstat(path, &now) == 0 && now.st_dev == file->st_dev && now.st_ino == file->st_ino;
}

static xpd_status_t make_folders(struct sockaddr_un address)
{
    char *path = address.sun_path;
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        if (access(path, F_OK) != 0 && mkdir(path, 0777) != 0 && errno != EEXIST)
            return xpd_fail(XPD_ERR_SYSTEM, "cannot make the socket's folder %s: %m; " ADVICE,
                            path);
        *slash = '/';
    }
    return XPD_OK;
}

static xpd_status_t take_lock(xpd_listener_t *listener)
{
    const char *path = listener->lock_path;
    for (;;) {
        int lock = open(path, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666);
        if (lock < 0)
            return xpd_fail(XPD_ERR_SYSTEM, "cannot open the socket's lock %s: %m; " ADVICE, path);
        struct stat file;
        if (flock(lock, LOCK_EX | LOCK_NB) != 0 || fstat(lock, &file) != 0) {
            xpd_status_t status =
                errno == EWOULDBLOCK
                    ? xpd_fail(XPD_ERR_BUSY, "socket %s is in use by another daemon; " ADVICE,
                               listener->address.sun_path)
                    : xpd_fail(XPD_ERR_SYSTEM, "cannot lock %s: %m", path);
            close(lock);
            return status;
        }
        if (still_at(path, &file)) {
            listener->lock = lock;
            return XPD_OK;
        }
        /* Its last holder removed it after our open, so it no longer keeps anyone out. */
        close(lock);
    }
}

static void drop_lock(xpd_listener_t *listener)
{
    struct stat file;
    /* A file with something in it is not one that a daemon made. */
    if (fstat(listener->lock, &file) == 0 && S_ISREG(file.st_mode) && file.st_size == 0 &&
        still_at(listener->lock_path, &file))
        unlink(listener->lock_path);
    close(listener->lock);
}

static xpd_status_t open_socket(int *fd)
{
    *fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    return *fd < 0 ? xpd_fail(XPD_ERR_SYSTEM, "cannot make a socket: %m") : XPD_OK;
}

/* The lock is not proof enough: another program takes none, and it may have been deleted. */
static xpd_status_t remove_if_stale(const struct sockaddr_un *address)
{
    const char *path = address->sun_path;
    struct stat file;
    if (lstat(path, &file) != 0)
        return XPD_OK;
    if (!S_ISSOCK(file.st_mode))
        return xpd_fail(XPD_ERR_INVALID, "%s exists and is not a socket; " ADVICE, path);

    int probe;
    XPD_TRY(open_socket(&probe));
    int error = connect(probe, (const struct sockaddr *)address, sizeof *address) ? errno : 0;
    close(probe);
    if (error == 0 || error == EAGAIN || error == EPROTOTYPE)
        return xpd_fail(XPD_ERR_BUSY, "socket %s is in use by another process; " ADVICE, path);
    if (error != ECONNREFUSED)
        return xpd_fail(XPD_ERR_SYSTEM, "cannot tell whether socket %s is in use: %s", path,
                        strerror(error));
    if (unlink(path) != 0)
        return xpd_fail(XPD_ERR_SYSTEM, "cannot remove the stale socket %s: %m", path);
    return XPD_OK;
}

static xpd_status_t start_listening(xpd_listener_t *listener)
{
    const struct sockaddr_un *address = &listener->address;
    XPD_TRY(remove_if_stale(address));
    XPD_TRY(open_socket(&listener->socket));
    if (bind(listener->socket, (const struct sockaddr *)address, sizeof *address) == 0 &&
        lstat(address->sun_path, &listener->file) == 0 && listen(listener->socket, SOMAXCONN) == 0)
        return XPD_OK;
    xpd_set_error("cannot listen on socket %s: %m", address->sun_path);
    xpd_listener_refuse(listener);
    return XPD_ERR_SYSTEM;
}

xpd_status_t xpd_listener_open(xpd_listener_t *listener, const char *path, bool for_everyone)
{
    *listener = (xpd_listener_t){.socket = -1, .lock = -1};
    XPD_TRY(xpd_socket_address(path, &listener->address));
    if (path[strlen(path) - 1] == '/')
        return xpd_fail(XPD_ERR_INVALID, "%s names a folder, not a socket; try %sexpertd.sock",
                        path, path);
    snprintf(listener->lock_path, sizeof listener->lock_path, "%s.lock", path);
    XPD_TRY(make_folders(listener->address));
    XPD_TRY(take_lock(listener));
    /* Not by chmod(), which would follow a link that a client had put there. No thread runs yet. */
    mode_t mask = umask(0);
    umask(for_everyone ? 0 : mask);
    xpd_status_t status = start_listening(listener);
    umask(mask);
    if (status != XPD_OK)
        drop_lock(listener);
    return status;
}

void xpd_listener_refuse(xpd_listener_t *listener)
{
    if (listener->socket < 0)
        return;
    if (still_at(listener->address.sun_path, &listener->file))
        unlink(listener->address.sun_path);
    close(listener->socket);
    listener->socket = -1;
}

void xpd_listener_close(xpd_listener_t *listener)
{
    xpd_listener_refuse(listener);
    drop_lock(listener);
}
