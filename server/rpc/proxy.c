#include "server/rpc/access.h"

#include <errno.h>
#include <openssl/err.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

/* Beside a count of bytes, in which 0 means that it would have to wait. */
#define OVER (-1)

static ssize_t socket_outcome(ssize_t result)
{
    if (result > 0)
        return result;
    return result < 0 && (errno == EAGAIN || errno == EINTR) ? 0 : OVER;
}

/* TLS may have to write in order to read, and the reverse. */
static ssize_t tls_outcome(const xpd_proxy_t *proxy, int result, uint32_t *event)
{
    if (result > 0)
        return result;
    int error = SSL_get_error(proxy->ssl, result);
    *event = error == SSL_ERROR_WANT_READ ? EPOLLIN : EPOLLOUT;
    return error == SSL_ERROR_WANT_READ || error == SSL_ERROR_WANT_WRITE ? 0 : OVER;
}

xpd_status_t xpd_proxy_shake(xpd_proxy_t *proxy, bool *done)
{
    ERR_clear_error();
    ssize_t outcome = tls_outcome(proxy, SSL_accept(proxy->ssl), &proxy->outer_events);
    *done = outcome > 0;
    if (outcome != OVER)
        return XPD_OK;
    long verdict = SSL_get_verify_result(proxy->ssl);
    int reason = ERR_GET_REASON(ERR_peek_error());
    if (verdict != X509_V_OK)
        return xpd_fail(XPD_ERR_INVALID, "its certificate is not accepted: %s",
                        X509_verify_cert_error_string(verdict));
    if (reason == SSL_R_WRONG_VERSION_NUMBER || reason == SSL_R_HTTP_REQUEST)
        return xpd_fail(XPD_ERR_INVALID, "it speaks plaintext, but this daemon needs TLS");
    if (BIO_number_read(SSL_get_rbio(proxy->ssl)) == 0)
        return xpd_fail(XPD_ERR_INVALID, "%s", "");
    return xpd_fail(XPD_ERR_INVALID, "the TLS handshake failed: %s", xpd_tls_reason());
}

static bool is_empty(const xpd_flow_t *flow)
{
    return flow->from == flow->to;
}

static bool fill(xpd_flow_t *flow, ssize_t count)
{
    flow->from = 0;
    flow->to = count > 0 ? (size_t)count : 0;
    return count != OVER;
}

static ssize_t read_outer(xpd_proxy_t *proxy, char *to, size_t room, uint32_t *event)
{
    return proxy->ssl ? tls_outcome(proxy, SSL_read(proxy->ssl, to, (int)room), event)
                      : socket_outcome(recv(proxy->outer, to, room, 0));
}

bool xpd_proxy_gather(xpd_proxy_t *proxy, size_t bytes)
{
    xpd_flow_t *in = &proxy->in;
    proxy->outer_events = EPOLLIN;
    ssize_t count = read_outer(proxy, in->bytes + in->to, bytes - in->to, &proxy->outer_events);
    in->to += count > 0 ? (size_t)count : 0;
    return count != OVER;
}

static bool pump_in(xpd_proxy_t *proxy)
{
    xpd_flow_t *in = &proxy->in;
    uint32_t event = EPOLLIN;
    if (is_empty(in) && !fill(in, read_outer(proxy, in->bytes, sizeof in->bytes, &event)))
        return false;
    if (!is_empty(in)) {
        ssize_t sent = socket_outcome(
            send(proxy->inner, in->bytes + in->from, in->to - in->from, MSG_NOSIGNAL));
        /* If gRPC has closed its end, its last words are still to be passed on. */
        in->from = sent == OVER ? in->to : in->from + (size_t)sent;
    }
    if (is_empty(in))
        proxy->outer_events |= event;
    else
        proxy->inner_events |= EPOLLOUT;
    return true;
}

static bool pump_out(xpd_proxy_t *proxy)
{
    xpd_flow_t *out = &proxy->out;
    uint32_t event = EPOLLOUT;
    if (is_empty(out) &&
        !fill(out, socket_outcome(recv(proxy->inner, out->bytes, sizeof out->bytes, 0))))
        return false;
    if (!is_empty(out)) {
        const char *bytes = out->bytes + out->from;
        size_t count = out->to - out->from;
        ssize_t sent = proxy->ssl
                           ? tls_outcome(proxy, SSL_write(proxy->ssl, bytes, (int)count), &event)
                           : socket_outcome(send(proxy->outer, bytes, count, MSG_NOSIGNAL));
        if (sent == OVER)
            return false;
        out->from += (size_t)sent;
    }
    if (is_empty(out))
        proxy->inner_events |= EPOLLIN;
    else
        proxy->outer_events |= event;
    return true;
}

bool xpd_proxy_pump(xpd_proxy_t *proxy)
{
    proxy->outer_events = proxy->inner_events = 0;
    if (proxy->ssl)
        ERR_clear_error();
    return pump_in(proxy) && pump_out(proxy);
}

void xpd_proxy_close(xpd_proxy_t *proxy)
{
    if (proxy->outer < 0)
        return;
    SSL_free(proxy->ssl);
    /* Unread bytes would turn the close into a reset, which can overtake the last that was sent. */
    recv(proxy->outer, proxy->in.bytes, sizeof proxy->in.bytes, 0);
    close(proxy->outer);
    if (proxy->inner >= 0)
        close(proxy->inner);
}
