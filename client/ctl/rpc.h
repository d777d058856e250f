/* One gRPC call to a daemon. */
#ifndef XPD_CLIENT_CTL_RPC_H
#define XPD_CLIENT_CTL_RPC_H

#include "base/options.h"
#include "proto/rpc_wire.h"

typedef struct {
    const char *path;
    const ProtobufCMessage *request;
    const ProtobufCMessageDescriptor *reply_type;
} xpd_rpc_t;

/* Starts and stops gRPC. Free the reply with protobuf_c_message_free_unpacked(). */
xpd_status_t xpd_ctl_call(const xpd_address_t *address, double timeout_s, const xpd_rpc_t *rpc,
                          ProtobufCMessage **reply);

#endif
