/* expertd.v1.Control/Stats and Records */
#include "base/text.h"
#include "server/metrics/metrics.h"
#include "server/rpc/handlers.h"

#include <stdio.h>
#include <string.h>

#define DEFAULT_RECORDS 256
#define NAMES_TEXT 200

/* An ended group can have the name of a later one. */
static bool repeats_a_name(const Expertd__V1__NodeReport *node, size_t index)
{
    for (size_t g = 0; g < index; g++)
        if (strcmp(node->groups[g]->name, node->groups[index]->name) == 0)
            return true;
    return false;
}

static grpc_status_code refuse_name(xpd_task_t *task, const char *name)
{
    const Expertd__V1__NodeReport *node = xpd_node_report(&task->arena, "", 0);
    char names[NAMES_TEXT + sizeof ", ..."] = "no group";
    for (size_t g = 0, used = 0; g < node->n_groups; g++) {
        if (repeats_a_name(node, g))
            continue;
        size_t room = NAMES_TEXT - used;
        size_t length =
            (size_t)snprintf(names + used, room, "%s\"%s\"", g ? ", " : "", node->groups[g]->name);
        if (length >= room) {
            memcpy(names + used, ", ...", sizeof ", ...");
            break;
        }
        used += length;
    }
    return xpd_call_fail(GRPC_STATUS_NOT_FOUND, "unknown group \"%s\"; node %s has run %s", name,
                         node->node, names);
}

static grpc_status_code make_report(xpd_task_t *task)
{
    const Expertd__V1__ReportRequest *request = (const Expertd__V1__ReportRequest *)task->request;
    const Expertd__V1__NodeReport *own =
        xpd_node_report(&task->arena, request->group, request->records);
    if (*request->group && !own->n_groups && !own->n_pools)
        return refuse_name(task, request->group);
    task->reply = &xpd_gather(&task->arena, own, request, &task->abandoned)->base;
    return GRPC_STATUS_OK;
}

/* Counted apart, so that reports which wait for other nodes never keep out those nodes' calls. */
static const xpd_work_t whole_reports = {"reports", 8, make_report};
static const xpd_work_t local_reports = {"local reports", 8, make_report};

static grpc_status_code start(xpd_call_t *call, const ProtobufCMessage *message, bool with_records)
{
    /* The call's own copy, in which `records` from here on tells the two methods apart. */
    Expertd__V1__ReportRequest *request = (Expertd__V1__ReportRequest *)message;
    if (!with_records)
        request->records = 0;
    else if (!request->records)
        request->records = DEFAULT_RECORDS;
    if (*request->group && xpd_check_name("a group's name", request->group) != XPD_OK)
        return GRPC_STATUS_INVALID_ARGUMENT;
    return xpd_task_start(call, request->local_only ? &local_reports : &whole_reports);
}

grpc_status_code xpd_handle_stats(xpd_call_t *call, const ProtobufCMessage *request)
{
    return start(call, request, false);
}

grpc_status_code xpd_handle_records(xpd_call_t *call, const ProtobufCMessage *request)
{
    return start(call, request, true);
}
