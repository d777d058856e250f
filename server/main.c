/* expertd: reads its flags, starts its parts, and stops them on a signal. */
#include "kernels/backend.h"
#include "kernels/cpu/rows.h"
#include "server/connections/connections.h"
#include "server/credentials.h"
#include "server/devices.h"
#include "server/dumps/dumps.h"
#include "server/groups/groups.h"
#include "server/metrics/metrics.h"
#include "server/peers/peer.h"
#include "server/pools/pools.h"
#include "server/process.h"
#include "server/rpc/server.h"
#include "server/settings.h"
#include "server/shippers/shippers.h"
#include "server/timing/timing.h"
#include "server/transports/ucx/library.h"

#include <malloc.h>
#include <sys/resource.h>

enum { EXIT_OK, EXIT_FAILED, EXIT_USAGE };

/* Every connection, window and buffer holds a descriptor. */
static void raise_descriptor_limit(void)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0) {
        limit.rlim_cur = limit.rlim_max;
        setrlimit(RLIMIT_NOFILE, &limit);
    }
}

static xpd_status_t serve(int signals)
{
    xpd_address_t address = xpd_settings.listen;
    XPD_TRY(xpd_rpc_start(&address));
    xpd_status_t status = xpd_settings.peers ? xpd_rpc_call_peers(address.port) : XPD_OK;
    if (status == XPD_OK && xpd_settings.serves_metrics)
        status = xpd_metrics_start(xpd_settings.metrics_listen);
    if (status == XPD_OK)
        status = xpd_devices_watch(xpd_rpc_tell_health);
    if (status == XPD_OK) {
        char text[XPD_ADDRESS_TEXT];
        xpd_log("expertd " XPD_VERSION " on %s, with %s CPU kernels and %s CUDA kernels",
                xpd_settings.node, xpd_cpu_rows()->name, xpd_has_cuda_kernels() ? "the" : "no");
        xpd_sockets_announce(0);
        xpd_log("ready: socket %s, gRPC %s", xpd_settings.socket, xpd_address_text(&address, text));
        xpd_notify("READY=1", "ready");
        xpd_accept_until(signals);
        xpd_log("stopping");
        xpd_sockets_announce(xpd_settings.restart_ns);
    }
    xpd_rpc_turn_unready();
    xpd_sockets_refuse();
    xpd_membership_leave();
    xpd_rpc_hang_up_on_peers();
    xpd_shippers_abandon();
    xpd_connections_stop();
    xpd_pools_stop();
    xpd_dumps_stop();
    xpd_metrics_stop();
    xpd_devices_stop();
    xpd_rpc_stop();
    return status;
}

static xpd_status_t run(void)
{
    int signals;
    xpd_dumps_start();
    xpd_pools_listen();
    raise_descriptor_limit();
    XPD_TRY(xpd_signals_take(&signals));
    if (xpd_settings.require_gpu)
        XPD_TRY(xpd_devices_require_gpu());
    XPD_TRY(xpd_sockets_open());
    xpd_status_t status = xpd_credentials_load();
    if (status == XPD_OK && xpd_settings.peers)
        status = xpd_shippers_start();
    if (status == XPD_OK) /* Its thread must not run while the shippers set UCX's variables. */
        status = xpd_credentials_watch();
    if (status == XPD_OK)
        status = serve(signals);
    xpd_shippers_stop();
    xpd_credentials_stop();
    xpd_timing_clear();
    xpd_membership_clear();
    /* Last, so that a successor which gets the socket also finds the port free. */
    xpd_sockets_close();
    return status;
}

static int complain(int exit_status)
{
    if (xpd_settings.log_format == XPD_LOG_JSON)
        xpd_log("%s", xpd_last_error());
    else
        fprintf(stderr, "expertd: %s\n%s", xpd_last_error(),
                exit_status == EXIT_USAGE ? "Try expertd --help.\n" : "");
    return exit_status;
}

int main(int argc, char **argv)
{
    /* Left alone, glibc raises this as groups end, and its arenas then keep their memory. */
    mallopt(M_MMAP_THRESHOLD, 128 << 10);
    xpd_status_t status = xpd_settings_read(argc, argv);
    if (xpd_settings.log_format == XPD_LOG_JSON) {
        xpd_log_as_json();
        xpd_ucx_capture_log();
    }
    if (status != XPD_OK)
        return complain(EXIT_USAGE);
    if (xpd_settings.help) {
        xpd_settings_print_help();
        return EXIT_OK;
    }
    if (xpd_settings.version) {
        puts("expertd " XPD_VERSION);
        return EXIT_OK;
    }
    if (xpd_settings.peers && xpd_contacts_parse(xpd_settings.peers) != XPD_OK)
        return complain(EXIT_USAGE);
    if (run() != XPD_OK)
        return complain(EXIT_FAILED);
    xpd_log("stopped");
    return EXIT_OK;
}
