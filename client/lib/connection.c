/* The socket to the daemon. */
#include "client/lib/group.h"

#include <errno.h>
#include <poll.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

#define GOODBYE_SECONDS 2

static pthread_mutex_t list_lock = PTHREAD_MUTEX_INITIALIZER;
static xpd_group_t *connected;

static void before_fork(void)
{
    pthread_mutex_lock(&list_lock);
}

static void after_fork_in_parent(void)
{
    pthread_mutex_unlock(&list_lock);
}

static void disown(xpd_regions_t *regions)
{
    for (int role = 0; role < XPD_ROLE_BUFFER; role++)
        xpd_mapping_disown(&regions->mappings[role]);
    while (regions->kept_count)
        close(regions->kept[--regions->kept_count].fd);
}

/* A child that kept these would hide its parent's death from the daemon, and hold its memory. */
static void after_fork_in_child(void)
{
    for (xpd_group_t *group = connected; group; group = group->next) {
        close(group->socket);
        if (group->next_socket >= 0)
            close(group->next_socket);
        group->socket = group->next_socket = -1;
        disown(&group->regions);
        xpd_mapping_disown(&group->counts);
    }
    connected = NULL;
    pthread_mutex_unlock(&list_lock);
}

static void watch_forks(void)
{
    pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
}

int xpd_open_socket(xpd_group_t *group, atomic_int *place)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    XPD_HOLD(&list_lock);
    int made = *place = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (made >= 0 && place == &group->socket) {
        group->next = connected;
        connected = group;
    }
    return made;
}

void xpd_close_socket(atomic_int *place)
{
    XPD_HOLD(&list_lock);
    close(atomic_exchange(place, -1));
}

xpd_status_t xpd_dial(int socket, const char *path)
{
    struct sockaddr_un address;
    XPD_TRY(xpd_socket_address(path, &address));
    while (connect(socket, (struct sockaddr *)&address, sizeof address) != 0) {
        int error = errno;
        if (error == EINTR)
            continue;
        xpd_set_error("no expertd answers at %s: %m", path);
        errno = error;
        return XPD_ERR_NO_DAEMON;
    }
    return XPD_OK;
}

void xpd_limit_sends(int socket, int64_t ns)
{
    const struct timeval limit = {ns / XPD_SECOND, ns % XPD_SECOND / XPD_US};
    setsockopt(socket, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit);
}

xpd_status_t xpd_hand_over(xpd_group_t *group, xpd_message_type_t type, const void *body,
                           size_t bytes, int fd)
{
    XPD_HOLD(&group->send_lock);
    return xpd_send(group->socket, type, body, bytes, fd);
}

xpd_status_t xpd_tell(xpd_group_t *group, xpd_message_type_t type, const void *body, size_t bytes)
{
    return xpd_hand_over(group, type, body, bytes, -1);
}

void xpd_say_goodbye(xpd_group_t *group, xpd_status_t status, const char *text)
{
    if (atomic_exchange(&group->said_goodbye, true))
        return;
    XPD_HOLD(&group->send_lock);
    xpd_send_report(group->socket, XPD_MESSAGE_GOODBYE, status, text);
}

void xpd_disconnect(xpd_group_t *group)
{
    if (group->socket < 0)
        return;
    /* The daemon hangs up once it has freed the rank's place, so a new join finds it free. */
    struct pollfd event = {group->socket, POLLRDHUP, 0};
    bool silent = group->own_status == XPD_ERR_TIMEOUT;
    int64_t deadline = xpd_now_ns() + GOODBYE_SECONDS * XPD_SECOND;
    while (!silent && poll(&event, 1, XPD_POLL_NS / XPD_MS) <= 0 && xpd_now_ns() < deadline)
        ;
    pthread_mutex_lock(&group->send_lock); /* The watcher may be changing the socket. */
    shutdown(group->socket, SHUT_RDWR);
    pthread_mutex_unlock(&group->send_lock);
    if (group->watched)
        pthread_join(group->watcher, NULL);

    XPD_HOLD(&list_lock);
    xpd_group_t **link = &connected;
    while (*link != group)
        link = &(*link)->next;
    *link = group->next;
    pthread_mutex_lock(&group->send_lock); /* Another thread may be in xpd_free(). */
    close(group->socket);
    group->socket = -1;
    pthread_mutex_unlock(&group->send_lock);
}
