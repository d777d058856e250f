/*
 * A client's proxy. An odd epoch is a dispatch, which gives a request for each shard, and the next
 * is the combine that waits for their answers. The dispatch's slot is released only when all have
 * landed, so a daemon's successor finds the requests there.
 */
#include "base/wait.h"
#include "proto/priority.h"
#include "server/pools/proxy.h"
#include "server/state/progress.h"

#include <string.h>

typedef struct {
    uint64_t epoch; /* Of its dispatch, or 0. */
    bool combining;
    bool has_mirrors; /* Its requests have had them from the start. */
    xpd_header_t combine;
} call_t;

typedef struct {
    xpd_proxy_t base;
    uint32_t loans; /* Under the broker's lock. */
    call_t calls[XPD_MAX_DEPTH / 2];
    xpd_request_t requests[]; /* By call, then shard. */
} client_t;

static size_t bytes(const xpd_group_state_t *group)
{
    return sizeof(client_t) +
           sizeof(xpd_request_t) * group->shape.depth / 2 * group->pool.shape.shards;
}

static call_t *call_of(client_t *client, uint64_t dispatch)
{
    return &client->calls[xpd_proxy_slot(&client->base, dispatch) / 2];
}

static xpd_request_t *requests_of(client_t *client, const call_t *call)
{
    return client->requests + (call - client->calls) * client->base.pool->shape.shards;
}

/* Returns the most times that the token names one expert. */
static uint32_t copy_choices(xpd_received_t *route, uint32_t top_k, xpd_pool_choice_t *to)
{
    uint32_t mask = XPD_ONCE(route->mask), most = 1;
    for (uint32_t k = 0; k < top_k; k++) {
        to[k] = (xpd_pool_choice_t){XPD_NONE, 0};
        if (!(mask >> k & 1))
            continue;
        xpd_route_choice_t choice = XPD_LOAD(xpd_route_choice_t, xpd_choices(route) + k);
        to[k] = (xpd_pool_choice_t){choice.expert, choice.weight};
        uint32_t times = 1;
        for (uint32_t earlier = 0; earlier < k; earlier++)
            times += to[earlier].expert == choice.expert;
        most = times > most ? times : most;
    }
    return most;
}

static xpd_status_t allocate(const xpd_request_t *request, size_t bytes, xpd_payload_t **payload)
{
    *payload = xpd_payload_new(bytes);
    return *payload ? XPD_OK
                    : xpd_fail(XPD_ERR_SYSTEM, "the daemon cannot allocate a request of %u tokens",
                               request->envelope.tokens);
}

static xpd_status_t make_request(client_t *client, uint64_t epoch, uint32_t shard, int32_t tag,
                                 xpd_request_t *request)
{
    const xpd_view_t *view = &client->base.member->view;
    xpd_pool_t *pool = client->base.pool;
    uint32_t slot = xpd_proxy_slot(&client->base, epoch), top_k = pool->shape.top_k;
    xpd_inbox_t *inbox = xpd_inbox_to(view, slot, 1 + shard);
    uint32_t tokens = xpd_min(XPD_ONCE(inbox->header.contents.tokens), view->shape.max_tokens);
    *request =
        (xpd_request_t){.client = client->base.member,
                        .pool = pool,
                        .shard = shard,
                        .rows = xpd_proxy_rows(&client->base, xpd_parcel_to(view, slot, 1 + shard)),
                        .loans = &client->loans,
                        .envelope = {.shard = (uint16_t)shard,
                                     .tag = tag,
                                     .tokens = tokens,
                                     .level = xpd_level(&view->shape)}};
    if (!tokens || xpd_proxy_has_raised(&client->base, epoch + 1, 1 + shard))
        return XPD_OK;
    XPD_TRY(allocate(request, xpd_choices_bytes(pool, tokens), &request->choices));
    xpd_pool_choice_t *choices = (xpd_pool_choice_t *)request->choices->data;
    for (uint32_t token = 0; token < tokens; token++, choices += top_k)
        request->envelope.repeats = (uint32_t)xpd_larger(
            request->envelope.repeats,
            copy_choices(xpd_route(view, inbox, top_k, tokens, token), top_k, choices));
    return XPD_OK;
}

static xpd_status_t make_whole(xpd_proxy_t *proxy, xpd_request_t *request)
{
    size_t bytes = (size_t)request->envelope.tokens * proxy->pool->request_stride;
    xpd_payload_t *whole;
    XPD_TRY(allocate(request, request->choices->bytes + bytes, &whole));
    char *rows = mempcpy(whole->data, request->choices->data, request->choices->bytes);
    xpd_status_t status = xpd_proxy_settle(
        proxy, xpd_proxy_copy(proxy, (xpd_rows_at_t){rows, NULL}, request->rows, bytes));
    if (status != XPD_OK) {
        xpd_payload_release(whole);
        return status;
    }
    XPD_HOLD(&xpd_broker.lock);
    xpd_request_give_whole(request, whole);
    return XPD_OK;
}

static xpd_rows_at_t mirror_of(const xpd_proxy_t *proxy, const call_t *call, uint32_t shard)
{
    uint32_t slot = xpd_proxy_slot(proxy, call->epoch + 1);
    return xpd_proxy_rows(proxy, xpd_parcel_from(&proxy->member->view, slot, 1 + shard));
}

/* Whether the client has read what that combine's answers will overwrite. */
static bool has_room(const xpd_proxy_t *proxy, uint64_t epoch)
{
    const xpd_group_state_t *group = proxy->member->group;
    return xpd_vrank_position(group, 0, xpd_proxy_slot(proxy, epoch)) >=
           xpd_step_need(epoch, xpd_publish_step(0), group->shape.depth).position;
}

