/* The node's network devices, and which of them carry parcels. */
#ifndef XPD_SERVER_NICS_NICS_H
#define XPD_SERVER_NICS_NICS_H

#include "base/error.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/in.h>
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

#define XPD_MAX_NICS 32
#define XPD_NIC_NAME 72

typedef struct {
    const char *listen_host; /* Of --listen: an address or a name, perhaps a wildcard. */
    const char *devices;     /* --net-devices, or NULL. */
    int32_t gid_index;       /* --gid-index, or -1 to choose. */
    bool require_rdma;
    bool (*can_drive_efa)(const char *port);
} xpd_nic_wishes_t;

/* One port of an RDMA device. */
typedef struct {
    char name[XPD_NIC_NAME]; /* As UCX takes it, such as "mlx5_0:1". */
    const char *state;       /* down, init, armed, active or unknown. */
    const char *link_layer;  /* infiniband, ethernet, efa or unknown. */
    uint32_t rate_mbps;
    int32_t gid_index; /* -1 on InfiniBand unless one was asked for, and if none will do. */
    char gid[48];
    bool roce_v1;
    char gid_fault[128];  /* What is wrong with the index that was asked for, if anything. */
    char class_path[256]; /* Its device's folder under /sys/class/infiniband. */
    uint8_t number;
    char pci_path[256];      /* Its folder under /sys/devices; empty for a software device. */
    bool used;               /* It gets a rail. */
    char unused_reason[128]; /* Follows the name in a sentence, such as "is down". */
} xpd_nic_t;

typedef struct {
    char tcp_device[XPD_NIC_NAME]; /* Empty with require_rdma. */
    struct in6_addr tcp_host;
    uint32_t count;
    xpd_nic_t ports[XPD_MAX_NICS];
    char no_rdma_reason[XPD_MESSAGE_BYTES]; /* Empty if a port is used. */
    bool has_idle_port; /* None is used, though one is active and peers are on other hosts. */
    uint64_t locked_memory_limit; /* UINT64_MAX if there is none, or privilege lifts it. */
} xpd_nics_t;

/* Takes an enum ibv_port_state, which sysfs shows too. */
const char *xpd_port_state_name(uint64_t state);

/* Lists the ports, chooses among them and logs that. Fails if the wishes cannot be met. */
xpd_status_t xpd_nics_survey(const xpd_nic_wishes_t *wishes, xpd_nics_t *nics);

/*
 * The index of the used port that is nearest to a GPU, given as "0000:3b:00.0". Of equally near
 * ones, and of all for a NULL GPU, it takes the `turn`th, going round. -1 if no port is used.
 */
int xpd_nics_nearest(const xpd_nics_t *nics, const char *gpu_bus_id, uint32_t turn);

/* counters.c: a device's own counters, under names that do not depend on its driver. */
typedef enum {
    XPD_PORT_BYTES_SENT,
    XPD_PORT_BYTES_RECEIVED,
    XPD_PORT_ECN_MARKS,
    XPD_PORT_CONGESTION_NOTICES,
    XPD_PORT_PAUSE,
    XPD_PORT_RETRANSMITS,
    XPD_PORT_SEQUENCE_ERRORS,
    XPD_PORT_COUNTERS
} xpd_port_counter_t;

extern const char *const xpd_port_counter_names[XPD_PORT_COUNTERS];

typedef struct {
    int64_t at;
    const char *state;  /* Of an RDMA port. */
    uint32_t rate_mbps; /* 0 if unknown. */
    bool present[XPD_PORT_COUNTERS];
    uint64_t totals[XPD_PORT_COUNTERS];
} xpd_reading_t;

/* As xpd_port_state_name(), of the port as it is now. */
const char *xpd_port_state(const xpd_nic_t *port);

/* These may wait for the device's firmware, so no shipper calls them. */
xpd_reading_t xpd_port_read(const xpd_nic_t *port);
xpd_reading_t xpd_interface_read(const char *interface);

/* pause.c: pause frames, which only an Ethernet driver's ethtool statistics count. */

/* Those received, for the whole link or for a priority. Returns whether the driver counts them. */
bool xpd_pause_frames(const char *interface, uint64_t *frames);

/* inventory.c: every port of every verbs device. */

