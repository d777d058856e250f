#include "server/rpc/call.h"

#include "base/text.h"
#include "base/wait.h"
#include "server/process.h"
#include "server/rpc/server.h"

#include <grpc/support/alloc.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/queue.h>

#define PATH_TEXT 128
#define STOPPING "the daemon is stopping"
#define FEED_NS (50 * XPD_MS)
#define MOST_UNREAD_BYTES (256 << 20)
#define SMALL_REPLY_BYTES 4096 /* The limit on calls is bound enough for these. */

/* What the queue hands back when a batch of operations is over. */
typedef struct {
    void (*on_done)(xpd_call_t *call, bool ok);
    xpd_call_t *call;
} tag_t;

/* A task's thread. Its call may end first. */
typedef struct worker {
    LIST_ENTRY(worker) link;
    xpd_task_t task;
    const xpd_work_t *work;
    pthread_t thread;
    xpd_call_t *call; /* Under the lock. NULL once it has ended. */
    bool done;        /* Likewise. It takes no lock from now on, so it can be joined under any. */
} worker_t;

/* Has at most one step (a read or a write) under way, beside the wait for its close. */
struct xpd_call {
    LIST_ENTRY(xpd_call) link;
    grpc_call *grpc;
    xpd_access_t access;
    bool counted; /* Against its access's allowance. */
    grpc_call_details details;
    grpc_metadata_array metadata;
    const xpd_method_t *method;
    ProtobufCMessage *request;          /* The latest. */
    grpc_byte_buffer *incoming, *reply; /* The reply is not yet handed to gRPC. */
    grpc_byte_buffer *outgoing;
    worker_t *worker;
    size_t unread_bytes; /* Of a unary call's reply. */
    uint64_t cursor;
    tag_t step, close;
    enum { IDLE, READING, WRITING } activity;
    enum { OPEN, ENDING, ENDED } stage; /* ENDING: the status below is yet to be sent. */
    bool headers_sent, closed;
    int cancelled;
    grpc_status_code code;
    char cause[XPD_MESSAGE_BYTES];
};

static struct {
    pthread_mutex_t lock;
    grpc_completion_queue *queue;
    const xpd_method_t *methods;
    LIST_HEAD(, xpd_call) open;
    LIST_HEAD(, worker) workers;
    int64_t feed_at; /* When to look at the feeds next, or 0 if none waits. */
    uint32_t counts[XPD_ACCESSES];
    uint32_t expecting, shut_down; /* Servers. */
    bool closing;
} calls = {.lock = PTHREAD_MUTEX_INITIALIZER};

static void drop_buffer(grpc_byte_buffer **buffer)
{
    if (*buffer)
        grpc_byte_buffer_destroy(*buffer);
    *buffer = NULL;
}

static void part_from_task(xpd_call_t *call)
{
    if (!call->worker)
        return;
    call->worker->call = NULL;
    call->worker->task.abandoned = true;
    call->worker = NULL;
}

static void free_call(xpd_call_t *call)
{
    part_from_task(call);
    drop_buffer(&call->reply);
    protobuf_c_message_free_unpacked(call->request, NULL);
    grpc_call_details_destroy(&call->details);
    grpc_metadata_array_destroy(&call->metadata);
    if (call->grpc)
        grpc_call_unref(call->grpc);
    gpr_free(call);
}

static void abandon(xpd_call_t *call)
{
    call->stage = ENDED;
    grpc_call_cancel(call->grpc, NULL);
}

/* Clients that never read must not fill the memory, nor keep others out: the oldest calls go. */
static void end_with_reply(xpd_call_t *newest)
{
    size_t bytes = grpc_byte_buffer_length(newest->reply);
    newest->stage = ENDING;
    if (bytes <= SMALL_REPLY_BYTES)
        return;
    for (xpd_call_t *call = LIST_FIRST(&calls.open); call; call = LIST_NEXT(call, link)) {
        bytes += call->unread_bytes;
        if (call->unread_bytes && bytes > MOST_UNREAD_BYTES) {
            call->unread_bytes = 0;
            abandon(call);
        }
    }
    newest->unread_bytes = grpc_byte_buffer_length(newest->reply);
}

grpc_status_code xpd_call_reply(xpd_call_t *call, const ProtobufCMessage *reply)
{
    drop_buffer(&call->reply);
    call->reply = xpd_rpc_pack(reply);
    if (call->method->kind == XPD_METHOD_UNARY)
        end_with_reply(call);
    return GRPC_STATUS_OK;
}