static void free_payloads(xpd_request_t *request)
{
    xpd_payload_release(request->choices);
    xpd_payload_release(request->whole);
    xpd_payload_release(request->answer);
    request->choices = request->whole = request->answer = NULL;
}

static xpd_status_t hear_dispatch(client_t *client, uint64_t epoch, const xpd_header_t *header)
{
    const xpd_proxy_t *proxy = &client->base;
    call_t *call = call_of(client, epoch);
    xpd_request_t *requests = requests_of(client, call);
    if (call->epoch)
        return xpd_fail(XPD_ERR_MISMATCH, "it has overwritten a request that is not answered");
    *call = (call_t){.epoch = epoch, .has_mirrors = has_room(proxy, epoch + 1)};
    for (uint32_t shard = 0; shard < proxy->pool->shape.shards; shard++) {
        if (!xpd_proxy_has_raised(proxy, epoch, 1 + shard)) {
            xpd_proxy_echo(proxy, epoch, 1 + shard, header);
            xpd_proxy_raise(proxy, epoch, 1 + shard);
        }
    }
    for (uint32_t shard = 0; shard < proxy->pool->shape.shards; shard++) {
        XPD_TRY(make_request(client, epoch, shard, header->signature.tag, &requests[shard]));
        if (call->has_mirrors)
            requests[shard].mirror = mirror_of(proxy, call, shard);
        XPD_HOLD(&xpd_broker.lock);
        if (requests[shard].choices)
            xpd_request_open(&requests[shard]);
    }
    return XPD_OK;
}

static xpd_status_t hear(xpd_proxy_t *proxy, uint64_t epoch, const xpd_header_t *header)
{
    client_t *client = (client_t *)proxy;
    bool dispatches = epoch % 2;
    if (xpd_signed_kind(&header->signature) != (dispatches ? XPD_KIND_DISPATCH : XPD_KIND_COMBINE))
        return xpd_fail(XPD_ERR_MISMATCH, "its operations are not those of a request");
    if (dispatches)
        return hear_dispatch(client, epoch, header);
    call_t *call = call_of(client, epoch - 1);
    if (call->epoch != epoch - 1) { /* An earlier daemon has landed its answers. */
        xpd_proxy_release(proxy, epoch);
        return XPD_OK;
    }
    call->combining = true;
    call->combine = *header;
    if (call->has_mirrors)
        return XPD_OK;
    XPD_HOLD(&xpd_broker.lock);
    for (uint32_t shard = 0; shard < proxy->pool->shape.shards; shard++)
        requests_of(client, call)[shard].mirror = mirror_of(proxy, call, shard);
    return XPD_OK;
}

static xpd_status_t land(xpd_proxy_t *proxy, const call_t *call, xpd_request_t *request)
{
    uint64_t epoch = call->epoch + 1;
    uint32_t vrank = 1 + request->shard;
    xpd_rows_at_t rows = request->mirror;
    size_t bytes = (size_t)request->envelope.tokens * proxy->pool->answer_stride;
    xpd_inbox_t *inbox = xpd_proxy_echo(proxy, epoch, vrank, &call->combine);
    if (request->answer) {
        xpd_rows_at_t answer = {(char *)request->answer->data, NULL};
        XPD_TRY(xpd_proxy_settle(proxy, xpd_proxy_copy(proxy, rows, answer, bytes)));
    } else if (bytes && !request->landed) { /* All ones are NaN in every dtype and format. */
        inbox->header.details.flags |= XPD_PARCEL_DROPPED;
        if (rows.gpu)
            XPD_TRY(xpd_gpu_fill(rows.gpu, rows.at, 0xff, bytes));
        else
            memset(rows.at, 0xff, bytes);
    }
    xpd_proxy_raise(proxy, epoch, vrank);
    free_payloads(request);
    return XPD_OK;
}

static xpd_status_t tend(client_t *client, call_t *call, bool *worked)
{
    xpd_proxy_t *proxy = &client->base;
    bool waits = !call->combining;
    for (uint32_t shard = 0; shard < proxy->pool->shape.shards; shard++) {
        xpd_request_t *request = &requests_of(client, call)[shard];
        bool open = request->state == XPD_REQUEST_OPEN;
        waits |= open;
        if (open ? !request->wants_whole
                 : !call->combining || xpd_proxy_has_raised(proxy, call->epoch + 1, 1 + shard))
            continue;
        *worked = true;
        XPD_TRY(open ? make_whole(proxy, request) : land(proxy, call, request));
    }
    if (waits)
        return XPD_OK;
    xpd_proxy_release(proxy, call->epoch);
    xpd_proxy_release(proxy, call->epoch + 1);
    *call = (call_t){0};
    *worked = true;
    return XPD_OK;
}

static xpd_status_t poll(xpd_proxy_t *proxy, int64_t *most_ns, bool *worked)
{
    (void)most_ns;
    client_t *client = (client_t *)proxy;
    for (call_t *call = client->calls; call < client->calls + XPD_MAX_DEPTH / 2; call++)
        if (call->epoch)
            XPD_TRY(tend(client, call, worked));
    return XPD_OK;
}

static void close_client(xpd_proxy_t *proxy)
{
    client_t *client = (client_t *)proxy;
    size_t count = proxy->member->view.shape.depth / 2 * proxy->pool->shape.shards;
    XPD_HOLD(&xpd_broker.lock);
    for (xpd_request_t *request = client->requests; request < client->requests + count; request++) {
        xpd_request_close(request);
        free_payloads(request);
    }
    while (client->loans)
        pthread_cond_wait(&xpd_broker.returned, &xpd_broker.lock);
}

const xpd_role_ops_t xpd_client_ops = {bytes, hear, poll, close_client};
