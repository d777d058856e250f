/* gRPC does not tell why TLS failed, so a call that failed is followed by a handshake of ours. */
#ifndef XPD_CLIENT_CTL_HANDSHAKE_H
#define XPD_CLIENT_CTL_HANDSHAKE_H

#include "proto/rpc_tls.h"

/*
 * Fails with the cause if TLS is to blame, and otherwise leaves the thread's error alone. `tls` is
 * NULL after a call in plaintext.
 */
xpd_status_t xpd_ctl_blame_tls(const xpd_address_t *address, const xpd_tls_t *tls,
                               double timeout_s);

#endif
