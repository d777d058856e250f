/*
 * Stands in for the libibverbs calls that list NICs, linked in or preloaded. Only the program
 * itself sees the devices: its libraries, UCX above all, see none, as they could not drive them.
 *
 * MOCK_VERBS is read at each listing. Unset or empty, there are no devices, and "nosys" is a
 * kernel without RDMA. Otherwise it holds ports, split by ';'. Each is its device's name, then
 * settings split by spaces. A name that repeats adds that device's next port.
 *
 *   state=active    or down, init, armed
 *   link=ethernet   or infiniband, iwarp, efa
 *   width=2         active_width, where 2 is four lanes
 *   speed=32        active_speed, where 32 is 25 Gb/s a lane
 *   gids=v2/192.0.2.1
 *                   the table, split by commas: x is unreadable, - is empty, and the others are
 *                   v1/ADDRESS, v2/ADDRESS or ib/ADDRESS, with an IPv4 or IPv6 address
 *   fail=CALL       open, device or port: opening it, or that query, is refused
 *   sysfs=FOLDER    the device's folder under /sys/class/infiniband; none by default
 *
 * MOCK_VERBS='mlx5_0 gids=x,x,v1/192.0.2.1,v2/192.0.2.1; mlx5_0 state=down; mlx5_1 link=infiniband'
 */
#include <arpa/inet.h>
#include <dlfcn.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>

/* The header's macro calls the function of this name for a context without extensions. */
#undef ibv_query_port

enum { MAX_DEVICES = 64, MAX_PORTS = 4, MAX_GIDS = 16 };

typedef struct {
    struct ibv_port_attr attributes;
    struct ibv_gid_entry gids[MAX_GIDS];
    int gid_errors[MAX_GIDS];
    bool refuses;
} port_t;

typedef struct {
    struct ibv_device verbs;
    port_t ports[MAX_PORTS];
    uint8_t port_count;
    bool refuses_open, refuses_query;
} device_t;

typedef struct {
    struct ibv_device *list[MAX_DEVICES + 1];
    device_t devices[MAX_DEVICES];
    int count;
} listing_t;

static void need(bool condition, const char *text)
{
    if (!condition) {
        fprintf(stderr, "MOCK_VERBS: cannot take \"%s\"\n", text);
        abort();
    }
}

/* The position of `word` among words that end with NULL. */
static int pick(const char *word, const char *const *words)
{
    int i = 0;
    while (words[i] && strcmp(words[i], word) != 0)
        i++;
    need(words[i], word);
    return i;
}

static void parse_gids(char *text, port_t *port)
{
    int count = 0;
    for (char *entry; (entry = strsep(&text, ",")); count++) {
        need(count < MAX_GIDS, entry);
        const char *kind = strsep(&entry, "/");
        if (!entry) {
            port->gid_errors[count] =
                pick(kind, (const char *[]){"x", "-", NULL}) ? ENODATA : EINVAL;
            continue;
        }
        char address[64];
        snprintf(address, sizeof address, "%s%s", strchr(entry, ':') ? "" : "::ffff:", entry);
        need(inet_pton(AF_INET6, address, port->gids[count].gid.raw) == 1, entry);
        port->gids[count].gid_type = (uint32_t)pick(kind, (const char *[]){"ib", "v1", "v2", NULL});
    }
    port->attributes.gid_tbl_len = count;
}

static void parse_setting(char *value, device_t *device, port_t *port)
{
    const char *key = strsep(&value, "=");
    need(value, key);
    if (strcmp(key, "state") == 0) {
        port->attributes.state =
            IBV_PORT_DOWN + pick(value, (const char *[]){"down", "init", "armed", "active", NULL});
    } else if (strcmp(key, "link") == 0) {
        int link = pick(value, (const char *[]){"infiniband", "ethernet", "iwarp", "efa", NULL});
        port->attributes.link_layer =
            (uint8_t[]){IBV_LINK_LAYER_INFINIBAND, IBV_LINK_LAYER_ETHERNET, IBV_LINK_LAYER_ETHERNET,
                        IBV_LINK_LAYER_UNSPECIFIED}[link];
        device->verbs.transport_type = link == 2 ? IBV_TRANSPORT_IWARP : IBV_TRANSPORT_IB;
        if (link == 3)
            device->verbs.transport_type = IBV_TRANSPORT_UNSPECIFIED;
    } else if (strcmp(key, "width") == 0) {
        port->attributes.active_width = (uint8_t)strtoul(value, NULL, 10);
    } else if (strcmp(key, "speed") == 0) {
        port->attributes.active_speed = (uint8_t)strtoul(value, NULL, 10);
    } else if (strcmp(key, "gids") == 0) {
        parse_gids(value, port);
    } else if (strcmp(key, "fail") == 0) {
        bool *refusals[] = {&device->refuses_open, &device->refuses_query, &port->refuses};
        *refusals[pick(value, (const char *[]){"open", "device", "port", NULL})] = true;
    } else {
        need(strcmp(key, "sysfs") == 0, key);
        snprintf(device->verbs.ibdev_path, sizeof device->verbs.ibdev_path, "%s", value);
    }
}

