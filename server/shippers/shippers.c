/* Opening and closing the rails. */
#include "server/shippers/shippers.h"

#include "server/nics/nics.h"
#include "server/process.h"
#include "server/settings.h"
#include "server/shippers/rail.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

static uint32_t started;

/* UCX's CUDA transport costs time and memory to load, so a rail has it only if it may be used. */
static bool wants_gpus(bool rdma)
{
    if (!rdma && !xpd_settings.unsafe_ucx_tcp)
        return false;
    bool may = xpd_settings.gpu_path == XPD_PATH_DIRECT || getenv("UCX_MODULES") ||
               (xpd_settings.gpu_path == XPD_PATH_AUTO && rdma);
    return may && xpd_ucx_takes_gpus() && dlopen("libcuda.so.1", RTLD_NOW) != NULL;
}

/* `port` is NULL for TCP. */
static xpd_status_t open_rail(const xpd_nic_t *port)
{
    xpd_rail_t *rail = &xpd_rails[xpd_self.n_rails];
    const xpd_worker_options_t options = {.device = port ? port->name : xpd_nics.tcp_device,
                                          .rdma = port,
                                          .efa = port && strcmp(port->link_layer, "efa") == 0,
                                          .gpus = wants_gpus(port),
                                          .gid_index = port ? port->gid_index : -1,
                                          .traffic_class = xpd_settings.traffic_class,
                                          .service_level = xpd_settings.service_level,
                                          .host = xpd_nics.tcp_host,
                                          .streams = (uint32_t)xpd_settings.tcp_streams,
                                          .receiver = xpd_rail_receive,
                                          .context = rail};
    bool ucx = port || xpd_settings.unsafe_ucx_tcp;
    char with[64];
    if (ucx)
        snprintf(with, sizeof with, "UCX %s", xpd_ucx_version());
    else
        snprintf(with, sizeof with, "%u %s stream%s", options.streams,
                 xpd_settings.tls.cert ? "TLS" : "plaintext", options.streams > 1 ? "s" : "");
    rail->index = (uint32_t)xpd_self.n_rails;
    rail->rdma = options.rdma;
    rail->port = port;
    const char *kind = port ? "RDMA" : "TCP";
    xpd_status_t status =
        xpd_worker_open(ucx ? &xpd_ucx_transport : &xpd_stream_transport, &options, &rail->worker);
    if (status != XPD_OK)
        return xpd_fail(status, "%s cannot use %s for %s (%s); choose others with --net-devices",
                        with, options.device, kind, xpd_last_error());
    char folder[PATH_MAX];
    snprintf(folder, sizeof folder, "/sys/class/net/%s", xpd_nics.tcp_device);
    rail->cores = xpd_topology_cores(port ? port->class_path : folder);
    if (port && xpd_settings.gpu_path != XPD_PATH_HOST)
        rail->nic = xpd_ucx_ask(port->name);
    Expertd__V1__RailCard *card = xpd_self_add_rail();
    card->device = (char *)options.device;
    card->rdma = options.rdma;
    card->gpus = rail->worker->takes_gpu_memory;
    card->address = (ProtobufCBinaryData){rail->worker->address_bytes, rail->worker->address};
    card->fabric = (char *)(port ? port->link_layer : "tcp");
    card->rate_mbps = port ? port->rate_mbps : xpd_interface_read(xpd_nics.tcp_device).rate_mbps;
    xpd_log("rail %u: %s on %s, with %s", rail->index, kind, options.device, with);
    return XPD_OK;
}

static xpd_status_t start_rail(xpd_rail_t *rail)
{
    rail->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (rail->wake_fd < 0)
        return xpd_fail(XPD_ERR_SYSTEM, "cannot start a shipper: %m");
    xpd_status_t status = xpd_thread_start(&rail->thread, "shipper", xpd_rail_run, rail);
    if (status != XPD_OK) {
        close(rail->wake_fd);
        return status;
    }
    /* Its lanes inherit this. If none of those cores is the daemon's, it stays where it is. */
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) {
        CPU_AND(&allowed, &allowed, &rail->cores);
        pthread_setaffinity_np(rail->thread, sizeof allowed, &allowed);
    }
    return XPD_OK;
}

static bool can_drive_efa(const char *port)
{
    return xpd_ucx_ask(port).has_srd;
}

xpd_status_t xpd_shippers_start(void)
{
    const xpd_nic_wishes_t wishes = {xpd_settings.listen.host, xpd_settings.net_devices,
                                     xpd_settings.gid_index, xpd_settings.require_rdma,
                                     can_drive_efa};
    const char *ucx_tcp = xpd_ucx_configure();
    XPD_TRY(xpd_nics_survey(&wishes, &xpd_nics));
    if (!wants_gpus(!xpd_nics.no_rdma_reason[0]))
        xpd_ucx_leave_cuda_alone();
    xpd_self_begin(xpd_settings.unsafe_ucx_tcp ? ucx_tcp : "stream",
                   xpd_nics.has_idle_port ? xpd_nics.no_rdma_reason : NULL);
    for (const xpd_nic_t *nic = xpd_nics.ports; nic < xpd_nics.ports + xpd_nics.count; nic++)
        if (nic->used)
            XPD_TRY(open_rail(nic));
    if (xpd_nics.tcp_device[0])
        XPD_TRY(open_rail(NULL));
    for (; started < xpd_self.n_rails; started++)
        XPD_TRY(start_rail(&xpd_rails[started]));
    return xpd_rates_start(&xpd_nics);
}

void xpd_shippers_abandon(void)
{
    for (xpd_rail_t *rail = xpd_rails; rail < xpd_rails + started; rail++) {
        rail->abandoned = true;
        xpd_rail_wake(rail);
    }
}

void xpd_shippers_stop(void)
{
    xpd_rates_stop();
    for (xpd_rail_t *rail = xpd_rails; rail < xpd_rails + started; rail++) {
        rail->stop = true;
        xpd_rail_wake(rail);
        pthread_join(rail->thread, NULL);
        close(rail->wake_fd);
    }
    for (xpd_rail_t *rail = xpd_rails; rail < xpd_rails + xpd_self.n_rails; rail++) {
        xpd_pipes_close(rail);
        xpd_links_close(rail);
    }
}

xpd_worker_t *xpd_shippers_stream(void)
{
    int rail = xpd_tcp_rail(&xpd_self);
    return rail < 0 || xpd_settings.unsafe_ucx_tcp ? NULL : xpd_rails[rail].worker;
}

const xpd_rail_counters_t *xpd_rail_counters(uint32_t rail)
{
    return &xpd_rails[rail].counters;
}
