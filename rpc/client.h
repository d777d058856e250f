/* The calling end of a gRPC call, for expertctl and for daemons that call their peers. */
#ifndef XPD_RPC_CLIENT_H
#define XPD_RPC_CLIENT_H

#include "base/error.h"
#include "rpc/tls.h"
#include "rpc/wire.h"

typedef struct {
    grpc_call *call; /* NULL unless one is under way. */
    grpc_metadata_array headers, trailers;
    grpc_byte_buffer *request, *reply;
    grpc_status_code code;
    grpc_slice cause;
    int64_t deadline;
} xpd_rpc_exchange_t;

/*
 * A channel to HOST:PORT, with a connection of its own. Without `tls` it is plaintext. With it, the
 * server must have a daemon's certificate, whatever its address. Only its flags need outlive this.
 * Let `connect_ns` be no longer than the channel will last: gRPC 1.51 leaks a connection whose
 * server first answers after that, as a frozen daemon does.
 */
grpc_channel *xpd_rpc_channel(const char *address, const xpd_tls_t *tls, int most_reply_bytes,
                              int64_t connect_ns);

/* When the call is over, the queue gives `exchange` as its tag. */
void xpd_rpc_exchange_start(xpd_rpc_exchange_t *exchange, grpc_channel *channel,
                            grpc_completion_queue *queue, const char *path,
                            const ProtobufCMessage *request, int64_t timeout_ns);

/* Then gives the reply, or fails with the bare cause and leaves gRPC's status in `code`. */
xpd_status_t xpd_rpc_exchange_finish(xpd_rpc_exchange_t *exchange,
                                     const ProtobufCMessageDescriptor *type,
                                     ProtobufCMessage **reply);

/* Passes each reply of a stream to `take`, until either fails or the stream ends. No deadline. */
xpd_status_t xpd_rpc_stream(grpc_channel *channel, const char *path,
                            const ProtobufCMessage *request, const ProtobufCMessageDescriptor *type,
                            xpd_status_t (*take)(const ProtobufCMessage *reply));

#endif
