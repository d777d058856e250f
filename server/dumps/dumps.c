#include "server/dumps/dumps.h"

#include "base/wait.h"
#include "server/events.h"
#include "server/metrics/metrics.h"
#include "server/process.h"
#include "server/rpc/handlers.h"
#include "server/settings.h"

#include <string.h>

#define BURST 8
#define INTERVAL_NS (30 * XPD_SECOND)
#define MOST_PENDING 16
#define MOST_RECORDS 65536       /* For all ranks together. */
#define SETTLE_NS (200 * XPD_MS) /* For the group's other nodes to hear that it has failed. */
#define FAREWELL_NS XPD_SECOND   /* For other nodes, and again for the disk. */

typedef struct {
    xpd_event_t event;
    int64_t due;
} dump_t;

static struct {
    pthread_mutex_t lock; /* Nothing is taken or awaited under it, but a thread that is ending. */
    dump_t pending[MOST_PENDING];
    uint64_t first, end;
    /* Apart, so that stalls never use up the files of failures. */
    int64_t stalls_paid_until, failures_paid_until;
    pthread_t thread;
    bool joinable, closed;
    atomic_bool running, gathering, hurried;
} dumps = {.lock = PTHREAD_MUTEX_INITIALIZER};

/* Several groups may have had the name. Those that ended are told apart by their cause. */
static bool keep_the_group(Expertd__V1__NodeReport *own, const xpd_event_t *event)
{
    for (size_t g = own->n_groups; g-- > 0;) {
        const char *cause = own->groups[g]->cause;
        if (strcmp(own->groups[g]->job, event->job) == 0 &&
            (event->kind == XPD_EVENT_STALL || (*cause && strstr(event->text, cause)))) {
            own->groups += g;
            own->n_groups = 1;
            return true;
        }
    }
    return false;
}

static const Expertd__V1__Report *gather(xpd_arena_t *arena, const xpd_event_t *event)
{
    Expertd__V1__ReportRequest request = EXPERTD__V1__REPORT_REQUEST__INIT;
    request.group = (char *)event->group;
    Expertd__V1__NodeReport *own = xpd_node_report(arena, event->group, 0);
    if (!keep_the_group(own, event))
        return NULL;
    request.records = MOST_RECORDS / own->groups[0]->ranks;
    own = xpd_node_report(arena, event->group, request.records);
    return keep_the_group(own, event) ? xpd_gather(arena, own, &request, &dumps.hurried) : NULL;
}

static void log_failure(const xpd_event_t *event)
{
    char text[XPD_LOG_BYTES];
    snprintf(text, sizeof text, "the records of group \"%s\" are not written: %s", event->group,
             xpd_last_error());
    xpd_log_event("", event->group, event->job, text);
}

static void write_out(const dump_t *dump)
{
    const xpd_event_t *event = &dump->event;
    int64_t early = dump->due - xpd_now_ns();
    if (early > 0)
        xpd_sleep_ns(early);
    xpd_arena_t arena = {0};
    const Expertd__V1__Report *report = gather(&arena, event);
    dumps.gathering = false;
    char path[PATH_MAX];
    xpd_status_t status =
        report ? xpd_folder_write(xpd_event_names[event->kind], event->group, report, path)
               : xpd_fail(XPD_ERR_BUSY, "groups that ended later have taken their place");
    if (status == XPD_OK)
        xpd_event(XPD_EVENT_RECORDS_WRITTEN, event->group, event->job,
                  "the records of group \"%s\" are in %s", event->group, path);
    else
        log_failure(event);
    xpd_arena_free(&arena);
}

static bool take(dump_t *dump)
{
    XPD_HOLD(&dumps.lock);
    bool any = dumps.first < dumps.end;
    if (any)
        *dump = dumps.pending[dumps.first++ % MOST_PENDING];
    dumps.running = dumps.gathering = any;
    return any;
}

static void *run(void *unused)
{
    for (dump_t dump; take(&dump);)
        write_out(&dump);
    return unused;
}

static xpd_status_t queue(const xpd_event_t *event)
{
    bool stall = event->kind == XPD_EVENT_STALL;
    int64_t now = xpd_now_ns();
    int64_t *paid_until = stall ? &dumps.stalls_paid_until : &dumps.failures_paid_until;
    XPD_HOLD(&dumps.lock);
    if (dumps.closed)
        return xpd_fail(XPD_ERR_BUSY, "the daemon is stopping");
    if (*paid_until > now + (BURST - 1) * INTERVAL_NS)
        return xpd_fail(XPD_ERR_BUSY, "after %d %s, a file is written only every %lld s", BURST,
                        stall ? "stalls" : "failures", INTERVAL_NS / XPD_SECOND);
    if (dumps.end - dumps.first == MOST_PENDING)
        return xpd_fail(XPD_ERR_BUSY, "%d files are waiting for the disk", MOST_PENDING);
    if (!dumps.running) {
        if (dumps.joinable)
            pthread_join(dumps.thread, NULL);
        dumps.joinable = false;
        XPD_TRY(xpd_thread_start(&dumps.thread, "xpd-records", run, NULL));
        dumps.running = dumps.joinable = true;
    }
    *paid_until = (*paid_until > now ? *paid_until : now) + INTERVAL_NS;
    dumps.pending[dumps.end++ % MOST_PENDING] = (dump_t){*event, stall ? now : now + SETTLE_NS};
    return XPD_OK;
}

static void on_event(const xpd_event_t *event)
{
    if (event->kind != XPD_EVENT_STALL && event->kind != XPD_EVENT_GROUP_FAILED)
        return;
    /* The caller may be on its way to report an error of its own. */
    char error[XPD_MESSAGE_BYTES];
    snprintf(error, sizeof error, "%s", xpd_last_error());
    if (queue(event) != XPD_OK)
        log_failure(event);
    xpd_set_error("%s", error);
}

void xpd_dumps_start(void)
{
    if (!xpd_settings.no_records)
        xpd_events_listen(on_event);
}

static void await_thread(void)
{
    for (int64_t end = xpd_now_ns() + FAREWELL_NS; dumps.running && xpd_now_ns() < end;)
        xpd_sleep_ns(XPD_MS);
}

void xpd_dumps_stop(void)
{
    pthread_mutex_lock(&dumps.lock);
    dumps.closed = true;
    pthread_mutex_unlock(&dumps.lock);
    await_thread();
    dumps.hurried = true;
    await_thread();
    pthread_mutex_lock(&dumps.lock);
    dumps.first = dumps.end;
    pthread_mutex_unlock(&dumps.lock);
    while (dumps.gathering) /* That uses parts which are about to stop. A disk may never answer. */
        xpd_sleep_ns(XPD_MS);
    if (dumps.running)
        xpd_log("the disk is slow, so some records may not be written");
    else if (dumps.joinable)
        pthread_join(dumps.thread, NULL);
}
