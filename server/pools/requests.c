/* Offers each request to a server of its shard, and to another until it is answered. */
#include "base/wait.h"
#include "server/events.h"
#include "server/pools/broker.h"
#include "server/settings.h"
#include "server/shippers/shippers.h"

#define MOST_CRASHES 2
#define UNSERVED_NS XPD_SECOND /* A shorter wait for a server is no news. */

xpd_broker_t xpd_broker = {.lock = PTHREAD_MUTEX_INITIALIZER,
                           .returned = PTHREAD_COND_INITIALIZER,
                           .requests = TAILQ_HEAD_INITIALIZER(xpd_broker.requests)};

/* The tokens that it would have to get through, with half as much again for another node. */
static uint64_t cost_of(const xpd_server_t *server, uint32_t tokens)
{
    return server->peer ? 3 * (server->owed_tokens + server->others_tokens + tokens)
                        : 2 * (server->queued_tokens + tokens);
}

static bool is_better(const xpd_server_t *one, const xpd_server_t *other, uint32_t tokens)
{
    if (one->stuck != other->stuck)
        return other->stuck;
    if (cost_of(one, tokens) != cost_of(other, tokens))
        return cost_of(one, tokens) < cost_of(other, tokens);
    return one->chosen < other->chosen;
}

static xpd_server_t *choose(const xpd_request_t *request)
{
    xpd_server_t *best = NULL, *server;
    LIST_FOREACH (server, &request->pool->shards[request->shard].servers, link)
        if (!server->gone && (!server->peer || server->peer->pipe) &&
            (!best || is_better(server, best, request->envelope.tokens)))
            best = server;
    return best;
}

static void unassign(xpd_request_t *request)
{
    if (!request->server)
        return;
    request->server->owed_tokens -= request->envelope.tokens;
    request->server = NULL;
    request->offered_at = xpd_now_ns();
}

static bool hand_to(xpd_request_t *request, xpd_server_t *server)
{
    if (server->peer && !request->whole) { /* No rows are copied under the lock. */
        request->wants_whole = true;
        xpd_control_ring(xpd_member_control(request->client));
        return false;
    }
    if (server->peer) {
        if (request->pipe)
            xpd_pipe_send(server->peer, request->pipe, &request->envelope, request->whole);
        return request->pipe;
    }
    xpd_work_t *work = xpd_queue_add(server, NULL, &request->envelope, request->choices);
    if (work) {
        work->lender = request;
        LIST_INSERT_HEAD(&request->borrowers, work, borrowers);
    }
    return work;
}

/* If that fails, the next review tries again. */
static void offer(xpd_request_t *request)
{
    unassign(request);
    xpd_server_t *server = choose(request);
    if (!server)
        return;
    request->envelope.server = server->id;
    request->pipe = server->peer ? server->peer->pipe : 0;
    if (!hand_to(request, server))
        return;
    request->server = server;
    request->offered_at = xpd_now_ns();
    request->pool->shards[request->shard].unserved = false;
    server->owed_tokens += request->envelope.tokens;
    server->chosen = ++xpd_broker.last_id;
}

void xpd_request_open(xpd_request_t *request)
{
    request->envelope.kind = XPD_ENVELOPE_REQUEST;
    request->envelope.request = ++xpd_broker.last_id;
    request->offered_at = xpd_now_ns();
    request->state = XPD_REQUEST_OPEN;
    TAILQ_INSERT_TAIL(&xpd_broker.requests, request, link);
    offer(request);
}

void xpd_request_give_whole(xpd_request_t *request, xpd_payload_t *whole)
{
    request->wants_whole = false;
    request->whole = whole;
    if (request->state == XPD_REQUEST_OPEN && !request->server)
        offer(request);
}

void xpd_request_close(xpd_request_t *request)
{
    if (request->state != XPD_REQUEST_OPEN)
        return;
    unassign(request);
    TAILQ_REMOVE(&xpd_broker.requests, request, link);
    while (!LIST_EMPTY(&request->borrowers))
        xpd_work_disown(LIST_FIRST(&request->borrowers));
    request->state = XPD_REQUEST_DONE; /* Hands it back to its proxy. */
}

static void end(xpd_request_t *request, xpd_payload_t *answer)
{
    xpd_control_t *control = xpd_member_control(request->client);
    request->answer = xpd_payload_hold(answer);
    xpd_request_close(request);
    xpd_control_ring(control);
}

void xpd_work_end_landing(xpd_work_t *work, bool landed)
{
    xpd_request_t *request = work->lender;
    work->landed = landed;
    if (!request)
        return;
    request->landing = false;
    request->landed = landed;
    if (landed)
        end(request, NULL);
    else /* Another server's reply may have gone unheard meanwhile. */
        unassign(request);
}

/* A server that was passed over may still answer, and the first answer counts. */
static void hear_reply(xpd_server_t *server, const xpd_envelope_t *reply, xpd_payload_t *answer)
{
    xpd_request_t *request;
    TAILQ_FOREACH (request, &xpd_broker.requests, link)
        if (request->envelope.request == reply->request)
            break;
    if (!request || request->landing)
        return;
    bool has_it = server && request->server == server;
    if (reply->kind == XPD_ENVELOPE_ANSWER) {
        if (answer->bytes == (uint64_t)request->envelope.tokens * request->pool->answer_stride)
            end(request, answer);
        return;
    }
    if (reply->kind == XPD_ENVELOPE_CRASHED) {
        request->envelope.alone = true;
        request->crashes += reply->alone != 0;
    }
    if (request->crashes >= MOST_CRASHES)
        end(request, NULL);
    else if (has_it && reply->kind == XPD_ENVELOPE_BUSY)
        unassign(request);
    else if (has_it)
        offer(request);
}

