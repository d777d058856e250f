/* Who may call what, and how much each kind of caller may take. */
#ifndef XPD_SERVER_RPC_ACCESS_H
#define XPD_SERVER_RPC_ACCESS_H

#include "base/error.h"
#include "base/options.h"
#include "rpc/client.h"
#include "rpc/tls.h"
#include "rpc/wire.h"

#include <netinet/in.h>
#include <sys/types.h>

/* access.c */
typedef struct {
    struct in6_addr host; /* IPv4 comes mapped. */
    uint16_t port;
} xpd_tcp_end_t;

/* What a connection holds, from its start; and what a method needs. */
typedef enum {
    XPD_ACCESS_HEALTH,
    XPD_ACCESS_READ,
    XPD_ACCESS_ADMIN,
    XPD_ACCESS_PEER,
    XPD_ACCESS_FULL, /* Both of those. */
    XPD_ACCESSES
} xpd_access_t;

typedef struct {
    uint32_t connections, calls;
    int request_bytes;
    size_t memory_bytes; /* gRPC's own, for connections and what they have sent. */
} xpd_allowance_t;

/* For all callers with that access together. */
xpd_allowance_t xpd_access_allowance(xpd_access_t access);

typedef struct {
    xpd_tcp_end_t from, to;
    bool is_own_user; /* It was found to be root's or the daemon's user's. Finding that is slow. */
} xpd_tcp_client_t;

/* The error follows the method's name in a sentence. */
xpd_status_t xpd_access_check(xpd_access_t held, xpd_access_t needed, xpd_tcp_client_t *client);

/* Of a client whose certificate has been verified. */
xpd_access_t xpd_access_by_certificate(X509 *cert);
/* Of a plaintext client on --listen. IPv4 addresses come mapped. */
xpd_access_t xpd_access_by_address(const struct in6_addr *from, const struct in6_addr *to);

/*
 * servers.c
 * One gRPC server for each access, on one queue. None has a port: a gate hands each connection to
 * the server of its access. So a call's access is that of the server on which it arrives, and no
 * kind of caller can use up another's allowance.
 */
typedef struct {
    char address[72];             /* HOST:PORT, numeric. */
    char name[XPD_TLS_NAME_TEXT]; /* Its certificate's first, or empty. */
    xpd_tcp_client_t client;
} xpd_origin_t;

/* Starts them. */
void xpd_servers_open(grpc_completion_queue *queue);
grpc_server *xpd_server_for(xpd_access_t access);
void xpd_servers_cancel_calls(void);
/* Once they have shut down. */
void xpd_servers_destroy(void);

/* Gives a socket that leads to that server. Not after its shutdown has begun. */
xpd_status_t xpd_servers_connect(xpd_access_t access, const xpd_origin_t *origin, int *socket);
/* What was given for the call's connection. */
xpd_origin_t xpd_origin_of(grpc_call *call);
/* xpd_access_check(), for that connection. */
xpd_status_t xpd_origin_check(grpc_call *call, xpd_access_t held, xpd_access_t needed);

/*
 * gate.c
 * A port: a thread that accepts connections, does their TLS, and passes each to the server of its
 * access, or gives it to the stream transport. gRPC 1.51 could do the first two, but it cannot
 * limit connections, never accepts again once it has run out of descriptors, and keeps a client
 * whose certificate has lapsed.
 */
typedef struct xpd_gate xpd_gate_t;

typedef enum { XPD_GATE_MAIN, XPD_GATE_HEALTH, XPD_GATE_STREAM, XPD_GATES } xpd_gate_kind_t;

/* Replaces port 0 with the one picked. Free the gate even after a failure. */
xpd_status_t xpd_gate_open(xpd_address_t *address, xpd_gate_kind_t kind, xpd_gate_t **opened);

/* These take NULL too. After the first, no more connections are handed to gRPC. */
void xpd_gate_shut(xpd_gate_t *gate);
/* Passes on what gRPC has left to say, as far as that needs no wait, and closes every socket. */
void xpd_gate_free(xpd_gate_t *gate);

/* sync.c: calls Sync on every contact, at each change of state and as a heartbeat. */
#define XPD_MAX_STATE_BYTES (64 << 20)

/* A channel to another daemon, by TLS if this one has it. See xpd_rpc_channel(). */
grpc_channel *xpd_caller_dial(const char *address, int most_reply_bytes, int64_t connect_ns);

/* Calls `visit` on each contact whose last call failed, under a lock. */
void xpd_caller_visit_failures(void (*visit)(const char *address, const char *fault, void *),
                               void *context);

#endif
