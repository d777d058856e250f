/*
 * The daemon executor: a thread for each rank takes jobs off its ring, and starts a publish when
 * its slot is free and a collect when its flags are up. So no kernel waits, and a stalled group
 * costs only sleeping threads. In a pool the thread also runs the rank's proxy, under either
 * executor.
 */
#ifndef XPD_SERVER_EXECUTORS_EXECUTOR_H
#define XPD_SERVER_EXECUTORS_EXECUTOR_H

#include "base/region.h"
#include "server/state/group.h"
#include "server/tenants/tenant.h"

#include <stdatomic.h>

/*
 * buffers.c
 * One rank's buffers. The connection's thread adds and retires them. Only the thread
 * that runs the rank's kernels unmaps one, so none goes from under a kernel.
 */
typedef struct {
    const xpd_gpu_t *gpu; /* NULL for host memory. */
    xpd_tenant_t *tenant;
    atomic_bool any_retired;
    atomic_uchar states[XPD_MAX_BUFFERS];
    bool clients_own[XPD_MAX_BUFFERS];
    xpd_mapping_t mappings[XPD_MAX_BUFFERS];
} xpd_buffers_t;

/* Takes the client's region, or makes a zeroed one if `*fd` is -1. The caller closes `*fd`. */
xpd_status_t xpd_buffers_add(xpd_buffers_t *buffers, uint64_t bytes, xpd_region_t *region, int *fd);
/* Maps a buffer that a rank has kept from an earlier daemon. The descriptor stays the caller's. */
xpd_status_t xpd_buffers_inherit(xpd_buffers_t *buffers, const xpd_region_t *region, int fd);
/* Ignores a number that is not in use. */
void xpd_buffers_retire(xpd_buffers_t *buffers, uint32_t number);
/* Unmaps the retired buffers, or all. */
void xpd_buffers_reap(xpd_buffers_t *buffers, bool all);

/* Turns a reference to `bytes` bytes into an address. */
xpd_status_t xpd_buffers_resolve(const xpd_buffers_t *buffers, uint64_t *at, uint64_t bytes);

/* executor.c */
typedef struct xpd_rank_executor xpd_rank_executor_t;

xpd_status_t xpd_executor_start(xpd_member_t *member, xpd_buffers_t *buffers,
                                xpd_rank_executor_t **started);
/* Returns when no kernel of the rank runs any more. NULL is ignored. */
void xpd_executor_stop(xpd_rank_executor_t *executor);

#endif
