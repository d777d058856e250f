#include "server/settings.h"

#include "base/text.h"
#include "base/wait.h"
#include "kernels/cpu/rows.h"
#include "proto/message.h"
#include "server/process.h"
#include "server/tenants/tenant.h"
#include "server/transports/stream/stream.h"

#include <string.h>
#include <unistd.h>

#define MOST_PATH_BYTES 240 /* So that an event has room for a file's whole path. */

xpd_settings_t xpd_settings = {.socket = XPD_DEFAULT_SOCKET,
                               .stall_ns = 5 * XPD_SECOND,
                               .line_bytes = 1 << 20,
                               .in_flight_bytes = 4 << 20,
                               .gid_index = -1,
                               .traffic_class = -1,
                               .service_level = -1};
static const char *listen_text = XPD_DEFAULT_ADDRESS, *metrics_text, *health_text;
static int32_t cpu_kernels;

static const char *const window_choices[] = {"auto", "host", NULL};
static const char *const kernel_choices[] = {"auto", "portable", "avx2", "avx512", NULL};
static const char *const poller_choices[] = {"auto", "hot", NULL};
static const char *const priority_choices[] = {"on", "off", NULL};
static const char *const log_choices[] = {"text", "json", NULL};
const char *const xpd_path_choices[] = {"auto", "host", "direct", NULL};

