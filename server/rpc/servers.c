#include "server/rpc/access.h"

#include "base/wait.h"
#include "server/peers/peer.h"

#include <ctype.h>
#include <grpc/compression.h>
#include <grpc/grpc_posix.h>
#include <grpc/support/alloc.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>

static grpc_server *servers[XPD_ACCESSES];

/* By gRPC's descriptor, which is all that it knows of a connection. */
static struct {
    pthread_mutex_t lock;
    xpd_origin_t *list;
    size_t count;
} origins = {.lock = PTHREAD_MUTEX_INITIALIZER};

static grpc_server *create(xpd_allowance_t allowance)
{
    grpc_resource_quota *quota = grpc_resource_quota_create(NULL);
    grpc_resource_quota_resize(quota, allowance.memory_bytes);
    grpc_arg settings[] = {
        xpd_rpc_setting(GRPC_ARG_MAX_RECEIVE_MESSAGE_LENGTH, allowance.request_bytes),
        xpd_rpc_setting(GRPC_ARG_MAX_CONCURRENT_STREAMS, (int)allowance.calls),
        /* The limit on a request holds for its compressed size. */
        xpd_rpc_setting(GRPC_COMPRESSION_CHANNEL_ENABLED_ALGORITHMS_BITSET,
                        1 << GRPC_COMPRESS_NONE),
        xpd_rpc_setting(GRPC_ARG_ENABLE_PER_MESSAGE_DECOMPRESSION, 0),
        {.type = GRPC_ARG_POINTER,
         .key = GRPC_ARG_RESOURCE_QUOTA,
         .value.pointer = {quota, grpc_resource_quota_arg_vtable()}},
    };
    grpc_server *server = grpc_server_create(
        &(grpc_channel_args){sizeof settings / sizeof *settings, settings}, NULL);
    grpc_resource_quota_unref(quota);
    return server;
}

void xpd_servers_open(grpc_completion_queue *queue)
{
    for (xpd_access_t access = 0; access < XPD_ACCESSES; access++) {
        servers[access] = create(xpd_access_allowance(access));
        grpc_server_register_completion_queue(servers[access], queue, NULL);
        grpc_server_start(servers[access]);
    }
}

grpc_server *xpd_server_for(xpd_access_t access)
{
    return servers[access];
}

void xpd_servers_cancel_calls(void)
{
    for (xpd_access_t access = 0; access < XPD_ACCESSES; access++)
        grpc_server_cancel_all_calls(servers[access]);
}

void xpd_servers_destroy(void)
{
    for (xpd_access_t access = 0; access < XPD_ACCESSES; access++)
        grpc_server_destroy(servers[access]);
    gpr_free(origins.list);
}

static void note_origin(size_t fd, const xpd_origin_t *origin)
{
    XPD_HOLD(&origins.lock);
    if (fd >= origins.count) {
        origins.count = 2 * fd + 1;
        origins.list = gpr_realloc(origins.list, origins.count * sizeof *origin);
    }
    origins.list[fd] = *origin;
}

/* gRPC 1.51 calls a peer "fd:12", and later ones give its address. So that ends in the same. */
static void name_peer(int own, int theirs)
{
    struct sockaddr_un name = {.sun_family = AF_UNIX};
    int length = snprintf(name.sun_path + 1, sizeof name.sun_path - 1, "expertd-%" PRIx64 "-%d",
                          xpd_random_id(), theirs);
    (void)!bind(own, (struct sockaddr *)&name, offsetof(struct sockaddr_un, sun_path) + 1 + length);
}

xpd_status_t xpd_servers_connect(xpd_access_t access, const xpd_origin_t *origin, int *socket)
{
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends) != 0)
        return xpd_fail(XPD_ERR_SYSTEM, "cannot make a pair of sockets: %m");
    name_peer(ends[0], ends[1]);
    note_origin((size_t)ends[1], origin);
    grpc_server_credentials *plaintext = grpc_insecure_server_credentials_create();
    grpc_server_add_channel_from_fd(servers[access], ends[1], plaintext);
    grpc_server_credentials_release(plaintext);
    *socket = ends[0];
    return XPD_OK;
}

static size_t descriptor_of(grpc_call *call)
{
    char *peer = grpc_call_get_peer(call), *digits = peer + strlen(peer);
    while (digits > peer && isdigit(digits[-1]))
        digits--;
    size_t fd = *digits ? strtoul(digits, NULL, 10) : SIZE_MAX;
    gpr_free(peer);
    return fd;
}

xpd_origin_t xpd_origin_of(grpc_call *call)
{
    size_t fd = descriptor_of(call);
    XPD_HOLD(&origins.lock);
    return fd < origins.count ? origins.list[fd] : (xpd_origin_t){.address = "unknown"};
}

xpd_status_t xpd_origin_check(grpc_call *call, xpd_access_t held, xpd_access_t needed)
{
    size_t fd = descriptor_of(call);
    XPD_HOLD(&origins.lock);
    return xpd_access_check(held, needed,
                            fd < origins.count ? &origins.list[fd].client : &(xpd_tcp_client_t){0});
}
