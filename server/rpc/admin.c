/* expertd.v1.Control/Drain and Evict */
#include "server/groups/groups.h"

#include "base/text.h"
#include "base/wait.h"
#include "server/process.h"
#include "server/rpc/handlers.h"
#include "server/settings.h"

#define LOOK_NS (20 * XPD_MS)

static void log_deed(const xpd_call_t *call, const char *deed)
{
    xpd_origin_t origin = xpd_call_origin(call);
    xpd_log("%s at %s %s", *origin.name ? origin.name : "a client", origin.address, deed);
}

static Expertd__V1__DrainResponse drain_state(void)
{
    Expertd__V1__DrainResponse reply = EXPERTD__V1__DRAIN_RESPONSE__INIT;
    reply.node = (char *)xpd_settings.node;
    reply.draining = xpd_is_draining();
    reply.groups = xpd_groups_left();
    return reply;
}

static grpc_status_code await_last_group(xpd_task_t *task)
{
    Expertd__V1__DrainResponse *reply = xpd_arena_take(&task->arena, sizeof *reply);
    task->reply = &reply->base;
    for (; (*reply = drain_state()).draining; xpd_sleep_ns(LOOK_NS))
        if (!reply->groups || task->abandoned)
            return GRPC_STATUS_OK;
    return xpd_call_fail(GRPC_STATUS_ABORTED, "the drain was undone");
}

grpc_status_code xpd_handle_drain(xpd_call_t *call, const ProtobufCMessage *message)
{
    static const xpd_work_t waits = {"waits for a drain", 8, await_last_group};
    const Expertd__V1__DrainRequest *request = (const Expertd__V1__DrainRequest *)message;
    if (request->undo && request->wait)
        return xpd_call_fail(GRPC_STATUS_INVALID_ARGUMENT, "undo and wait exclude each other");
    if (xpd_set_draining(!request->undo)) {
        log_deed(call, request->undo ? "undid the drain" : "began a drain");
        xpd_calls_refresh_watches();
    }
    Expertd__V1__DrainResponse reply = drain_state();
    return request->wait ? xpd_task_start(call, &waits) : xpd_call_reply(call, &reply.base);
}

grpc_status_code xpd_handle_evict(xpd_call_t *call, const ProtobufCMessage *message)
{
    const Expertd__V1__EvictRequest *request = (const Expertd__V1__EvictRequest *)message;
    if (xpd_check_name("the group's name", request->group) != XPD_OK)
        return GRPC_STATUS_INVALID_ARGUMENT;
    if (request->which_case != EXPERTD__V1__EVICT_REQUEST__WHICH_RANK)
        return xpd_call_fail(GRPC_STATUS_INVALID_ARGUMENT, "the rank is missing");
    static const grpc_status_code codes[] = {[XPD_EVICT_ELSEWHERE] =
                                                 GRPC_STATUS_FAILED_PRECONDITION,
                                             [XPD_EVICT_UNKNOWN] = GRPC_STATUS_NOT_FOUND,
                                             [XPD_EVICT_AMBIGUOUS] = GRPC_STATUS_INVALID_ARGUMENT};
    xpd_eviction_t outcome =
        xpd_evict(&(xpd_rank_name_t){request->group, request->job, request->rank});
    if (outcome != XPD_EVICTED)
        return codes[outcome];
    char deed[XPD_MESSAGE_BYTES];
    snprintf(deed, sizeof deed, "evicted rank %u of group \"%s\"", request->rank, request->group);
    log_deed(call, deed);
    Expertd__V1__EvictResponse reply = EXPERTD__V1__EVICT_RESPONSE__INIT;
    reply.node = (char *)xpd_settings.node;
    return xpd_call_reply(call, &reply.base);
}
