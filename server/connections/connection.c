#include "server/connections/connection.h"

#include "proto/message.h"
#include "server/connections/rank.h"
#include "server/log.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

typedef struct connection {
    struct connection *next;
    int socket;
} connection_t;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t one_ended = PTHREAD_COND_INITIALIZER;
static connection_t *connections;
static int connection_count;
static atomic_bool stopping;

/* Each thread that ends joins the one before it, so only the latest is left to join. */
static pthread_t latest_ended;
static bool any_ended;

static void *serve(void *argument)
{
    connection_t *connection = argument;
    xpd_serve_rank(connection->socket, &stopping);

    pthread_mutex_lock(&lock);
    connection_t **link = &connections;
    while (*link != connection)
        link = &(*link)->next;
    *link = connection->next;
    connection_count--;
    close(connection->socket);
    free(connection);
    if (any_ended)
        pthread_join(latest_ended, NULL);
    latest_ended = pthread_self();
    any_ended = true;
    pthread_cond_signal(&one_ended);
    pthread_mutex_unlock(&lock);
    return NULL;
}

static xpd_status_t add_connection(int socket)
{
    if (connection_count == XPD_MAX_CONNECTIONS)
        return xpd_fail(XPD_ERR_BUSY, "the daemon has the most connections allowed, %d",
                        XPD_MAX_CONNECTIONS);
    connection_t *connection = malloc(sizeof *connection);
    if (!connection)
        return xpd_fail(XPD_ERR_NO_MEMORY, "the daemon cannot allocate a connection");
    *connection = (connection_t){connections, socket};
    pthread_t thread;
    int error = pthread_create(&thread, NULL, serve, connection);
    if (error) {
        free(connection);
        return xpd_fail(XPD_ERR_SYSTEM, "the daemon cannot start a thread: %s", strerror(error));
    }
    pthread_setname_np(thread, "connection");
    connections = connection;
    connection_count++;
    return XPD_OK;
}

void xpd_connection_start(int socket)
{
    pthread_mutex_lock(&lock);
    xpd_status_t status = add_connection(socket);
    pthread_mutex_unlock(&lock);
    if (status == XPD_OK)
        return;
    xpd_log("refused a client: %s", xpd_last_error());
    xpd_send_report(socket, XPD_MESSAGE_ERROR, status, xpd_last_error());
    close(socket);
}

void xpd_connections_stop(void)
{
    stopping = true;
    pthread_mutex_lock(&lock);
    for (const connection_t *connection = connections; connection; connection = connection->next)
        shutdown(connection->socket, SHUT_RDWR);
    while (connections)
        pthread_cond_wait(&one_ended, &lock);
    if (any_ended)
        pthread_join(latest_ended, NULL);
    any_ended = false;
    pthread_mutex_unlock(&lock);
}
