/* A server's proxy. It makes one source's parcel of a batch's requests, and splits the answer. */
#include "base/wait.h"
#include "server/pools/proxy.h"

#include <string.h>

#define CLIENTS 1 /* Their stand-in's vrank. */

typedef struct {
    xpd_proxy_t base;
    xpd_server_t entry; /* It counts from its first take, since it may have much to load. */
    xpd_queue_t queue;
    uint64_t asking; /* The epoch of a take that has no batch yet, or 0. */
    int64_t idle_at;
    xpd_header_t take;
    uint64_t holding; /* The epoch of the batch that it holds, or 0. */
    xpd_batch_t batch;
} server_t;

static size_t bytes(const xpd_group_state_t *group)
{
    (void)group;
    return sizeof(server_t);
}

static void begin_serving(server_t *server)
{
    const xpd_member_t *member = server->base.member;
    server->queue.member = member;
    TAILQ_INIT(&server->queue.waiting);
    TAILQ_INIT(&server->queue.held);
    server->entry = (xpd_server_t){.pool = server->base.pool,
                                   .id = xpd_random_id(),
                                   .shard = member->group->pool.shard,
                                   .pid = member->pid,
                                   .max_tokens = member->view.shape.max_tokens,
                                   .device = member->view.shape.device,
                                   .queue = &server->queue};
    memcpy(server->entry.label, member->label, sizeof server->entry.label);
    xpd_server_add(&server->entry);
    xpd_upkeep_wake();
}

/* Adds a token to the parcel's routes, as a source's publish would number it. */
static void route_token(const xpd_view_t *view, xpd_inbox_t *inbox,
                        const xpd_pool_choice_t *choices, uint32_t token, uint32_t *counts,
                        xpd_batch_t *batch)
{
    uint32_t top_k = view->shape.top_k, mask = 0, first = batch->rows;
    xpd_received_t *route = xpd_route(view, inbox, top_k, batch->tokens, token);
    for (uint32_t k = 0; k < top_k; k++) {
        uint32_t expert = choices[k].expert;
        if (expert >= view->local_experts)
            continue;
        xpd_choices(route)[k] = (xpd_route_choice_t){expert, counts[expert]++, choices[k].weight};
        mask |= 1U << k;
    }
    if (!mask) { /* It is forged. With no row of its own, an earlier one would be its answer. */
        xpd_choices(route)[0] = (xpd_route_choice_t){0, counts[0]++, 0};
        mask = 1;
    }
    batch->rows += (uint32_t)__builtin_popcount(mask);
    *route = (xpd_received_t){mask, token, 0, {token, token, first}};
}

static xpd_status_t copy_requests(server_t *server)
{
    xpd_proxy_t *proxy = &server->base;
    size_t stride = proxy->pool->request_stride;
    xpd_rows_at_t to =
        xpd_proxy_rows(proxy, xpd_parcel_from(&proxy->member->view,
                                              xpd_proxy_slot(proxy, server->asking), CLIENTS));
    const xpd_work_t *work;
    TAILQ_FOREACH (work, &server->queue.held, link) {
        size_t taken_bytes = (work->taken.end - work->taken.first) * stride;
        xpd_rows_at_t from = work->loan.rows;
        if (work->origin)
            from.at =
                (char *)work->request->data + xpd_choices_bytes(proxy->pool, work->envelope.tokens);
        from.at += work->taken.first * stride;
        XPD_TRY(xpd_proxy_copy(proxy, to, from, taken_bytes));
        to.at += taken_bytes;
    }
    return XPD_OK;
}

static void route_batch(server_t *server, xpd_inbox_t *inbox)
{
    const xpd_view_t *view = &server->base.member->view;
    xpd_batch_t *batch = &server->batch;
    uint32_t counts[XPD_MAX_EXPERTS], token = 0;
    memset(counts, 0, view->local_experts * sizeof *counts);
    const xpd_work_t *work;
    TAILQ_FOREACH (work, &server->queue.held, link) {
        const xpd_pool_choice_t *choices = (const xpd_pool_choice_t *)work->request->data;
        for (size_t own = work->taken.first; own < work->taken.end; own++)
            route_token(view, inbox, choices + own * view->shape.top_k, token++, counts, batch);
    }
    memcpy(xpd_counts(inbox), counts, view->local_experts * sizeof *counts);
    xpd_header_t *header = &inbox->header;
    header->contents.tokens = header->details.dispatched = batch->tokens;
    header->details.choices = batch->rows;
    memcpy(header->shares, &(xpd_taken_t){batch->tag, (int32_t)batch->tokens, {0}},
           offsetof(xpd_taken_t, reserved));
    *xpd_label(inbox, 0) = (xpd_label_t){{0, batch->tokens}, {0, batch->tokens}};
}

/* It needs the lock. */
static void for_held(server_t *server, void (*apply)(xpd_work_t *))
{
    xpd_work_t *work;
    TAILQ_FOREACH (work, &server->queue.held, link)
        apply(work);
}

static bool take(server_t *server, int64_t now, int64_t *due)
{
    XPD_HOLD(&xpd_broker.lock);
    bool taken = xpd_queue_take(&server->entry, &server->batch, now, due);
    for_held(server, xpd_work_borrow_rows);
    return taken;
}

