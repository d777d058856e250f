/*
 * The files are compared by their text, which sees a swapped link, a renamed file and one that is
 * written in place alike.
 */
#include "server/credentials.h"

#include "base/wait.h"
#include "server/process.h"
#include "server/settings.h"

#include <openssl/err.h>
#include <openssl/x509v3.h>
#include <stdatomic.h>
#include <string.h>
#include <time.h>

#define LOOK_NS (250 * XPD_MS)

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static xpd_tls_t current; /* Only the watcher changes it, under the lock. */
static _Atomic uint64_t serial;
static _Atomic int64_t expiry;
static xpd_tls_t seen; /* The files at the watcher's last look. */
static xpd_ticker_t watcher;

static xpd_status_t verify(SSL_CTX *context, X509 *cert, STACK_OF(X509) * chain, int purpose)
{
    X509_STORE_CTX *check = X509_STORE_CTX_new();
    int error = X509_V_ERR_OUT_OF_MEM;
    if (check && X509_STORE_CTX_init(check, SSL_CTX_get_cert_store(context), cert, chain) == 1 &&
        X509_STORE_CTX_set_purpose(check, purpose) == 1)
        error = X509_verify_cert(check) == 1 ? 0 : X509_STORE_CTX_get_error(check);
    X509_STORE_CTX_free(check);
    ERR_clear_error();
    return error ? xpd_fail(XPD_ERR_INVALID, "%s", X509_verify_cert_error_string(error)) : XPD_OK;
}

/* As its peers and clients will. */
static xpd_status_t check_own(const xpd_tls_t *tls)
{
    const xpd_tls_flags_t *flags = tls->flags;
    X509 *cert = SSL_CTX_get0_certificate(tls->context);
    STACK_OF(X509) * chain;
    SSL_CTX_get0_chain_certs(tls->context, &chain);
    if (!xpd_tls_is_daemon(cert, flags->name))
        return xpd_fail(XPD_ERR_INVALID,
                        "--tls-cert %s lacks the DNS name \"%s\", which every daemon's certificate "
                        "must carry (see --tls-name)",
                        flags->cert, flags->name);
    if (verify(tls->context, cert, chain, X509_PURPOSE_SSL_SERVER) != XPD_OK)
        return xpd_fail(XPD_ERR_INVALID, "--tls-ca %s does not accept --tls-cert %s: %s", flags->ca,
                        flags->cert, xpd_last_error());
    if (xpd_settings.peers && verify(tls->context, cert, chain, X509_PURPOSE_SSL_CLIENT) != XPD_OK)
        return xpd_fail(XPD_ERR_INVALID, "--tls-cert %s must allow clientAuth, to call peers: %s",
                        flags->cert, xpd_last_error());
    return XPD_OK;
}

static int choose_h2(SSL *ssl, const unsigned char **chosen, unsigned char *length,
                     const unsigned char *offered, unsigned offered_length, void *unused)
{
    (void)ssl, (void)unused;
    int outcome =
        SSL_select_next_proto((unsigned char **)chosen, length, (const unsigned char *)XPD_ALPN_H2,
                              sizeof XPD_ALPN_H2 - 1, offered, offered_length);
    return outcome == OPENSSL_NPN_NEGOTIATED ? SSL_TLSEXT_ERR_OK : SSL_TLSEXT_ERR_ALERT_FATAL;
}

