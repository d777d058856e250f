/* What both ends of a gRPC call need: the library's start, and messages as its buffers. */
#ifndef XPD_RPC_WIRE_H
#define XPD_RPC_WIRE_H

#include <grpc/grpc.h>
#include <grpc/grpc_security.h>
#if __has_include(<grpc/credentials.h>) /* Where later versions declare part of that. */
#include <grpc/credentials.h>
#endif
#include <protobuf-c/protobuf-c.h>

#define XPD_CONTROL_SERVICE "expertd.v1.Control"
#define XPD_STATUS_PATH "/" XPD_CONTROL_SERVICE "/Status"
#define XPD_STATS_PATH "/" XPD_CONTROL_SERVICE "/Stats"
#define XPD_RECORDS_PATH "/" XPD_CONTROL_SERVICE "/Records"
#define XPD_EVENTS_PATH "/" XPD_CONTROL_SERVICE "/Events"
#define XPD_PROBE_PATH "/" XPD_CONTROL_SERVICE "/Probe"
#define XPD_INSPECT_PATH "/" XPD_CONTROL_SERVICE "/Inspect"
#define XPD_DRAIN_PATH "/" XPD_CONTROL_SERVICE "/Drain"
#define XPD_EVICT_PATH "/" XPD_CONTROL_SERVICE "/Evict"
#define XPD_SYNC_PATH "/expertd.v1.Peer/Sync"
#define XPD_HEALTH_CHECK_PATH "/grpc.health.v1.Health/Check"

/* A file of records is this line, and then one packed Report. */
#define XPD_DUMP_HEADER "expertd records 1\n"

/*
 * Starts gRPC, silent unless $GRPC_VERBOSITY is set. Call it before any other thread is busy, and
 * never before a fork: the child's calls would hang. grpc_shutdown() undoes it.
 */
void xpd_rpc_init(void);

grpc_arg xpd_rpc_setting(const char *name, int value);
/* A deadline, `ns` from now. */
gpr_timespec xpd_rpc_after(int64_t ns);

grpc_byte_buffer *xpd_rpc_pack(const ProtobufCMessage *message);
/* NULL if the bytes are no such message. Free it with protobuf_c_message_free_unpacked(). */
ProtobufCMessage *xpd_rpc_unpack(const ProtobufCMessageDescriptor *type, grpc_byte_buffer *buffer);

/* Copies as much of the slice as fits, made printable. */
const char *xpd_rpc_slice_text(grpc_slice slice, char *text, size_t bytes);

#endif
