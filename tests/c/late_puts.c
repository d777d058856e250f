/*
 * Preloaded into a daemon with one RDMA rail, it holds each put back for a millisecond, so that
 * messages overtake it as they could on another lane. It logs each. With $LOSE_PUT, that many
 * whole pieces go, and the next is lost with its flag. The put after those then fails.
 */
#include "proto/wire.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>
#include <time.h>
#include <ucp/api/ucp.h>

#define REAL(call) (__extension__(__typeof__(&(call))) dlsym(RTLD_NEXT, #call))

typedef struct put {
    STAILQ_ENTRY(put) link;
    double due;
    ucp_ep_h endpoint; /* NULL once it is closed. */
    ucp_rkey_h key;
    uint64_t address;
    size_t bytes;
    char data[];
} put_t;

static _Thread_local STAILQ_HEAD(, put) held;

static double seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

ucs_status_ptr_t ucp_put_nbx(ucp_ep_h ep, const void *buffer, size_t count, uint64_t remote_addr,
                             ucp_rkey_h rkey, const ucp_request_param_t *param)
{
    (void)param;
    static long pieces, losing;
    const char *lose = getenv("LOSE_PUT");
    if (lose && count == XPD_PIECE_BYTES && pieces++ == strtol(lose, NULL, 10))
        losing = 3;
    if (losing)
        return --losing ? NULL : UCS_STATUS_PTR(UCS_ERR_IO_ERROR);
    put_t *put = malloc(sizeof *put + count);
    if (!put)
        abort();
    *put = (put_t){{NULL}, seconds() + 1e-3, ep, rkey, remote_addr, count};
    memcpy(put->data, buffer, count);
    if (STAILQ_EMPTY(&held))
        STAILQ_INIT(&held);
    STAILQ_INSERT_TAIL(&held, put, link);
    fprintf(stderr, "holding a put of %zu bytes back\n", count);
    return NULL;
}

/* Held puts still need their keys. */
void ucp_rkey_destroy(ucp_rkey_h rkey)
{
    (void)rkey;
}

ucs_status_ptr_t ucp_ep_close_nbx(ucp_ep_h ep, const ucp_request_param_t *param)
{
    for (put_t *put = STAILQ_FIRST(&held); put; put = STAILQ_NEXT(put, link))
        put->endpoint = put->endpoint == ep ? NULL : put->endpoint;
    return REAL(ucp_ep_close_nbx)(ep, param);
}

static void on_put(void *request, ucs_status_t status, void *put)
{
    (void)status;
    ucp_request_free(request);
    free(put);
}

unsigned ucp_worker_progress(ucp_worker_h worker)
{
    for (put_t *put; (put = STAILQ_FIRST(&held)) && put->due < seconds();) {
        STAILQ_REMOVE_HEAD(&held, link);
        const ucp_request_param_t request = {.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK |
                                                             UCP_OP_ATTR_FIELD_USER_DATA,
                                             .cb.send = on_put,
                                             .user_data = put};
        if (!put->endpoint ||
            !UCS_PTR_IS_PTR(REAL(ucp_put_nbx)(put->endpoint, put->data, put->bytes, put->address,
                                              put->key, &request)))
            free(put);
    }
    return REAL(ucp_worker_progress)(worker) + !STAILQ_EMPTY(&held);
}
