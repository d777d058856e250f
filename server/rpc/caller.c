#include "server/rpc/access.h"

#include "base/wait.h"
#include "rpc/client.h"
#include "server/credentials.h"
#include "server/groups/groups.h"
#include "server/peers/peer.h"
#include "server/process.h"
#include "server/rpc/server.h"
#include "server/settings.h"

#include <grpc/support/alloc.h>
#include <string.h>

#define FIRST_RETRY_NS (20 * XPD_MS)
#define FAREWELL_NS (500 * XPD_MS)

/* One contact. It has at most one call under way. */
typedef struct line {
    struct line *next;
    char address[XPD_ADDRESS_TEXT];
    char fault[XPD_MESSAGE_BYTES];
    bool listed, resolved;
    grpc_channel *channel;
    uint64_t daemon;
    uint64_t telling, told; /* Serials. */
    int64_t next_at, retry_ns;
    xpd_rpc_exchange_t exchange;
} line_t;

static struct {
    pthread_mutex_t lock; /* Taken before the groups'. */
    line_t *lines;
    grpc_completion_queue *queue;
    pthread_t dialler, listener;
    bool started, leaving;
    atomic_bool stop;
} caller = {.lock = PTHREAD_MUTEX_INITIALIZER};

static void set_fault(line_t *line, const char *fault)
{
    if (!line->fault[0] && !caller.stop)
        xpd_log("peer %s is not reached: %s", line->address, fault);
    snprintf(line->fault, sizeof line->fault, "%s", fault);
}

static void take_contacts(const xpd_contact_t *contacts, size_t count)
{
    pthread_mutex_lock(&caller.lock);
    for (line_t *line = caller.lines; line; line = line->next)
        line->listed = false;
    for (const xpd_contact_t *contact = contacts; contact < contacts + count; contact++) {
        line_t **link = &caller.lines;
        while (*link && strcmp((*link)->address, contact->address) != 0)
            link = &(*link)->next;
        if (!*link)
            *link = gpr_zalloc(sizeof **link);
        memcpy((*link)->address, contact->address, sizeof contact->address);
        (*link)->listed = true;
        (*link)->resolved = !contact->fault;
        if (contact->fault)
            set_fault(*link, contact->fault);
    }
    pthread_mutex_unlock(&caller.lock);
    xpd_self_nudge();
}

grpc_channel *xpd_caller_dial(const char *address, int most_reply_bytes, int64_t connect_ns)
{
    grpc_channel *channel =
        xpd_rpc_channel(address, xpd_credentials_hold(), most_reply_bytes, connect_ns);
    xpd_credentials_release();
    return channel;
}

static void send_state(const Expertd__V1__PeerState *state, void *context)
{
    line_t *line = context;
    int64_t timeout_ns = xpd_settings.grace_ns / 3;
    line->telling = state->serial;
    if (!line->channel)
        line->channel = xpd_caller_dial(line->address, XPD_MAX_STATE_BYTES, timeout_ns);
    xpd_rpc_exchange_start(&line->exchange, line->channel, caller.queue, XPD_SYNC_PATH,
                           &state->base, timeout_ns);
}

static void close_channel(line_t *line)
{
    if (line->channel)
        grpc_channel_destroy(line->channel);
    line->channel = NULL;
}

/* A name can lose its addresses while their daemons are well, which must end no group. */
static bool is_wanted(const line_t *line)
{
    return line->listed || (!caller.stop && xpd_membership_depends_on(line->daemon));
}

static bool is_callable(const line_t *line)
{
    return is_wanted(line) && line->resolved && line->daemon != xpd_self.daemon;
}

/* One that has never answered may have started since, and has then called: it gets a farewell. */
static bool has_news(const line_t *line)
{
    uint64_t serial = xpd_self_serial();
    bool last_try =
        caller.leaving && !line->daemon && (line->telling < serial || line->exchange.call);
    return line->told < serial && (!line->fault[0] || last_try);
}

/* Returns when it should next run. */
static int64_t dial(int64_t now)
{
    int64_t next = now + xpd_heartbeat_ns();
    for (line_t **link = &caller.lines, *line; (line = *link);) {
        if (!line->exchange.call && is_callable(line)) {
            if (has_news(line) || now >= line->next_at)
                xpd_membership_tell(line->daemon, send_state, line);
            else if (line->next_at < next)
                next = line->next_at;
        }
        if (line->exchange.call || is_wanted(line)) {
            link = &line->next;
            continue;
        }
        *link = line->next;
        close_channel(line);
        gpr_free(line);
    }
    return next;
}

static void *run_dialler(void *unused)
{
    while (!caller.stop) {
        xpd_membership_tick();
        pthread_mutex_lock(&caller.lock);
        int64_t now = xpd_now_ns(), next = dial(now);
        pthread_mutex_unlock(&caller.lock);
        xpd_self_await_change(next - now);
    }
    return unused;
}

