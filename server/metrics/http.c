#include "server/metrics/metrics.h"

#include "server/process.h"

#include <errno.h>
#include <microhttpd.h>
#include <stdlib.h>
#include <string.h>

#define MOST_CONNECTIONS 64
#define IDLE_SECONDS 10

static struct MHD_Daemon *servers[XPD_MAX_LISTENERS];
static size_t server_count;

static enum MHD_Result send_response(struct MHD_Connection *connection, unsigned status,
                                     struct MHD_Response *response)
{
    if (!response)
        return MHD_NO;
    MHD_add_response_header(response, MHD_HTTP_HEADER_CONTENT_TYPE,
                            "text/plain; version=0.0.4; charset=utf-8");
    MHD_add_response_header(response, MHD_HTTP_HEADER_ALLOW, "GET, HEAD");
    enum MHD_Result result = MHD_queue_response(connection, status, response);
    MHD_destroy_response(response);
    return result;
}

static enum MHD_Result refuse(struct MHD_Connection *connection, unsigned status)
{
    static char advice[] = "expertd serves only GET /metrics here.\n";
    return send_response(
        connection, status,
        MHD_create_response_from_buffer(strlen(advice), advice, MHD_RESPMEM_PERSISTENT));
}

static struct MHD_Response *make_metrics(void)
{
    xpd_page_t page = {0};
    const Expertd__V1__NodeReport *node = xpd_node_report(&page.arena, "", 0);
    xpd_metrics_add_node(&page, node);
    xpd_metrics_add_groups(&page, node);
    xpd_metrics_add_pools(&page, node);
    size_t bytes;
    char *text = xpd_page_finish(&page, &bytes);
    struct MHD_Response *response =
        text ? MHD_create_response_from_buffer(bytes, text, MHD_RESPMEM_MUST_FREE) : NULL;
    if (!response)
        free(text);
    return response;
}

/* It answers as soon as the headers are in, which also closes the connection afterwards. */
static enum MHD_Result answer(void *unused, struct MHD_Connection *connection, const char *path,
                              const char *method, const char *version, const char *body,
                              size_t *body_bytes, void **state)
{
    (void)unused, (void)version, (void)body, (void)body_bytes, (void)state;
    if (strcmp(path, "/metrics") != 0)
        return refuse(connection, MHD_HTTP_NOT_FOUND);
    if (strcmp(method, MHD_HTTP_METHOD_GET) != 0 && strcmp(method, MHD_HTTP_METHOD_HEAD) != 0)
        return refuse(connection, MHD_HTTP_METHOD_NOT_ALLOWED);
    return send_response(connection, MHD_HTTP_OK, make_metrics());
}

xpd_status_t xpd_metrics_start(xpd_address_t address)
{
    char text[XPD_ADDRESS_TEXT];
    xpd_listeners_t listeners = {0}; /* After a failure the daemon ends, and that closes them. */
    XPD_TRY(xpd_port_listen("--metrics-listen", &address, &listeners));
    xpd_address_text(&address, text);
    for (; server_count < listeners.count; server_count++) {
        servers[server_count] = MHD_start_daemon(
            MHD_USE_POLL_INTERNAL_THREAD | MHD_USE_ITC, 0, NULL, NULL, answer, NULL,
            MHD_OPTION_LISTEN_SOCKET, listeners.fds[server_count], MHD_OPTION_CONNECTION_LIMIT,
            MOST_CONNECTIONS, MHD_OPTION_CONNECTION_TIMEOUT, IDLE_SECONDS, MHD_OPTION_END);
        if (!servers[server_count])
            return xpd_fail(XPD_ERR_SYSTEM, "cannot listen on %s: %s", text,
                            strerror(errno ? errno : EIO));
    }
    xpd_log("metrics: http://%s/metrics", text);
    return XPD_OK;
}

void xpd_metrics_stop(void)
{
    while (server_count)
        MHD_stop_daemon(servers[--server_count]);
}