void xpd_works_reply(xpd_server_t *server, xpd_works_t *done)
{
    for (xpd_work_t *work; (work = TAILQ_FIRST(done));) {
        TAILQ_REMOVE(done, work, link);
        xpd_payload_t *answer = work->envelope.kind == XPD_ENVELOPE_ANSWER ? work->answer : NULL;
        work->envelope.backlog = server->queued_tokens;
        if (work->origin)
            xpd_pipe_send(work->origin, 0, &work->envelope, answer);
        else if (!work->landed)
            hear_reply(server, &work->envelope, answer);
        xpd_work_free(server, work);
    }
}

/* `peer` is NULL for one of this node's. */
static xpd_server_t *find_server(const xpd_peer_t *peer, const xpd_envelope_t *envelope)
{
    xpd_pool_t *pool;
    xpd_server_t *server;
    LIST_FOREACH (pool, &xpd_broker.pools, link)
        if (envelope->shard < pool->shape.shards)
            LIST_FOREACH (server, &pool->shards[envelope->shard].servers, link)
                if (server->id == envelope->server && server->peer == peer)
                    return server;
    return NULL;
}

static bool is_sound(const xpd_pool_t *pool, const xpd_envelope_t *request, uint64_t bytes)
{
    uint64_t tokens = request->tokens;
    return tokens && tokens <= XPD_MAX_TOKENS && request->repeats &&
           request->repeats <= pool->shape.top_k &&
           bytes == xpd_choices_bytes(pool, tokens) + tokens * pool->request_stride;
}

static void hear_request(xpd_peer_t *peer, xpd_envelope_t request, xpd_payload_t *payload)
{
    xpd_server_t *server = find_server(NULL, &request);
    if (server && !is_sound(server->pool, &request, payload->bytes))
        server = NULL;
    if (server && xpd_queue_add(server, peer, &request, payload))
        return;
    request.kind = server ? XPD_ENVELOPE_BUSY : XPD_ENVELOPE_GONE;
    request.backlog = server ? server->queued_tokens : 0;
    xpd_pipe_send(peer, 0, &request, NULL);
}

void xpd_broker_hear(xpd_peer_t *peer, const xpd_envelope_t *envelope, xpd_payload_t *payload)
{
    XPD_HOLD(&xpd_broker.lock);
    if (envelope->kind == XPD_ENVELOPE_REQUEST) {
        hear_request(peer, *envelope, payload);
        return;
    }
    xpd_server_t *server = find_server(peer, envelope);
    if (server && envelope->kind == XPD_ENVELOPE_ANSWER) {
        server->heard_at = xpd_now_ns();
        server->stuck = false;
    }
    if (server)
        server->gone |= envelope->kind >= XPD_ENVELOPE_GONE;
    hear_reply(server, envelope, payload);
    if (server)
        server->others_tokens =
            envelope->backlog - xpd_smaller(envelope->backlog, server->owed_tokens);
}

void xpd_requests_recall(const xpd_server_t *server)
{
    xpd_request_t *request;
    TAILQ_FOREACH (request, &xpd_broker.requests, link)
        if (request->server == server)
            offer(request);
}

static void note_if_stuck(const xpd_request_t *request, int64_t now)
{
    xpd_server_t *server = request->server;
    uint32_t patience_ms = request->client->group->pool.patience_ms;
    int64_t since = request->offered_at > server->heard_at ? request->offered_at : server->heard_at;
    if (server->stuck || now - since < patience_ms * XPD_MS)
        return;
    server->stuck = true;
    xpd_event(XPD_EVENT_SERVER_STUCK, server->pool->name, "",
              "server %s (pid %u, on node %s) of shard %u of pool \"%s\" has answered nothing for "
              "%u ms, so any other is preferred",
              server->label, server->pid, xpd_server_node(server, xpd_settings.node), server->shard,
              server->pool->name, patience_ms);
}

static void note_if_unserved(const xpd_request_t *request, int64_t now)
{
    xpd_shard_t *shard = &request->pool->shards[request->shard];
    if (shard->unserved || now - request->offered_at < UNSERVED_NS || choose(request))
        return;
    shard->unserved = true;
    xpd_event(XPD_EVENT_SHARD_UNSERVED, request->pool->name, "",
              "shard %u of pool \"%s\" has no server%s, so its requests wait", request->shard,
              request->pool->name, LIST_EMPTY(&shard->servers) ? "" : " that this node reaches");
}

static bool needs_another(const xpd_request_t *request, int64_t now)
{
    const xpd_server_t *server = request->server;
    if (!server || server->gone || (server->peer && server->peer->pipe != request->pipe))
        return true;
    note_if_stuck(request, now);
    const xpd_server_t *best = server->stuck ? choose(request) : NULL;
    return best && !best->stuck;
}

void xpd_requests_review(int64_t now)
{
    xpd_request_t *request;
    TAILQ_FOREACH (request, &xpd_broker.requests, link) {
        if (needs_another(request, now))
            offer(request);
        if (!request->server)
            note_if_unserved(request, now);
    }
}
