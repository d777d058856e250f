#include "server/connections/connections.h"

#include "base/wait.h"
#include "proto/message.h"
#include "server/connections/client.h"
#include "server/process.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#define ADVICE "choose another path with --socket, or socket= in --tenants"
#define RETRY_MS 100
/* So that gRPC can still answer health checks and peers. */
#define SPARE_DESCRIPTORS 32

typedef enum { ACCEPTED, NOBODY, REFUSED, FAILED } outcome_t;

/* A tenant's Unix socket, and the lock that makes it this daemon's alone. */
typedef struct {
    int socket; /* Listening and non-blocking. */
    int lock;
    struct sockaddr_un address;
    struct stat file; /* The socket's, to tell it from one that took its place. */
    char lock_path[sizeof(struct sockaddr_un) + sizeof ".lock"];
} listener_t;

static listener_t listeners[XPD_MAX_TENANTS];
static uint32_t opened;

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

static xpd_status_t take_lock(listener_t *listener)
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

static void drop_lock(listener_t *listener)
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

/* Removes the socket, so that clients are turned away, but keeps the lock. */
static void stop_listening(listener_t *listener)
{
    if (listener->socket < 0)
        return;
    if (still_at(listener->address.sun_path, &listener->file))
        unlink(listener->address.sun_path);
    close(listener->socket);
    listener->socket = -1;
}

static xpd_status_t start_listening(listener_t *listener)
{
    const struct sockaddr_un *address = &listener->address;
    XPD_TRY(remove_if_stale(address));
    XPD_TRY(open_socket(&listener->socket));
    if (bind(listener->socket, (const struct sockaddr *)address, sizeof *address) == 0 &&
        lstat(address->sun_path, &listener->file) == 0 && listen(listener->socket, SOMAXCONN) == 0)
        return XPD_OK;
    xpd_set_error("cannot listen on socket %s: %m", address->sun_path);
    stop_listening(listener);
    return XPD_ERR_SYSTEM;
}

/*
 * Makes missing folders, and replaces a socket that nothing listens on. Fails, leaving the path as
 * it is, if another daemon holds PATH.lock, anything answers there, or it is no socket. The
 * socket's mode follows the umask, unless it is for everyone.
 */
static xpd_status_t open_listener(listener_t *listener, const char *path, bool for_everyone)
{
    *listener = (listener_t){.socket = -1, .lock = -1};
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

xpd_status_t xpd_sockets_open(void)
{
    for (; opened < xpd_tenant_count; opened++) {
        const xpd_tenant_t *tenant = &xpd_tenants[opened];
        xpd_status_t status =
            open_listener(&listeners[opened], tenant->socket, tenant->checks_users);
        if (status == XPD_OK)
            continue;
        if (opened > 0)
            xpd_set_error("tenant %s: %s", tenant->name, xpd_last_error());
        xpd_sockets_close();
        return status;
    }
    return XPD_OK;
}

void xpd_sockets_refuse(void)
{
    for (uint32_t i = 0; i < opened; i++)
        stop_listening(&listeners[i]);
}

void xpd_sockets_announce(int64_t ns)
{
    for (uint32_t i = 0; i < opened; i++) {
        if (!ns)
            xpd_absence_end(xpd_tenants[i].socket);
        else if (xpd_absence_begin(xpd_tenants[i].socket, ns) != XPD_OK)
            xpd_log("ranks will wait only for the grace period: %s", xpd_last_error());
    }
}

void xpd_sockets_close(void)
{
    for (; opened > 0; opened--) {
        stop_listening(&listeners[opened - 1]);
        drop_lock(&listeners[opened - 1]);
    }
}

static outcome_t accept_one(uint32_t tenant)
{
    int client = accept4(listeners[tenant].socket, NULL, NULL, SOCK_CLOEXEC);
    if (client < 0) {
        if (errno == EAGAIN || errno == EINTR || errno == ECONNABORTED)
            return NOBODY;
        xpd_set_error("cannot accept a connection: %m");
        return FAILED;
    }
    /* A new descriptor takes the lowest free number, so all below it are in use. */
    xpd_status_t status;
    long limit = sysconf(_SC_OPEN_MAX);
    if (client >= limit - SPARE_DESCRIPTORS) {
        xpd_set_error("the daemon is too near its limit of %ld open files to take a connection; "
                      "raise its ulimit -n",
                      limit);
        status = XPD_ERR_NO_MEMORY;
    } else {
        status = xpd_connection_start(client, &xpd_tenants[tenant]);
    }
    if (status == XPD_OK)
        return ACCEPTED;
    xpd_send_report(client, XPD_MESSAGE_ERROR, status, xpd_last_error());
    close(client);
    return REFUSED;
}

/* Returns how many milliseconds it can be left, or -1 for until the next connection. */
static int do_chores(void)
{
    static int64_t look_at, ping_at;
    int64_t now = xpd_now_ns(), watchdog_ns = xpd_watchdog_ns();
    if (now >= look_at)
        look_at = now + xpd_dozers_look() * XPD_MS;
    if (watchdog_ns && now >= ping_at) {
        xpd_groups_left(); /* It takes the groups' lock, so a deadlock stops the pings. */
        xpd_notify("WATCHDOG=1", "alive");
        ping_at = now + watchdog_ns;
    }
    int64_t next = watchdog_ns ? ping_at : INT64_MAX;
    if (xpd_connection_count() && look_at < next)
        next = look_at;
    return next == INT64_MAX ? -1 : (int)((next - now + XPD_MS - 1) / XPD_MS);
}

void xpd_accept_until(int stop)
{
    struct pollfd watched[1 + XPD_MAX_TENANTS] = {{.fd = stop, .events = POLLIN}};
    bool logged[XPD_MAX_TENANTS] = {false}; /* One line for each spell of trouble. */
    for (uint32_t i = 0; i < opened; i++)
        watched[1 + i] = (struct pollfd){.fd = listeners[i].socket, .events = POLLIN};
    while (poll(watched, 1 + opened, do_chores()) < 0 || !watched[0].revents) {
        for (uint32_t i = 0; i < opened; i++) { /* One from each, so a flood delays no other. */
            outcome_t outcome = watched[1 + i].revents ? accept_one(i) : NOBODY;
            if (outcome == NOBODY)
                continue;
            if (outcome != ACCEPTED && !logged[i])
                xpd_log("%s%s", outcome == REFUSED ? "refused a client: " : "", xpd_last_error());
            logged[i] = outcome != ACCEPTED;
            /* The client is still queued, so trying again at once would spin. */
            if (outcome == FAILED)
                poll(watched, 1, RETRY_MS);
        }
    }
}
