/* The socket to the daemon, and the thread that notices when the daemon or the GPU goes. */
#include "base/trial.h"
#include "client/lib/group.h"
#include "proto/absence.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

#define CHECK_MS 200
/* For the successor of a daemon that was killed, and so could not say how long to wait. */
#define KILLED_NS (10 * XPD_SECOND)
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

/* A child that kept these would hide its parent's death from the daemon, and hold its memory. */
static void after_fork_in_child(void)
{
    for (xpd_group_t *group = connected; group; group = group->next) {
        close(group->socket);
        if (group->next_socket >= 0)
            close(group->next_socket);
        group->socket = group->next_socket = -1;
        xpd_regions_disown(&group->regions);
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

/* A daemon that stops takes its lock away, and one that is killed leaves it beside its socket. */
static bool was_killed(const char *path)
{
    bool refused = errno == ECONNREFUSED;
    char lock[sizeof(struct sockaddr_un) + sizeof ".lock"];
    snprintf(lock, sizeof lock, "%s.lock", path);
    return refused && access(lock, F_OK) == 0;
}

static xpd_status_t dial_patiently(xpd_group_t *group, const char *path)
{
    for (int64_t began = xpd_now_ns(), until = 0;; xpd_sleep_ns(XPD_POLL_NS)) {
        /* First, because a successor takes this away once it answers. */
        int64_t promised = xpd_absence_deadline(path);
        xpd_status_t status = xpd_dial(group->socket, path);
        if (status != XPD_ERR_NO_DAEMON)
            return status;
        if (was_killed(path) && until < began + KILLED_NS)
            until = began + KILLED_NS;
        until = promised > until ? promised : until;
        int64_t now = xpd_now_ns();
        if (now >= until || now >= group->join_deadline)
            return until > began
                       ? xpd_fail(status, "%s; its last daemon had no successor in %.0f s",
                                  xpd_last_error(), (double)(now - began) / XPD_SECOND)
                       : status;
        XPD_TRY(xpd_poll_interrupt(group));
    }
}

xpd_status_t xpd_connect(xpd_group_t *group, const char *path)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    snprintf(group->socket_path, sizeof group->socket_path, "%s", path);
    if (xpd_open_socket(group, &group->socket) < 0)
        return xpd_fail(XPD_ERR_SYSTEM, "cannot make a socket: %m");
    xpd_limit_sends(group->socket, group->join_timeout_ms * XPD_MS); /* Its backlog may be full. */
    xpd_status_t status = dial_patiently(group, path);
    xpd_limit_sends(group->socket, 0);
    return status;
}

/* Once it has joined, the rank's watcher decides whether that is the end. */
static xpd_status_t lose_daemon(xpd_group_t *group)
{
    xpd_set_error("lost the daemon at %s: its connection closed", group->socket_path);
    return group->watched ? XPD_ERR_DAEMON_LOST : xpd_give_up(group, XPD_ERR_DAEMON_LOST);
}

xpd_status_t xpd_hand_over(xpd_group_t *group, xpd_message_type_t type, const void *body,
                           size_t bytes, int fd)
{
    pthread_mutex_lock(&group->send_lock);
    xpd_status_t status = xpd_send(group->socket, type, body, bytes, fd);
    pthread_mutex_unlock(&group->send_lock);
    return status;
}

xpd_status_t xpd_tell(xpd_group_t *group, xpd_message_type_t type, const void *body, size_t bytes)
{
    return xpd_hand_over(group, type, body, bytes, -1);
}

static xpd_status_t await_message(xpd_group_t *group)
{
    int64_t now = xpd_now_ns(), deadline = group->join_deadline;
    int64_t limit = (deadline > now ? deadline : now) + XPD_DAEMON_MARGIN_NS;
    while (poll(&(struct pollfd){group->socket, POLLIN, 0}, 1, XPD_POLL_NS / XPD_MS) <= 0) {
        if (group->own_status)
            return xpd_failure(group);
        XPD_TRY(xpd_poll_interrupt(group));
        if (deadline && xpd_now_ns() > limit)
            return xpd_give_up(group, xpd_fail(XPD_ERR_TIMEOUT,
                                               "the daemon at %s did not answer within the join's "
                                               "timeout; it may be frozen",
                                               group->socket_path));
    }
    return XPD_OK;
}

static void answer_trial(xpd_group_t *group, const xpd_message_t *message)
{
    xpd_report_t report = {xpd_trial_answer(group->gpu, message->fd, message->region.bytes,
                                            message->region.index, NULL),
                           ""};
    if (report.status != XPD_OK)
        snprintf(report.text, sizeof report.text, "%s", xpd_last_error());
    close(message->fd);
    xpd_tell(group, XPD_MESSAGE_TRIAL, &report,
             sizeof report); /* The next reply tells if it failed. */
}

xpd_status_t xpd_hear(xpd_group_t *group, xpd_message_type_t type, xpd_message_t *message)
{
    xpd_status_t status;
    for (;; answer_trial(group, message)) {
        XPD_TRY(await_message(group));
        status = xpd_receive(group->socket, message);
        if (status != XPD_OK || message->type != XPD_MESSAGE_TRIAL || !group->gpu)
            break;
    }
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
        while (poll(&event, 1, group->gpu || group->timeout_ms ? CHECK_MS : -1) <= 0) {
            if (group->gpu && !group->said_goodbye)
                check_gpu(group);
            xpd_check_silence(group);
        }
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
    bool silent = group->own_status == XPD_ERR_TIMEOUT;
    int64_t deadline = xpd_now_ns() + GOODBYE_SECONDS * XPD_SECOND;
    while (!silent && poll(&event, 1, XPD_POLL_NS / XPD_MS) <= 0 && xpd_now_ns() < deadline)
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
