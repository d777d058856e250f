#include "server/nics/choosing.h"

#define SEPARATORS ", \t\r\n"

bool xpd_named_any(const char *devices)
{
    return devices && devices[strspn(devices, SEPARATORS)];
}

/* A device's name means those of its ports that can be used, and there must be one. */
static xpd_status_t choose_ports(const char *name, xpd_inventory_t *inventory, bool *found)
{
    const xpd_nic_t *unusable = NULL;
    size_t length = strlen(name);
    *found = false;
    for (uint32_t i = 0; i < inventory->count; i++) {
        xpd_nic_t *nic = &inventory->ports[i].nic;
        if (strncmp(nic->name, name, length) != 0 ||
            (nic->name[length] && nic->name[length] != ':'))
            continue;
        if (!nic->unused_reason[0])
            *found = nic->used = true;
        else if (!unusable)
            unusable = nic;
    }
    if (*found || !unusable)
        return XPD_OK;
    return xpd_fail(XPD_ERR_DEVICE, "--net-devices names %s, but %s %s", name, unusable->name,
                    unusable->unused_reason);
}

static xpd_status_t choose_interface(const char *name, const struct ifaddrs *interfaces,
                                     char interface[XPD_NIC_NAME])
{
    xpd_interface_t state = xpd_interfaces_find(interfaces, name);
    if (state == XPD_INTERFACE_ABSENT)
        return xpd_fail(XPD_ERR_INVALID, "--net-devices names %s, which does not exist", name);
    if (state == XPD_INTERFACE_IDLE)
        return xpd_fail(XPD_ERR_DEVICE, "--net-devices names %s, which is down or has no address",
                        name);
    if (interface[0] && strcmp(interface, name) != 0)
        return xpd_fail(XPD_ERR_INVALID,
                        "--net-devices names two TCP interfaces, %s and %s, but takes only one",
                        interface, name);
    snprintf(interface, XPD_NIC_NAME, "%s", name);
    return XPD_OK;
}

static xpd_status_t add_what_exists(xpd_status_t status, const struct ifaddrs *interfaces,
                                    const xpd_inventory_t *inventory)
{
    char ports[XPD_LIST_TEXT] = "", text[XPD_LIST_TEXT];
    for (uint32_t i = 0; i < inventory->count; i++) {
        const xpd_nic_t *nic = &inventory->ports[i].nic;
        snprintf(text, sizeof text, strcmp(nic->state, "active") == 0 ? "%s" : "%s (%s)", nic->name,
                 nic->state);
        xpd_list_add(ports, text);
    }
    if (!inventory->count)
        snprintf(ports, sizeof ports, "none, as %s", inventory->empty_reason);
    return xpd_fail(status, "%s. RDMA ports: %s. Interfaces: %s", xpd_last_error(), ports,
                    xpd_interfaces_text(interfaces, text));
}

xpd_status_t xpd_named_choose(const char *devices, const struct ifaddrs *interfaces,
                              xpd_inventory_t *inventory, char interface[XPD_NIC_NAME])
{
    for (size_t length; *(devices += strspn(devices, SEPARATORS)); devices += length) {
        length = strcspn(devices, SEPARATORS);
        /* No real name fills this, so one that is cut short matches nothing. */
        char name[XPD_NIC_NAME];
        snprintf(name, sizeof name, "%.*s", (int)length, devices);
        /* RDMA first: udev may give a device and its IPoIB interface the same name. */
        bool found;
        xpd_status_t status = choose_ports(name, inventory, &found);
        if (status == XPD_OK && !found)
            status = choose_interface(name, interfaces, interface);
        if (status != XPD_OK)
            return add_what_exists(status, interfaces, inventory);
    }
    return XPD_OK;
}
