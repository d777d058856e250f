#include "server/rpc/access.h"

#include "base/wait.h"
#include "server/credentials.h"
#include "server/ip.h"
#include "server/process.h"
#include "server/settings.h"
#include "server/shippers/shippers.h"
#include "server/transports/stream/stream.h"

#include <errno.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <openssl/err.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/queue.h>
#include <unistd.h>

#define MOST_HANDSHAKES 256
#define HANDSHAKE_SECONDS 10
#define DESCRIPTOR_SHARE 16 /* A connection takes three, and the ranks need theirs. */
#define HOST_BUCKETS 4096
#define SWEEP_MS 500
#define RETRY_MS 20
#define KEEPALIVE_SECONDS 15
#define LOG_BURST 16
#define LOG_GAP_NS (10 * XPD_SECOND)
#define LAST_STEPS 4096

#define SHAKING XPD_ACCESSES /* In place of an access. */

/* One of a connection's two sockets, and what has been read from it for the other. */
typedef struct {
    xpd_socket_t socket;
    uint32_t awaited, watched; /* For epoll: what the last step waits for, and what it has. */
    struct iovec parts[2];     /* The first is what is left of `bytes`. */
    char bytes[SSL3_RT_MAX_PLAIN_LENGTH]; /* A whole record, so none is left unseen in OpenSSL. */
} end_t;

typedef struct connection {
    TAILQ_ENTRY(connection) link;
    xpd_access_t access;
    uint32_t bucket; /* A hash of the host. */
    xpd_origin_t origin;
    int64_t came_at;
    uint64_t checked;   /* The serial of the credentials that last accepted it. */
    end_t outer, inner; /* The client's, and one whose other end gRPC has, if any. */
} connection_t;

struct xpd_gate {
    xpd_gate_kind_t kind;
    bool started;
    int epoll, stop_fd;
    pthread_t thread;
    pthread_mutex_t lock;      /* Held for each step. */
    xpd_listeners_t listeners; /* None once it is shut. */
    TAILQ_HEAD(, connection)
    connections[XPD_ACCESSES + 1]; /* By access, the longest silent first. */
    uint32_t counts[XPD_ACCESSES + 1];
    int64_t log_clock, sweep_at;
};

/* Strangers must not fill the log. */
static void complain(xpd_gate_t *gate, const char *address, const char *reason)
{
    int64_t now = xpd_now_ns();
    if (gate->log_clock > now + (LOG_BURST - 1) * LOG_GAP_NS)
        return;
    gate->log_clock = (gate->log_clock > now ? gate->log_clock : now) + LOG_GAP_NS;
    xpd_log("dropped the %s connection from %s: %s", gate->kind == XPD_GATE_STREAM ? "TCP" : "gRPC",
            address, reason);
}

static void enlist(xpd_gate_t *gate, connection_t *connection, xpd_access_t access)
{
    connection->access = access;
    TAILQ_INSERT_TAIL(&gate->connections[access], connection, link);
    gate->counts[access]++;
}

static void delist(xpd_gate_t *gate, connection_t *connection)
{
    TAILQ_REMOVE(&gate->connections[connection->access], connection, link);
    gate->counts[connection->access]--;
}

static void drop(xpd_gate_t *gate, connection_t *connection, const char *reason)
{
    if (*reason)
        complain(gate, connection->origin.address, reason);
    delist(gate, connection);
    end_t *outer = &connection->outer;
    /* Unread bytes would turn the close into a reset, which can overtake the last that was sent. */
    if (outer->socket.fd >= 0) /* NOLINTNEXTLINE(*.BlockInCriticalSection): it is non-blocking. */
        recv(outer->socket.fd, outer->bytes, sizeof outer->bytes, 0);
    xpd_socket_close(&outer->socket);
    xpd_socket_close(&connection->inner.socket);
    free(connection);
}

