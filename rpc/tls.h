/* Certificates: their flags, their files and their names. Both ends use the same. */
#ifndef XPD_RPC_TLS_H
#define XPD_RPC_TLS_H

#include "base/options.h"

#include <openssl/ssl.h>

#define XPD_DEFAULT_TLS_NAME "expertd"
#define XPD_ALPN_H2 "\x02h2"

typedef struct {
    const char *cert, *key, *ca; /* Paths. All NULL for plaintext. */
    const char *name;            /* What every daemon's certificate carries. */
} xpd_tls_flags_t;

/* Entries for a table of options. */
/* clang-format off */
#define XPD_TLS_OPTIONS(flags)                                                                     \
    {"tls-cert", XPD_OPTION_TEXT, &(flags)->cert, "PATH",                                          \
     "This end's certificate, and any intermediate ones, as PEM", .variable = true},               \
    {"tls-key", XPD_OPTION_TEXT, &(flags)->key, "PATH",                                            \
     "Its private key, as PEM without a password", .variable = true},                              \
    {"tls-ca", XPD_OPTION_TEXT, &(flags)->ca, "PATH",                                              \
     "The CAs that sign the other end's certificate, as PEM", .variable = true},                   \
    {"tls-name", XPD_OPTION_TEXT, &(flags)->name, "NAME",                                          \
     "The DNS name that daemons' certificates carry, and no others. Default: "                     \
     XPD_DEFAULT_TLS_NAME, .variable = true}
/* clang-format on */

/* Also fills in the default. It opens no file. */
xpd_status_t xpd_tls_flags_check(xpd_tls_flags_t *flags);

typedef struct {
    const xpd_tls_flags_t *flags;
    char *cert, *key, *ca; /* The files' text. */
    SSL_CTX *context;      /* For either end. It demands a certificate of the other. */
} xpd_tls_t;

/* Reads the files. Free `tls` even after a failure. */
xpd_status_t xpd_tls_read(const xpd_tls_flags_t *flags, xpd_tls_t *tls);
/* Makes the context, if the files are whole, and the certificate is in date and fits the key. */
xpd_status_t xpd_tls_parse(xpd_tls_t *tls);
void xpd_tls_free(xpd_tls_t *tls);

/* Takes OpenSSL's reason for this thread's last failure. */
const char *xpd_tls_reason(void);

#define XPD_TLS_DATE_TEXT 32
const char *xpd_tls_date(const ASN1_TIME *time, char text[XPD_TLS_DATE_TEXT]);

/*
 * A certificate's names are its DNS, URI and e-mail alternative names, or else its common name.
 * Copies the one with that index, if there is one. A name that would not print safely comes empty.
 */
#define XPD_TLS_NAME_TEXT 256
bool xpd_tls_name_at(X509 *cert, int index, char name[XPD_TLS_NAME_TEXT]);

/* Whether it carries the daemons' name. A wildcard does not stand for that. */
bool xpd_tls_is_daemon(X509 *cert, const char *name);

#endif