/* Virtual functions can outnumber XPD_MAX_NICS, and any of them may be named. */
typedef struct {
    /* Those that cannot be used have an unused_reason. The caller frees it, also after a failure.
     */
    xpd_nic_t *ports, *end;
    char empty_reason[128];
} xpd_inventory_t;

/* Fails only for want of memory. Devices are in order of their names. */
xpd_status_t xpd_inventory_take(int32_t gid_index, const struct in6_addr *listen,
                                xpd_inventory_t *inventory);

/* rates.c: reads the devices' counters now and then, so that even the first report has rates. */
/* Borrows `nics` until it is stopped. */
xpd_status_t xpd_rates_start(const xpd_nics_t *nics);
/* Also after a start that failed, or none. */
void xpd_rates_stop(void);

/* Reads a port afresh. The index after the last port's is the interface for TCP. */
xpd_reading_t xpd_rates_read(uint32_t index, double per_second[XPD_PORT_COUNTERS]);

/* survey.c: the survey, with its surroundings as arguments so that tests can make them up. */
typedef struct {
    const char *root; /* Goes before /proc. */
    struct ifaddrs *interfaces;
    uint64_t locked_memory_limit;
} xpd_host_t;

xpd_status_t xpd_survey_host(const xpd_host_t *host, const xpd_nic_wishes_t *wishes,
                             xpd_nics_t *nics);

/* topology.c: where devices sit in the PCIe tree. `root` goes before /sys, for tests. */
/* Sets pci_path from the device's folder under /sys/class/infiniband. */
void xpd_topology_locate(const char *class_folder, xpd_nic_t *port);

/* The cores beside a device, given its folder under /sys/class. Empty if that is unknown. */
cpu_set_t xpd_topology_cores(const char *class_folder);

int xpd_topology_nearest(const char *root, const xpd_nics_t *nics, const char *gpu_bus_id,
                         uint32_t turn);

/* locked_memory.c: the kernel counts all that is registered for RDMA against that limit. */
/*
 * A UCX 1.13 worker with one peer on rc_verbs and ud_verbs pins 75 MiB for its buffer pools
 * (VmPin, on Soft-RoCE). The rest leaves room for a pool to grow. Windows and mirrors come on top.
 */
#define XPD_LOCKED_BYTES_PER_PORT (UINT64_C(128) << 20)

/* Raises the soft limit to the hard one. UINT64_MAX if there is none, or privilege lifts it. */
uint64_t xpd_locked_memory_limit(void);

xpd_status_t xpd_locked_memory_check(uint64_t limit, uint32_t ports);

/* Lists of names in messages. */
/* Two of them fit in a message, beside its sentence. */
#define XPD_LIST_TEXT 192

/* Appends to a list, which starts empty and ends in "..." if it does not fit. */
static inline void xpd_list_add(char list[XPD_LIST_TEXT], const char *item)
{
    size_t length = strlen(list), room = XPD_LIST_TEXT - length;
    if ((size_t)snprintf(list + length, room, "%s%s", length ? ", " : "", item) >= room)
        memcpy(list + XPD_LIST_TEXT - sizeof "...", "...", sizeof "...");
}

/* interfaces.c: IP interfaces, and which of them the listen address means. */
typedef struct {
    struct in6_addr address; /* IPv4 is mapped, as in a GID. Zero for a wildcard, or if unknown. */
    bool loopback;
    char interface[IF_NAMESIZE];
    char problem[XPD_MESSAGE_BYTES]; /* Why `interface` is empty. */
} xpd_listen_place_t;

typedef enum { XPD_INTERFACE_ABSENT, XPD_INTERFACE_IDLE, XPD_INTERFACE_READY } xpd_interface_t;

/* Does not fail, as --net-devices may make the answer needless. `root` goes before /proc. */
void xpd_interfaces_place(const struct ifaddrs *all, const char *root, const char *host,
                          xpd_listen_place_t *place);

/* An idle interface is down, or has no IP address. */
xpd_interface_t xpd_interfaces_find(const struct ifaddrs *all, const char *name);

/* The listen address if the interface has it, else its first for IPv4, else a routable one. */
bool xpd_interfaces_address(const struct ifaddrs *all, const char *name,
                            const xpd_listen_place_t *place, struct in6_addr *address);

const char *xpd_interfaces_text(const struct ifaddrs *all, char text[XPD_LIST_TEXT]);

#endif
