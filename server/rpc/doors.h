/*
 * One gRPC server for each access, on one queue. None has a port: a gate hands each connection to
 * the server of its access. So a call's access is that of the server on which it arrives, and no
 * kind of caller can use up another's allowance.
 */
#ifndef XPD_SERVER_RPC_DOORS_H
#define XPD_SERVER_RPC_DOORS_H

#include "proto/rpc_wire.h"
#include "server/rpc/access.h"

typedef struct {
    char address[72];             /* HOST:PORT, numeric. */
    char name[XPD_TLS_NAME_TEXT]; /* Its certificate's first, or empty. */
    xpd_client_t client;
} xpd_origin_t;

/* Starts them. */
void xpd_doors_open(grpc_completion_queue *queue);
grpc_server *xpd_door(xpd_access_t access);
void xpd_doors_cancel_calls(void);
/* Once they have shut down. */
void xpd_doors_destroy(void);

/* Gives a socket that leads to that server. Not after its shutdown has begun. */
xpd_status_t xpd_door_connect(xpd_access_t access, const xpd_origin_t *origin, int *socket);
/* What was given for the call's connection. */
xpd_origin_t xpd_door_origin(grpc_call *call);
/* xpd_access_check(), for that connection. */
xpd_status_t xpd_door_check(grpc_call *call, xpd_access_t held, xpd_access_t needed);

#endif
