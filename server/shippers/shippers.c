/* Opening and closing the rails. */
#include "server/shippers/shippers.h"

#include "server/log.h"
#include "server/nics/rates.h"
#include "server/settings.h"
#include "server/shippers/rail.h"
#include "server/thread.h"
#include "server/ucx/library.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

xpd_rail_t xpd_rails[XPD_MAX_RAILS];

static xpd_nics_t nics;
static uint32_t started;

/* UCX's CUDA transport costs time and memory to load, so a rail has it only if it may be used. */
static bool wants_gpus(bool rdma)
{
    bool may = xpd_settings.gpu_path == XPD_PATH_DIRECT || getenv("UCX_MODULES") ||
               (xpd_settings.gpu_path == XPD_PATH_AUTO && rdma);
    return may && xpd_ucx_takes_gpus() && dlopen("libcuda.so.1", RTLD_NOW) != NULL;
}

static xpd_status_t open_rail(const char *device, bool rdma, int32_t gid_index)
{
    xpd_rail_t *rail = &xpd_rails[xpd_self.n_rails];
    const xpd_worker_options_t options = {device,
                                          rdma,
                                          wants_gpus(rdma),
                                          gid_index,
                                          xpd_settings.traffic_class,
                                          xpd_settings.service_level};
    rail->index = (uint32_t)xpd_self.n_rails;
    rail->rdma = rdma;
    xpd_status_t status = xpd_worker_open(&options, xpd_rail_receive, rail, &rail->worker);
    if (status != XPD_OK)
        return xpd_fail(status,
                        "UCX %s cannot use %s for %s (%s); choose others with --net-devices",
                        xpd_ucx_version(), device, rdma ? "RDMA" : "TCP", xpd_last_error());
    size_t bytes;
    void *address = xpd_worker_address(rail->worker, &bytes);
    xpd_self_add_rail(device, rdma, xpd_worker_takes_gpu_memory(rail->worker), address, bytes);
    xpd_log("rail %u: %s on %s, with UCX %s", rail->index, rdma ? "RDMA" : "TCP", device,
            xpd_ucx_version());
    return XPD_OK;
}

static xpd_status_t start_rail(xpd_rail_t *rail)
{
    rail->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (rail->wake_fd < 0)
        return xpd_fail(XPD_ERR_SYSTEM, "cannot start a shipper: %m");
    xpd_status_t status = xpd_thread_start(&rail->thread, "shipper", xpd_rail_run, rail);
    if (status != XPD_OK)
        close(rail->wake_fd);
    return status;
}

xpd_status_t xpd_shippers_start(void)
{
    const xpd_nic_wishes_t wishes = {xpd_settings.listen.host, xpd_settings.net_devices,
                                     xpd_settings.gid_index, xpd_settings.require_rdma};
    XPD_TRY(xpd_nics_survey(&wishes, &nics));
    xpd_self_begin(xpd_ucx_configure(wants_gpus(!nics.no_rdma_reason[0])));
    for (const xpd_nic_t *nic = nics.ports; nic < nics.ports + nics.count; nic++)
        if (nic->used)
            XPD_TRY(open_rail(nic->name, true, nic->gid_index));
    if (nics.tcp_device[0])
        XPD_TRY(open_rail(nics.tcp_device, false, -1));
    for (; started < xpd_self.n_rails; started++)
        XPD_TRY(start_rail(&xpd_rails[started]));
    return xpd_rates_start(&nics);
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
    for (xpd_rail_t *rail = xpd_rails; rail < xpd_rails + xpd_self.n_rails; rail++)
        xpd_links_close(rail);
}

const xpd_nics_t *xpd_shippers_nics(void)
{
    return &nics;
}

const xpd_rail_counters_t *xpd_rail_counters(uint32_t rail)
{
    return &xpd_rails[rail].counters;
}
