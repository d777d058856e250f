#include "server/devices.h"
#include "base/gpu.h"
#include "base/wait.h"
#include "kernels/backend.h"
#include "server/process.h"
#include "server/settings.h"
#include "server/shippers/shippers.h"

#include <errno.h>
#include <fcntl.h>
#include <net/if.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

static xpd_status_t check_port(const xpd_nic_t *port)
{
    if (access(port->class_path, F_OK) != 0 && errno == ENOENT)
        return xpd_fail(XPD_ERR_DEVICE, "RDMA port %s is gone", port->name);
    const char *state = xpd_port_state(port);
    if (strcmp(state, "active") != 0)
        return xpd_fail(XPD_ERR_DEVICE, "RDMA port %s is in state %s", port->name, state);
    return XPD_OK;
}

static xpd_status_t check_interface(const char *name)
{
    int fd = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return XPD_OK; /* Which says nothing of the interface. */
    struct ifreq request = {0};
    snprintf(request.ifr_name, sizeof request.ifr_name, "%.*s", IFNAMSIZ - 1, name);
    int error = ioctl(fd, SIOCGIFFLAGS, &request) == 0 ? 0 : errno;
    close(fd);
    if (error == ENODEV)
        return xpd_fail(XPD_ERR_DEVICE, "interface %s is gone", name);
    if (!error && !(request.ifr_flags & IFF_RUNNING))
        return xpd_fail(XPD_ERR_DEVICE, "interface %s %s", name,
                        request.ifr_flags & IFF_UP ? "has no carrier" : "is down");
    return XPD_OK;
}

/* Fails with the first used port or interface that is down or gone. */
static xpd_status_t check_nics(const xpd_nics_t *nics)
{
    for (const xpd_nic_t *port = nics->ports; port < nics->ports + nics->count; port++)
        if (port->used)
            XPD_TRY(check_port(port));
    return nics->tcp_device[0] ? check_interface(nics->tcp_device) : XPD_OK;
}

static xpd_ticker_t ticker;
static void (*tell)(void);
static int gpu_count; /* 0 without --require-gpu. */

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static char fault[XPD_MESSAGE_BYTES]; /* Only the ticker writes it. */

xpd_status_t xpd_devices_require_gpu(void)
{
    if (xpd_gpu_count(&gpu_count) != XPD_OK)
        return xpd_fail(XPD_ERR_DEVICE,
                        "--require-gpu is set, but %s. In a container, the NVIDIA runtime must "
                        "supply the driver and the GPUs",
                        xpd_last_error());
    if (!xpd_has_cuda_kernels())
        return xpd_fail(XPD_ERR_UNSUPPORTED,
                        "--require-gpu is set, but this expertd was built without nvcc");
    for (int i = 0; i < gpu_count; i++)
        XPD_TRY(xpd_cuda_check(xpd_gpu_at(i)));
    xpd_log("GPUs: %d", gpu_count);
    return XPD_OK;
}

/* A fault sticks to a context, and any call reports it. This one does not wait. */
static xpd_status_t check_gpu(int ordinal)
{
    const xpd_gpu_t *gpu = xpd_gpu_at(ordinal);
    /* Only a hint: opening it takes the lock under which the context was made. */
    if (!__atomic_load_n(&gpu->context, __ATOMIC_RELAXED))
        return XPD_OK;
    XPD_TRY(xpd_gpu_open(ordinal, &gpu));
    int entered = xpd_gpu_enter(gpu), result = xpd_cuda.StreamQuery(NULL);
    xpd_gpu_exit(gpu, entered);
    if (result == XPD_CUDA_ERROR_NOT_READY || xpd_cuda_status(result, "cuStreamQuery") == XPD_OK)
        return XPD_OK;
    char uuid[XPD_UUID_TEXT];
    return xpd_fail(XPD_ERR_DEVICE, "%s has failed: %s", xpd_uuid_text(&gpu->uuid, uuid),
                    xpd_last_error());
}

/* Open descriptors go on working, so otherwise only the next group would show this. */
static xpd_status_t check_device_rules(void)
{
    int fd = open("/dev/nvidiactl", O_RDWR | O_CLOEXEC);
    if (fd >= 0)
        close(fd);
    else if (errno == EPERM)
        return xpd_fail(XPD_ERR_DEVICE,
                        "the container has lost its GPUs, as happens at a systemctl daemon-reload "
                        "unless they come through CDI; restart it");
    return XPD_OK;
}

static xpd_status_t check_all(void)
{
    if (gpu_count)
        XPD_TRY(check_device_rules());
    for (int i = 0; i < gpu_count; i++)
        XPD_TRY(check_gpu(i));
    return check_nics(&xpd_nics);
}

static void look(void)
{
    const char *found = check_all() == XPD_OK ? "" : xpd_last_error();
    if (strcmp(found, fault) == 0)
        return;
    xpd_log("%s%s", *found ? "not ready: " : "every device can be used again", found);
    pthread_mutex_lock(&lock);
    snprintf(fault, sizeof fault, "%s", found);
    pthread_mutex_unlock(&lock);
    tell();
}

xpd_status_t xpd_devices_watch(void (*changed)(void))
{
    tell = changed;
    return gpu_count || xpd_settings.peers
               ? xpd_ticker_start(&ticker, "xpd-devices", XPD_SECOND, look)
               : XPD_OK;
}

void xpd_devices_stop(void)
{
    xpd_ticker_stop(&ticker);
}

xpd_status_t xpd_devices_status(void)
{
    XPD_HOLD(&lock);
    return *fault ? xpd_fail(XPD_ERR_DEVICE, "%s", fault) : XPD_OK;
}