xpd_origin_t xpd_call_origin(const xpd_call_t *call)
{
    return xpd_origin_of(call->grpc);
}

bool xpd_call_has_replied(const xpd_call_t *call)
{
    return call->reply || call->headers_sent;
}

uint64_t *xpd_call_cursor(xpd_call_t *call)
{
    return &call->cursor;
}

void xpd_call_end(xpd_call_t *call, grpc_status_code code, const char *format, ...)
{
    if (call->stage != OPEN)
        return;
    va_list values;
    va_start(values, format);
    vsnprintf(call->cause, sizeof call->cause, format, values);
    va_end(values);
    xpd_make_printable(call->cause);
    call->code = code;
    call->stage = ENDING;
    part_from_task(call);
}

static void run_handler(xpd_call_t *call)
{
    const xpd_method_t *method = call->method;
    grpc_status_code code =
        method->work ? xpd_task_start(call, method->work) : method->handle(call, call->request);
    if (code != GRPC_STATUS_OK)
        xpd_call_end(call, code, "%s", xpd_last_error());
}

static void handle_incoming(xpd_call_t *call)
{
    const xpd_method_t *method = call->method;
    if (!call->incoming) {
        if (method->kind == XPD_METHOD_DIALOGUE)
            call->stage = ENDING;
        else
            xpd_call_end(call, GRPC_STATUS_INVALID_ARGUMENT, "%s needs a request", method->path);
        return;
    }
    protobuf_c_message_free_unpacked(call->request, NULL);
    call->request = xpd_rpc_unpack(method->request, call->incoming);
    if (call->request)
        run_handler(call);
    else
        xpd_call_end(call, GRPC_STATUS_INVALID_ARGUMENT, "the request is not a valid %s",
                     method->request->name);
}

static void start_step(xpd_call_t *call, const grpc_op *ops, size_t count)
{
    if (grpc_call_start_batch(call->grpc, ops, count, &call->step, NULL) == GRPC_CALL_OK)
        return;
    call->activity = IDLE;
    drop_buffer(&call->outgoing);
    abandon(call);
}

static void start_read(xpd_call_t *call)
{
    grpc_op op = {.op = GRPC_OP_RECV_MESSAGE, .data.recv_message.recv_message = &call->incoming};
    call->activity = READING;
    start_step(call, &op, 1);
}

static void start_write(xpd_call_t *call)
{
    grpc_op ops[3];
    size_t count = 0;
    if (!call->headers_sent)
        ops[count++] = (grpc_op){.op = GRPC_OP_SEND_INITIAL_METADATA};
    call->headers_sent = true;

    call->outgoing = call->reply;
    call->reply = NULL;
    if (call->outgoing)
        ops[count++] =
            (grpc_op){.op = GRPC_OP_SEND_MESSAGE, .data.send_message.send_message = call->outgoing};

    grpc_slice cause = grpc_slice_from_copied_string(call->cause);
    if (call->stage == ENDING) {
        ops[count++] = (grpc_op){
            .op = GRPC_OP_SEND_STATUS_FROM_SERVER,
            .data.send_status_from_server = {.status = call->code, .status_details = &cause}};
        call->stage = ENDED;
    }
    call->activity = WRITING;
    start_step(call, ops, count);
    grpc_slice_unref(cause);
}

static bool is_feeding(const xpd_call_t *call)
{
    return call->stage == OPEN && call->request && call->method->kind == XPD_METHOD_FEED;
}

/* Feeds are polled, because their news comes from threads that may not take the lock. */
static void feed(xpd_call_t *call)
{
    if (call->headers_sent)
        run_handler(call);
    if (calls.closing && !call->reply)
        xpd_call_end(call, GRPC_STATUS_UNAVAILABLE, STOPPING);
    if (!calls.feed_at && !calls.closing)
        calls.feed_at = xpd_now_ns() + FEED_NS;
}

/* Starts the call's next step, if it has one. */
static void advance(xpd_call_t *call)
{
    if (call->activity != IDLE || call->stage == ENDED)
        return;
    if (is_feeding(call))
        feed(call);
    if (call->stage == ENDING || call->reply || (is_feeding(call) && !call->headers_sent))
        start_write(call);
    else if (!call->worker && (!call->request || call->method->kind == XPD_METHOD_DIALOGUE))
        start_read(call);
}