static const xpd_option_t options[] = {
    {"socket", XPD_OPTION_TEXT, &xpd_settings.socket, "PATH",
     "The Unix socket that ranks connect to. Default: " XPD_DEFAULT_SOCKET, .variable = true},
    {"private", XPD_OPTION_SWITCH, &xpd_settings.is_private,
     .help = "It and its peers serve one job alone, so ranks need not name that", .variable = true},
    {"tenants", XPD_OPTION_TEXT, &xpd_settings.tenants, "'name=NAME socket=PATH ...; ...'",
     "More sockets, each with its own groups, and optional users=, gpus=, memory=, groups=, "
     "connections= and priority=",
     .separator = ';', .variable = true},
    {"listen", XPD_OPTION_TEXT, &listen_text, "HOST:PORT",
     "Where gRPC is served; port 0 picks a free one. Default: " XPD_DEFAULT_ADDRESS,
     .variable = true},
    XPD_TLS_OPTIONS(&xpd_settings.tls),
    {"admins", XPD_OPTION_TEXT, &xpd_settings.admins, "NAME,...",
     "Under TLS, the certificate names that may drain, evict and probe. Default: none",
     .separator = ',', .variable = true},
    {"insecure", XPD_OPTION_SWITCH, &xpd_settings.insecure,
     .help = "Do without TLS off loopback, and let whoever reaches the daemon pose as a peer",
     .variable = true},
    {"health-listen", XPD_OPTION_TEXT, &health_text, "HOST:PORT",
     "A plaintext gRPC port for health alone; port 0 picks a free one. Default: nowhere",
     .variable = true},
    {"node", XPD_OPTION_TEXT, &xpd_settings.node, "NAME",
     "This node's name. Default: the host name", .variable = true},
    {"require-gpu", XPD_OPTION_SWITCH, &xpd_settings.require_gpu,
     .help = "Fail at start-up without a GPU, and be unready once one has failed",
     .variable = true},
    {"gpu-windows", XPD_OPTION_CHOICE, &xpd_settings.gpu_windows, NULL,
     "host puts GPU groups' windows in pinned host memory; auto does so only where it must",
     .choices = window_choices, .variable = true},
    {"line-bytes", XPD_OPTION_BYTES, &xpd_settings.line_bytes, "SIZE",
     "A smaller GPU dispatch within a node, and its combine, go as lines. Default: 1MiB",
     .high = 1 << 20, .variable = true},
    {"cpu-kernels", XPD_OPTION_CHOICE, &cpu_kernels, NULL,
     "The SIMD level of the CPU kernels; auto takes the best that the processor has",
     .choices = kernel_choices, .variable = true},
    {"cpu-threads", XPD_OPTION_NUMBER, &xpd_settings.cpu_threads, "N",
     "The most threads for a CPU rank's large call. Default: its share of the cores, up to 8",
     .low = 1, .high = 256, .variable = true},
    {"pollers", XPD_OPTION_CHOICE, &xpd_settings.pollers, NULL,
     "hot keeps shippers and executors from ever sleeping, at the cost of a core each",
     .choices = poller_choices, .variable = true},
    {"priorities", XPD_OPTION_CHOICE, &xpd_settings.priorities, NULL,
     "off treats every group as if its priority were normal", .choices = priority_choices,
     .variable = true},
    {"stall-after", XPD_OPTION_TIME, &xpd_settings.stall_ns, "TIME",
     "How long a rank waits before that is reported as a stall. Default: 5s", .low = 50,
     .high = 86400000, .variable = true},
    {"records-dir", XPD_OPTION_TEXT, &xpd_settings.records_dir, "PATH|none",
     "Where a stalled or failed group's records go. Default: the socket's path, plus .records",
     .variable = true},
    {"metrics-listen", XPD_OPTION_TEXT, &metrics_text, "HOST:PORT",
     "Where Prometheus finds /metrics; port 0 picks a free one. Default: nowhere",
     .variable = true},
    {"log-format", XPD_OPTION_CHOICE, &xpd_settings.log_format, NULL,
     "Of the lines on standard error. Default: text", .choices = log_choices, .variable = true},
    {"peers", XPD_OPTION_TEXT, &xpd_settings.peers, "HOST[:PORT],...",
     "The daemons of other nodes; this one may be among them. Names are looked up again and again",
     .separator = ',', .variable = true},
    {"grace-period", XPD_OPTION_TIME, &xpd_settings.grace_ns, "TIME",
     "How long a daemon may be silent or dead before its ranks count as lost. Default: 10s",
     .low = 100, .high = XPD_LONGEST_PERIOD_MS, .variable = true},
    {"restart-period", XPD_OPTION_TIME, &xpd_settings.restart_ns, "TIME",
     "How long all wait for its successor once it is told to stop. Default: 2m, or --grace-period",
     .low = 100, .high = XPD_LONGEST_PERIOD_MS, .variable = true},
    {"in-flight", XPD_OPTION_BYTES, &xpd_settings.in_flight_bytes, "SIZE",
     "The most bytes on their way from one rail to one of a peer's. Default: 4MiB", .low = 256,
     .high = 1 << 20, .variable = true},
    {"gpu-path", XPD_OPTION_CHOICE, &xpd_settings.gpu_path, NULL,
     "How GPU parcels reach other nodes and pools: through host memory, or direct from the GPU's",
     .choices = xpd_path_choices, .variable = true},
    {"net-devices", XPD_OPTION_TEXT, &xpd_settings.net_devices, "NAME,...",
     "RDMA ports, and an interface for TCP. Default: that of --listen, and off loopback every port",
     .separator = ',', .variable = true},
    {"tcp-port", XPD_OPTION_NUMBER, &xpd_settings.tcp_port, "PORT",
     "Where peers send parcels over TCP. Default: 0, which picks a free one", .high = 65535,
     .variable = true},
    {"tcp-streams", XPD_OPTION_NUMBER, &xpd_settings.tcp_streams, "N",
     "Connections and threads for large parcels to a peer. Default: one for four cores, up to 8",
     .low = 1, .high = XPD_MAX_LANES, .variable = true},
    {"unsafe-ucx-tcp", XPD_OPTION_SWITCH, &xpd_settings.unsafe_ucx_tcp,
     .help = "For tests: TCP through UCX, whose port lets anyone write the daemon's memory",
     .variable = true},
    {"require-rdma", XPD_OPTION_SWITCH, &xpd_settings.require_rdma,
     .help = "Never fall back to TCP", .variable = true},
    {"gid-index", XPD_OPTION_NUMBER, &xpd_settings.gid_index, "N",
     "Default: each RoCE port's v2 entry with an IPv4 address", .high = 65535, .variable = true},
    {"traffic-class", XPD_OPTION_NUMBER, &xpd_settings.traffic_class, "N",
     "For RDMA; on RoCE, four times the DSCP, plus the ECN bits. Default: UCX's", .high = 255,
     .variable = true},
    {"service-level", XPD_OPTION_NUMBER, &xpd_settings.service_level, "N",
     "For RDMA. Default: UCX's", .high = 15, .variable = true},
    {"help", XPD_OPTION_SWITCH, &xpd_settings.help, .help = "Print this and exit"},
    {"version", XPD_OPTION_SWITCH, &xpd_settings.version, .help = "Print the version and exit"},
    {.name = NULL},
};

