/*
 * Given a name, gRPC is content with any one of its addresses, so a second daemon would take
 * localhost's IPv6 port beside the first one's IPv4 port. Nor does it tell why a bind failed. So it
 * gets numeric addresses, each of which has been tried.
 */
#include "server/rpc/port.h"

#include "server/port.h"

#include <errno.h>
#include <grpc/grpc_security.h>
#include <unistd.h>

static int take(int socket, xpd_address_t *numeric, void *server)
{
    close(socket);
    char text[XPD_ADDRESS_TEXT];
    grpc_server_credentials *plaintext = grpc_insecure_server_credentials_create();
    numeric->port = grpc_server_add_http2_port(server, xpd_address_text(numeric, text), plaintext);
    grpc_server_credentials_release(plaintext);
    /* It was free a moment ago, so another process has just taken it. */
    return numeric->port ? 0 : EADDRINUSE;
}

xpd_status_t xpd_rpc_bind(grpc_server *server, xpd_address_t *address)
{
    return xpd_port_bind("--listen", address, take, server);
}
