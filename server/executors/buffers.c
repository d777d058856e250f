#include "server/executors/buffers.h"

#include <inttypes.h>
#include <unistd.h>

/* Each change of state hands the mapping to the other thread; the default ordering covers that. */
enum { EMPTY, LIVE, RETIRED };

#define MAX_BYTES (((uint64_t)1 << (XPD_REFERENCE_SHIFT - 1)))

static xpd_memory_t memory_of(const xpd_buffers_t *buffers)
{
    return buffers->gpu ? XPD_MEMORY_GPU : XPD_MEMORY_HOST;
}

static xpd_status_t make(const xpd_buffers_t *buffers, xpd_mapping_t *mapping, uint64_t bytes,
                         int *fd)
{
    XPD_TRY(xpd_region_create(memory_of(buffers), buffers->gpu, bytes, "buffer", fd));
    xpd_status_t status = xpd_mapping_single(mapping, memory_of(buffers), buffers->gpu, bytes, *fd);
    if (status == XPD_OK && buffers->gpu)
        status = xpd_gpu_write(buffers->gpu, mapping->base, NULL, bytes);
    if (status != XPD_OK) {
        xpd_mapping_close(mapping);
        close(*fd);
    }
    return status;
}

/* For a buffer that has been charged to the tenant, once its mapping has succeeded or failed. */
static xpd_status_t settle(xpd_buffers_t *buffers, uint32_t index, uint64_t bytes,
                           xpd_status_t status)
{
    if (status == XPD_OK)
        buffers->states[index] = LIVE;
    else
        xpd_quota_return(buffers->tenant, XPD_QUOTA_MEMORY, bytes);
    return status;
}

xpd_status_t xpd_buffers_add(xpd_buffers_t *buffers, uint64_t bytes, xpd_region_t *region, int *fd)
{
    if (bytes > MAX_BYTES)
        return xpd_fail(XPD_ERR_NO_MEMORY, "cannot allocate %" PRIu64 " bytes for a buffer", bytes);
    uint32_t index = 0;
    while (index < XPD_MAX_BUFFERS && buffers->states[index] != EMPTY)
        index++;
    if (index == XPD_MAX_BUFFERS)
        return xpd_fail(XPD_ERR_NO_MEMORY, "this rank already has the most buffers allowed, %d",
                        XPD_MAX_BUFFERS);

    xpd_memory_t memory = memory_of(buffers);
    bytes = xpd_region_size(memory, bytes);
    XPD_TRY(xpd_quota_take(buffers->tenant, XPD_QUOTA_MEMORY, bytes, "a buffer"));
    XPD_TRY(settle(buffers, index, bytes, make(buffers, &buffers->mappings[index], bytes, fd)));
    *region = (xpd_region_t){XPD_ROLE_BUFFER, memory, index + 1, 1, true, 0, bytes};
    return XPD_OK;
}

xpd_status_t xpd_buffers_inherit(xpd_buffers_t *buffers, const xpd_region_t *region, int fd)
{
    uint32_t index = region->index - 1;
    xpd_memory_t memory = memory_of(buffers);
    if (index >= XPD_MAX_BUFFERS || buffers->states[index] != EMPTY || region->bytes > MAX_BYTES ||
        region->bytes != xpd_region_size(memory, region->bytes))
        return xpd_fail(XPD_ERR_INVALID, "there can be no buffer %u of %" PRIu64 " bytes",
                        region->index, region->bytes);
    XPD_TRY(xpd_region_check(memory, region->bytes, "buffer", fd));
    XPD_TRY(xpd_quota_take(buffers->tenant, XPD_QUOTA_MEMORY, region->bytes, "a buffer"));
    return settle(
        buffers, index, region->bytes,
        xpd_mapping_single(&buffers->mappings[index], memory, buffers->gpu, region->bytes, fd));
}

void xpd_buffers_retire(xpd_buffers_t *buffers, uint32_t number)
{
    if (number - 1 >= XPD_MAX_BUFFERS || buffers->states[number - 1] != LIVE)
        return;
    /* Now, so that the rank's next request finds it. */
    xpd_quota_return(buffers->tenant, XPD_QUOTA_MEMORY, buffers->mappings[number - 1].stride);
    buffers->states[number - 1] = RETIRED;
    buffers->any_retired = true;
}

void xpd_buffers_reap(xpd_buffers_t *buffers, bool all)
{
    buffers->any_retired = false;
    for (uint32_t i = 0; i < XPD_MAX_BUFFERS; i++) {
        if (all)
            xpd_buffers_retire(buffers, i + 1);
        if (buffers->states[i] == RETIRED) {
            xpd_mapping_close(&buffers->mappings[i]);
            buffers->states[i] = EMPTY;
        }
    }
}

xpd_status_t xpd_buffers_resolve(const xpd_buffers_t *buffers, uint64_t *at, uint64_t bytes)
{
    uint32_t number = (uint32_t)(*at >> XPD_REFERENCE_SHIFT);
    uint64_t offset = *at - XPD_REFERENCE(number, 0);
    if (number - 1 >= XPD_MAX_BUFFERS || buffers->states[number - 1] != LIVE)
        return xpd_fail(XPD_ERR_INVALID, "it names buffer %u, which is not allocated", number);
    const xpd_mapping_t *mapping = &buffers->mappings[number - 1];
    if (offset > mapping->stride || bytes > mapping->stride - offset)
        return xpd_fail(XPD_ERR_INVALID,
                        "it needs %" PRIu64 " bytes at offset %" PRIu64 " of a buffer of %zu",
                        bytes, offset, mapping->stride);
    *at = (uint64_t)mapping->base + offset;
    return XPD_OK;
}
