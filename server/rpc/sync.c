/* expertd.v1.Peer/Sync, as it is called and served. */
#include "base/wait.h"
#include "server/credentials.h"
#include "server/groups/groups.h"
#include "server/peers/peer.h"
#include "server/process.h"
#include "server/rpc/access.h"
#include "server/rpc/handlers.h"
#include "server/settings.h"

#include <grpc/support/alloc.h>
#include <string.h>

#define FIRST_RETRY_NS (20 * XPD_MS)
#define FAREWELL_NS (500 * XPD_MS)

/* One contact. It has at most one call under way. */
typedef struct callee {
    struct callee *next;
    char address[XPD_ADDRESS_TEXT];
    char fault[XPD_MESSAGE_BYTES];
    bool listed, resolved;
    grpc_channel *channel;
    uint64_t daemon;
    uint64_t telling, told; /* Serials. */
    int64_t next_at, retry_ns;
    xpd_rpc_exchange_t exchange;
} callee_t;

static struct {
    pthread_mutex_t lock; /* Taken before the groups'. */
    callee_t *callees;
    grpc_completion_queue *queue;
    pthread_t dialler, listener;
    bool started, leaving;
    atomic_bool stop;
} caller = {.lock = PTHREAD_MUTEX_INITIALIZER};

static void set_fault(callee_t *callee, const char *fault)
{
    if (!callee->fault[0] && !caller.stop)
        xpd_log("peer %s is not reached: %s", callee->address, fault);
    snprintf(callee->fault, sizeof callee->fault, "%s", fault);
}

