#include "server/rpc/handlers.h"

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
static ssize_t tls_outcome(const xpd_relay_t *relay, int result, uint32_t *event)
{
    if (result > 0)
        return result;
    int error = SSL_get_error(relay->ssl, result);
    *event = error == SSL_ERROR_WANT_READ ? EPOLLIN : EPOLLOUT;
    return error == SSL_ERROR_WANT_READ || error == SSL_ERROR_WANT_WRITE ? 0 : OVER;
}

xpd_status_t xpd_relay_shake(xpd_relay_t *relay, bool *done)
{
    ERR_clear_error();
    ssize_t outcome = tls_outcome(relay, SSL_accept(relay->ssl), &relay->outer_events);
    *done = outcome > 0;
    if (outcome != OVER)
        return XPD_OK;
    long verdict = SSL_get_verify_result(relay->ssl);
    int reason = ERR_GET_REASON(ERR_peek_error());
    if (verdict != X509_V_OK)
        return xpd_fail(XPD_ERR_INVALID, "its certificate is not accepted: %s",
                        X509_verify_cert_error_string(verdict));
    if (reason == SSL_R_WRONG_VERSION_NUMBER || reason == SSL_R_HTTP_REQUEST)
        return xpd_fail(XPD_ERR_INVALID, "it speaks plaintext, but this daemon needs TLS");
    if (BIO_number_read(SSL_get_rbio(relay->ssl)) == 0)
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

static ssize_t read_outer(xpd_relay_t *relay, char *to, size_t room, uint32_t *event)
{
    return relay->ssl ? tls_outcome(relay, SSL_read(relay->ssl, to, (int)room), event)
                      : socket_outcome(recv(relay->outer, to, room, 0));
}

bool xpd_relay_gather(xpd_relay_t *relay, size_t bytes)
{
    xpd_flow_t *in = &relay->in;
    relay->outer_events = EPOLLIN;
    ssize_t count = read_outer(relay, in->bytes + in->to, bytes - in->to, &relay->outer_events);
    in->to += count > 0 ? (size_t)count : 0;
    return count != OVER;
}

static bool pump_in(xpd_relay_t *relay)
{
    xpd_flow_t *in = &relay->in;
    uint32_t event = EPOLLIN;
    if (is_empty(in) && !fill(in, read_outer(relay, in->bytes, sizeof in->bytes, &event)))
        return false;
    if (!is_empty(in)) {
        ssize_t sent = socket_outcome(
            send(relay->inner, in->bytes + in->from, in->to - in->from, MSG_NOSIGNAL));
        /* If gRPC has closed its end, its last words are still to be passed on. */
        in->from = sent == OVER ? in->to : in->from + (size_t)sent;
    }
    if (is_empty(in))
        relay->outer_events |= event;
    else
        relay->inner_events |= EPOLLOUT;
    return true;
}

static bool pump_out(xpd_relay_t *relay)
{
    xpd_flow_t *out = &relay->out;
    uint32_t event = EPOLLOUT;
    if (is_empty(out) &&
        !fill(out, socket_outcome(recv(relay->inner, out->bytes, sizeof out->bytes, 0))))
        return false;
    if (!is_empty(out)) {
        const char *bytes = out->bytes + out->from;
        size_t count = out->to - out->from;
        ssize_t sent = relay->ssl
                           ? tls_outcome(relay, SSL_write(relay->ssl, bytes, (int)count), &event)
                           : socket_outcome(send(relay->outer, bytes, count, MSG_NOSIGNAL));
        if (sent == OVER)
            return false;
        out->from += (size_t)sent;
    }
    if (is_empty(out))
        relay->inner_events |= EPOLLIN;
    else
        relay->outer_events |= event;
    return true;
}

bool xpd_relay_pump(xpd_relay_t *relay)
{
    relay->outer_events = relay->inner_events = 0;
    if (relay->ssl)
        ERR_clear_error();
    return pump_in(relay) && pump_out(relay);
}

void xpd_relay_close(xpd_relay_t *relay)
{
    if (relay->outer < 0)
        return;
    SSL_free(relay->ssl);
    /* Unread bytes would turn the close into a reset, which can overtake the last that was sent. */
    recv(relay->outer, relay->in.bytes, sizeof relay->in.bytes, 0);
    close(relay->outer);
    if (relay->inner >= 0)
        close(relay->inner);
}