/* A flood must not keep others out, so the busiest host loses its longest silent connection. */
static void make_room(xpd_gate_t *gate, xpd_access_t access)
{
    long most = access == SHAKING ? MOST_HANDSHAKES : xpd_access_allowance(access).connections;
    long share = sysconf(_SC_OPEN_MAX) / DESCRIPTOR_SHARE;
    most = share < most ? share : most;
    connection_t *victim = TAILQ_FIRST(&gate->connections[access]);
    if (gate->counts[access] < most || !victim)
        return;
    uint16_t held[HOST_BUCKETS] = {0};
    for (const connection_t *each = victim; each; each = TAILQ_NEXT(each, link))
        held[each->bucket]++;
    for (connection_t *each = victim; each; each = TAILQ_NEXT(each, link))
        if (held[each->bucket] > held[victim->bucket])
            victim = each;
    xpd_set_error("the daemon has the most %s that it allows, %ld",
                  access == SHAKING ? "handshakes" : "connections of this kind", most);
    drop(gate, victim, xpd_last_error());
}

static xpd_status_t watch(const xpd_gate_t *gate, int fd, uint32_t events, uint32_t *had, void *tag)
{
    /* A hang-up is reported even when nothing is asked for, so then only once. */
    struct epoll_event event = {events ? events : EPOLLONESHOT, {.ptr = tag}};
    if (fd < 0 || event.events == *had)
        return XPD_OK;
    if (epoll_ctl(gate->epoll, *had ? EPOLL_CTL_MOD : EPOLL_CTL_ADD, fd, &event) != 0)
        return xpd_fail(XPD_ERR_SYSTEM, "cannot watch a socket: %m");
    *had = event.events;
    return XPD_OK;
}

static xpd_status_t watch_ends(const xpd_gate_t *gate, connection_t *connection)
{
    end_t *outer = &connection->outer, *inner = &connection->inner;
    XPD_TRY(watch(gate, outer->socket.fd, outer->awaited, &outer->watched, connection));
    return watch(gate, inner->socket.fd, inner->awaited, &inner->watched, connection);
}

/* TLS may have to write in order to read, and the reverse. */
static uint32_t wants(const end_t *end)
{
    return end->socket.wants_room ? EPOLLOUT : EPOLLIN;
}

/* A step of the handshake. Fails with the bare reason, which is empty if the client just left. */
static xpd_status_t shake(end_t *outer, bool *done)
{
    ERR_clear_error();
    SSL *ssl = outer->socket.ssl;
    int error = SSL_get_error(ssl, SSL_accept(ssl));
    *done = error == SSL_ERROR_NONE;
    outer->awaited = error == SSL_ERROR_WANT_READ ? EPOLLIN : EPOLLOUT;
    if (*done || error == SSL_ERROR_WANT_READ || error == SSL_ERROR_WANT_WRITE)
        return XPD_OK;
    long verdict = SSL_get_verify_result(ssl);
    int reason = ERR_GET_REASON(ERR_peek_error());
    if (verdict != X509_V_OK)
        return xpd_fail(XPD_ERR_INVALID, "its certificate is not accepted: %s",
                        X509_verify_cert_error_string(verdict));
    if (reason == SSL_R_WRONG_VERSION_NUMBER || reason == SSL_R_HTTP_REQUEST)
        return xpd_fail(XPD_ERR_INVALID, "it speaks plaintext, but this daemon needs TLS");
    if (BIO_number_read(SSL_get_rbio(ssl)) == 0)
        return xpd_fail(XPD_ERR_INVALID, "%s", "");
    return xpd_fail(XPD_ERR_INVALID, "the TLS handshake failed: %s", xpd_tls_reason());
}

/* Moves up to a buffer, without waiting. */
static void pump(end_t *from, end_t *to)
{
    struct iovec *left = from->parts;
    if (!left->iov_len)
        *left = (struct iovec){from->bytes,
                               xpd_socket_read(&from->socket, from->bytes, sizeof from->bytes)};
    if (!left->iov_len)
        from->awaited |= wants(from);
    else if (xpd_socket_write(&to->socket, from->parts))
        from->awaited |= EPOLLIN;
    else
        to->awaited |= wants(to);
}

/* Returns false once the connection is over. */
static bool pump_both_ways(end_t *outer, end_t *inner)
{
    outer->awaited = inner->awaited = 0;
    pump(outer, inner);
    if (inner->socket.fault) /* gRPC has closed its end, but its last words are still to be read. */
        outer->parts->iov_len = 0;
    inner->socket.fault = NULL;
    if (!outer->socket.fault)
        pump(inner, outer);
    return !outer->socket.fault && !inner->socket.fault;
}

