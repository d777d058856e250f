#include "server/connections/connections.h"

#include "base/wait.h"
#include "server/connections/client.h"
#include "server/process.h"

#include <poll.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/queue.h>
#include <sys/socket.h>
#include <unistd.h>

typedef struct connection {
    LIST_ENTRY(connection) link;
    int socket;
    xpd_tenant_t *tenant;
    bool counts; /* Against its tenant's quota. */
} connection_t;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t one_ended = PTHREAD_COND_INITIALIZER;
static LIST_HEAD(, connection) connections;
static atomic_int connection_count;
static atomic_bool stopping;

/* Each thread that ends joins the one before it, so only the latest is left to join. */
static pthread_t latest_ended;
static bool any_ended;

static void *serve(void *argument)
{
    connection_t *connection = argument;
    xpd_serve_rank(connection->socket, connection->tenant, &stopping);

    XPD_HOLD(&lock);
    xpd_quota_return(connection->tenant, XPD_QUOTA_CONNECTIONS, connection->counts);
    LIST_REMOVE(connection, link);
    connection_count--;
    close(connection->socket);
    free(connection);
    if (any_ended)
        pthread_join(latest_ended, NULL);
    latest_ended = pthread_self();
    any_ended = true;
    pthread_cond_signal(&one_ended);
    return NULL;
}

static xpd_status_t add_connection(int socket, xpd_tenant_t *tenant)
{
    XPD_HOLD(&lock);
    if (connection_count == XPD_MAX_CONNECTIONS)
        return xpd_fail(XPD_ERR_BUSY, "the daemon has the most connections allowed, %d",
                        XPD_MAX_CONNECTIONS);
    connection_t *connection = malloc(sizeof *connection);
    if (!connection)
        return xpd_fail(XPD_ERR_NO_MEMORY, "the daemon cannot allocate a connection");
    *connection = (connection_t){.socket = socket, .tenant = tenant, .counts = true};
    pthread_t thread;
    xpd_status_t status = xpd_thread_start(&thread, "connection", serve, connection);
    if (status != XPD_OK) {
        free(connection);
        return status;
    }
    LIST_INSERT_HEAD(&connections, connection, link);
    connection_count++;
    return XPD_OK;
}

/* A client that has hung up may be back before its last connection's thread has ended. */
static void discount_hung_up(xpd_tenant_t *tenant)
{
    XPD_HOLD(&lock);
    for (connection_t *each = LIST_FIRST(&connections); each; each = LIST_NEXT(each, link))
        if (each->tenant == tenant && each->counts &&
            poll(&(struct pollfd){each->socket, POLLRDHUP, 0}, 1, 0) > 0) {
            each->counts = false;
            xpd_quota_return(tenant, XPD_QUOTA_CONNECTIONS, 1);
        }
}

xpd_status_t xpd_connection_start(int socket, xpd_tenant_t *tenant)
{
    XPD_TRY(xpd_tenant_check_user(tenant, socket));
    if (tenant->used[XPD_QUOTA_CONNECTIONS] == tenant->limits[XPD_QUOTA_CONNECTIONS])
        discount_hung_up(tenant);
    XPD_TRY(xpd_quota_take(tenant, XPD_QUOTA_CONNECTIONS, 1, "another connection"));
    xpd_status_t status = add_connection(socket, tenant);
    if (status != XPD_OK)
        xpd_quota_return(tenant, XPD_QUOTA_CONNECTIONS, 1);
    return status;
}

int xpd_connection_count(void)
{
    return connection_count;
}

void xpd_connections_stop(void)
{
    stopping = true;
    XPD_HOLD(&lock);
    for (const connection_t *each = LIST_FIRST(&connections); each; each = LIST_NEXT(each, link))
        shutdown(each->socket, SHUT_RDWR);
    while (connection_count)
        pthread_cond_wait(&one_ended, &lock);
    if (any_ended)
        pthread_join(latest_ended, NULL);
    any_ended = false;
}
