#include "server/connections/connections.h"

#include "base/wait.h"
#include "proto/message.h"
#include "server/connections/client.h"
#include "server/process.h"

#include <errno.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#define RETRY_MS 100
/* So that gRPC can still answer health checks and peers. */
#define SPARE_DESCRIPTORS 32

typedef enum { ACCEPTED, NOBODY, REFUSED, FAILED } outcome_t;

static xpd_listener_t listeners[XPD_MAX_TENANTS];
static uint32_t opened;

xpd_status_t xpd_sockets_open(void)
{
    for (; opened < xpd_tenant_count; opened++) {
        const xpd_tenant_t *tenant = &xpd_tenants[opened];
        xpd_status_t status =
            xpd_listener_open(&listeners[opened], tenant->socket, tenant->checks_users);
        if (status == XPD_OK)
            continue;
        if (opened > 0)
            xpd_set_error("tenant %s: %s", tenant->name, xpd_last_error());
        xpd_sockets_close();
        return status;
    }
    return XPD_OK;
}

void xpd_sockets_refuse(void)
{
    for (uint32_t i = 0; i < opened; i++)
        xpd_listener_refuse(&listeners[i]);
}

void xpd_sockets_announce(int64_t ns)
{
    for (uint32_t i = 0; i < opened; i++) {
        if (!ns)
            xpd_absence_end(xpd_tenants[i].socket);
        else if (xpd_absence_begin(xpd_tenants[i].socket, ns) != XPD_OK)
            xpd_log("ranks will wait only for the grace period: %s", xpd_last_error());
    }
}

void xpd_sockets_close(void)
{
    while (opened > 0)
        xpd_listener_close(&listeners[--opened]);
}

static outcome_t accept_one(uint32_t tenant)
{
    int client = accept4(listeners[tenant].socket, NULL, NULL, SOCK_CLOEXEC);
    if (client < 0) {
        if (errno == EAGAIN || errno == EINTR || errno == ECONNABORTED)
            return NOBODY;
        xpd_set_error("cannot accept a connection: %m");
        return FAILED;
    }
    /* A new descriptor takes the lowest free number, so all below it are in use. */
    xpd_status_t status;
    long limit = sysconf(_SC_OPEN_MAX);
    if (client >= limit - SPARE_DESCRIPTORS) {
        xpd_set_error("the daemon is too near its limit of %ld open files to take a connection; "
                      "raise its ulimit -n",
                      limit);
        status = XPD_ERR_NO_MEMORY;
    } else {
        status = xpd_connection_start(client, &xpd_tenants[tenant]);
    }
    if (status == XPD_OK)
        return ACCEPTED;
    xpd_send_report(client, XPD_MESSAGE_ERROR, status, xpd_last_error());
    close(client);
    return REFUSED;
}

/* Returns how many milliseconds it can be left, or -1 for until the next connection. */
static int do_chores(void)
{
    static int64_t look_at, ping_at;
    int64_t now = xpd_now_ns(), watchdog_ns = xpd_watchdog_ns();
    if (now >= look_at)
        look_at = now + xpd_dozers_look() * XPD_MS;
    if (watchdog_ns && now >= ping_at) {
        xpd_groups_left(); /* It takes the groups' lock, so a deadlock stops the pings. */
        xpd_notify("WATCHDOG=1", "alive");
        ping_at = now + watchdog_ns;
    }
    int64_t next = watchdog_ns ? ping_at : INT64_MAX;
    if (xpd_connection_count() && look_at < next)
        next = look_at;
    return next == INT64_MAX ? -1 : (int)((next - now + XPD_MS - 1) / XPD_MS);
}

void xpd_accept_until(int stop)
{
    struct pollfd watched[1 + XPD_MAX_TENANTS] = {{.fd = stop, .events = POLLIN}};
    bool logged[XPD_MAX_TENANTS] = {false}; /* One line for each spell of trouble. */
    for (uint32_t i = 0; i < opened; i++)
        watched[1 + i] = (struct pollfd){.fd = listeners[i].socket, .events = POLLIN};
    while (poll(watched, 1 + opened, do_chores()) < 0 || !watched[0].revents) {
        for (uint32_t i = 0; i < opened; i++) { /* One from each, so a flood delays no other. */
            outcome_t outcome = watched[1 + i].revents ? accept_one(i) : NOBODY;
            if (outcome == NOBODY)
                continue;
            if (outcome != ACCEPTED && !logged[i])
                xpd_log("%s%s", outcome == REFUSED ? "refused a client: " : "", xpd_last_error());
            logged[i] = outcome != ACCEPTED;
            /* The client is still queued, so trying again at once would spin. */
            if (outcome == FAILED)
                poll(watched, 1, RETRY_MS);
        }
    }
}
