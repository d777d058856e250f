#include "server/nics/nics.h"

#include "server/process.h"

#include <stdlib.h>

/* --net-devices has RDMA devices, ports and one TCP interface, by commas or spaces. */
#define SEPARATORS ", \t\r\n"

/* False for NULL and for a list without a name, as a template may leave in a variable. */
static bool names_any(const char *devices)
{
    return devices && devices[strspn(devices, SEPARATORS)];
}

/* A device's name means those of its ports that can be used, and there must be one. */
static xpd_status_t choose_ports(const char *name, xpd_inventory_t *inventory, bool *found)
{
    const xpd_nic_t *unusable = NULL;
    size_t length = strlen(name);
    *found = false;
    for (xpd_nic_t *nic = inventory->ports; nic < inventory->end; nic++) {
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
    for (const xpd_nic_t *nic = inventory->ports; nic < inventory->end; nic++) {
        snprintf(text, sizeof text, strcmp(nic->state, "active") == 0 ? "%s" : "%s (%s)", nic->name,
                 nic->state);
        xpd_list_add(ports, text);
    }
    if (!inventory->ports)
        snprintf(ports, sizeof ports, "none, as %s", inventory->empty_reason);
    return xpd_fail(status, "%s. RDMA ports: %s. Interfaces: %s", xpd_last_error(), ports,
                    xpd_interfaces_text(interfaces, text));
}

/* Marks the named ports as used, and fills `interface`, which starts empty, if one is named. */
static xpd_status_t choose_named(const char *devices, const struct ifaddrs *interfaces,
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

static uint32_t count_used(const xpd_inventory_t *inventory)
{
    uint32_t used = 0;
    for (const xpd_nic_t *nic = inventory->ports; nic < inventory->end; nic++)
        used += nic->used;
    return used;
}

static void explain_no_rdma(const xpd_inventory_t *inventory, bool named, bool loopback,
                            xpd_nics_t *nics)
{
    char *reason = nics->no_rdma_reason;
    if (named) {
        snprintf(reason, XPD_MESSAGE_BYTES, "--net-devices names no RDMA port");
    } else if (!inventory->ports) {
        snprintf(reason, XPD_MESSAGE_BYTES, "%s", inventory->empty_reason);
    } else if (loopback) {
        snprintf(reason, XPD_MESSAGE_BYTES,
                 "the listen address is loopback, and --net-devices names no RDMA port");
    } else {
        char list[XPD_LIST_TEXT] = "", item[XPD_MESSAGE_BYTES];
        for (const xpd_nic_t *nic = inventory->ports; nic < inventory->end; nic++) {
            snprintf(item, sizeof item, "%s %s", nic->name, nic->unused_reason);
            xpd_list_add(list, item);
        }
        snprintf(reason, XPD_MESSAGE_BYTES, "no RDMA port can be used: %s", list);
    }
}

/* Settles the ports that could be used, but were not named. */
static void choose_unnamed(xpd_inventory_t *inventory, bool named, bool loopback)
{
    for (xpd_nic_t *nic = inventory->ports; nic < inventory->end; nic++) {
        if (nic->used || nic->unused_reason[0])
            continue;
        nic->used = !named && !loopback;
        if (!nic->used)
            snprintf(nic->unused_reason, sizeof nic->unused_reason, "is not in --net-devices%s",
                     named ? "" : ", and the listen address is loopback");
    }
}

static void rule_out_efa(xpd_inventory_t *inventory, const xpd_nic_wishes_t *wishes)
{
    for (xpd_nic_t *nic = inventory->ports; nic < inventory->end; nic++)
        if (!nic->unused_reason[0] && strcmp(nic->link_layer, "efa") == 0 &&
            !wishes->can_drive_efa(nic->name))
            snprintf(nic->unused_reason, sizeof nic->unused_reason,
                     "is EFA, which needs UCX 1.19 or later with its EFA module");
}

static bool are_alike(const xpd_nic_t *a, const xpd_nic_t *b)
{
    return strcmp(a->link_layer, b->link_layer) == 0 && a->rate_mbps == b->rate_mbps;
}

/* Of the used ports like this one: their rate together, then each one's, then InfiniBand. */
static uint64_t merit_of(const xpd_inventory_t *inventory, const xpd_nic_t *nic)
{
    uint64_t total = 0;
    for (const xpd_nic_t *port = inventory->ports; port < inventory->end; port++)
        total += port->used && are_alike(port, nic) ? nic->rate_mbps + 1 : 0;
    return (total / 1000 << 32 | nic->rate_mbps) << 1 |
           (strcmp(nic->link_layer, "infiniband") == 0);
}

/*
 * Any rail may have to reach any of a peer's, and a group goes at the pace of its slowest. So the
 * ports for storage and management are left out, however near to a GPU they are.
 */
static xpd_status_t keep_one_fabric(xpd_inventory_t *inventory, bool named)
{
    const xpd_nic_t *best = NULL;
    for (const xpd_nic_t *nic = inventory->ports; nic < inventory->end; nic++)
        if (nic->used && (!best || merit_of(inventory, nic) > merit_of(inventory, best)))
            best = nic;
    for (xpd_nic_t *nic = inventory->ports; best && nic < inventory->end; nic++) {
        if (named && nic->used && strcmp(nic->link_layer, best->link_layer) != 0)
            return xpd_fail(XPD_ERR_INVALID,
                            "--net-devices names %s on %s and %s on %s, which cannot reach each "
                            "other's peers; name ports of one fabric",
                            best->name, best->link_layer, nic->name, nic->link_layer);
        if (named || !nic->used || are_alike(nic, best))
            continue;
        nic->used = false;
        snprintf(nic->unused_reason, sizeof nic->unused_reason,
                 "is not like the ports that carry most together, on %s at %g Gb/s",
                 best->link_layer, best->rate_mbps / 1000.0);
    }
    return XPD_OK;
}

static xpd_status_t check_gids(const xpd_inventory_t *inventory, int32_t index)
{
    for (const xpd_nic_t *port = inventory->ports; port < inventory->end; port++)
        if (port->used && port->gid_fault[0])
            return xpd_fail(XPD_ERR_INVALID,
                            "GID index %d of %s %s. Leave out --gid-index to have one chosen",
                            index, port->name, port->gid_fault);
    return XPD_OK;
}

static void log_port(const xpd_nic_t *nic)
{
    char gid[96] = "";
    if (nic->gid_index >= 0)
        snprintf(gid, sizeof gid, ", GID index %d (%s)", nic->gid_index, nic->gid);
    xpd_log("RDMA port %s: %s, %s, %g Gb/s%s; %s%s", nic->name, nic->state, nic->link_layer,
            nic->rate_mbps / 1000.0, gid, nic->used ? "used" : "not used, as it ",
            nic->unused_reason);
}

/* Logs every port, and keeps the used ones and as many others as fit. */
static xpd_status_t keep_ports(const xpd_inventory_t *inventory, xpd_nics_t *nics)
{
    uint32_t used = count_used(inventory);
    if (used > XPD_MAX_NICS)
        return xpd_fail(XPD_ERR_CAPACITY,
                        "%u RDMA ports would be used: name at most %d in --net-devices", used,
                        XPD_MAX_NICS);
    uint32_t others = 0;
    for (const xpd_nic_t *nic = inventory->ports; nic < inventory->end; nic++) {
        log_port(nic);
        if (nic->used || used + others++ < XPD_MAX_NICS)
            nics->ports[nics->count++] = *nic;
    }
    return XPD_OK;
}

static xpd_status_t choose_tcp(const xpd_host_t *host, const xpd_listen_place_t *place,
                               bool require_rdma, xpd_nics_t *nics)
{
    if (require_rdma) {
        xpd_log("TCP carries no parcels, as --require-rdma is set");
        nics->tcp_device[0] = '\0';
        return XPD_OK;
    }
    char text[XPD_LIST_TEXT];
    if (!nics->tcp_device[0])
        snprintf(nics->tcp_device, sizeof nics->tcp_device, "%s", place->interface);
    if (!nics->tcp_device[0])
        return xpd_fail(XPD_ERR_INVALID,
                        "%s, so name the interface for TCP in --net-devices. Interfaces: %s",
                        place->problem, xpd_interfaces_text(host->interfaces, text));
    if (!xpd_interfaces_address(host->interfaces, nics->tcp_device, place, &nics->tcp_host))
        return xpd_fail(XPD_ERR_DEVICE,
                        "%s has no address for TCP but a link-local one, so name another interface "
                        "in --net-devices",
                        nics->tcp_device);
    if (nics->no_rdma_reason[0])
        xpd_log("using TCP on %s and no RDMA: %s", nics->tcp_device, nics->no_rdma_reason);
    else
        xpd_log("using TCP on %s for peers without RDMA", nics->tcp_device);
    return XPD_OK;
}

static xpd_status_t choose(const xpd_host_t *host, const xpd_nic_wishes_t *wishes,
                           const xpd_listen_place_t *place, xpd_inventory_t *inventory,
                           xpd_nics_t *nics)
{
    bool named = names_any(wishes->devices);
    rule_out_efa(inventory, wishes);
    if (named)
        XPD_TRY(choose_named(wishes->devices, host->interfaces, inventory, nics->tcp_device));
    choose_unnamed(inventory, named, place->loopback);
    XPD_TRY(keep_one_fabric(inventory, named));
    XPD_TRY(check_gids(inventory, wishes->gid_index));
    XPD_TRY(keep_ports(inventory, nics));

    uint32_t used = count_used(inventory);
    if (!used)
        explain_no_rdma(inventory, named, place->loopback, nics);
    for (const xpd_nic_t *nic = inventory->ports; nic < inventory->end; nic++)
        nics->has_idle_port |= !used && !place->loopback && strcmp(nic->state, "active") == 0;
    if (!used && wishes->require_rdma)
        return xpd_fail(XPD_ERR_UNSUPPORTED, "--require-rdma is set, but %s", nics->no_rdma_reason);
    XPD_TRY(xpd_locked_memory_check(nics->locked_memory_limit, used));
    return choose_tcp(host, place, wishes->require_rdma, nics);
}

xpd_status_t xpd_survey_host(const xpd_host_t *host, const xpd_nic_wishes_t *wishes,
                             xpd_nics_t *nics)
{
    *nics = (xpd_nics_t){.locked_memory_limit = host->locked_memory_limit};
    xpd_listen_place_t place;
    xpd_interfaces_place(host->interfaces, host->root, wishes->listen_host, &place);

    xpd_inventory_t inventory;
    xpd_status_t status = xpd_inventory_take(wishes->gid_index, &place.address, &inventory);
    if (status == XPD_OK)
        status = choose(host, wishes, &place, &inventory, nics);
    free(inventory.ports);
    return status;
}

xpd_status_t xpd_nics_survey(const xpd_nic_wishes_t *wishes, xpd_nics_t *nics)
{
    xpd_host_t host = {.root = "", .locked_memory_limit = xpd_locked_memory_limit()};
    if (getifaddrs(&host.interfaces) != 0)
        return xpd_fail(XPD_ERR_SYSTEM, "cannot list the network interfaces: %m");
    xpd_status_t status = xpd_survey_host(&host, wishes, nics);
    freeifaddrs(host.interfaces);
    return status;
}
