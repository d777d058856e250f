/* A local server's requests, and which of them make its next batch. */
#include "base/wait.h"
#include "server/pools/broker.h"

#include <stdlib.h>

#define MOST_REQUESTS 16384
#define MOST_BYTES (1ULL << 30) /* Of other nodes' requests. */
/* A request goes before those of the level below that came less than this earlier. */
#define HEAD_START_NS XPD_SECOND

static int64_t turn_of(const xpd_work_t *work)
{
    return work->came_at - work->envelope.level * HEAD_START_NS;
}

static void line_up(xpd_queue_t *queue, xpd_work_t *work)
{
    work->came_at = xpd_now_ns();
    xpd_work_t *before = TAILQ_LAST(&queue->waiting, xpd_works);
    while (before && turn_of(before) > turn_of(work))
        before = TAILQ_PREV(before, xpd_works, link);
    if (before)
        TAILQ_INSERT_AFTER(&queue->waiting, before, work, link);
    else
        TAILQ_INSERT_HEAD(&queue->waiting, work, link);
}

/* This node's clients pay for their own. One request always fits, so that none waits for ever. */
static bool charge(xpd_server_t *server, xpd_work_t *work)
{
    xpd_queue_t *queue = server->queue;
    uint64_t bytes =
        work->request->bytes + (uint64_t)work->envelope.tokens * server->pool->answer_stride;
    if (!work->origin || !server->queued_requests)
        return true;
    if (queue->bytes + bytes > MOST_BYTES ||
        xpd_quota_take(queue->member->group->tenant, XPD_QUOTA_MEMORY, bytes, "a request") !=
            XPD_OK)
        return false;
    queue->bytes += work->charged = bytes;
    return true;
}

xpd_work_t *xpd_queue_add(xpd_server_t *server, xpd_peer_t *origin, const xpd_envelope_t *envelope,
                          xpd_payload_t *payload)
{
    xpd_work_t *work = server->queued_requests < MOST_REQUESTS ? malloc(sizeof *work) : NULL;
    if (work)
        *work = (xpd_work_t){.envelope = *envelope, .origin = origin, .request = payload};
    if (!work || !charge(server, work)) {
        free(work);
        return NULL;
    }
    xpd_payload_hold(payload);
    if (origin)
        xpd_peer_hold(origin);
    server->queued_requests++;
    server->queued_tokens += envelope->tokens;
    line_up(server->queue, work);
    if (TAILQ_EMPTY(&server->queue->held))
        xpd_control_ring(xpd_member_control(server->queue->member));
    return work;
}

static void dequeue(xpd_server_t *server, xpd_works_t *from, xpd_work_t *work)
{
    TAILQ_REMOVE(from, work, link);
    server->queued_requests--;
    server->queued_tokens -= work->envelope.tokens - work->taken.first;
}

void xpd_work_free(const xpd_server_t *server, xpd_work_t *work)
{
    xpd_work_disown(work);
    server->queue->bytes -= work->charged;
    xpd_quota_return(server->queue->member->group->tenant, XPD_QUOTA_MEMORY, work->charged);
    xpd_payload_release(work->request);
    xpd_payload_release(work->answer);
    xpd_peer_release(work->origin);
    free(work);
}

/* Its client has left, or has had another server's answer. */
static bool is_unwanted(const xpd_work_t *work)
{
    return !work->origin && !work->lender;
}

static bool goes_with(const xpd_work_t *work, const xpd_work_t *first)
{
    return work == first || (work->envelope.tag == first->envelope.tag && !work->envelope.alone &&
                             !first->envelope.alone && !is_unwanted(work));
}

static bool fills_batch(const xpd_server_t *server, const xpd_work_t *first)
{
    uint64_t tokens = 0;
    for (const xpd_work_t *work = first; work; work = TAILQ_NEXT(work, link))
        tokens += goes_with(work, first) ? work->envelope.tokens - work->taken.first : 0;
    return first->envelope.alone || tokens >= server->max_tokens;
}

