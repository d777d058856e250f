/* The daemon's gRPC side, as the rest of the daemon sees it. There is one in a process. */
#ifndef XPD_SERVER_RPC_SERVER_H
#define XPD_SERVER_RPC_SERVER_H

#include "base/options.h"

/* Serves on a thread of its own, and replaces port 0 with the one picked. */
xpd_status_t xpd_rpc_start(xpd_address_t *address);

/* For good, as the daemon begins to stop. Tells those who watch its health. */
void xpd_rpc_turn_unready(void);
/* Tells them of a change that was made elsewhere. */
void xpd_rpc_tell_health(void);

/* Ends open calls with UNAVAILABLE and frees the port. No client can hold it up for long. */
void xpd_rpc_stop(void);

/* Starts calling the peers. `port` is this daemon's, and the default for theirs. */
xpd_status_t xpd_rpc_call_peers(int32_t port);
/* Gives them a moment to hear the latest state, and stops. Does nothing if it has not started. */
void xpd_rpc_hang_up_on_peers(void);

#endif
