#include "client/ctl/bench/site.h"

#include "base/wait.h"

#include <fcntl.h>
#include <limits.h>
#include <netinet/in.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define START_SECONDS 60
#define LOG_TAIL_BYTES 8192

/* Peers must know each other's ports before any starts. Bound but not listening, it stays ours. */
static xpd_status_t reserve_port(xpd_bench_daemon_t *daemon)
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t length = sizeof address;
    daemon->port = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (daemon->port < 0 ||
        setsockopt(daemon->port, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) != 0 ||
        bind(daemon->port, (struct sockaddr *)&address, length) != 0 ||
        getsockname(daemon->port, (struct sockaddr *)&address, &length) != 0)
        return xpd_fail(XPD_ERR_SYSTEM, "cannot reserve a port on 127.0.0.1: %m");
    snprintf(daemon->address, sizeof daemon->address, "127.0.0.1:%u", ntohs(address.sin_port));
    return XPD_OK;
}

xpd_status_t xpd_bench_daemon_open(xpd_bench_daemon_t *daemon, const char *folder, int node)
{
    *daemon = (xpd_bench_daemon_t){.port = -1, .log = memfd_create("expertd-log", MFD_CLOEXEC)};
    if (daemon->log < 0 || fcntl(daemon->log, F_SETFL, O_APPEND) != 0)
        return xpd_fail(XPD_ERR_SYSTEM, "cannot make the daemon's log: %m");
    snprintf(daemon->node, sizeof daemon->node, "node-%d", node);
    snprintf(daemon->socket, sizeof daemon->socket, "%s/socket-%d", folder, node);
    return reserve_port(daemon);
}

/* The one beside this program, or else the one on PATH. */
static const char *daemon_program(char path[PATH_MAX])
{
    static const char name[] = "expertd";
    ssize_t length = readlink("/proc/self/exe", path, PATH_MAX - sizeof name);
    char *slash = length > 0 ? memrchr(path, '/', (size_t)length) : NULL;
    if (!slash)
        return name;
    memcpy(slash + 1, name, sizeof name);
    return access(path, X_OK) == 0 ? path : name;
}

xpd_status_t xpd_bench_daemon_start(xpd_bench_daemon_t *daemon, const char *peers)
{
    char path[PATH_MAX];
    /* Flags override the other variables that place a daemon, but none restores these defaults. */
    static const char *const unwanted[] = {
        "EXPERTD_PEERS",         "EXPERTD_METRICS_LISTEN", "EXPERTD_RECORDS_DIR",
        "EXPERTD_HEALTH_LISTEN", "EXPERTD_TLS_CERT",       "EXPERTD_TLS_KEY",
        "EXPERTD_TLS_CA",        "EXPERTD_TLS_NAME",       "EXPERTD_ADMINS",
        "EXPERTD_INSECURE",      "EXPERTD_TENANTS",        "EXPERTD_TCP_PORT"};
    for (size_t i = 0; i < sizeof unwanted / sizeof *unwanted; i++)
        unsetenv(unwanted[i]);
    const char *argv[] = {daemon_program(path),
                          "--private",
                          "--socket",
                          daemon->socket,
                          "--listen",
                          daemon->address,
                          "--node",
                          daemon->node,
                          peers ? "--peers" : NULL,
                          peers,
                          NULL};
    return xpd_child_run(argv, "", daemon->log, &daemon->pid);
}

static const char *log_tail(const xpd_bench_daemon_t *daemon, char text[LOG_TAIL_BYTES])
{
    off_t from = lseek(daemon->log, 0, SEEK_END) - (LOG_TAIL_BYTES - 1);
    ssize_t length = pread(daemon->log, text, LOG_TAIL_BYTES - 1, from > 0 ? from : 0);
    text[length > 0 ? length : 0] = '\0';
    return text;
}

xpd_status_t xpd_bench_daemon_await(xpd_bench_daemon_t *daemon)
{
    int64_t deadline = xpd_now_ns() + START_SECONDS * XPD_SECOND;
    char text[LOG_TAIL_BYTES];
    while (!strstr(log_tail(daemon, text), "ready: socket ")) {
        int ended;
        if (waitpid(daemon->pid, &ended, WNOHANG) > 0) {
            daemon->pid = 0;
            XPD_TRY(xpd_child_status("expertd", ended));
            return xpd_fail(XPD_ERR_NO_DAEMON, "expertd ended before it was ready");
        }
        if (xpd_stop_signal())
            return xpd_fail(XPD_ERR_INTERRUPTED, "interrupted");
        if (xpd_now_ns() > deadline)
            return xpd_fail(XPD_ERR_TIMEOUT, "expertd was not ready after %d s", START_SECONDS);
        xpd_sleep_ns(2 * XPD_MS);
    }
    return XPD_OK;
}

xpd_status_t xpd_bench_daemon_stop(xpd_bench_daemon_t *daemon)
{
    if (daemon->pid <= 0)
        return XPD_OK;
    kill(daemon->pid, SIGTERM);
    return xpd_child_status("expertd", xpd_child_reap(daemon->pid));
}

void xpd_bench_daemon_show_log(const xpd_bench_daemon_t *daemon)
{
    char text[LOG_TAIL_BYTES];
    if (*log_tail(daemon, text))
        fprintf(stderr, "The end of the log of the private daemon %s:\n%s", daemon->node, text);
}

void xpd_bench_daemon_close(xpd_bench_daemon_t *daemon)
{
    if (daemon->port >= 0)
        close(daemon->port);
    if (daemon->log >= 0)
        close(daemon->log);
}