bool xpd_queue_take(xpd_server_t *server, xpd_batch_t *batch, int64_t now, int64_t *due)
{
    xpd_queue_t *queue = server->queue;
    xpd_work_t *first = TAILQ_FIRST(&queue->waiting);
    server->heard_at = now;
    server->stuck = false;
    for (xpd_work_t *next; first && is_unwanted(first); first = next) {
        next = TAILQ_NEXT(first, link);
        dequeue(server, &queue->waiting, first);
        xpd_work_free(server, first);
    }
    if (!first)
        return false;
    int64_t linger_ns = queue->member->group->pool.linger_us * XPD_US;
    if (linger_ns && now < first->came_at + linger_ns && !fills_batch(server, first)) {
        *due = first->came_at + linger_ns;
        return false;
    }
    *batch = (xpd_batch_t){.taken_at = now, .tag = first->envelope.tag};
    uint32_t room = server->max_tokens;
    for (xpd_work_t *work = first, *next; work && room; work = next) {
        next = TAILQ_NEXT(work, link);
        /* So that no expert gets more than max_tokens rows. */
        uint32_t tokens =
            xpd_min(work->envelope.tokens - work->taken.first, room / work->envelope.repeats);
        if (!tokens || !goes_with(work, first))
            continue;
        work->taken.end = work->taken.first + tokens;
        room -= tokens * work->envelope.repeats;
        batch->tokens += tokens;
        batch->requests++;
        TAILQ_REMOVE(&queue->waiting, work, link);
        TAILQ_INSERT_TAIL(&queue->held, work, link);
    }
    batch->queued_tokens = server->queued_tokens - batch->tokens;
    return true;
}

static void finish(xpd_server_t *server, xpd_works_t *from, xpd_work_t *work, uint16_t kind,
                   xpd_works_t *done)
{
    dequeue(server, from, work);
    work->envelope.kind = kind;
    TAILQ_INSERT_TAIL(done, work, link);
}

void xpd_queue_finish(xpd_server_t *server, const xpd_batch_t *batch, xpd_works_t *done)
{
    xpd_queue_t *queue = server->queue;
    for (xpd_work_t *work; (work = TAILQ_FIRST(&queue->held));) {
        bool answered = work->answer || work->landed;
        if (!answered || work->taken.end == work->envelope.tokens) {
            server->total.requests += answered;
            finish(server, &queue->held, work, answered ? XPD_ENVELOPE_ANSWER : XPD_ENVELOPE_BUSY,
                   done);
            continue;
        }
        /* The rest goes to the back, so that a long request holds no other up. */
        TAILQ_REMOVE(&queue->held, work, link);
        server->queued_tokens -= work->taken.end - work->taken.first;
        work->taken.first = work->taken.end;
        line_up(queue, work);
    }
    queue->batches[(uint64_t)server->total.batches % XPD_KEPT_BATCHES] = *batch;
    server->total.batches++;
    server->total.tokens += batch->tokens;
    server->total.rows += batch->rows;
    server->total.busy_seconds += (double)batch->busy_ns / XPD_SECOND;
    server->heard_at = batch->taken_at + batch->busy_ns;
    server->stuck = false;
}

void xpd_queue_empty(xpd_server_t *server, bool crashed, xpd_works_t *done)
{
    xpd_queue_t *queue = server->queue;
    bool alone = TAILQ_FIRST(&queue->held) == TAILQ_LAST(&queue->held, xpd_works);
    for (xpd_work_t *work; (work = TAILQ_FIRST(&queue->held));) {
        work->envelope.alone = alone;
        finish(server, &queue->held, work, crashed ? XPD_ENVELOPE_CRASHED : XPD_ENVELOPE_GONE,
               done);
    }
    for (xpd_work_t *work; (work = TAILQ_FIRST(&queue->waiting));)
        finish(server, &queue->waiting, work, XPD_ENVELOPE_GONE, done);
}
