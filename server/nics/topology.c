#include "base/machine.h"
#include "server/nics/nics.h"

#include <ctype.h>
#include <limits.h>
#include <stdlib.h>

/* Where the path's host bridge, such as /pci0000:3a, begins, or NULL. */
static const char *host_bridge(const char *path)
{
    const char *devices = strstr(path, "/sys/devices/");
    return devices ? strstr(devices, "/pci") : NULL;
}

void xpd_topology_locate(const char *class_folder, xpd_nic_t *port)
{
    char link[PATH_MAX], path[PATH_MAX];
    snprintf(link, sizeof link, "%s/device", class_folder);
    if (realpath(link, path) && host_bridge(path) && strlen(path) < sizeof port->pci_path)
        memcpy(port->pci_path, path, strlen(path) + 1);
}

cpu_set_t xpd_topology_cores(const char *class_folder)
{
    cpu_set_t cores = {0};
    char list[4096]; /* Such as "0-31,64-95". */
    xpd_read_line(list, sizeof list, "%s/device/local_cpulist", class_folder);
    for (char *at = list; isdigit(*at); at += *at == ',') {
        unsigned long first = strtoul(at, &at, 10);
        unsigned long last = *at == '-' ? strtoul(at + 1, &at, 10) : first;
        for (; first <= last && first < CPU_SETSIZE; first++)
            CPU_SET(first, &cores);
    }
    return cores;
}

static bool locate_gpu(const char *root, const char *bus_id, char path[PATH_MAX])
{
    /* CUDA writes capitals and NVML an eight-digit domain, but sysfs does neither. */
    char *end, link[PATH_MAX];
    unsigned long domain = strtoul(bus_id, &end, 16);
    if (*end != ':')
        return false;
    unsigned long bus = strtoul(end + 1, &end, 16);
    if (*end != ':')
        return false;
    unsigned long device = strtoul(end + 1, &end, 16);
    unsigned long function = *end == '.' ? strtoul(end + 1, NULL, 16) : 0;
    snprintf(link, sizeof link, "%s/sys/bus/pci/devices/%04lx:%02lx:%02lx.%lx", root, domain, bus,
             device, function);
    return realpath(link, path) != NULL;
}

/* Folders above the host bridge say nothing about distance, so they do not count. */
static int shared_bridges(const char *a, const char *b)
{
    const char *bridge = host_bridge(a);
    int count = 0;
    for (size_t i = 0; bridge; i++) {
        bool a_ends = !a[i] || a[i] == '/', b_ends = !b[i] || b[i] == '/';
        count += a_ends && b_ends && a + i > bridge;
        if (!a[i] || a[i] != b[i])
            break;
    }
    return count;
}

/* Negative if unknown. A subfunction has no numa_node, so look upwards. */
static long numa_node(const char *path)
{
    char folder[PATH_MAX], text[16];
    snprintf(folder, sizeof folder, "%s", path);
    for (char *slash; host_bridge(folder) && (slash = strrchr(folder, '/')); *slash = '\0')
        if (xpd_read_line(text, sizeof text, "%s/numa_node", folder))
            return strtol(text, NULL, 10);
    return -1;
}

static int nearness(const char *gpu, const char *port)
{
    long node = numa_node(gpu);
    return 2 * shared_bridges(gpu, port) + (node >= 0 && node == numa_node(port));
}

int xpd_topology_nearest(const char *root, const xpd_nics_t *nics, const char *gpu_bus_id,
                         uint32_t turn)
{
    char gpu[PATH_MAX];
    bool located = gpu_bus_id && locate_gpu(root, gpu_bus_id, gpu);
    int nearest[XPD_MAX_NICS], best = 0;
    uint32_t count = 0;
    for (uint32_t i = 0; i < nics->count; i++) {
        if (!nics->ports[i].used)
            continue;
        int score = located ? nearness(gpu, nics->ports[i].pci_path) : 0;
        if (score > best) {
            best = score;
            count = 0;
        }
        if (score == best)
            nearest[count++] = (int)i;
    }
    return count ? nearest[turn % count] : -1;
}

int xpd_nics_nearest(const xpd_nics_t *nics, const char *gpu_bus_id, uint32_t turn)
{
    return xpd_topology_nearest("", nics, gpu_bus_id, turn);
}