static xpd_status_t hear_reply(line_t *line)
{
    ProtobufCMessage *reply;
    XPD_TRY(xpd_rpc_exchange_finish(&line->exchange, &expertd__v1__peer_state__descriptor, &reply));
    const Expertd__V1__PeerState *state = (const Expertd__V1__PeerState *)reply;
    xpd_status_t status = xpd_membership_hear(state, line->address, true);
    if (status == XPD_OK)
        line->daemon = state->daemon;
    protobuf_c_message_free_unpacked(reply, NULL);
    return status;
}

static void finish(line_t *line)
{
    int64_t heartbeat = xpd_heartbeat_ns();
    if (hear_reply(line) == XPD_OK) {
        line->fault[0] = '\0';
        line->told = line->telling;
        line->retry_ns = 0;
        line->next_at = xpd_now_ns() + heartbeat;
        return;
    }
    set_fault(line, xpd_last_error());
    close_channel(line); /* A new one is free of gRPC's back-off, and of a stuck connection. */
    line->retry_ns = line->retry_ns ? 2 * line->retry_ns : FIRST_RETRY_NS;
    line->retry_ns = line->retry_ns < heartbeat ? line->retry_ns : heartbeat;
    line->next_at = xpd_now_ns() + line->retry_ns;
}

static void *run_listener(void *unused)
{
    for (;;) {
        grpc_event event =
            grpc_completion_queue_next(caller.queue, gpr_inf_future(GPR_CLOCK_MONOTONIC), NULL);
        if (event.type == GRPC_QUEUE_SHUTDOWN)
            return unused;
        pthread_mutex_lock(&caller.lock);
        finish((line_t *)((char *)event.tag - offsetof(line_t, exchange)));
        pthread_mutex_unlock(&caller.lock);
        xpd_self_nudge();
    }
}

xpd_status_t xpd_rpc_call_peers(int32_t port)
{
    caller.queue = grpc_completion_queue_create_for_next(NULL);
    xpd_status_t status = xpd_thread_start(&caller.listener, "xpd-replies", run_listener, NULL);
    if (status == XPD_OK && (status = xpd_thread_start(&caller.dialler, "xpd-heartbeat",
                                                       run_dialler, NULL)) != XPD_OK) {
        grpc_completion_queue_shutdown(caller.queue);
        pthread_join(caller.listener, NULL);
    }
    if (status != XPD_OK) {
        grpc_completion_queue_destroy(caller.queue);
        return status;
    }
    caller.started = true;
    return xpd_contacts_watch(port, take_contacts);
}

static bool all_are_told(void)
{
    bool all = true;
    pthread_mutex_lock(&caller.lock);
    for (const line_t *line = caller.lines; line; line = line->next)
        all = all && (!is_callable(line) || !has_news(line));
    pthread_mutex_unlock(&caller.lock);
    return all;
}

void xpd_rpc_hang_up_on_peers(void)
{
    if (!caller.started)
        return;
    xpd_contacts_stop();
    pthread_mutex_lock(&caller.lock);
    caller.leaving = true;
    pthread_mutex_unlock(&caller.lock);
    xpd_self_nudge();
    for (int64_t end = xpd_now_ns() + FAREWELL_NS; !all_are_told() && xpd_now_ns() < end;)
        xpd_sleep_ns(XPD_MS);
    caller.stop = true;
    xpd_self_nudge();
    pthread_join(caller.dialler, NULL);
    pthread_mutex_lock(&caller.lock);
    for (line_t *line = caller.lines; line; line = line->next) {
        line->listed = false;
        if (line->exchange.call)
            grpc_call_cancel(line->exchange.call, NULL);
    }
    pthread_mutex_unlock(&caller.lock);
    grpc_completion_queue_shutdown(caller.queue);
    pthread_join(caller.listener, NULL);
    grpc_completion_queue_destroy(caller.queue);
    pthread_mutex_lock(&caller.lock);
    dial(0); /* With nothing listed, it only frees. */
    pthread_mutex_unlock(&caller.lock);
}

void xpd_caller_retry(void)
{
    pthread_mutex_lock(&caller.lock);
    for (line_t *line = caller.lines; line; line = line->next)
        if (line->fault[0])
            line->next_at = 0;
    pthread_mutex_unlock(&caller.lock);
    xpd_self_nudge();
}

void xpd_caller_visit_failures(void (*visit)(const char *address, const char *fault, void *),
                               void *context)
{
    pthread_mutex_lock(&caller.lock);
    for (const line_t *line = caller.lines; line; line = line->next)
        if (line->fault[0] && is_wanted(line))
            visit(line->address, line->fault, context);
    pthread_mutex_unlock(&caller.lock);
}
