#include "server/rpc/handlers.h"

#include "server/process.h"

#include <grpc/support/alloc.h>
#include <sys/queue.h>

typedef struct worker {
    LIST_ENTRY(worker) link;
    const xpd_work_t *work;
    xpd_deferral_t deferral;
    pthread_t thread;
    atomic_bool done; /* It takes no lock from now on, so it can be joined under any. */
} worker_t;

/* Only the thread that runs handlers uses it, until that has ended. */
static LIST_HEAD(, worker) workers;

static void *run(void *argument)
{
    worker_t *worker = argument;
    xpd_task_t task = {.request = worker->deferral.request,
                       .abandoned = &worker->deferral.abandoned,
                       .code = GRPC_STATUS_INTERNAL};
    const ProtobufCMessage *reply = worker->work->run(&task);
    grpc_byte_buffer *packed = reply && !*task.abandoned ? xpd_rpc_pack(reply) : NULL;
    xpd_arena_free(&task.arena);
    xpd_call_resume(&worker->deferral, packed, task.code, xpd_last_error(), &worker->done);
    return NULL;
}

static void join(bool all)
{
    for (worker_t *worker = LIST_FIRST(&workers), *next; worker; worker = next) {
        next = LIST_NEXT(worker, link);
        if (!all && !worker->done)
            continue;
        pthread_join(worker->thread, NULL);
        LIST_REMOVE(worker, link);
        gpr_free(worker);
    }
}

void xpd_task_start(xpd_call_t *call, const xpd_work_t *work)
{
    join(false);
    uint32_t running = 0;
    for (const worker_t *other = LIST_FIRST(&workers); other; other = LIST_NEXT(other, link))
        running += other->work == work;
    if (running >= work->most) {
        xpd_call_end(call, GRPC_STATUS_RESOURCE_EXHAUSTED,
                     "the daemon has the most %s under way that it allows, %u; try again",
                     work->name, work->most);
        return;
    }
    worker_t *worker = gpr_zalloc(sizeof *worker);
    worker->work = work;
    xpd_call_defer(call, &worker->deferral);
    if (xpd_thread_start(&worker->thread, "xpd-task", run, worker) == XPD_OK) {
        LIST_INSERT_HEAD(&workers, worker, link);
        return;
    }
    xpd_call_end(call, GRPC_STATUS_RESOURCE_EXHAUSTED, "%s", xpd_last_error());
    protobuf_c_message_free_unpacked(worker->deferral.request, NULL);
    gpr_free(worker);
}

void xpd_tasks_join(void)
{
    join(true);
}
