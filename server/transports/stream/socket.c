#include "server/transports/stream/stream.h"

#include "server/credentials.h"
#include "server/ip.h"
#include "server/settings.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <openssl/err.h>
#include <poll.h>
#include <string.h>
#include <unistd.h>

/* OpenSSL would otherwise make a system call, or two, for each record of 16 KiB. */
#define TLS_BUFFER_BYTES (128 << 10)

static const char closed[] = "the peer closed the connection";

static void set(int fd, int level, int option, int value)
{
    setsockopt(fd, level, option, &value, sizeof value);
}

static bool start_tls(xpd_socket_t *socket)
{
    BIO *buffer = BIO_new(BIO_f_buffer());
    socket->ssl = xpd_credentials_attach(socket->fd);
    if (!socket->ssl || !buffer || BIO_set_write_buffer_size(buffer, TLS_BUFFER_BYTES) != 1) {
        BIO_free(buffer);
        return false;
    }
    BIO *raw = SSL_get_wbio(socket->ssl);
    BIO_up_ref(raw);
    SSL_set0_wbio(socket->ssl, BIO_push(buffer, raw));
    socket->shaking = true;
    return true;
}

xpd_socket_t xpd_socket_connect(const struct in6_addr *from, const xpd_stream_address_t *to)
{
    xpd_ip_address_t source = xpd_ip_address(from, 0), target = xpd_ip_address(&to->host, to->port);
    xpd_socket_t made = {
        .fd = socket(target.any.sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0)};
    if (made.fd >= 0) {
        set(made.fd, IPPROTO_TCP, TCP_NODELAY, 1);
        set(made.fd, IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, 1);
    }
    /* From the device's own address, since routes may choose the NIC by that. */
    bool binds = source.any.sa_family == target.any.sa_family;
    if (made.fd < 0 || (binds && bind(made.fd, &source.any, sizeof source) != 0) ||
        (connect(made.fd, &target.any, sizeof target) != 0 && errno != EINPROGRESS))
        made.fault = strerror(errno);
    else if (xpd_settings.tls.cert && !start_tls(&made))
        made.fault = "no memory for TLS";
    return made;
}

xpd_socket_t xpd_socket_adopt(int fd, SSL *ssl)
{
    /* It never sends, so only this tells it within 20 s that the peer's node has gone. */
    set(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
    set(fd, IPPROTO_TCP, TCP_KEEPIDLE, 10);
    set(fd, IPPROTO_TCP, TCP_KEEPINTVL, 2);
    set(fd, IPPROTO_TCP, TCP_KEEPCNT, 5);
    if (ssl) {
        SSL_set_read_ahead(ssl, 1);
        SSL_set_default_read_buffer_len(ssl, TLS_BUFFER_BYTES);
        if (!SSL_has_pending(ssl))
            SSL_free_buffers(ssl); /* The length holds from the next buffer on. */
    }
    return (xpd_socket_t){.fd = fd, .ssl = ssl};
}

void xpd_socket_close(xpd_socket_t *socket)
{
    SSL_free(socket->ssl);
    if (socket->fd >= 0)
        close(socket->fd);
    *socket = (xpd_socket_t){.fd = -1, .fault = socket->fault};
}

/* These two take the result of a step that moved nothing. */
static void note_outcome(xpd_socket_t *socket, ssize_t result, bool writing)
{
    socket->wants_room = writing;
    if (result == 0)
        socket->fault = closed;
    else if (errno != EAGAIN && errno != EINTR)
        socket->fault = strerror(errno);
}

static void note_tls_outcome(xpd_socket_t *socket, int result)
{
    int cause = errno, error = SSL_get_error(socket->ssl, result);
    socket->wants_room = error == SSL_ERROR_WANT_WRITE;
    if (error == SSL_ERROR_WANT_READ || error == SSL_ERROR_WANT_WRITE)
        return;
    long verdict = SSL_get_verify_result(socket->ssl);
    if (verdict != X509_V_OK)
        socket->fault = X509_verify_cert_error_string(verdict);
    else
        socket->fault = error == SSL_ERROR_SYSCALL && cause ? strerror(cause) : xpd_tls_reason();
}

static bool shake(xpd_socket_t *socket)
{
    int result = SSL_connect(socket->ssl);
    if (result != 1)
        note_tls_outcome(socket, result);
    else if (xpd_tls_is_daemon(SSL_get0_peer_certificate(socket->ssl), xpd_settings.tls.name))
        socket->shaking = false;
    else
        socket->fault = "its certificate lacks this daemon's --tls-name";
    return !socket->shaking;
}

static size_t advance(struct iovec *part, size_t bytes)
{
    size_t taken = bytes < part->iov_len ? bytes : part->iov_len;
    if (part->iov_base)
        part->iov_base = (char *)part->iov_base + taken;
    part->iov_len -= taken;
    return bytes - taken;
}

static bool write_tls(xpd_socket_t *socket, struct iovec parts[2])
{
    ERR_clear_error();
    if (socket->shaking && !shake(socket))
        return false;
    for (struct iovec *part = parts; part < parts + 2; part++) {
        /* It takes all or waits, and must then be given the same again. */
        int result = part->iov_len ? SSL_write(socket->ssl, part->iov_base, (int)part->iov_len) : 1;
        if (result <= 0) {
            note_tls_outcome(socket, result);
            return false;
        }
        part->iov_len = 0;
    }
    if (BIO_flush(SSL_get_wbio(socket->ssl)) > 0)
        return true;
    note_outcome(socket, -1, true);
    return false;
}

bool xpd_socket_write(xpd_socket_t *socket, struct iovec parts[2])
{
    if (socket->fault)
        return false;
    if (socket->ssl)
        return write_tls(socket, parts);
    ssize_t sent =
        sendmsg(socket->fd, &(struct msghdr){.msg_iov = parts, .msg_iovlen = 2}, MSG_NOSIGNAL);
    if (sent > 0)
        advance(&parts[1], advance(&parts[0], (size_t)sent));
    else
        note_outcome(socket, sent, true);
    socket->wants_room = true;
    return !parts[0].iov_len && !parts[1].iov_len;
}

size_t xpd_socket_read(xpd_socket_t *socket, void *to, size_t room)
{
    if (socket->fault)
        return 0;
    if (socket->ssl)
        ERR_clear_error();
    ssize_t result =
        socket->ssl ? SSL_read(socket->ssl, to, (int)room) : recv(socket->fd, to, room, 0);
    if (result > 0)
        return (size_t)result;
    if (socket->ssl)
        note_tls_outcome(socket, (int)result);
    else
        note_outcome(socket, result, false);
    return 0;
}

bool xpd_socket_fill(xpd_socket_t *socket, struct iovec *part)
{
    char dropped[SSL3_RT_MAX_PLAIN_LENGTH];
    for (size_t came = 1; part->iov_len && came; advance(part, came)) {
        bool fits = part->iov_base || part->iov_len < sizeof dropped;
        came = xpd_socket_read(socket, part->iov_base ? part->iov_base : dropped,
                               fits ? part->iov_len : sizeof dropped);
    }
    return !part->iov_len;
}

bool xpd_socket_has_more(const xpd_socket_t *socket)
{
    return socket->ssl && SSL_has_pending(socket->ssl);
}

bool xpd_socket_await(const xpd_socket_t *socket, int ms)
{
    return poll(&(struct pollfd){socket->fd, socket->wants_room ? POLLOUT : POLLIN, 0}, 1, ms) > 0;
}
