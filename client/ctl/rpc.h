/* One gRPC call to a daemon. */
#ifndef XPD_CLIENT_CTL_RPC_H
#define XPD_CLIENT_CTL_RPC_H

#include "base/error.h"
#include "base/options.h"
#include "client/ctl/commands.h"
#include "proto/message.h"
#include "rpc/tls.h"
#include "rpc/wire.h"

#include <expertd.pb-c.h>
#include <protobuf-c/protobuf-c.h>

/* rpc.c */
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

/* handshake.c: gRPC does not tell why TLS failed, so a call that failed is followed by a handshake
 * of ours. */
/*
 * Fails with the cause if TLS is to blame, and otherwise leaves the thread's error alone. `tls` is
 * NULL after a call in plaintext.
 */
xpd_status_t xpd_ctl_blame_tls(const xpd_address_t *address, const xpd_tls_t *tls,
                               double timeout_s);

/* rpc_command.c: the frame of a command that makes one call and prints the reply: flags, errors and
 * --json. */
typedef struct {
    const char *about; /* For --help. */
    xpd_rpc_t rpc;
    void (*print)(const ProtobufCMessage *reply);
    /* Whether the reply earns exit status 0. If NULL, every reply does. */
    bool (*is_good)(const ProtobufCMessage *reply);
} xpd_rpc_command_t;

typedef struct {
    xpd_address_t address;
    double timeout_s;
    bool timeout_given, json;
} xpd_rpc_flags_t;

/*
 * Reads --addr, --timeout, --json, --help, TLS's flags and the command's `own`, which may be NULL.
 * Returns -1 to go on, or else the exit status, having printed the help or the error.
 */
int xpd_rpc_flags_read(xpd_rpc_flags_t *read, const xpd_option_t *own, const char *about, int argc,
                       char **argv);

/* Returns the exit status. */
int xpd_ctl_run_rpc(const xpd_rpc_command_t *command, int argc, char **argv);

/* rpc_json.c: replies as JSON. */
/*
 * Prints every field under its name in the .proto file. Unlike protobuf's own mapping, it keeps
 * fields that have their default value, and writes 64-bit numbers as numbers.
 */
xpd_status_t xpd_ctl_print_message(const ProtobufCMessage *message);

/* status_network.c: the part of expertctl status that shows peers, rails and NICs. */
/* Prints nothing for a daemon without --peers. */
void xpd_ctl_print_network(const Expertd__V1__StatusResponse *status);

#endif
