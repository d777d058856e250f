/* Waiting for the daemon: to answer on its socket, and to reply. */
#include "base/trial.h"
#include "client/lib/group.h"

#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <unistd.h>

/* For the successor of a daemon that was killed, and so could not say how long to wait. */
#define KILLED_NS (10 * XPD_SECOND)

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

xpd_status_t xpd_reach_daemon(xpd_group_t *group, const char *path)
{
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