static xpd_status_t admit(xpd_gate_t *gate, connection_t *connection, xpd_access_t access)
{
    if (!gate->listeners.count)
        return xpd_fail(XPD_ERR_BUSY, "the daemon is stopping");
    make_room(gate, access);
    delist(gate, connection);
    enlist(gate, connection, access);
    return xpd_servers_connect(access, &connection->origin, &connection->inner.socket.fd);
}

static xpd_access_t access_of(const connection_t *connection)
{
    const xpd_tcp_client_t *client = &connection->origin.client;
    return connection->outer.socket.ssl
               ? xpd_access_by_certificate(SSL_get0_peer_certificate(connection->outer.socket.ssl))
               : xpd_access_by_address(&client->from.host, &client->to.host);
}

/* Once its hello has come. Then it fails with no reason, as nothing is left of the connection. */
static xpd_status_t hand_over(xpd_gate_t *gate, connection_t *connection)
{
    end_t *outer = &connection->outer;
    xpd_hello_t hello;
    size_t *filled =
        &outer->parts->iov_len; /* What follows the hello is the transport's to read. */
    *filled += xpd_socket_read(&outer->socket, outer->bytes + *filled, sizeof hello - *filled);
    outer->awaited = wants(outer);
    if (outer->socket.fault)
        return xpd_fail(XPD_ERR_SYSTEM, "%s", "");
    if (*filled < sizeof hello)
        return watch_ends(gate, connection);
    if (xpd_access_check(access_of(connection), XPD_ACCESS_PEER, &connection->origin.client) !=
        XPD_OK)
        return xpd_fail(XPD_ERR_DENIED, "shipping %s", xpd_last_error());
    memcpy(&hello, outer->bytes, sizeof hello);
    epoll_ctl(gate->epoll, EPOLL_CTL_DEL, outer->socket.fd, NULL);
    XPD_TRY(xpd_stream_adopt(xpd_shippers_stream(), outer->socket.fd, outer->socket.ssl, &hello));
    outer->socket = XPD_NO_SOCKET;
    return xpd_fail(XPD_ERR_SYSTEM, "%s", "");
}

/* Fails with the reason to drop it, which is empty if the connection has just ended. */
static xpd_status_t advance(xpd_gate_t *gate, connection_t *connection)
{
    end_t *outer = &connection->outer;
    if (connection->access == SHAKING && outer->socket.ssl) {
        bool done;
        XPD_TRY(shake(outer, &done));
        if (!done)
            return watch_ends(gate, connection);
        xpd_tls_name_at(SSL_get0_peer_certificate(outer->socket.ssl), 0, connection->origin.name);
    }
    if (gate->kind == XPD_GATE_STREAM)
        return hand_over(gate, connection);
    if (connection->access == SHAKING)
        XPD_TRY(admit(gate, connection,
                      gate->kind == XPD_GATE_HEALTH ? XPD_ACCESS_HEALTH : access_of(connection)));
    if (!pump_both_ways(outer, &connection->inner))
        return xpd_fail(XPD_ERR_SYSTEM, "%s", "");
    delist(gate, connection);
    enlist(gate, connection, connection->access);
    return watch_ends(gate, connection);
}

static xpd_tcp_end_t end_of(const struct sockaddr_storage *address)
{
    /* Both families have the port in one place. */
    return (xpd_tcp_end_t){xpd_host_of((const struct sockaddr *)address),
                           ntohs(((const struct sockaddr_in *)address)->sin_port)};
}

static void note_origin(connection_t *connection, const struct sockaddr_storage *from,
                        socklen_t length)
{
    static const char mapped[] = "::ffff:";
    xpd_origin_t *origin = &connection->origin;
    char host[64] = "", port[6] = "";
    getnameinfo((const struct sockaddr *)from, length, host, sizeof host, port, sizeof port,
                NI_NUMERICHOST | NI_NUMERICSERV);
    origin->client.from = end_of(from);
    bool v4 = IN6_IS_ADDR_V4MAPPED(&origin->client.from.host);
    snprintf(origin->address, sizeof origin->address, v4 ? "%s:%s" : "[%s]:%s",
             v4 && from->ss_family == AF_INET6 ? host + strlen(mapped) : host, port);
    for (size_t i = 0; i < sizeof origin->client.from.host; i++)
        connection->bucket =
            (connection->bucket * 257 + origin->client.from.host.s6_addr[i]) % HOST_BUCKETS;
}

