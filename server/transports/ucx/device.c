/* Asks UCX's lower layer, because the upper one copies in silence what a NIC cannot register. */
#include "server/transports/ucx/library.h"

#include <stdio.h>
#include <string.h>
#include <uct/api/uct.h>

#define REG_DMABUF (1U << 10) /* UCT_MD_FLAG_REG_DMABUF, which 1.13 neither names nor sets. */

static void ask_domain(uct_component_h component, const char *name, xpd_ucx_device_t *device)
{
    uct_md_config_t *config;
    uct_md_h domain;
    if (uct_md_config_read(component, NULL, NULL, &config) != UCS_OK)
        return;
    ucs_status_t status = uct_md_open(component, name, config, &domain);
    uct_config_release(config);
    if (status != UCS_OK)
        return;
    uct_md_attr_t about;
    if (uct_md_query(domain, &about) == UCS_OK) {
        device->has_peermem |= about.cap.reg_mem_types >> UCS_MEMORY_TYPE_CUDA & 1;
        device->takes_dma_buf |= (about.cap.flags & REG_DMABUF) != 0;
    }
    uct_tl_resource_desc_t *transports;
    unsigned count;
    if (uct_md_query_tl_resources(domain, &transports, &count) == UCS_OK) {
        while (count--)
            device->has_srd |= strcmp(transports[count].tl_name, "srd") == 0;
        uct_release_tl_resource_list(transports);
    }
    uct_md_close(domain);
}

xpd_ucx_device_t xpd_ucx_ask(const char *port)
{
    xpd_ucx_device_t device = {0};
    uct_component_h *components;
    unsigned count;
    if (uct_query_components(&components, &count) != UCS_OK)
        return device;
    char name[64];
    snprintf(name, sizeof name, "%.*s", (int)strcspn(port, ":"), port);
    while (count--) {
        uct_component_attr_t about = {.field_mask = UCT_COMPONENT_ATTR_FIELD_NAME};
        if (uct_component_query(components[count], &about) == UCS_OK &&
            strcmp(about.name, "ib") == 0)
            ask_domain(components[count], name, &device);
    }
    uct_release_component_list(components);
    return device;
}