static xpd_status_t fill(server_t *server, xpd_inbox_t *inbox)
{
    xpd_status_t status = copy_requests(server);
    route_batch(server, inbox);
    status = xpd_proxy_settle(&server->base, status);
    XPD_HOLD(&xpd_broker.lock);
    for_held(server, xpd_work_return);
    return status;
}

static xpd_status_t poll(xpd_proxy_t *proxy, int64_t *most_ns, bool *worked)
{
    server_t *server = (server_t *)proxy;
    if (!server->asking)
        return XPD_OK;
    int64_t now = xpd_now_ns(), due = server->idle_at;
    bool taken = take(server, now, &due);
    if (!taken && now < server->idle_at) {
        *most_ns = (int64_t)xpd_smaller(xpd_smaller(due, server->idle_at) - now, *most_ns);
        return XPD_OK;
    }
    xpd_inbox_t *inbox = xpd_proxy_echo(proxy, server->asking, CLIENTS, &server->take);
    if (taken)
        XPD_TRY(fill(server, inbox));
    xpd_proxy_raise(proxy, server->asking, CLIENTS);
    xpd_proxy_release(proxy, server->asking);
    server->holding = taken ? server->asking : 0;
    server->asking = 0;
    *worked = true;
    return XPD_OK;
}

/* For want of memory, it leaves a work without an answer. */
static xpd_status_t copy_answers(server_t *server, uint64_t epoch)
{
    xpd_proxy_t *proxy = &server->base;
    size_t stride = proxy->pool->answer_stride;
    xpd_rows_at_t from = xpd_proxy_rows(
        proxy, xpd_parcel_to(&proxy->member->view, xpd_proxy_slot(proxy, epoch), CLIENTS));
    xpd_work_t *work;
    TAILQ_FOREACH (work, &server->queue.held, link) {
        size_t taken_bytes = (work->taken.end - work->taken.first) * stride;
        xpd_rows_at_t to = work->loan.rows;
        if (!to.at && !work->answer)
            work->answer = xpd_payload_new(work->envelope.tokens * stride);
        if (work->answer)
            to.at = (char *)work->answer->data + work->taken.first * stride;
        if (to.at)
            XPD_TRY(xpd_proxy_copy(proxy, to, from, taken_bytes));
        from.at += taken_bytes;
    }
    return XPD_OK;
}

static xpd_status_t split_answer(server_t *server, uint64_t epoch)
{
    server->batch.busy_ns = xpd_now_ns() - server->batch.taken_at;
    server->holding = 0;
    pthread_mutex_lock(&xpd_broker.lock);
    for_held(server, xpd_work_borrow_mirror);
    pthread_mutex_unlock(&xpd_broker.lock);
    xpd_status_t status = xpd_proxy_settle(&server->base, copy_answers(server, epoch));

    XPD_HOLD(&xpd_broker.lock);
    xpd_work_t *work;
    TAILQ_FOREACH (work, &server->queue.held, link) {
        if (work->loan.count)
            xpd_work_end_landing(work, status == XPD_OK);
        xpd_work_return(work);
    }
    XPD_TRY(status);
    xpd_works_t done = TAILQ_HEAD_INITIALIZER(done);
    xpd_queue_finish(&server->entry, &server->batch, &done);
    xpd_works_reply(&server->entry, &done);
    return XPD_OK;
}

static xpd_status_t hear(xpd_proxy_t *proxy, uint64_t epoch, const xpd_header_t *header)
{
    server_t *server = (server_t *)proxy;
    uint32_t kind = xpd_signed_kind(&header->signature);
    if (server->asking || (kind != XPD_KIND_DISPATCH && kind != XPD_KIND_COMBINE))
        return xpd_fail(XPD_ERR_MISMATCH, "its operations are not those of a server");
    if (server->holding &&
        (kind == XPD_KIND_DISPATCH || header->contents.origin != server->holding))
        return xpd_fail(XPD_ERR_MISMATCH, "it has gone on without answering its batch");
    if (server->holding && (header->details.flags & XPD_PARCEL_DROPPED))
        return xpd_fail(XPD_ERR_MISMATCH, "its capacity has dropped rows of its batch");
    bool raised = xpd_proxy_has_raised(proxy, epoch, CLIENTS); /* By an earlier daemon. */
    if (kind == XPD_KIND_DISPATCH && !raised) {
        if (!server->entry.pool)
            begin_serving(server);
        server->asking = epoch;
        server->take = *header;
        server->idle_at = xpd_now_ns() + proxy->member->group->pool.idle_ms * XPD_MS;
        return XPD_OK;
    }
    if (!raised) { /* First, so that the server goes on to its next take meanwhile. */
        xpd_proxy_echo(proxy, epoch, CLIENTS, header);
        xpd_proxy_raise(proxy, epoch, CLIENTS);
    }
    if (server->holding) /* Otherwise the batch was empty, or an earlier daemon's. */
        XPD_TRY(split_answer(server, epoch));
    xpd_proxy_release(proxy, epoch);
    return XPD_OK;
}

static void close_server(xpd_proxy_t *proxy)
{
    server_t *server = (server_t *)proxy;
    if (server->entry.pool && !server->entry.gone)
        xpd_server_remove(&server->entry);
}

const xpd_role_ops_t xpd_server_ops = {bytes, hear, poll, close_server};