static void *run_task(void *argument)
{
    worker_t *worker = argument;
    xpd_task_t *task = &worker->task;
    grpc_status_code code = worker->work->run(task);
    grpc_byte_buffer *reply =
        code == GRPC_STATUS_OK && !task->abandoned ? xpd_rpc_pack(task->reply) : NULL;
    xpd_arena_free(&task->arena);
    protobuf_c_message_free_unpacked(task->request, NULL);
    XPD_HOLD(&calls.lock);
    xpd_call_t *call = worker->call;
    if (!call) {
        drop_buffer(&reply);
    } else if (reply) {
        part_from_task(call);
        call->reply = reply;
        end_with_reply(call);
    } else {
        xpd_call_end(call, code, "%s", xpd_last_error());
    }
    if (call)
        advance(call);
    worker->done = true; /* Under the lock, so that the client's next call finds it. */
    return NULL;
}

static void join_workers(bool all)
{
    for (worker_t *worker = LIST_FIRST(&calls.workers), *next; worker; worker = next) {
        next = LIST_NEXT(worker, link);
        if (!all && !worker->done)
            continue;
        pthread_join(worker->thread, NULL);
        LIST_REMOVE(worker, link);
        gpr_free(worker);
    }
}

grpc_status_code xpd_task_start(xpd_call_t *call, const xpd_work_t *work)
{
    join_workers(false);
    uint32_t running = 0;
    for (const worker_t *other = LIST_FIRST(&calls.workers); other; other = LIST_NEXT(other, link))
        running += other->work == work;
    if (running >= work->most)
        return xpd_call_fail(GRPC_STATUS_RESOURCE_EXHAUSTED,
                             "the daemon has the most %s under way that it allows, %u; try again",
                             work->name, work->most);
    worker_t *worker = gpr_malloc(sizeof *worker);
    *worker = (worker_t){.task.request = call->request, .work = work, .call = call};
    if (xpd_thread_start(&worker->thread, "xpd-task", run_task, worker) != XPD_OK) {
        gpr_free(worker);
        return GRPC_STATUS_RESOURCE_EXHAUSTED;
    }
    LIST_INSERT_HEAD(&calls.workers, worker, link);
    call->request = NULL; /* The task frees it. */
    call->worker = worker;
    return GRPC_STATUS_OK;
}

void xpd_tasks_join(void)
{
    join_workers(true);
}

static void advance_or_free(xpd_call_t *call)
{
    if (!call->closed) {
        advance(call);
    } else if (call->activity == IDLE) {
        LIST_REMOVE(call, link);
        calls.counts[call->access] -= call->counted;
        free_call(call);
    }
}

static void on_step(xpd_call_t *call, bool ok)
{
    if (!ok)
        abandon(call);
    else if (call->activity == READING && call->stage == OPEN)
        handle_incoming(call);
    call->activity = IDLE;
    drop_buffer(&call->incoming);
    drop_buffer(&call->outgoing);
    advance_or_free(call);
}

static void on_close(xpd_call_t *call, bool ok)
{
    (void)ok;
    call->closed = true;
    advance_or_free(call);
}

static void end_for_shutdown(xpd_call_t *call)
{
    if (is_feeding(call)) /* It first gets the news that is left. */
        return;
    xpd_call_end(call, GRPC_STATUS_UNAVAILABLE, STOPPING);
    if (call->activity == READING) /* The client may never write. */
        grpc_call_cancel_with_status(call->grpc, call->code, call->cause, NULL);
}

static void find_method(xpd_call_t *call)
{
    const xpd_method_t *method = calls.methods;
    while (method->path && grpc_slice_str_cmp(call->details.method, method->path) != 0)
        method++;
    xpd_access_t needs = method->path ? method->needs : XPD_ACCESS_READ;
    char path[PATH_TEXT];
    xpd_rpc_slice_text(call->details.method, path, sizeof path);
    if (xpd_origin_check(call->grpc, call->access, needs) != XPD_OK)
        xpd_call_end(call, GRPC_STATUS_PERMISSION_DENIED, "%s %s", path, xpd_last_error());
    else if (!method->path)
        xpd_call_end(call, GRPC_STATUS_UNIMPLEMENTED, "expertd " XPD_VERSION " has no method %s",
                     path);
    else
        call->method = method;
}

