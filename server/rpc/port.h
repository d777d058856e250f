/* Binding the gRPC port, with a cause when that fails. */
#ifndef XPD_SERVER_RPC_PORT_H
#define XPD_SERVER_RPC_PORT_H

#include "base/options.h"

#include <grpc/grpc.h>

/* Binds every address of the host that this node has, and replaces port 0 with the one picked. */
xpd_status_t xpd_rpc_bind(grpc_server *server, xpd_address_t *address);

#endif
