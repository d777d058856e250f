#include "server/ip.h"
#include "server/nics/nics.h"

#include <limits.h>
#include <net/route.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { COLUMNS = 10 };

typedef struct {
    const char *file;
    int interface, mask, flags, metric; /* Columns. */
    int metric_base;
} table_t;

static const table_t ipv4 = {"route", 0, 7, 3, 6, 10}, ipv6 = {"ipv6_route", 9, 1, 8, 5, 16};

static bool split(char *line, char *columns[COLUMNS])
{
    char *rest = NULL;
    for (int i = 0; i < COLUMNS; i++)
        if (!(columns[i] = strtok_r(i ? NULL : line, " \t\n", &rest)))
            return false;
    return true;
}

static bool search(const char *root, const table_t *table, char interface[IF_NAMESIZE])
{
    char path[PATH_MAX], line[256], *columns[COLUMNS];
    snprintf(path, sizeof path, "%s/proc/net/%s", root, table->file);
    FILE *file = fopen(path, "re");
    if (!file)
        return false;
    uint64_t lowest = UINT64_MAX;
    while (fgets(line, sizeof line, file)) {
        if (!split(line, columns))
            continue;
        const char *name = columns[table->interface], *mask = columns[table->mask];
        uint32_t metric = (uint32_t)strtoul(columns[table->metric], NULL, table->metric_base);
        unsigned long flags = strtoul(columns[table->flags], NULL, 16);
        /* A black hole is not marked as rejecting, but its interface is "*" or lo. */
        bool leads_out = (flags & (RTF_UP | RTF_REJECT)) == RTF_UP && strcmp(name, "*") != 0 &&
                         strcmp(name, "lo") != 0;
        if (leads_out && mask[strspn(mask, "0")] == '\0' && metric < lowest) {
            lowest = metric;
            snprintf(interface, IF_NAMESIZE, "%s", name);
        }
    }
    fclose(file);
    return lowest != UINT64_MAX;
}

/* From the kernel's tables, so that nothing is sent: the lowest metric for IPv4, or else IPv6. */
static bool default_route(const char *root, char interface[IF_NAMESIZE])
{
    return search(root, &ipv4, interface) || search(root, &ipv6, interface);
}

static bool ip_of(const struct sockaddr *from, struct in6_addr *ip)
{
    if (!from || (from->sa_family != AF_INET && from->sa_family != AF_INET6))
        return false;
    *ip = xpd_host_of(from);
    return true;
}

static uint32_t scope_of(const struct sockaddr *address)
{
    return address->sa_family == AF_INET6 ? ((const struct sockaddr_in6 *)address)->sin6_scope_id
                                          : 0;
}

static bool is_wildcard(const struct in6_addr *ip)
{
    return IN6_IS_ADDR_V4MAPPED(ip) ? ip->s6_addr32[3] == 0 : IN6_IS_ADDR_UNSPECIFIED(ip);
}

/* An address may carry a label, such as eth0:1, which is no device. */
static const char *device_of(const struct ifaddrs *entry, char name[IF_NAMESIZE])
{
    snprintf(name, IF_NAMESIZE, "%.*s", (int)strcspn(entry->ifa_name, ":"), entry->ifa_name);
    return name;
}

static const struct ifaddrs *holder(const struct ifaddrs *all, const struct in6_addr *ip,
                                    uint32_t scope)
{
    for (struct in6_addr held; all; all = all->ifa_next)
        if (ip_of(all->ifa_addr, &held) && IN6_ARE_ADDR_EQUAL(&held, ip) &&
            (!scope || scope == scope_of(all->ifa_addr)))
            break;
    return all;
}

void xpd_interfaces_place(const struct ifaddrs *all, const char *root, const char *host,
                          xpd_listen_place_t *place)
{
    *place = (xpd_listen_place_t){0};
    struct addrinfo *found;
    int code = getaddrinfo(host, NULL, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &found);
    if (code != 0) {
        snprintf(place->problem, sizeof place->problem, "cannot resolve the listen address %s (%s)",
                 host, gai_strerror(code));
        return;
    }

    bool wildcard = false;
    for (const struct addrinfo *at = found; at; at = at->ai_next) {
        struct in6_addr ip;
        const struct ifaddrs *entry;
        if (!ip_of(at->ai_addr, &ip))
            continue;
        if (is_wildcard(&ip)) {
            wildcard = true;
        } else if (xpd_host_is_loopback(&ip)) {
            /* Look on: a host's name often has 127.0.1.1 beside the address that peers use. */
            *place = (xpd_listen_place_t){.address = ip, .loopback = true, .interface = "lo"};
        } else if ((entry = holder(all, &ip, scope_of(at->ai_addr)))) {
            *place = (xpd_listen_place_t){.address = ip};
            device_of(entry, place->interface);
            break;
        }
    }
    freeaddrinfo(found);

    if (place->interface[0] || (wildcard && default_route(root, place->interface)))
        return;
    snprintf(place->problem, sizeof place->problem,
             wildcard ? "the listen address %s is a wildcard and there is no default route"
                      : "no interface holds the listen address %s",
             host);
}

xpd_interface_t xpd_interfaces_find(const struct ifaddrs *all, const char *name)
{
    xpd_interface_t result = XPD_INTERFACE_ABSENT;
    for (; all; all = all->ifa_next) {
        char device[IF_NAMESIZE];
        struct in6_addr ip;
        if (strcmp(device_of(all, device), name) != 0)
            continue;
        if ((all->ifa_flags & IFF_UP) && ip_of(all->ifa_addr, &ip))
            return XPD_INTERFACE_READY;
        result = XPD_INTERFACE_IDLE;
    }
    return result;
}

bool xpd_interfaces_address(const struct ifaddrs *all, const char *name,
                            const xpd_listen_place_t *place, struct in6_addr *address)
{
    enum { LINK_LOCAL, IPV6, IPV4, LISTEN } best = LINK_LOCAL, merit;
    for (; all; all = all->ifa_next) {
        char device[IF_NAMESIZE];
        struct in6_addr ip;
        if (strcmp(device_of(all, device), name) != 0 || !ip_of(all->ifa_addr, &ip) ||
            IN6_IS_ADDR_LINKLOCAL(&ip))
            continue;
        merit = IN6_IS_ADDR_V4MAPPED(&ip) ? IPV4 : IPV6;
        merit = IN6_ARE_ADDR_EQUAL(&ip, &place->address) ? LISTEN : merit;
        if (merit > best) {
            best = merit;
            *address = ip;
        }
    }
    return best != LINK_LOCAL;
}

const char *xpd_interfaces_text(const struct ifaddrs *all, char text[XPD_LIST_TEXT])
{
    text[0] = '\0';
    for (const struct ifaddrs *entry = all; entry; entry = entry->ifa_next) {
        char name[IF_NAMESIZE], earlier[IF_NAMESIZE];
        device_of(entry, name);
        /* There is an entry for each address. */
        const struct ifaddrs *first = all;
        while (first != entry && strcmp(device_of(first, earlier), name) != 0)
            first = first->ifa_next;
        if (first == entry && xpd_interfaces_find(all, name) == XPD_INTERFACE_READY)
            xpd_list_add(text, name);
    }
    return text[0] ? text : "none";
}
