#include "server/nics/choosing.h"

#include <arpa/inet.h>
#include <stdio.h>
#include <string.h>

typedef struct {
    struct in6_addr address;
    bool roce_v1, roce_v2;
} entry_t;

/* From worst to best. RoCE v1 and link-local addresses do not cross routers. */
typedef enum { USELESS, LINK_LOCAL, GLOBAL_IPV6, IPV4, LISTEN_ADDRESS } merit_t;

/* Returns an errno value, which is ENODATA for an empty entry. */
static int read_entry(const xpd_gid_table_t *table, int32_t index, entry_t *entry)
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

void xpd_gid_choose(const xpd_gid_table_t *table, const struct in6_addr *listen, xpd_port_t *port)
{
    merit_t best = USELESS;
    for (int32_t index = 0; index < table->length; index++) {
        entry_t entry;
        /* In a container the entries of other network namespaces are unreadable. */
        if (read_entry(table, index, &entry) == 0 && merit_of(&entry, listen) > best) {
            best = merit_of(&entry, listen);
            set_gid(&port->nic, index, &entry);
        }
    }
}

void xpd_gid_take(const xpd_gid_table_t *table, int32_t index, xpd_port_t *port)
{
    if (index >= table->length) {
        snprintf(port->gid_fault, sizeof port->gid_fault,
                 "is out of range: the table has %d entries", table->length);
        return;
    }
    entry_t entry;
    int code = read_entry(table, index, &entry);
    if (code == 0)
        set_gid(&port->nic, index, &entry);
    else if (code == ENODATA)
        snprintf(port->gid_fault, sizeof port->gid_fault, "is empty");
    else
        snprintf(port->gid_fault, sizeof port->gid_fault, "is unreadable (%s)", strerror(code));
}