/* Calls that are held open must not keep out short ones, so past the allowance the oldest goes. */
static void count_call(xpd_call_t *newest)
{
    uint32_t most = xpd_access_allowance(newest->access).calls;
    newest->counted = true;
    if (++calls.counts[newest->access] <= most)
        return;
    xpd_call_t *oldest = newest;
    for (xpd_call_t *call = LIST_FIRST(&calls.open); call; call = LIST_NEXT(call, link))
        if (call->counted && call->access == newest->access)
            oldest = call;
    oldest->counted = false;
    calls.counts[newest->access]--;
    xpd_call_end(oldest, GRPC_STATUS_RESOURCE_EXHAUSTED,
                 "the daemon has the most open calls that it allows, %u, and this was the oldest",
                 most);
    oldest->stage = ENDED;
    grpc_call_cancel_with_status(oldest->grpc, GRPC_STATUS_RESOURCE_EXHAUSTED, oldest->cause, NULL);
}

static void expect_call(xpd_access_t access);

static void on_arrival(xpd_call_t *call, bool ok)
{
    calls.expecting--;
    if (!calls.closing)
        expect_call(call->access);
    if (!ok) {
        free_call(call);
        return;
    }
    LIST_INSERT_HEAD(&calls.open, call, link);
    call->step.on_done = on_step;
    grpc_op op = {.op = GRPC_OP_RECV_CLOSE_ON_SERVER,
                  .data.recv_close_on_server.cancelled = &call->cancelled};
    call->closed = grpc_call_start_batch(call->grpc, &op, 1, &call->close, NULL) != GRPC_CALL_OK;
    find_method(call);
    count_call(call);
    if (calls.closing)
        end_for_shutdown(call);
    advance_or_free(call);
}

static void expect_call(xpd_access_t access)
{
    xpd_call_t *call = gpr_zalloc(sizeof *call);
    call->access = access;
    call->step = (tag_t){on_arrival, call};
    call->close = (tag_t){on_close, call};
    grpc_call_details_init(&call->details);
    grpc_metadata_array_init(&call->metadata);
    if (grpc_server_request_call(xpd_server_for(access), &call->grpc, &call->details,
                                 &call->metadata, calls.queue, calls.queue,
                                 &call->step) == GRPC_CALL_OK)
        calls.expecting++;
    else
        free_call(call);
}

static void on_shutdown(xpd_call_t *none, bool ok)
{
    (void)none;
    (void)ok;
    calls.shut_down++;
}

void xpd_calls_open(grpc_completion_queue *queue, const xpd_method_t *methods)
{
    calls.queue = queue;
    calls.methods = methods;
    for (xpd_access_t access = 0; access < XPD_ACCESSES; access++)
        expect_call(access);
}

static gpr_timespec feed_if_due(void)
{
    if (calls.feed_at && xpd_now_ns() >= calls.feed_at) {
        calls.feed_at = 0;
        for (xpd_call_t *call = LIST_FIRST(&calls.open); call; call = LIST_NEXT(call, link))
            if (is_feeding(call))
                advance(call);
    }
    return calls.feed_at ? xpd_rpc_after(calls.feed_at - xpd_now_ns())
                         : gpr_inf_future(GPR_CLOCK_MONOTONIC);
}

void xpd_calls_serve(void)
{
    gpr_timespec until = gpr_inf_future(GPR_CLOCK_MONOTONIC);
    for (bool done = false; !done;) {
        grpc_event event = grpc_completion_queue_next(calls.queue, until, NULL);
        const tag_t *tag = event.tag;
        XPD_HOLD(&calls.lock);
        if (event.type == GRPC_OP_COMPLETE)
            tag->on_done(tag->call, event.success);
        until = feed_if_due();
        done = calls.shut_down == XPD_ACCESSES && !calls.expecting && LIST_EMPTY(&calls.open);
    }
}

void xpd_calls_refresh_watches(void)
{
    for (xpd_call_t *call = LIST_FIRST(&calls.open); call; call = LIST_NEXT(call, link)) {
        if (call->request && call->stage == OPEN && call->method->kind == XPD_METHOD_WATCH) {
            run_handler(call);
            advance(call);
        }
    }
}

void xpd_rpc_tell_health(void)
{
    XPD_HOLD(&calls.lock);
    xpd_calls_refresh_watches();
}

bool xpd_calls_close(void)
{
    static tag_t shutdown_tag = {.on_done = on_shutdown};
    pthread_mutex_lock(&calls.lock);
    calls.closing = true;
    bool any = !LIST_EMPTY(&calls.open);
    for (xpd_call_t *call = LIST_FIRST(&calls.open); call; call = LIST_NEXT(call, link)) {
        end_for_shutdown(call);
        advance(call);
    }
    pthread_mutex_unlock(&calls.lock);
    for (xpd_access_t access = 0; access < XPD_ACCESSES; access++)
        grpc_server_shutdown_and_notify(xpd_server_for(access), calls.queue, &shutdown_tag);
    return any;
}
