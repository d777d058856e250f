#include "proto/message.h"

#include "base/text.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#define MAGIC 0x0a647078 /* "xpd\n" */
#define MAX_BODY_BYTES (1 << 20)

typedef union {
    struct cmsghdr alignment;
    char bytes[CMSG_SPACE(sizeof(int))];
} fd_space_t;

xpd_status_t xpd_socket_address(const char *path, struct sockaddr_un *address)
{
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    size_t length = strlen(path);
    if (length == 0 || length >= sizeof address->sun_path)
        return xpd_fail(XPD_ERR_INVALID, "a socket's path has 1 to %zu bytes, but \"%s\" has %zu",
                        sizeof address->sun_path - 1, path, length);
    memcpy(address->sun_path, path, length);
    return XPD_OK;
}

static xpd_status_t send_all(int socket, const void *data, size_t bytes, int fd)
{
    fd_space_t space = {.bytes = {0}};
    struct iovec rest = {(void *)data, bytes};
    struct msghdr packet = {.msg_iov = &rest, .msg_iovlen = 1};
    if (fd >= 0) {
        packet.msg_control = &space;
        packet.msg_controllen = sizeof space;
        space.alignment = (struct cmsghdr){
            .cmsg_len = CMSG_LEN(sizeof fd), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
        memcpy(space.bytes + CMSG_LEN(0), &fd, sizeof fd);
    }
    while (rest.iov_len) {
        ssize_t sent = sendmsg(socket, &packet, MSG_NOSIGNAL);
        if (sent < 0 && errno == EINTR)
            continue;
        if (sent < 0)
            return xpd_fail(XPD_ERR_SYSTEM, "cannot write to the socket: %m");
        rest = (struct iovec){(char *)rest.iov_base + sent, rest.iov_len - (size_t)sent};
        packet.msg_controllen = 0;
    }
    return XPD_OK;
}

xpd_status_t xpd_send(int socket, xpd_message_type_t type, const void *body, size_t bytes, int fd)
{
    const xpd_message_header_t header = {MAGIC, XPD_PROTOCOL_VERSION, (uint16_t)type,
                                         (uint32_t)bytes};
    XPD_TRY(send_all(socket, &header, sizeof header, fd));
    return send_all(socket, body, bytes, -1);
}

xpd_status_t xpd_send_report(int socket, xpd_message_type_t type, xpd_status_t status,
                             const char *text)
{
    xpd_report_t report = {.status = status};
    snprintf(report.text, sizeof report.text, "%s", text);
    return xpd_send(socket, type, &report, sizeof report, -1);
}

/* Keeps the first descriptor and closes any others. */
static void take_descriptors(struct msghdr *packet, int *fd)
{
    struct cmsghdr *rights = CMSG_FIRSTHDR(packet);
    if (!rights || rights->cmsg_level != SOL_SOCKET || rights->cmsg_type != SCM_RIGHTS)
        return;
    for (size_t at = CMSG_LEN(0); at + sizeof *fd <= rights->cmsg_len; at += sizeof *fd) {
        int received;
        memcpy(&received, (char *)rights + at, sizeof received);
        if (*fd < 0)
            *fd = received;
        else
            close(received);
    }
}

static xpd_status_t receive_all(int socket, void *data, size_t bytes, int *fd)
{
    for (struct iovec rest = {data, bytes}; rest.iov_len;) {
        fd_space_t space;
        struct msghdr packet = {.msg_iov = &rest,
                                .msg_iovlen = 1,
                                .msg_control = &space,
                                .msg_controllen = sizeof space};
        ssize_t got = recvmsg(socket, &packet, MSG_CMSG_CLOEXEC);
        if (got < 0 && errno == EINTR)
            continue;
        if (got < 0)
            return xpd_fail(XPD_ERR_SYSTEM, "cannot read from the socket: %m");
        if (got == 0)
            return xpd_fail(XPD_ERR_SYSTEM, "the connection closed");
        take_descriptors(&packet, fd);
        rest = (struct iovec){(char *)rest.iov_base + got, rest.iov_len - (size_t)got};
    }
    return XPD_OK;
}

static xpd_status_t receive_message(int socket, xpd_message_t *message)
{
    xpd_message_header_t header;
    XPD_TRY(receive_all(socket, &header, sizeof header, &message->fd));
    if (header.magic != MAGIC || header.bytes > MAX_BODY_BYTES)
        return xpd_fail(XPD_ERR_INVALID, "the other side does not speak expertd's protocol");
    message->type = header.type;
    message->version = header.version;

    /* Another version's body may be longer. It is read to its end, so that the refusal arrives. */
    size_t room = sizeof *message - offsetof(xpd_message_t, report);
    for (size_t left = header.bytes, taken; left; left -= taken) {
        taken = xpd_smaller(left, room);
        if (taken < left && header.version == XPD_PROTOCOL_VERSION)
            return xpd_fail(XPD_ERR_INVALID, "a message of %zu bytes is too long", left);
        XPD_TRY(receive_all(socket, &message->report, taken, &message->fd));
    }
    if (header.type == XPD_MESSAGE_ERROR || header.type == XPD_MESSAGE_GOODBYE) {
        message->report.text[sizeof message->report.text - 1] = '\0';
        xpd_make_printable(message->report.text);
    }
    return XPD_OK;
}

xpd_status_t xpd_receive(int socket, xpd_message_t *message)
{
    memset(message, 0, sizeof *message);
    message->fd = -1;
    xpd_status_t status = receive_message(socket, message);
    if (status != XPD_OK && message->fd >= 0) {
        close(message->fd);
        message->fd = -1;
    }
    return status;
}