static void parse_port(char *text, listing_t *listing)
{
    char *rest, *name = strtok_r(text, " \n", &rest);
    if (!name)
        return;
    int i = 0;
    while (i < listing->count && strcmp(listing->devices[i].verbs.name, name) != 0)
        i++;
    need(i < MAX_DEVICES && listing->devices[i].port_count < MAX_PORTS, name);
    device_t *device = &listing->devices[i];
    listing->count += i == listing->count;
    listing->list[i] = &device->verbs;
    snprintf(device->verbs.name, sizeof device->verbs.name, "%s", name);

    port_t *port = &device->ports[device->port_count++];
    port->attributes = (struct ibv_port_attr){.state = IBV_PORT_ACTIVE,
                                              .link_layer = IBV_LINK_LAYER_ETHERNET,
                                              .active_width = 2,
                                              .active_speed = 32};
    parse_gids((char[]){"v2/192.0.2.1"}, port);
    for (char *setting; (setting = strtok_r(NULL, " \n", &rest));)
        parse_setting(setting, device, port);
}

static bool in_program(const void *code)
{
    Dl_info caller, program;
    return dladdr(code, &caller) && dladdr((void *)getauxval(AT_ENTRY), &program) &&
           caller.dli_fbase == program.dli_fbase;
}

struct ibv_device **ibv_get_device_list(int *num_devices)
{
    const char *variable = getenv("MOCK_VERBS");
    if (!variable || !in_program(__builtin_return_address(0)))
        variable = "";
    if (strcmp(variable, "nosys") == 0) {
        errno = ENOSYS;
        return NULL;
    }
    listing_t *listing = calloc(1, sizeof *listing);
    char *copy = strdup(variable);
    need(listing && copy, variable);
    for (char *rest = copy, *port; (port = strsep(&rest, ";"));)
        parse_port(port, listing);
    free(copy);
    if (num_devices)
        *num_devices = listing->count;
    return listing->list;
}

/* Unlike real ones, open devices end here too. */
void ibv_free_device_list(struct ibv_device **list)
{
    free(list);
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    if (((device_t *)device)->refuses_open) {
        errno = EACCES;
        return NULL;
    }
    struct ibv_context *context = calloc(1, sizeof *context);
    if (context)
        context->device = device;
    return context;
}

int ibv_close_device(struct ibv_context *context)
{
    free(context);
    return 0;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *device_attr)
{
    const device_t *device = (device_t *)context->device;
    *device_attr = (struct ibv_device_attr){.phys_port_cnt = device->port_count};
    if (device->verbs.transport_type == IBV_TRANSPORT_UNSPECIFIED)
        device_attr->vendor_id = 0x1d0f;
    return device->refuses_query ? EIO : 0;
}

static const port_t *port_of(const struct ibv_context *context, uint32_t number)
{
    const device_t *device = (device_t *)context->device;
    return number >= 1 && number <= device->port_count ? &device->ports[number - 1] : NULL;
}

int ibv_query_port(struct ibv_context *context, uint8_t port_num,
                   struct _compat_ibv_port_attr *port_attr)
{
    const port_t *port = port_of(context, port_num);
    if (!port || port->refuses)
        return port ? EIO : EINVAL;
    *(struct ibv_port_attr *)port_attr = port->attributes;
    return 0;
}

int _ibv_query_gid_ex(struct ibv_context *context, uint32_t port_num, uint32_t gid_index,
                      struct ibv_gid_entry *entry, uint32_t flags, size_t entry_size)
{
    const port_t *port = port_of(context, port_num);
    if (!port || gid_index >= (uint32_t)port->attributes.gid_tbl_len || flags ||
        entry_size < sizeof *entry)
        return EINVAL;
    *entry = port->gids[gid_index];
    entry->gid_index = gid_index;
    entry->port_num = port_num;
    return port->gid_errors[gid_index];
}
