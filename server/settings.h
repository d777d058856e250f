/* What the flags and variables say. Set before any thread starts, and only read afterwards. */
#ifndef XPD_SERVER_SETTINGS_H
#define XPD_SERVER_SETTINGS_H

#include "base/options.h"
#include "rpc/tls.h"

#define XPD_LONGEST_PERIOD_MS 3600000

enum { XPD_WINDOWS_AUTO, XPD_WINDOWS_HOST };
enum { XPD_PATH_AUTO, XPD_PATH_HOST, XPD_PATH_DIRECT };
extern const char *const xpd_path_choices[];
enum { XPD_POLLERS_AUTO, XPD_POLLERS_HOT };
enum { XPD_PRIORITIES_ON, XPD_PRIORITIES_OFF };
enum { XPD_LOG_TEXT, XPD_LOG_JSON };

typedef struct {
    const char *socket, *node;
    char *tenants;
    xpd_address_t listen;
    int32_t gpu_windows, cpu_threads, pollers, priorities, log_format;
    int64_t stall_ns, line_bytes;
    bool is_private, require_gpu, help, version;

    xpd_tls_flags_t tls;
    const char *admins; /* Or NULL. */
    bool insecure, serves_health;
    xpd_address_t health_listen;

    bool serves_metrics, no_records;
    xpd_address_t metrics_listen;
    const char *records_dir; /* NULL for the one beside the socket. */

    const char *peers; /* NULL for a daemon that stands alone. */
    int64_t grace_ns, restart_ns, in_flight_bytes;
    int32_t gpu_path;
    const char *net_devices;
    int32_t gid_index, traffic_class, service_level; /* -1 if not given. */
    int32_t tcp_port, tcp_streams;
    bool require_rdma, unsafe_ucx_tcp;
} xpd_settings_t;

extern xpd_settings_t xpd_settings;

/* With --help or --version, it checks nothing more. */
xpd_status_t xpd_settings_read(int argc, char **argv);
void xpd_settings_print_help(void);

/* How often a peer is asked for a sign of life. */
int64_t xpd_heartbeat_ns(void);

#endif
