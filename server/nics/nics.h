/* The node's network devices, and which of them carry parcels. */
#ifndef XPD_SERVER_NICS_NICS_H
#define XPD_SERVER_NICS_NICS_H

#include "base/error.h"

#include <netinet/in.h>
#include <stdbool.h>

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

#endif
