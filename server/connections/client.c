#include "server/connections/client.h"

#include "server/shippers/shippers.h"

#include <linux/sockios.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <unistd.h>

#define UNREAD_BYTES 8192 /* As the kernel counts them: a few replies. */

xpd_status_t xpd_client_receive(xpd_client_t *rank, uint32_t types)
{
    xpd_message_t *message = &rank->message;
    xpd_status_t status = xpd_receive(rank->socket, message);
    bool keeps = status == XPD_OK &&
                 (message->type == XPD_MESSAGE_REGION || message->type == XPD_MESSAGE_ALLOC) &&
                 types >> message->type & 1;
    if (message->fd >= 0 && !keeps)
        close(message->fd);
    rank->gone = status == XPD_ERR_SYSTEM || message->type == XPD_MESSAGE_GOODBYE;
    if (status == XPD_ERR_SYSTEM) {
        rank->verdict = status;
        return xpd_fail(status, "died: its connection closed");
    }
    if (status != XPD_OK || (message->type < 32 && types >> message->type & 1))
        return status;
    if (!rank->gone)
        return xpd_fail(XPD_ERR_INVALID, "unexpected message of type %d", message->type);
    if (message->report.status == XPD_OK || message->report.status == XPD_ERR_MISMATCH)
        rank->verdict = message->report.status;
    if (rank->verdict == XPD_OK)
        return xpd_fail(XPD_ERR_RANK_LOST, "left");
    return xpd_fail(XPD_ERR_RANK_LOST, "failed: %s", message->report.text);
}

bool xpd_client_await(const xpd_client_t *rank, int most_ms)
{
    struct pollfd events[] = {{rank->socket, POLLIN, 0}, {rank->applicant.wake_fd, POLLIN, 0}};
    poll(events, 2, most_ms);
    eventfd_t unused;
    if (events[1].revents)
        eventfd_read(rank->applicant.wake_fd, &unused);
    return events[0].revents;
}

xpd_status_t xpd_client_allocate(xpd_client_t *rank)
{
    /* Descriptors on their way count against the daemon's limit, for all tenants. */
    int unread = 0, fd = rank->message.fd;
    if (ioctl(rank->socket, SIOCOUTQ, &unread) == 0 && unread > UNREAD_BYTES) {
        xpd_close_all(&fd, 1);
        return xpd_fail(XPD_ERR_INVALID, "it asks for buffers without reading the replies");
    }
    xpd_region_t region;
    xpd_status_t status = xpd_buffers_add(&rank->buffers, rank->message.region.bytes, &region, &fd);
    status = status == XPD_OK
                 ? xpd_send(rank->socket, XPD_MESSAGE_REGION, &region, sizeof region, fd)
                 : xpd_send_report(rank->socket, XPD_MESSAGE_ERROR, status, xpd_last_error());
    xpd_close_all(&fd, 1);
    return status;
}

void xpd_client_free_buffer(xpd_client_t *rank)
{
    xpd_buffers_retire(&rank->buffers, rank->message.region.index);
    if (rank->executor && rank->member->view.shape.executor == XPD_EXECUTOR_DAEMON)
        xpd_control_ring(xpd_member_control(rank->member));
    else
        xpd_buffers_reap(&rank->buffers, false);
}

void xpd_client_close_spares(xpd_client_t *rank)
{
    xpd_close_all(rank->applicant.fds, XPD_MEMBER_REGIONS);
    xpd_close_all(rank->applicant.mirrors, XPD_MAX_RANKS);
}

void xpd_vacate(xpd_member_t *member)
{
    xpd_group_state_t *group = member->group;
    if (xpd_member_release(member) && xpd_shipping_close(group))
        xpd_group_destroy(group);
}
