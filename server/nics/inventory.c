#include "server/nics/nics.h"

#include <arpa/inet.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define AMAZON 0x1d0f /* Its only verbs device is EFA. */

#define RULE_OUT(port, ...)                                                                        \
    snprintf((port)->unused_reason, sizeof(port)->unused_reason, __VA_ARGS__)

/* A port's GIDs, of which one is its source address. */
typedef struct {
    struct ibv_context *context;
    uint8_t port;
    int length;
} gid_table_t;

typedef struct {
    struct in6_addr address;
    bool roce_v1, roce_v2;
} entry_t;

/* From worst to best. RoCE v1 and link-local addresses do not cross routers. */
typedef enum { USELESS, LINK_LOCAL, GLOBAL_IPV6, IPV4, LISTEN_ADDRESS } merit_t;

/* Returns an errno value, which is ENODATA for an empty entry. */
static int read_entry(const gid_table_t *table, int32_t index, entry_t *entry)
{
    struct ibv_gid_entry raw;
    int code = ibv_query_gid_ex(table->context, table->port, (uint32_t)index, &raw, 0);
    if (code != 0)
        return code;
    memcpy(&entry->address, raw.gid.raw, sizeof entry->address);
    entry->roce_v1 = raw.gid_type == IBV_GID_TYPE_ROCE_V1;
    entry->roce_v2 = raw.gid_type == IBV_GID_TYPE_ROCE_V2;
    /* InfiniBand shows an empty entry as the subnet prefix alone. */
    bool bare = raw.gid_type == IBV_GID_TYPE_IB || raw.gid.global.subnet_prefix == 0;
    return bare && raw.gid.global.interface_id == 0 ? ENODATA : 0;
}

static merit_t merit_of(const entry_t *entry, const struct in6_addr *listen)
{
    if (!entry->roce_v2)
        return USELESS;
    if (IN6_ARE_ADDR_EQUAL(&entry->address, listen))
        return LISTEN_ADDRESS;
    if (IN6_IS_ADDR_V4MAPPED(&entry->address))
        return IPV4;
    return IN6_IS_ADDR_LINKLOCAL(&entry->address) ? LINK_LOCAL : GLOBAL_IPV6;
}

static void set_gid(xpd_nic_t *nic, int32_t index, const entry_t *entry)
{
    nic->gid_index = index;
    nic->roce_v1 = entry->roce_v1;
    inet_ntop(AF_INET6, &entry->address, nic->gid, sizeof nic->gid);
}

/* Sets the port's GID to the best RoCE v2 entry, if there is one. */
static void choose_gid(const gid_table_t *table, const struct in6_addr *listen, xpd_nic_t *port)
{
    merit_t best = USELESS;
    for (int32_t index = 0; index < table->length; index++) {
        entry_t entry;
        /* In a container the entries of other network namespaces are unreadable. */
        if (read_entry(table, index, &entry) == 0 && merit_of(&entry, listen) > best) {
            best = merit_of(&entry, listen);
            set_gid(port, index, &entry);
        }
    }
}

/* Sets the port's GID to that entry, or else sets its gid_fault. */
static void take_gid(const gid_table_t *table, int32_t index, xpd_nic_t *port)
{
    if (index >= table->length) {
        snprintf(port->gid_fault, sizeof port->gid_fault,
                 "is out of range: the table has %d entries", table->length);
        return;
    }
    entry_t entry;
    int code = read_entry(table, index, &entry);
    if (code == 0)
        set_gid(port, index, &entry);
    else if (code == ENODATA)
        snprintf(port->gid_fault, sizeof port->gid_fault, "is empty");
    else
        snprintf(port->gid_fault, sizeof port->gid_fault, "is unreadable (%s)", strerror(code));
}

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
                             uint8_t number, xpd_nic_t **added)
{
    size_t count = (size_t)(inventory->end - inventory->ports);
    xpd_nic_t *ports = reallocarray(inventory->ports, count + 1, sizeof *ports);
    if (!ports)
        return xpd_fail(XPD_ERR_NO_MEMORY, "cannot allocate the list of RDMA ports");
    inventory->ports = ports;
    xpd_nic_t *port = *added = &ports[count];
    inventory->end = port + 1;
    *port = (xpd_nic_t){.state = "unknown", .link_layer = "unknown", .gid_index = -1};
    snprintf(port->name, sizeof port->name, "%s:%u", device->name, number);
    snprintf(port->class_path, sizeof port->class_path, "%s", device->ibdev_path);
    port->number = number;
    xpd_topology_locate(device->ibdev_path, port);
    return XPD_OK;
}

static void query_port(struct ibv_context *context, uint8_t number, bool efa, int32_t gid_index,
                       const struct in6_addr *listen, xpd_nic_t *port)
{
    struct ibv_port_attr attributes = {0};
    int code = ibv_query_port(context, number, &attributes);
    if (code != 0) {
        RULE_OUT(port, "cannot be queried (%s)", strerror(code));
        return;
    }
    /* Old InfiniBand drivers leave the link layer unspecified. */
    bool ethernet = !efa && attributes.link_layer == IBV_LINK_LAYER_ETHERNET;
    port->link_layer = ethernet ? "ethernet" : "infiniband";
    if (efa)
        port->link_layer = "efa";
    port->state = xpd_port_state_name(attributes.state);
    port->rate_mbps = rate_mbps(&attributes);

    const gid_table_t table = {context, number, attributes.gid_tbl_len};
    if (gid_index >= 0)
        take_gid(&table, gid_index, port);
    else if (ethernet)
        choose_gid(&table, listen, port);

    if (!efa && context->device->transport_type != IBV_TRANSPORT_IB)
        RULE_OUT(port, "is not InfiniBand, RoCE or EFA");
    else if (attributes.state == IBV_PORT_INIT)
        RULE_OUT(port, "is in state init, waiting for a subnet manager");
    else if (attributes.state != IBV_PORT_ACTIVE)
        RULE_OUT(port, "is %s", attributes.state == IBV_PORT_DOWN ? "down" : "not active");
    else if (ethernet && gid_index < 0 && port->gid_index < 0)
        RULE_OUT(port, "has no RoCE v2 GID");
}

static xpd_status_t add_device(struct ibv_device *device, int32_t gid_index,
                               const struct in6_addr *listen, xpd_inventory_t *inventory)
{
    xpd_status_t status = XPD_OK;
    struct ibv_device_attr attributes;
    struct ibv_context *context = ibv_open_device(device);
    int code = context ? ibv_query_device(context, &attributes) : errno;
    bool known = context && code == 0;
    /* If its ports are unknown, the first stands for them all. */
    for (int number = 1; number <= (known ? attributes.phys_port_cnt : 1) && status == XPD_OK;
         number++) {
        xpd_nic_t *port;
        status = add_port(inventory, device, (uint8_t)number, &port);
        if (status == XPD_OK && known)
            query_port(context, (uint8_t)number, attributes.vendor_id == AMAZON, gid_index, listen,
                       port);
        else if (status == XPD_OK)
            RULE_OUT(port, "cannot be %s (%s)", context ? "queried" : "opened", strerror(code));
    }
    if (context)
        ibv_close_device(context);
    return status;
}

static int by_name(const void *a, const void *b)
{
    return strverscmp(((const xpd_nic_t *)a)->name, ((const xpd_nic_t *)b)->name);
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
    if (inventory->ports)
        qsort(inventory->ports, (size_t)(inventory->end - inventory->ports),
              sizeof *inventory->ports, by_name);
    return status;
}
