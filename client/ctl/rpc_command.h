/* The frame of a command that makes one call and prints the reply: flags, errors and --json. */
#ifndef XPD_CLIENT_CTL_RPC_COMMAND_H
#define XPD_CLIENT_CTL_RPC_COMMAND_H

#include "client/ctl/rpc.h"
#include "client/ctl/usage.h"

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

#endif