/* On success it leaves the old credentials in `tls`. */
static xpd_status_t take(xpd_tls_t *tls)
{
    XPD_TRY(xpd_tls_parse(tls));
    XPD_TRY(check_own(tls));
    SSL_CTX *context = tls->context;
    SSL_CTX_set_alpn_select_cb(context, choose_h2, NULL);
    /* No session is resumed, so that every connection shows its certificate. */
    SSL_CTX_set_options(context, SSL_OP_NO_TICKET | SSL_OP_NO_RENEGOTIATION);
    SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
    SSL_CTX_set_num_tickets(context, 0);
    SSL_CTX_set_cipher_list(context, "ECDHE+AESGCM:ECDHE+CHACHA20"); /* HTTP/2's, for TLS 1.2. */

    const ASN1_TIME *end = X509_get0_notAfter(SSL_CTX_get0_certificate(context));
    struct tm utc;
    expiry = ASN1_TIME_to_tm(end, &utc) ? timegm(&utc) : 0;
    pthread_mutex_lock(&lock);
    xpd_tls_t old = current;
    current = *tls;
    *tls = old;
    pthread_mutex_unlock(&lock);
    char date[XPD_TLS_DATE_TEXT];
    xpd_log("TLS: %s the certificates; its own expires at %s", serial++ ? "reloaded" : "loaded",
            xpd_tls_date(end, date));
    return XPD_OK;
}

static bool same_text(const xpd_tls_t *a, const xpd_tls_t *b)
{
    return b->ca && !strcmp(a->cert, b->cert) && !strcmp(a->key, b->key) && !strcmp(a->ca, b->ca);
}

/*
 * Files are taken only when two looks agree, because a list of CAs that is half written can be
 * sound. Refused ones are tried again, since time may make them valid.
 */
static xpd_status_t look(void)
{
    xpd_tls_t now;
    xpd_status_t status = xpd_tls_read(&xpd_settings.tls, &now);
    if (status == XPD_OK && same_text(&now, &seen) && !same_text(&now, &current))
        status = take(&now);
    xpd_tls_free(&seen);
    seen = now;
    return status;
}

static void watch(void)
{
    static char logged[XPD_MESSAGE_BYTES];
    static int64_t mourned;
    const char *fault = look() == XPD_OK ? "" : xpd_last_error();
    if (*fault && strcmp(fault, logged) != 0)
        xpd_log("TLS: keeping the old certificates: %s", fault);
    snprintf(logged, sizeof logged, "%s", fault);
    if (time(NULL) > expiry && mourned != expiry) {
        mourned = expiry;
        xpd_log("TLS: its certificate has expired, so new connections fail; replace %s",
                xpd_settings.tls.cert);
    }
}

xpd_status_t xpd_credentials_load(void)
{
    if (!xpd_settings.tls.cert)
        return XPD_OK;
    xpd_tls_t tls;
    xpd_status_t status = xpd_tls_read(&xpd_settings.tls, &tls);
    if (status == XPD_OK)
        status = take(&tls);
    xpd_tls_free(&tls);
    return status;
}

xpd_status_t xpd_credentials_watch(void)
{
    return xpd_settings.tls.cert ? xpd_ticker_start(&watcher, "xpd-tls", LOOK_NS, watch) : XPD_OK;
}

void xpd_credentials_stop(void)
{
    xpd_ticker_stop(&watcher);
    xpd_tls_free(&seen);
    xpd_tls_free(&current);
}

const xpd_tls_t *xpd_credentials_hold(void)
{
    pthread_mutex_lock(&lock);
    return xpd_settings.tls.cert ? &current : NULL;
}

void xpd_credentials_release(void)
{
    pthread_mutex_unlock(&lock);
}

SSL *xpd_credentials_attach(int socket)
{
    pthread_mutex_lock(&lock);
    SSL *ssl = SSL_new(current.context);
    pthread_mutex_unlock(&lock);
    if (ssl && SSL_set_fd(ssl, socket) == 1)
        return ssl;
    SSL_free(ssl);
    return NULL;
}

uint64_t xpd_credentials_serial(void)
{
    return serial;
}

xpd_status_t xpd_credentials_recheck(const SSL *client)
{
    XPD_HOLD(&lock);
    return verify(current.context, SSL_get0_peer_certificate(client),
                  SSL_get_peer_cert_chain(client), X509_PURPOSE_SSL_CLIENT);
}

int64_t xpd_credentials_expiry(void)
{
    return expiry;
}
