/* The daemon's certificate, key and CAs, kept up to date with their files. */
#ifndef XPD_SERVER_RPC_CREDENTIALS_H
#define XPD_SERVER_RPC_CREDENTIALS_H

#include "proto/rpc_client.h"

/* Without TLS these three do nothing. */
xpd_status_t xpd_credentials_load(void);
xpd_status_t xpd_credentials_watch(void);
void xpd_credentials_stop(void);

/* A channel to another daemon, by TLS if this one has it. See xpd_rpc_channel(). */
grpc_channel *xpd_credentials_dial(const char *address, int most_reply_bytes, int64_t connect_ns);

/* The serving end of a connection, before its handshake. NULL if there is no memory. */
SSL *xpd_credentials_accept(int socket);

/* Rises with each reload. */
uint64_t xpd_credentials_serial(void);
/* Checks again a client that once passed its handshake. Fails with the bare reason. */
xpd_status_t xpd_credentials_recheck(const SSL *client);

#endif
