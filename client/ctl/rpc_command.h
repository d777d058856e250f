/* The frame of a command that makes one call and prints the reply: flags, errors and --json. */
#ifndef XPD_CLIENT_CTL_RPC_COMMAND_H
#define XPD_CLIENT_CTL_RPC_COMMAND_H

#include "client/ctl/rpc.h"

typedef struct {
    const char *about; /* For --help. */
    xpd_rpc_t rpc;
    void (*print)(const ProtobufCMessage *reply);
    /* Whether the reply earns exit status 0. If NULL, every reply does. */
    bool (*is_good)(const ProtobufCMessage *reply);
} xpd_rpc_command_t;

/* Returns the exit status. */
int xpd_ctl_run_rpc(const xpd_rpc_command_t *command, int argc, char **argv);

#endif
