/* One gRPC call to a daemon. */
#ifndef XPD_CLIENT_CTL_RPC_H
#define XPD_CLIENT_CTL_RPC_H

#include "base/options.h"
#include "proto/message.h"
#include "proto/rpc_tls.h"
#include "proto/rpc_wire.h"

/* Each call reads the files. */
extern xpd_tls_flags_t xpd_ctl_tls;

/* Entries for a table of options: --addr, and the flags that set xpd_ctl_tls. */
/* clang-format off */
#define XPD_TARGET_OPTIONS(addr)                                                                   \
    {"addr", XPD_OPTION_TEXT, addr, "HOST:PORT",                                                   \
     "The daemon's gRPC address. Default: " XPD_DEFAULT_ADDRESS, .variable = true},                \
    XPD_TLS_OPTIONS(&xpd_ctl_tls)
/* clang-format on */

/* Checks --addr and the flags of TLS. */
xpd_status_t xpd_ctl_check_target(const char *addr, xpd_address_t *address);

typedef struct {
    const char *path;
    const ProtobufCMessage *request;
    const ProtobufCMessageDescriptor *reply_type;
} xpd_rpc_t;

/*
 * Starts and stops gRPC. Free the reply with protobuf_c_message_free_unpacked(). A caller that may
 * not make the call gets XPD_ERR_DENIED.
 */
xpd_status_t xpd_ctl_call(const xpd_address_t *address, double timeout_s, const xpd_rpc_t *rpc,
                          ProtobufCMessage **reply);

/* Likewise for a stream, which has no deadline. Passes each reply to `take`. */
xpd_status_t xpd_ctl_stream(const xpd_address_t *address, const xpd_rpc_t *rpc,
                            xpd_status_t (*take)(const ProtobufCMessage *reply));

#endif
