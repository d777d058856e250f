#include "client/ctl/rpc.h"

#include <netdb.h>
#include <openssl/err.h>
#include <signal.h>
#include <sys/socket.h>
#include <unistd.h>

#define MOST_SECONDS 10

/* Returns a socket whose every wait is bounded, or -1. */
static int dial(const xpd_address_t *address, double timeout_s)
{
    long us = (long)((timeout_s < MOST_SECONDS ? timeout_s : MOST_SECONDS) * 1e6);
    const struct timeval limit = {us / 1000000, us % 1000000};
    char port[16];
    snprintf(port, sizeof port, "%d", address->port);
    struct addrinfo *list;
    if (getaddrinfo(address->host, port, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &list))
        return -1;
    int fd = -1;
    for (const struct addrinfo *entry = list; entry && fd < 0; entry = entry->ai_next) {
        fd = socket(entry->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
        if (fd >= 0 && (setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit) != 0 ||
                        setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit) != 0 ||
                        connect(fd, entry->ai_addr, entry->ai_addrlen) != 0)) {
            close(fd);
            fd = -1;
        }
    }
    freeaddrinfo(list);
    return fd;
}

static xpd_status_t judge(SSL *ssl, const char *address, const xpd_tls_t *tls)
{
    ERR_clear_error();
    bool shaken = SSL_connect(ssl) == 1;
    X509 *cert = SSL_get0_peer_certificate(ssl);
    if (!tls)
        return cert ? xpd_fail(XPD_ERR_INVALID,
                               "the daemon at %s needs TLS: give --tls-cert, --tls-key and "
                               "--tls-ca, or their variables",
                               address)
                    : XPD_OK;
    long verdict = SSL_get_verify_result(ssl);
    if (verdict != X509_V_OK)
        return xpd_fail(XPD_ERR_INVALID, "--tls-ca %s does not accept the certificate of %s: %s",
                        tls->flags->ca, address, X509_verify_cert_error_string(verdict));
    if (shaken && !xpd_tls_is_daemon(cert, tls->flags->name))
        return xpd_fail(XPD_ERR_INVALID,
                        "the certificate of %s lacks the daemons' name \"%s\" (see --tls-name)",
                        address, tls->flags->name);
    /* In TLS 1.3 a refusal comes after the handshake. Otherwise the daemon's greeting does. */
    if (shaken && SSL_read(ssl, &(char){0}, 1) > 0)
        return XPD_OK;
    int reason = ERR_GET_REASON(ERR_peek_error());
    if (reason == SSL_R_WRONG_VERSION_NUMBER)
        return xpd_fail(XPD_ERR_INVALID,
                        "the server at %s speaks plaintext, not TLS: leave out the --tls flags and "
                        "their variables",
                        address);
    if (ERR_GET_LIB(ERR_peek_error()) == ERR_LIB_SSL && reason >= SSL_AD_REASON_OFFSET)
        return xpd_fail(XPD_ERR_INVALID, "the daemon at %s refused --tls-cert %s: %s", address,
                        tls->flags->cert, xpd_tls_reason());
    return XPD_OK;
}

xpd_status_t xpd_ctl_blame_tls(const xpd_address_t *address, const xpd_tls_t *tls, double timeout_s)
{
    int fd = dial(address, timeout_s);
    if (fd < 0)
        return XPD_OK;
    char text[XPD_ADDRESS_TEXT];
    xpd_status_t status = XPD_OK;
    SSL_CTX *bare = tls ? NULL : SSL_CTX_new(TLS_client_method());
    SSL *ssl = SSL_new(tls ? tls->context : bare);
    sighandler_t on_pipe = signal(SIGPIPE, SIG_IGN);
    if (ssl && SSL_set_fd(ssl, fd) == 1 &&
        SSL_set_alpn_protos(ssl, (const unsigned char *)XPD_ALPN_H2, sizeof XPD_ALPN_H2 - 1) == 0)
        status = judge(ssl, xpd_address_text(address, text), tls);
    signal(SIGPIPE, on_pipe);
    SSL_free(ssl);
    SSL_CTX_free(bare);
    close(fd);
    return status;
}
