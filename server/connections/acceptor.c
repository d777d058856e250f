#include "server/connections/acceptor.h"

#include "base/error.h"
#include "proto/message.h"
#include "server/connections/connection.h"
#include "server/log.h"

#include <errno.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#define RETRY_MS 100
/* gRPC 1.51 never accepts again once an accept finds no descriptor, so it is left these. */
#define SPARE_DESCRIPTORS 32

typedef enum { ACCEPTED, NOBODY, REFUSED, FAILED } outcome_t;

static outcome_t accept_one(int listening)
{
    int client = accept4(listening, NULL, NULL, SOCK_CLOEXEC);
    if (client < 0) {
        if (errno == EAGAIN || errno == EINTR || errno == ECONNABORTED)
            return NOBODY;
        xpd_set_error("cannot accept a connection: %m");
        return FAILED;
    }
    /* A new descriptor takes the lowest free number, so all below it are in use. */
    long limit = sysconf(_SC_OPEN_MAX);
    if (client >= limit - SPARE_DESCRIPTORS) {
        xpd_set_error("the daemon is too near its limit of %ld open files to take a connection; "
                      "raise its ulimit -n",
                      limit);
        xpd_send_report(client, XPD_MESSAGE_ERROR, XPD_ERR_NO_MEMORY, xpd_last_error());
        close(client);
        return REFUSED;
    }
    xpd_connection_start(client);
    return ACCEPTED;
}

void xpd_accept_until(int stop, int listening)
{
    struct pollfd watched[] = {{.fd = stop, .events = POLLIN}, {.fd = listening, .events = POLLIN}};
    bool logged = false; /* One line for each spell of trouble. */
    while (poll(watched, 2, -1) < 0 || !watched[0].revents) {
        outcome_t outcome = accept_one(listening);
        if (outcome == NOBODY)
            continue;
        if (outcome != ACCEPTED && !logged)
            xpd_log("%s", xpd_last_error());
        logged = outcome != ACCEPTED;
        /* The client is still queued, so trying again at once would spin. */
        if (outcome == FAILED)
            poll(watched, 1, RETRY_MS);
    }
}
