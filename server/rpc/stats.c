/* expertd.v1.Control/Stats and Records */
#include "server/node_report.h"
#include "server/rpc/handlers.h"

#define DEFAULT_RECORDS 256

static void reply(xpd_call_t *call, const Expertd__V1__ReportRequest *request, uint32_t records)
{
    xpd_arena_t arena = {0};
    Expertd__V1__NodeReport *own = xpd_node_report(&arena, request->group, records);
    Expertd__V1__Report report = EXPERTD__V1__REPORT__INIT;
    report.nodes = &own;
    report.n_nodes = 1;
    xpd_call_reply(call, &report.base);
    xpd_arena_free(&arena);
}

static void handle_stats(xpd_call_t *call, const ProtobufCMessage *request)
{
    reply(call, (const Expertd__V1__ReportRequest *)request, 0);
}

static void handle_records(xpd_call_t *call, const ProtobufCMessage *message)
{
    const Expertd__V1__ReportRequest *request = (const Expertd__V1__ReportRequest *)message;
    reply(call, request, request->records ? request->records : DEFAULT_RECORDS);
}

const xpd_method_t xpd_stats_method = {XPD_STATS_PATH, XPD_METHOD_UNARY,
                                       &expertd__v1__report_request__descriptor, handle_stats};
const xpd_method_t xpd_records_method = {XPD_RECORDS_PATH, XPD_METHOD_UNARY,
                                         &expertd__v1__report_request__descriptor, handle_records};