static xpd_status_t greet(const xpd_gate_t *gate, connection_t *connection)
{
    int fd = connection->outer.socket.fd;
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    setsockopt(fd, SOL_SOCKET, SO_KEEPALIVE, &(int){1}, sizeof(int));
    /* A client that hung up during a partition would hold its place for hours. */
    setsockopt(fd, IPPROTO_TCP, TCP_KEEPIDLE, &(int){KEEPALIVE_SECONDS}, sizeof(int));
    struct sockaddr_storage own = {0};
    if (getsockname(fd, (struct sockaddr *)&own, &(socklen_t){sizeof own}) != 0)
        return xpd_fail(XPD_ERR_SYSTEM, "cannot tell its address: %m");
    connection->origin.client.to = end_of(&own);
    if (gate->kind == XPD_GATE_HEALTH || !xpd_settings.tls.cert)
        return XPD_OK;
    connection->checked = xpd_credentials_serial();
    connection->outer.socket.ssl = xpd_credentials_attach(fd);
    return connection->outer.socket.ssl ? XPD_OK : xpd_fail(XPD_ERR_NO_MEMORY, "no memory for TLS");
}

/* Returns false if a client is left queued, for want of a descriptor or of memory. */
static bool accept_one(xpd_gate_t *gate, int listener)
{
    struct sockaddr_storage from = {0};
    socklen_t length = sizeof from;
    int fd = accept4(listener, (struct sockaddr *)&from, &length, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (fd < 0)
        return errno != EMFILE && errno != ENFILE && errno != ENOBUFS && errno != ENOMEM;
    connection_t *connection = calloc(1, sizeof *connection);
    if (!connection) {
        close(fd);
        return false;
    }
    connection->outer.socket.fd = fd;
    connection->inner.socket.fd = -1;
    connection->came_at = xpd_now_ns();
    note_origin(connection, &from, length);
    make_room(gate, SHAKING);
    enlist(gate, connection, SHAKING);
    if (greet(gate, connection) != XPD_OK || advance(gate, connection) != XPD_OK)
        drop(gate, connection, xpd_last_error());
    return true;
}

static xpd_status_t review(connection_t *connection, int64_t now)
{
    if (connection->access == SHAKING && now - connection->came_at > HANDSHAKE_SECONDS * XPD_SECOND)
        return xpd_fail(XPD_ERR_TIMEOUT, "no %shandshake within %d s",
                        connection->outer.socket.ssl ? "TLS " : "", HANDSHAKE_SECONDS);
    /* Peers stay, so that a late or botched rotation ends no group. */
    if (connection->access != XPD_ACCESS_READ && connection->access != XPD_ACCESS_ADMIN)
        return XPD_OK;
    const SSL *ssl = connection->outer.socket.ssl;
    uint64_t serial = xpd_credentials_serial();
    if (connection->checked == serial &&
        X509_cmp_current_time(X509_get0_notAfter(SSL_get0_peer_certificate(ssl))) > 0)
        return XPD_OK;
    connection->checked = serial;
    if (xpd_credentials_recheck(ssl) == XPD_OK)
        return XPD_OK;
    return xpd_fail(XPD_ERR_INVALID, "its certificate is no longer accepted: %s", xpd_last_error());
}

/* Now and then drops those that fail their review. As the gate closes, drops `all` in silence. */
static void sweep(xpd_gate_t *gate, bool all)
{
    int64_t now = xpd_now_ns();
    if (!all && now < gate->sweep_at)
        return;
    gate->sweep_at = now + SWEEP_MS * XPD_MS;
    for (xpd_access_t access = 0; access <= SHAKING; access++) {
        for (connection_t *connection = TAILQ_FIRST(&gate->connections[access]), *next; connection;
             connection = next) {
            next = TAILQ_NEXT(connection, link);
            if (all || review(connection, now) != XPD_OK)
                drop(gate, connection, all ? "" : xpd_last_error());
        }
    }
}

/* Listeners are tagged with the gate. Returns false if it should pause. */
static bool step(xpd_gate_t *gate, void *tag)
{
    bool keeping_up = true;
    if (tag == gate)
        for (size_t i = 0; i < gate->listeners.count; i++)
            keeping_up &= accept_one(gate, gate->listeners.fds[i]);
    else if (advance(gate, tag) != XPD_OK)
        drop(gate, tag, xpd_last_error());
    return keeping_up;
}

static void watch_listeners(const xpd_gate_t *gate, uint32_t events)
{
    for (size_t i = 0; i < gate->listeners.count; i++)
        epoll_ctl(gate->epoll, EPOLL_CTL_MOD, gate->listeners.fds[i],
                  &(struct epoll_event){events, {.ptr = (void *)gate}});
}

/* One event at a time: a step may drop any connection, and epoll gives the ready ones turns. */
static void *run(void *argument)
{
    xpd_gate_t *gate = argument;
    bool sweeps = gate->kind == XPD_GATE_MAIN && xpd_settings.tls.cert;
    int64_t resume_at = 0;
    for (;;) {
        struct epoll_event event;
        int usual_ms = sweeps || gate->counts[SHAKING] ? SWEEP_MS : -1;
        int count = epoll_wait(gate->epoll, &event, 1, resume_at ? RETRY_MS : usual_ms);
        if (count > 0 && !event.data.ptr)
            return NULL;
        XPD_HOLD(&gate->lock);
        if (count > 0 && !step(gate, event.data.ptr)) {
            watch_listeners(gate, 0);
            resume_at = xpd_now_ns() + RETRY_MS * XPD_MS;
        } else if (resume_at && xpd_now_ns() >= resume_at) {
            watch_listeners(gate, EPOLLIN);
            resume_at = 0;
        }
        sweep(gate, false);
    }
}

xpd_status_t xpd_gate_open(xpd_address_t *address, xpd_gate_kind_t kind, xpd_gate_t **opened)
{
    static const char *const flags[] = {"--listen", "--health-listen", "--tcp-port"};
    xpd_gate_t *gate = *opened = calloc(1, sizeof *gate);
    if (!gate)
        return xpd_fail(XPD_ERR_NO_MEMORY, "no memory to serve a port");
    gate->kind = kind;
    pthread_mutex_init(&gate->lock, NULL);
    for (xpd_access_t access = 0; access <= SHAKING; access++)
        TAILQ_INIT(&gate->connections[access]);
    gate->epoll = epoll_create1(EPOLL_CLOEXEC);
    gate->stop_fd = eventfd(0, EFD_CLOEXEC);
    if (gate->epoll < 0 || gate->stop_fd < 0)
        return xpd_fail(XPD_ERR_SYSTEM, "cannot serve a port: %m");
    XPD_TRY(watch(gate, gate->stop_fd, EPOLLIN, &(uint32_t){0}, NULL));
    XPD_TRY(xpd_port_listen(flags[kind], address, &gate->listeners));
    for (size_t i = 0; i < gate->listeners.count; i++)
        XPD_TRY(watch(gate, gate->listeners.fds[i], EPOLLIN, &(uint32_t){0}, gate));
    XPD_TRY(xpd_thread_start(&gate->thread, "xpd-gate", run, gate));
    gate->started = true;
    return XPD_OK;
}

void xpd_gate_shut(xpd_gate_t *gate)
{
    if (!gate)
        return;
    XPD_HOLD(&gate->lock);
    while (gate->listeners.count)
        close(gate->listeners.fds[--gate->listeners.count]);
}

void xpd_gate_free(xpd_gate_t *gate)
{
    if (!gate)
        return;
    xpd_gate_shut(gate);
    if (gate->started) {
        eventfd_write(gate->stop_fd, 1);
        pthread_join(gate->thread, NULL);
    }
    close(gate->stop_fd);
    struct epoll_event event;
    for (int i = 0; i < LAST_STEPS && epoll_wait(gate->epoll, &event, 1, 0) > 0; i++)
        step(gate, event.data.ptr);
    sweep(gate, true);
    close(gate->epoll);
    pthread_mutex_destroy(&gate->lock);
    free(gate);
}
