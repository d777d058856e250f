/* Copies of rows between members, in any memory. Those on a proxy's own GPU overlap. */
#include "server/pools/proxy.h"

#include <string.h>

static const xpd_gpu_t *gpu_of(const xpd_proxy_t *proxy)
{
    return proxy->member->group->network.direct ? proxy->member->gpu : NULL;
}

xpd_rows_at_t xpd_proxy_rows(const xpd_proxy_t *proxy, char *at)
{
    return (xpd_rows_at_t){at, gpu_of(proxy)};
}

static xpd_status_t await_copies(const xpd_gpu_t *gpu)
{
    int entered = xpd_gpu_enter(gpu);
    xpd_status_t status = XPD_CUDA(StreamSynchronize, XPD_CU_STREAM_PER_THREAD);
    xpd_gpu_exit(gpu, entered);
    return status;
}

xpd_status_t xpd_proxy_copy(xpd_proxy_t *proxy, xpd_rows_at_t to, xpd_rows_at_t from, size_t bytes)
{
    const xpd_gpu_t *own = gpu_of(proxy), *gpu = own ? own : to.gpu ? to.gpu : from.gpu;
    if (!gpu) {
        memcpy(to.at, from.at, bytes);
        return XPD_OK;
    }
    uint64_t target = (uint64_t)to.at, source = (uint64_t)from.at;
    int entered = xpd_gpu_enter(gpu);
    /* Neither GPU maps the other's memory, so the driver finds the way. */
    xpd_status_t status =
        to.gpu && from.gpu && to.gpu != from.gpu
            ? XPD_CUDA(MemcpyPeerAsync, target, to.gpu->context, source, from.gpu->context, bytes,
                       XPD_CU_STREAM_PER_THREAD)
            : XPD_CUDA(MemcpyAsync, target, source, bytes, XPD_CU_STREAM_PER_THREAD);
    xpd_gpu_exit(gpu, entered);
    XPD_TRY(status);
    proxy->copying = own;
    return own ? XPD_OK : await_copies(gpu);
}

xpd_status_t xpd_proxy_settle(xpd_proxy_t *proxy, xpd_status_t status)
{
    xpd_status_t copied = proxy->copying ? await_copies(gpu_of(proxy)) : XPD_OK;
    proxy->copying = false;
    return status == XPD_OK ? copied : status;
}
