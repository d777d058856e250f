/* The socket to the daemon, and the thread that notices when the daemon or the GPU goes. */
#include "client/lib/group.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

#define GPU_CHECK_MS 200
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

/* A child that kept the socket would hide its parent's death from the daemon. */
static void after_fork_in_child(void)
{
    for (xpd_group_t *group = connected; group; group = group->next) {
        close(group->socket);
        if (group->next_socket >= 0)
            close(group->next_socket);
        group->socket = group->next_socket = -1;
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
    pthread_mutex_lock(&list_lock);
    int made = *place = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (made >= 0 && place == &group->socket) {
        group->next = connected;
        connected = group;
    }
    pthread_mutex_unlock(&list_lock);
    return made;
}

void xpd_close_socket(atomic_int *place)
{
    pthread_mutex_lock(&list_lock);
    close(atomic_exchange(place, -1));
    pthread_mutex_unlock(&list_lock);
}

xpd_status_t xpd_dial(int socket, const char *path)
{
    struct sockaddr_un address;
    XPD_TRY(xpd_socket_address(path, &address));
    while (connect(socket, (struct sockaddr *)&address, sizeof address) != 0)
        if (errno != EINTR)
            return xpd_fail(XPD_ERR_NO_DAEMON, "no expertd answers at %s: %m", path);
    return XPD_OK;
}

xpd_status_t xpd_connect(xpd_group_t *group, const char *path)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    snprintf(group->socket_path, sizeof group->socket_path, "%s", path);
    if (xpd_open_socket(group, &group->socket) < 0)
        return xpd_fail(XPD_ERR_SYSTEM, "cannot make a socket: %m");
    return xpd_dial(group->socket, path);
}

/* Once it has joined, the rank's watcher decides whether that is the end. */
static xpd_status_t lose_daemon(xpd_group_t *group)
{
    xpd_set_error("lost the daemon at %s: its connection closed", group->socket_path);
    return group->watched ? XPD_ERR_DAEMON_LOST : xpd_give_up(group, XPD_ERR_DAEMON_LOST);
}

xpd_status_t xpd_tell(xpd_group_t *group, xpd_message_type_t type, const void *body, size_t bytes)
{
    pthread_mutex_lock(&group->send_lock);
    xpd_status_t status = xpd_send(group->socket, type, body, bytes, -1);
    pthread_mutex_unlock(&group->send_lock);
    return status;
}

xpd_status_t xpd_hear(xpd_group_t *group, xpd_message_type_t type, xpd_message_t *message)
{
    struct pollfd event = {group->socket, POLLIN, 0};
    while (poll(&event, 1, XPD_POLL_NS / XPD_MS) <= 0)
        XPD_TRY(xpd_poll_interrupt(group));
    xpd_status_t status = xpd_receive(group->socket, message);
    if (status == XPD_ERR_INVALID)
        return xpd_fail(XPD_ERR_NO_DAEMON, "what answers at %s is not expertd", group->socket_path);
    if (status != XPD_OK)
        return lose_daemon(group);
    if (message->type == XPD_MESSAGE_REGION && message->fd < 0)
        return xpd_fail(XPD_ERR_SYSTEM, "a descriptor from the daemon did not arrive; is this "
                                        "process at its limit of open files?");
    if (message->type == type)
        return XPD_OK;
    if (message->fd >= 0)
        close(message->fd);
    if (message->type == XPD_MESSAGE_ERROR && message->report.status != XPD_OK)
        return xpd_fail(message->report.status, "%s", message->report.text);
    return xpd_fail(XPD_ERR_SYSTEM, "the daemon sent a message of type %d, not %d", message->type,
                    type);
}

/* Under graph replay no call of ours would see a fault, and the other ranks would wait on. */
static void check_gpu(xpd_group_t *group)
{
    int entered = xpd_gpu_enter(group->gpu);
    int result = xpd_cuda.StreamQuery(group->idle_stream);
    xpd_gpu_exit(group->gpu, entered);
    if (result != XPD_CUDA_ERROR_NOT_READY && xpd_cuda_status(result, "GPU fault") != XPD_OK)
        xpd_give_up(group, XPD_ERR_DEVICE);
    xpd_failure(group); /* Tells the daemon of one that a kernel has found. */
}

static void *watch(void *argument)
{
    xpd_group_t *group = argument;
    for (;;) {
        struct pollfd event = {group->socket, POLLRDHUP, 0};
        while (poll(&event, 1, group->gpu ? GPU_CHECK_MS : -1) <= 0)
            if (group->gpu && !group->said_goodbye)
                check_gpu(group);
        if (group->said_goodbye)
            return NULL;
        xpd_status_t status = xpd_reconnect(group);
        if (status != XPD_OK) {
            xpd_give_up(group, status);
            return NULL;
        }
    }
}

xpd_status_t xpd_watch(xpd_group_t *group)
{
    sigset_t all, before; /* The caller's signals must not land on this thread. */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(&group->watcher, NULL, watch, group);
    group->watched = !error;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (error)
        return xpd_fail(XPD_ERR_SYSTEM, "cannot start a thread: %s", strerror(error));
    pthread_setname_np(group->watcher, "expertd-watch");
    return XPD_OK;
}

void xpd_say_goodbye(xpd_group_t *group, xpd_status_t status, const char *text)
{
    if (atomic_exchange(&group->said_goodbye, true))
        return;
    pthread_mutex_lock(&group->send_lock);
    xpd_send_report(group->socket, XPD_MESSAGE_GOODBYE, status, text);
    pthread_mutex_unlock(&group->send_lock);
}

void xpd_disconnect(xpd_group_t *group)
{
    if (group->socket < 0)
        return;
    /* The daemon hangs up once it has freed the rank's seat, so a new join finds it free. */
    struct pollfd event = {group->socket, POLLRDHUP, 0};
    int64_t deadline = xpd_now_ns() + GOODBYE_SECONDS * XPD_SECOND;
    while (poll(&event, 1, XPD_POLL_NS / XPD_MS) <= 0 && xpd_now_ns() < deadline)
        ;
    pthread_mutex_lock(&group->send_lock); /* The watcher may be changing the socket. */
    shutdown(group->socket, SHUT_RDWR);
    pthread_mutex_unlock(&group->send_lock);
    if (group->watched)
        pthread_join(group->watcher, NULL);

    pthread_mutex_lock(&list_lock);
    xpd_group_t **link = &connected;
    while (*link != group)
        link = &(*link)->next;
    *link = group->next;
    pthread_mutex_lock(&group->send_lock); /* Another thread may be in xpd_free(). */
    close(group->socket);
    group->socket = -1;
    pthread_mutex_unlock(&group->send_lock);
    pthread_mutex_unlock(&list_lock);
}