static xpd_status_t check_security(xpd_settings_t *settings)
{
    XPD_TRY(xpd_tls_flags_check(&settings->tls));
    if (settings->tls.cert && settings->insecure)
        return xpd_fail(XPD_ERR_INVALID, "--insecure and the --tls flags exclude each other");
    if (settings->admins && !settings->tls.cert)
        return xpd_fail(XPD_ERR_INVALID, "--admins names certificates, so it needs --tls-cert, "
                                         "--tls-key and --tls-ca");
    if (!settings->tls.cert && !settings->insecure && xpd_port_is_off_loopback(&settings->listen))
        return xpd_fail(XPD_ERR_INVALID,
                        "--listen %s is not loopback, so it needs TLS (--tls-cert, --tls-key and "
                        "--tls-ca), or --insecure on a trusted network",
                        listen_text);
    return XPD_OK;
}

xpd_status_t xpd_settings_read(int argc, char **argv)
{
    static char host_name[256];
    xpd_settings_t *settings = &xpd_settings;
    settings->help = argc == 2 && strcmp(argv[1], "-h") == 0;
    xpd_status_t status = settings->help ? XPD_OK : xpd_options_parse(options, argc, argv);
    if (settings->help || settings->version)
        return XPD_OK; /* Even with a bad variable, which the help may explain. */
    XPD_TRY(status);

    int64_t given_grace_ns = settings->grace_ns;
    settings->grace_ns = given_grace_ns ? given_grace_ns : 10 * XPD_SECOND;
    if (!settings->restart_ns)
        settings->restart_ns =
            given_grace_ns || settings->is_private ? settings->grace_ns : 120 * XPD_SECOND;
    if (!settings->tcp_streams)
        settings->tcp_streams =
            xpd_core_count() < 8 ? 1 : (int32_t)xpd_smaller(xpd_core_count() / 4, 8);
    if (!settings->node) {
        gethostname(host_name, sizeof host_name - 1);
        XPD_TRY(xpd_check_name("the host name, which is the default of --node,", host_name));
        settings->node = host_name;
    }
    XPD_TRY(xpd_check_name("--node", settings->node));
    XPD_TRY(xpd_tenants_parse(settings->tenants, settings->socket));
    XPD_TRY(xpd_address_parse("--listen", listen_text, &settings->listen));
    XPD_TRY(check_security(settings));
    settings->serves_health = health_text;
    if (health_text)
        XPD_TRY(xpd_address_parse("--health-listen", health_text, &settings->health_listen));
    settings->serves_metrics = metrics_text;
    if (metrics_text)
        XPD_TRY(xpd_address_parse("--metrics-listen", metrics_text, &settings->metrics_listen));
    if (settings->records_dir)
        XPD_TRY(xpd_check_range("the length of --records-dir",
                                (int64_t)strlen(settings->records_dir), 1, MOST_PATH_BYTES));
    settings->no_records = settings->records_dir && strcmp(settings->records_dir, "none") == 0;
    if (settings->gpu_path == XPD_PATH_DIRECT && settings->gpu_windows == XPD_WINDOWS_HOST)
        return xpd_fail(XPD_ERR_INVALID, "--gpu-path direct needs windows in GPU memory, so it "
                                         "excludes --gpu-windows host");
    return xpd_cpu_rows_choose(kernel_choices[cpu_kernels]);
}

void xpd_settings_print_help(void)
{
    puts(
        "Usage: expertd [FLAGS]\n\n"
        "Moves tokens between the ranks of mixture-of-experts models, on this node and its peers.\n"
        "A flag overrides its variable. SIGTERM, SIGINT or SIGHUP stops the daemon.\n");
    xpd_options_print(options, stdout);
}

int64_t xpd_heartbeat_ns(void)
{
    /* No slower than this, because a peer may have a shorter grace period. */
    return xpd_settings.grace_ns < 10 * XPD_SECOND ? xpd_settings.grace_ns / 10 : XPD_SECOND;
}
