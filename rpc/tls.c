#include "rpc/tls.h"

#include "base/text.h"

#include <fcntl.h>
#include <openssl/err.h>
#include <openssl/x509v3.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define MOST_FILE_BYTES (1 << 20)

xpd_status_t xpd_tls_flags_check(xpd_tls_flags_t *flags)
{
    static const char letters[] =
        "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789.-_";
    const char *missing = !flags->cert ? "cert" : !flags->key ? "key" : !flags->ca ? "ca" : NULL;
    if (missing && (flags->cert || flags->key || flags->ca || flags->name))
        return xpd_fail(XPD_ERR_INVALID,
                        "TLS needs --tls-cert, --tls-key and --tls-ca, or their variables, but "
                        "--tls-%s is missing",
                        missing);
    const char *name = flags->name ? flags->name : XPD_DEFAULT_TLS_NAME;
    flags->name = name;
    if (name[strspn(name, letters)] || name[0] == '.' || strlen(name) >= XPD_TLS_NAME_TEXT)
        return xpd_fail(XPD_ERR_INVALID, "--tls-name takes a DNS name, not \"%s\"", name);
    return XPD_OK;
}

static xpd_status_t read_file(const char *flag, const char *path, char **text)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* A FIFO must not hang it. */
    if (fd < 0)
        return xpd_fail(XPD_ERR_INVALID, "cannot read %s %s: %m", flag, path);
    xpd_status_t status = XPD_OK;
    struct stat about;
    if (fstat(fd, &about) != 0 || !S_ISREG(about.st_mode) || about.st_size > MOST_FILE_BYTES)
        status = xpd_fail(XPD_ERR_INVALID, "%s %s is not a regular file of at most %d MiB", flag,
                          path, MOST_FILE_BYTES >> 20);
    else if (!(*text = calloc(1, (size_t)about.st_size + 1)) ||
             read(fd, *text, (size_t)about.st_size) < 0)
        status = xpd_fail(XPD_ERR_SYSTEM, "cannot read %s %s: %m", flag, path);
    close(fd);
    return status;
}

xpd_status_t xpd_tls_read(const xpd_tls_flags_t *flags, xpd_tls_t *tls)
{
    *tls = (xpd_tls_t){.flags = flags};
    XPD_TRY(read_file("--tls-cert", flags->cert, &tls->cert));
    XPD_TRY(read_file("--tls-key", flags->key, &tls->key));
    return read_file("--tls-ca", flags->ca, &tls->ca);
}

const char *xpd_tls_reason(void)
{
    const char *reason = ERR_reason_error_string(ERR_peek_error());
    ERR_clear_error();
    return reason ? reason : "the connection closed";
}

const char *xpd_tls_date(const ASN1_TIME *time, char text[XPD_TLS_DATE_TEXT])
{
    struct tm utc;
    if (!ASN1_TIME_to_tm(time, &utc) || !strftime(text, XPD_TLS_DATE_TEXT, "%FT%TZ", &utc))
        return "an unreadable date";
    return text;
}

/* Or OpenSSL would ask at the terminal. */
static char no_password[] = "";

static xpd_status_t parse_certificates(const char *flag, const char *path, const char *text,
                                       STACK_OF(X509) * list)
{
    BIO *from = BIO_new_mem_buf(text, -1);
    ERR_clear_error();
    for (X509 *cert; from && (cert = PEM_read_bio_X509(from, NULL, NULL, no_password));)
        if (!sk_X509_push(list, cert))
            X509_free(cert);
    BIO_free(from);
    bool whole = ERR_GET_REASON(ERR_peek_last_error()) == PEM_R_NO_START_LINE;
    ERR_clear_error();
    if (!whole)
        return xpd_fail(XPD_ERR_INVALID, "%s %s is cut short or damaged", flag, path);
    if (sk_X509_num(list) <= 0)
        return xpd_fail(XPD_ERR_INVALID, "%s %s holds no certificate in PEM", flag, path);
    return XPD_OK;
}

static xpd_status_t use_chain(xpd_tls_t *tls, STACK_OF(X509) * chain)
{
    const char *path = tls->flags->cert;
    char date[XPD_TLS_DATE_TEXT];
    XPD_TRY(parse_certificates("--tls-cert", path, tls->cert, chain));
    X509 *own = sk_X509_value(chain, 0);
    if (X509_cmp_current_time(X509_get0_notAfter(own)) <= 0)
        return xpd_fail(XPD_ERR_INVALID, "--tls-cert %s expired at %s", path,
                        xpd_tls_date(X509_get0_notAfter(own), date));
    if (X509_cmp_current_time(X509_get0_notBefore(own)) >= 0)
        return xpd_fail(XPD_ERR_INVALID, "--tls-cert %s is not valid until %s", path,
                        xpd_tls_date(X509_get0_notBefore(own), date));
    bool usable = SSL_CTX_use_certificate(tls->context, own) == 1;
    for (int i = 1; usable && i < sk_X509_num(chain); i++)
        usable = SSL_CTX_add1_chain_cert(tls->context, sk_X509_value(chain, i)) == 1;
    if (!usable)
        return xpd_fail(XPD_ERR_INVALID, "cannot use --tls-cert %s: %s", path, xpd_tls_reason());
    return XPD_OK;
}

