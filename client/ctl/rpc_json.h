/* Replies as JSON. */
#ifndef XPD_CLIENT_CTL_RPC_JSON_H
#define XPD_CLIENT_CTL_RPC_JSON_H

#include "base/error.h"

#include <protobuf-c/protobuf-c.h>

/*
 * Prints every field under its name in the .proto file. Unlike protobuf's own mapping, it keeps
 * fields that have their default value, and writes 64-bit numbers as numbers.
 */
xpd_status_t xpd_ctl_print_message(const ProtobufCMessage *message);

#endif
