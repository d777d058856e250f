/* The daemon's gRPC server, as the rest of the daemon sees it. There is one in a process. */
#ifndef XPD_SERVER_RPC_SERVER_H
#define XPD_SERVER_RPC_SERVER_H

#include "base/options.h"

/* What the status call tells of the daemon itself. */
typedef struct {
    const char *node, *socket, *cpu_kernels;
    bool cuda_kernels;
} xpd_identity_t;

/*
 * Serves on a thread of its own, and replaces port 0 with the one picked. Call it before any other
 * thread exists. `identity` must last until xpd_rpc_stop().
 */
xpd_status_t xpd_rpc_start(xpd_address_t *address, const xpd_identity_t *identity);

/* Sets what health checks answer, at first true, and tells those who watch. */
void xpd_rpc_set_serving(bool serving);

/* Ends open calls with UNAVAILABLE and frees the port. No client can hold it up for long. */
void xpd_rpc_stop(void);

#endif
