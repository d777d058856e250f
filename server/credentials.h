/* The daemon's certificate, key and CAs, kept up to date with their files. */
#ifndef XPD_SERVER_CREDENTIALS_H
#define XPD_SERVER_CREDENTIALS_H

#include "rpc/tls.h"

/* Without TLS these three do nothing. */
xpd_status_t xpd_credentials_load(void);
xpd_status_t xpd_credentials_watch(void);
void xpd_credentials_stop(void);

/* NULL without TLS. No reload happens until they are released. */
const xpd_tls_t *xpd_credentials_hold(void);
void xpd_credentials_release(void);

/* Either end of a connection, before its handshake. NULL if there is no memory. */
SSL *xpd_credentials_attach(int socket);

/* When its certificate expires, in Unix seconds. 0 without TLS. */
int64_t xpd_credentials_expiry(void);

/* Rises with each reload. */
uint64_t xpd_credentials_serial(void);
/* Checks again a client that once passed its handshake. Fails with the bare reason. */
xpd_status_t xpd_credentials_recheck(const SSL *client);

#endif
