#include "server/nics/nics.h"

#include "server/nics/choosing.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define AMAZON 0x1d0f /* Its only verbs device is EFA. */

#define RULE_OUT(port, ...)                                                                        \
    snprintf((port)->nic.unused_reason, sizeof(port)->nic.unused_reason, __VA_ARGS__)

const char *xpd_port_state_name(uint64_t state)
{
    static const char *const names[] = {"unknown", "down", "init", "armed", "active"};
    return names[state <= IBV_PORT_ACTIVE ? state : 0];
}

/* Width and speed are each one bit. 0 for a bit that is not known here. */
static uint32_t rate_mbps(const struct ibv_port_attr *attributes)
{
    static const uint32_t lanes[] = {1, 4, 8, 12, 2, 0, 0, 0};
    static const uint32_t lane_mbps[] = {2500, 5000, 10000, 10000, 14000, 25000, 50000, 100000};
    int width = ffs(attributes->active_width), speed = ffs(attributes->active_speed);
    return width && speed ? lanes[width - 1] * lane_mbps[speed - 1] : 0;
}

static xpd_status_t add_port(xpd_inventory_t *inventory, const struct ibv_device *device,
                             uint8_t number, xpd_port_t **added)
{
    xpd_port_t *ports = reallocarray(inventory->ports, inventory->count + 1, sizeof *ports);
    if (!ports)
        return xpd_fail(XPD_ERR_NO_MEMORY, "cannot allocate the list of RDMA ports");
    inventory->ports = ports;
    xpd_port_t *port = *added = &ports[inventory->count++];
    *port = (xpd_port_t){.nic = {.state = "unknown", .link_layer = "unknown", .gid_index = -1}};
    snprintf(port->nic.name, sizeof port->nic.name, "%s:%u", device->name, number);
    snprintf(port->nic.class_path, sizeof port->nic.class_path, "%s", device->ibdev_path);
    port->nic.number = number;
    xpd_topology_locate(device->ibdev_path, &port->nic);
    return XPD_OK;
}

static void query_port(struct ibv_context *context, uint8_t number, bool efa, int32_t gid_index,
                       const struct in6_addr *listen, xpd_port_t *port)
{
    struct ibv_port_attr attributes = {0};
    int code = ibv_query_port(context, number, &attributes);
    if (code != 0) {
        RULE_OUT(port, "cannot be queried (%s)", strerror(code));
        return;
    }
    /* Old InfiniBand drivers leave the link layer unspecified. */
    bool ethernet = !efa && attributes.link_layer == IBV_LINK_LAYER_ETHERNET;
    port->nic.link_layer = ethernet ? "ethernet" : "infiniband";
    if (efa)
        port->nic.link_layer = "efa";
    port->nic.state = xpd_port_state_name(attributes.state);
    port->nic.rate_mbps = rate_mbps(&attributes);

    const xpd_gid_table_t table = {context, number, attributes.gid_tbl_len};
    if (gid_index >= 0)
        xpd_gid_take(&table, gid_index, port);
    else if (ethernet)
        xpd_gid_choose(&table, listen, port);

    if (!efa && context->device->transport_type != IBV_TRANSPORT_IB)
        RULE_OUT(port, "is not InfiniBand, RoCE or EFA");
    else if (attributes.state == IBV_PORT_INIT)
        RULE_OUT(port, "is in state init, waiting for a subnet manager");
    else if (attributes.state != IBV_PORT_ACTIVE)
        RULE_OUT(port, "is %s", attributes.state == IBV_PORT_DOWN ? "down" : "not active");
    else if (ethernet && gid_index < 0 && port->nic.gid_index < 0)
        RULE_OUT(port, "has no RoCE v2 GID");
}

static xpd_status_t add_device(struct ibv_device *device, int32_t gid_index,
                               const struct in6_addr *listen, xpd_inventory_t *inventory)
{
    xpd_port_t *port;
    xpd_status_t status = XPD_OK;
    struct ibv_device_attr attributes;
    struct ibv_context *context = ibv_open_device(device);
    int code = context ? ibv_query_device(context, &attributes) : errno;
    if (!context || code != 0) {
        /* Its ports are unknown, so the first stands for them all. */
        status = add_port(inventory, device, 1, &port);
        if (status == XPD_OK)
            RULE_OUT(port, "cannot be %s (%s)", context ? "queried" : "opened", strerror(code));
    } else {
        for (int number = 1; number <= attributes.phys_port_cnt && status == XPD_OK; number++) {
            status = add_port(inventory, device, (uint8_t)number, &port);
            if (status == XPD_OK)
                query_port(context, (uint8_t)number, attributes.vendor_id == AMAZON, gid_index,
                           listen, port);
        }
    }
    if (context)
        ibv_close_device(context);
    return status;
}

static int by_name(const void *a, const void *b)
{
    return strverscmp(((const xpd_port_t *)a)->nic.name, ((const xpd_port_t *)b)->nic.name);
}

xpd_status_t xpd_inventory_take(int32_t gid_index, const struct in6_addr *listen,
                                xpd_inventory_t *inventory)
{
    *inventory = (xpd_inventory_t){.empty_reason = "libibverbs finds no RDMA device"};
    struct ibv_device **devices = ibv_get_device_list(NULL);
    if (!devices) {
        snprintf(inventory->empty_reason, sizeof inventory->empty_reason,
                 errno == ENOSYS ? "the kernel has no RDMA support loaded"
                                 : "cannot list the RDMA devices (%m)");
        return XPD_OK;
    }
    xpd_status_t status = XPD_OK;
    for (size_t i = 0; devices[i] && status == XPD_OK; i++)
        status = add_device(devices[i], gid_index, listen, inventory);
    ibv_free_device_list(devices);
    /* The kernel's order follows probing, but like nodes should number their rails alike. */
    if (inventory->count)
        qsort(inventory->ports, inventory->count, sizeof *inventory->ports, by_name);
    return status;
}
