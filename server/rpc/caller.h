/* Calls Sync on every contact: at each change of this daemon's state, and as a heartbeat. */
#ifndef XPD_SERVER_RPC_CALLER_H
#define XPD_SERVER_RPC_CALLER_H

#include "proto/rpc_client.h"

#define XPD_MAX_STATE_BYTES (64 << 20)

/* A channel to another daemon, by TLS if this one has it. See xpd_rpc_channel(). */
grpc_channel *xpd_caller_dial(const char *address, int most_reply_bytes, int64_t connect_ns);

/* Tries again at once the contacts whose last call failed. */
void xpd_caller_retry(void);

/* Calls `visit` on each of those, under a lock. */
void xpd_caller_visit_failures(void (*visit)(const char *address, const char *fault, void *),
                               void *context);

#endif