static xpd_status_t use_key(xpd_tls_t *tls)
{
    BIO *from = BIO_new_mem_buf(tls->key, -1);
    EVP_PKEY *key = from ? PEM_read_bio_PrivateKey(from, NULL, NULL, no_password) : NULL;
    BIO_free(from);
    xpd_status_t status = XPD_OK;
    if (!key)
        status = xpd_fail(XPD_ERR_INVALID, "--tls-key %s %s", tls->flags->key,
                          strstr(tls->key, "ENCRYPTED") ? "has a password, which it must not"
                                                        : "holds no whole private key in PEM");
    else if (X509_check_private_key(SSL_CTX_get0_certificate(tls->context), key) != 1 ||
             SSL_CTX_use_PrivateKey(tls->context, key) != 1)
        status = xpd_fail(XPD_ERR_INVALID, "--tls-key %s is not the key of --tls-cert %s",
                          tls->flags->key, tls->flags->cert);
    EVP_PKEY_free(key);
    ERR_clear_error();
    return status;
}

static xpd_status_t use_authorities(xpd_tls_t *tls, STACK_OF(X509) * list)
{
    XPD_TRY(parse_certificates("--tls-ca", tls->flags->ca, tls->ca, list));
    for (int i = 0; i < sk_X509_num(list); i++)
        if (X509_STORE_add_cert(SSL_CTX_get_cert_store(tls->context), sk_X509_value(list, i)) != 1)
            return xpd_fail(XPD_ERR_INVALID, "cannot use --tls-ca %s: %s", tls->flags->ca,
                            xpd_tls_reason());
    return XPD_OK;
}

static xpd_status_t use_certificates(xpd_tls_t *tls,
                                     xpd_status_t (*use)(xpd_tls_t *, STACK_OF(X509) *))
{
    STACK_OF(X509) *list = sk_X509_new_null();
    xpd_status_t status =
        list ? use(tls, list) : xpd_fail(XPD_ERR_NO_MEMORY, "no memory for certificates");
    sk_X509_pop_free(list, X509_free);
    return status;
}

xpd_status_t xpd_tls_parse(xpd_tls_t *tls)
{
    tls->context = SSL_CTX_new(TLS_method());
    if (!tls->context)
        return xpd_fail(XPD_ERR_SYSTEM, "cannot start TLS: %s", xpd_tls_reason());
    SSL_CTX_set_min_proto_version(tls->context, TLS1_2_VERSION);
    SSL_CTX_set_verify(tls->context, SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT, NULL);
    XPD_TRY(use_certificates(tls, use_chain));
    XPD_TRY(use_key(tls));
    return use_certificates(tls, use_authorities);
}

void xpd_tls_free(xpd_tls_t *tls)
{
    if (tls->key)
        explicit_bzero(tls->key, strlen(tls->key));
    free(tls->cert);
    free(tls->key);
    free(tls->ca);
    SSL_CTX_free(tls->context);
    *tls = (xpd_tls_t){0};
}

/* A name that is cut or mended might equal another's. */
static void copy_name(const ASN1_STRING *from, char name[XPD_TLS_NAME_TEXT])
{
    unsigned char *text = NULL;
    int length = ASN1_STRING_to_UTF8(&text, from);
    snprintf(name, XPD_TLS_NAME_TEXT, "%s", length > 0 ? (char *)text : "");
    xpd_make_printable(name);
    if (length > 0 && (strlen(name) != (size_t)length || strcmp(name, (char *)text) != 0))
        name[0] = '\0';
    OPENSSL_free(text);
}

bool xpd_tls_name_at(X509 *cert, int index, char name[XPD_TLS_NAME_TEXT])
{
    GENERAL_NAMES *names = X509_get_ext_d2i(cert, NID_subject_alt_name, NULL, NULL);
    int count = 0;
    for (int i = 0; i < sk_GENERAL_NAME_num(names) && count <= index; i++) {
        int type;
        const void *value = GENERAL_NAME_get0_value(sk_GENERAL_NAME_value(names, i), &type);
        if ((type == GEN_DNS || type == GEN_URI || type == GEN_EMAIL) && count++ == index)
            copy_name(value, name);
    }
    GENERAL_NAMES_free(names);
    if (count || index)
        return count > index;
    const X509_NAME *subject = X509_get_subject_name(cert);
    int common = X509_NAME_get_index_by_NID(subject, NID_commonName, -1);
    if (common >= 0)
        copy_name(X509_NAME_ENTRY_get_data(X509_NAME_get_entry(subject, common)), name);
    return common >= 0;
}

bool xpd_tls_is_daemon(X509 *cert, const char *name)
{
    /* As in gRPC, the common name counts only where there is no alternative name of any kind. */
    unsigned flags = X509_CHECK_FLAG_NO_WILDCARDS;
    if (X509_get_ext_by_NID(cert, NID_subject_alt_name, -1) >= 0)
        flags |= X509_CHECK_FLAG_NEVER_CHECK_SUBJECT;
    return X509_check_host(cert, name, 0, flags, NULL) == 1;
}
