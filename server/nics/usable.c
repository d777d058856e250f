#include "server/nics/choosing.h"

#include "server/nics/nics.h"

#include <errno.h>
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

xpd_status_t xpd_nics_check(const xpd_nics_t *nics)
{
    for (const xpd_nic_t *port = nics->ports; port < nics->ports + nics->count; port++)
        if (port->used)
            XPD_TRY(check_port(port));
    return nics->tcp_device[0] ? check_interface(nics->tcp_device) : XPD_OK;
}
