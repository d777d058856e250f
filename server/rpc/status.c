/* expertd.v1.Control/Status */
#include "server/rpc/status.h"

#include "kernels/backend.h"
#include "kernels/cpu/rows.h"
#include "server/groups/groups.h"
#include "server/rpc/handlers.h"
#include "server/settings.h"

static void handle(xpd_call_t *call, const ProtobufCMessage *request)
{
    (void)request;
    xpd_status_report_t report = {.reply = EXPERTD__V1__STATUS_RESPONSE__INIT};
    Expertd__V1__StatusResponse *reply = &report.reply;
    reply->node = (char *)xpd_settings.node;
    reply->version = XPD_VERSION;
    reply->socket = xpd_arena_text(&report.arena, xpd_settings.socket);
    reply->cpu_kernels = (char *)xpd_cpu_rows()->name;
    reply->cuda_kernels = xpd_has_cuda_kernels();
    reply->draining = xpd_is_draining();
    xpd_status_add_groups(&report);
    if (xpd_settings.peers)
        xpd_status_add_network(&report);
    xpd_call_reply(call, &reply->base);
    xpd_arena_free(&report.arena);
}

const xpd_method_t xpd_status_method = {XPD_STATUS_PATH, XPD_METHOD_UNARY,
                                        &expertd__v1__status_request__descriptor, handle};
