/* The regions that come with a WELCOME. */
#include "client/lib/group.h"

#include <unistd.h>

static xpd_status_t map(const xpd_gpu_t *gpu, const xpd_region_t *region, int fd,
                        xpd_regions_t *regions)
{
    if (region->role >= XPD_ROLE_BUFFER)
        return XPD_OK; /* A later daemon's, which this library's jobs do not use. */
    xpd_mapping_t *mapping = &regions->mappings[region->role];
    if (!mapping->base)
        XPD_TRY(xpd_mapping_open(mapping, region->memory, gpu, region->bytes, region->count));
    XPD_TRY(xpd_check_range("the region's place", mapping->mapped, 0, mapping->count - 1));
    return xpd_mapping_add(mapping, fd, gpu, region->writable);
}

static xpd_status_t receive_one(xpd_group_t *group, xpd_regions_t *regions)
{
    xpd_message_t message;
    XPD_TRY(xpd_hear(group, XPD_MESSAGE_REGION, &message));
    const xpd_region_t *region = &message.region;
    if (region->kept && regions->kept_count < XPD_ROLE_BUFFER) {
        regions->kept[regions->kept_count++] = (xpd_kept_t){*region, message.fd};
        return XPD_OK;
    }
    xpd_status_t status = region->kept ? XPD_OK : map(group->gpu, region, message.fd, regions);
    close(message.fd);
    return status;
}

xpd_status_t xpd_regions_receive(xpd_group_t *group, uint32_t count, xpd_regions_t *regions)
{
    xpd_status_t failure = XPD_OK;
    while (count--) {
        xpd_status_t status = receive_one(group, regions);
        if (status != XPD_OK && status != XPD_ERR_NO_MEMORY && status != XPD_ERR_SYSTEM)
            return status;
        failure = status == XPD_OK ? failure : status;
    }
    if (failure == XPD_OK && !regions->mappings[XPD_ROLE_CONTROL].base)
        return xpd_fail(XPD_ERR_SYSTEM, "the daemon sent no control page");
    return failure;
}

void xpd_regions_close(xpd_regions_t *regions)
{
    for (int role = 0; role < XPD_ROLE_BUFFER; role++)
        xpd_mapping_close(&regions->mappings[role]);
    while (regions->kept_count)
        close(regions->kept[--regions->kept_count].fd);
}