static void take_contacts(const xpd_contact_t *contacts, size_t count)
{
    pthread_mutex_lock(&caller.lock);
    for (callee_t *callee = caller.callees; callee; callee = callee->next)
        callee->listed = false;
    for (const xpd_contact_t *contact = contacts; contact < contacts + count; contact++) {
        callee_t **link = &caller.callees;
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
    callee_t *callee = context;
    int64_t timeout_ns = xpd_settings.grace_ns / 3;
    callee->telling = state->serial;
    if (!callee->channel)
        callee->channel = xpd_caller_dial(callee->address, XPD_MAX_STATE_BYTES, timeout_ns);
    xpd_rpc_exchange_start(&callee->exchange, callee->channel, caller.queue, XPD_SYNC_PATH,
                           &state->base, timeout_ns);
}

static void close_channel(callee_t *callee)
{
    if (callee->channel)
        grpc_channel_destroy(callee->channel);
    callee->channel = NULL;
}

/* A name can lose its addresses while their daemons are well, which must end no group. */
static bool is_wanted(const callee_t *callee)
{
    return callee->listed || (!caller.stop && xpd_membership_depends_on(callee->daemon));
}

static bool is_callable(const callee_t *callee)
{
    return is_wanted(callee) && callee->resolved && callee->daemon != xpd_self.daemon;
}

/* One that has never answered may have started since, and has then called: it gets a farewell. */
static bool has_news(const callee_t *callee)
{
    uint64_t serial = xpd_self_serial();
    bool last_try =
        caller.leaving && !callee->daemon && (callee->telling < serial || callee->exchange.call);
    return callee->told < serial && (!callee->fault[0] || last_try);
}

/* Returns when it should next run. */
static int64_t dial(int64_t now)
{
    int64_t next = now + xpd_heartbeat_ns();
    for (callee_t **link = &caller.callees, *callee; (callee = *link);) {
        if (!callee->exchange.call && is_callable(callee)) {
            if (has_news(callee) || now >= callee->next_at)
                xpd_membership_tell(callee->daemon, send_state, callee);
            else if (callee->next_at < next)
                next = callee->next_at;
        }
        if (callee->exchange.call || is_wanted(callee)) {
            link = &callee->next;
            continue;
        }
        *link = callee->next;
        close_channel(callee);
        gpr_free(callee);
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

static xpd_status_t hear_reply(callee_t *callee)
{
    ProtobufCMessage *reply;
    XPD_TRY(
        xpd_rpc_exchange_finish(&callee->exchange, &expertd__v1__peer_state__descriptor, &reply));
    const Expertd__V1__PeerState *state = (const Expertd__V1__PeerState *)reply;
    xpd_status_t status = xpd_membership_hear(state, callee->address, true);
    if (status == XPD_OK)
        callee->daemon = state->daemon;
    protobuf_c_message_free_unpacked(reply, NULL);
    return status;
}

static void finish(callee_t *callee)
{
    int64_t heartbeat = xpd_heartbeat_ns();
    if (hear_reply(callee) == XPD_OK) {
        callee->fault[0] = '\0';
        callee->told = callee->telling;
        callee->retry_ns = 0;
        callee->next_at = xpd_now_ns() + heartbeat;
        return;
    }
    set_fault(callee, xpd_last_error());
    close_channel(callee); /* A new one is free of gRPC's back-off, and of a stuck connection. */
    callee->retry_ns = callee->retry_ns ? 2 * callee->retry_ns : FIRST_RETRY_NS;
    callee->retry_ns = callee->retry_ns < heartbeat ? callee->retry_ns : heartbeat;
    callee->next_at = xpd_now_ns() + callee->retry_ns;
}

static void *run_listener(void *unused)
{
    for (;;) {
        grpc_event event =
            grpc_completion_queue_next(caller.queue, gpr_inf_future(GPR_CLOCK_MONOTONIC), NULL);
        if (event.type == GRPC_QUEUE_SHUTDOWN)
            return unused;
        pthread_mutex_lock(&caller.lock);
        finish((callee_t *)((char *)event.tag - offsetof(callee_t, exchange)));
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
    XPD_HOLD(&caller.lock);
    for (const callee_t *callee = caller.callees; callee; callee = callee->next)
        if (is_callable(callee) && has_news(callee))
            return false;
    return true;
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
    for (callee_t *callee = caller.callees; callee; callee = callee->next) {
        callee->listed = false;
        if (callee->exchange.call)
            grpc_call_cancel(callee->exchange.call, NULL);
    }
    pthread_mutex_unlock(&caller.lock);
    grpc_completion_queue_shutdown(caller.queue);
    pthread_join(caller.listener, NULL);
    grpc_completion_queue_destroy(caller.queue);
    XPD_HOLD(&caller.lock);
    dial(0); /* With nothing listed, it only frees. */
}

/* Tries again at once the contacts whose last call failed. */
static void retry_failed(void)
{
    pthread_mutex_lock(&caller.lock);
    for (callee_t *callee = caller.callees; callee; callee = callee->next)
        if (callee->fault[0])
            callee->next_at = 0;
    pthread_mutex_unlock(&caller.lock);
    xpd_self_nudge();
}

void xpd_caller_visit_failures(void (*visit)(const char *address, const char *fault, void *),
                               void *context)
{
    XPD_HOLD(&caller.lock);
    for (const callee_t *callee = caller.callees; callee; callee = callee->next)
        if (callee->fault[0] && is_wanted(callee))
            visit(callee->address, callee->fault, context);
}

static void send_reply(const Expertd__V1__PeerState *state, void *call)
{
    xpd_call_reply(call, &state->base);
}

grpc_status_code xpd_handle_sync(xpd_call_t *call, const ProtobufCMessage *request)
{
    const Expertd__V1__PeerState *state = (const Expertd__V1__PeerState *)request;
    if (!xpd_settings.peers)
        return xpd_call_fail(GRPC_STATUS_FAILED_PRECONDITION, "it runs without --peers");
    xpd_origin_t origin = xpd_call_origin(call);
    xpd_status_t status = xpd_membership_hear(state, origin.address, false);
    if (status == XPD_OK)
        status = xpd_membership_tell(state->daemon, send_reply, call);
    if (status != XPD_OK)
        return status == XPD_ERR_INVALID ? GRPC_STATUS_INVALID_ARGUMENT
                                         : GRPC_STATUS_RESOURCE_EXHAUSTED;
    if (state->addressee != xpd_self.daemon)
        retry_failed(); /* It is new, so an address that did not answer may do so now. */
    return GRPC_STATUS_OK;
}
