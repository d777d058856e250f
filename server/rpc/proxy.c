#include "server/rpc/access.h"

#include <openssl/err.h>
#include <sys/epoll.h>
#include <sys/socket.h>

/* TLS may have to write in order to read, and the reverse. */
static uint32_t awaited(const xpd_socket_t *socket)
{
    return socket->wants_room ? EPOLLOUT : EPOLLIN;
}

xpd_status_t xpd_proxy_shake(xpd_proxy_t *proxy, bool *done)
{
    ERR_clear_error();
    SSL *ssl = proxy->outer.ssl;
    int error = SSL_get_error(ssl, SSL_accept(ssl));
    *done = error == SSL_ERROR_NONE;
    proxy->outer_events = error == SSL_ERROR_WANT_READ ? EPOLLIN : EPOLLOUT;
    if (*done || error == SSL_ERROR_WANT_READ || error == SSL_ERROR_WANT_WRITE)
        return XPD_OK;
    long verdict = SSL_get_verify_result(ssl);
    int reason = ERR_GET_REASON(ERR_peek_error());
    if (verdict != X509_V_OK)
        return xpd_fail(XPD_ERR_INVALID, "its certificate is not accepted: %s",
                        X509_verify_cert_error_string(verdict));
    if (reason == SSL_R_WRONG_VERSION_NUMBER || reason == SSL_R_HTTP_REQUEST)
        return xpd_fail(XPD_ERR_INVALID, "it speaks plaintext, but this daemon needs TLS");
    if (BIO_number_read(SSL_get_rbio(ssl)) == 0)
        return xpd_fail(XPD_ERR_INVALID, "%s", "");
    return xpd_fail(XPD_ERR_INVALID, "the TLS handshake failed: %s", xpd_tls_reason());
}

bool xpd_proxy_gather(xpd_proxy_t *proxy, size_t bytes)
{
    size_t *filled = &proxy->in.parts->iov_len;
    *filled += xpd_socket_read(&proxy->outer, proxy->in.bytes + *filled, bytes - *filled);
    proxy->outer_events = awaited(&proxy->outer);
    return !proxy->outer.fault;
}

/* Moves up to a buffer, and adds what the next step waits for to one socket's events. */
static void pump(xpd_flow_t *flow, xpd_socket_t *from, uint32_t *from_events, xpd_socket_t *to,
                 uint32_t *to_events)
{
    if (!flow->parts->iov_len)
        *flow->parts =
            (struct iovec){flow->bytes, xpd_socket_read(from, flow->bytes, sizeof flow->bytes)};
    uint32_t readable = flow->parts->iov_len ? EPOLLIN : awaited(from);
    if (!flow->parts->iov_len || xpd_socket_write(to, flow->parts))
        *from_events |= readable;
    else
        *to_events |= awaited(to);
}

bool xpd_proxy_pump(xpd_proxy_t *proxy)
{
    proxy->outer_events = proxy->inner_events = 0;
    pump(&proxy->in, &proxy->outer, &proxy->outer_events, &proxy->inner, &proxy->inner_events);
    /* If gRPC has closed its end, its last words are still to be passed on. */
    if (proxy->inner.fault)
        proxy->in.parts->iov_len = 0;
    proxy->inner.fault = NULL;
    if (!proxy->outer.fault)
        pump(&proxy->out, &proxy->inner, &proxy->inner_events, &proxy->outer, &proxy->outer_events);
    return !proxy->outer.fault && !proxy->inner.fault;
}

void xpd_proxy_close(xpd_proxy_t *proxy)
{
    /* Unread bytes would turn the close into a reset, which can overtake the last that was sent. */
    if (proxy->outer.fd >= 0)
        recv(proxy->outer.fd, proxy->in.bytes, sizeof proxy->in.bytes, 0);
    xpd_socket_close(&proxy->outer);
    xpd_socket_close(&proxy->inner);
}
