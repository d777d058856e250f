#include "server/executors/executor.h"

#include <inttypes.h>

/* Each change of state hands the mapping to the other thread; the default ordering covers that. */
enum { EMPTY, LIVE, RETIRED };

#define MAX_BYTES (((uint64_t)1 << (XPD_REFERENCE_SHIFT - 1)))

static xpd_memory_t memory_of(const xpd_buffers_t *buffers)
{
    return buffers->gpu ? XPD_MEMORY_GPU : XPD_MEMORY_HOST;
}

/* Makes the region too if `*fd` is -1. */
static xpd_status_t map(const xpd_buffers_t *buffers, xpd_mapping_t *mapping, uint64_t bytes,
                        int *fd)
{
    if (*fd < 0)
        return xpd_mapping_create(mapping, memory_of(buffers), buffers->gpu, bytes, "buffer", fd);
    XPD_TRY(xpd_region_check(memory_of(buffers), bytes, "buffer", *fd));
    return xpd_mapping_single(mapping, memory_of(buffers), buffers->gpu, bytes, *fd);
}

static xpd_charge_t charge_for(const xpd_buffers_t *buffers, uint32_t index, uint64_t bytes)
{
    bytes = buffers->clients_own[index] ? 0 : bytes;
    return (xpd_charge_t){bytes, buffers->gpu ? 0 : bytes};
}

static xpd_status_t put(xpd_buffers_t *buffers, const xpd_region_t *region, int *fd)
{
    uint32_t index = region->index - 1;
    if (region->clients_own && buffers->gpu)
        return xpd_fail(XPD_ERR_INVALID, "only the daemon makes buffers on a GPU");
    buffers->clients_own[index] = region->clients_own;
    xpd_charge_t charge = charge_for(buffers, index, region->bytes);
    if (charge.bytes)
        XPD_TRY(xpd_memory_take(buffers->tenant, charge, *fd >= 0, "a buffer"));
    xpd_status_t status = map(buffers, &buffers->mappings[index], region->bytes, fd);
    if (status == XPD_OK)
        buffers->states[index] = LIVE;
    else
        xpd_memory_return(buffers->tenant, charge);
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
    *region = (xpd_region_t){.role = XPD_ROLE_BUFFER,
                             .memory = memory_of(buffers),
                             .index = index + 1,
                             .count = 1,
                             .writable = true,
                             .bytes = xpd_region_size(memory_of(buffers), bytes),
                             .clients_own = *fd >= 0};
    return put(buffers, region, fd);
}

xpd_status_t xpd_buffers_inherit(xpd_buffers_t *buffers, const xpd_region_t *region, int fd)
{
    uint32_t index = region->index - 1;
    if (index >= XPD_MAX_BUFFERS || buffers->states[index] != EMPTY || region->bytes > MAX_BYTES ||
        region->bytes != xpd_region_size(memory_of(buffers), region->bytes))
        return xpd_fail(XPD_ERR_INVALID, "there can be no buffer %u of %" PRIu64 " bytes",
                        region->index, region->bytes);
    return put(buffers, region, &fd);
}

void xpd_buffers_retire(xpd_buffers_t *buffers, uint32_t number)
{
    uint32_t index = number - 1;
    if (index >= XPD_MAX_BUFFERS || buffers->states[index] != LIVE)
        return;
    /* Now, so that the rank's next request finds it. */
    xpd_memory_return(buffers->tenant, charge_for(buffers, index, buffers->mappings[index].stride));
    buffers->states[index] = RETIRED;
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
