/* expertd.v1.Control/Status */
#include "server/groups/status.h"
#include "base/text.h"
#include "server/rpc/handlers.h"

#include <expertd.pb-c.h>
#include <grpc/support/alloc.h>
#include <limits.h>

static const xpd_identity_t *daemon_identity;

void xpd_status_identify(const xpd_identity_t *identity)
{
    daemon_identity = identity;
}

static Expertd__V1__Member *describe_member(xpd_member_status_t *from)
{
    Expertd__V1__Member *member = gpr_malloc(sizeof *member);
    expertd__v1__member__init(member);
    member->rank = from->rank;
    member->epoch = from->epoch;
    member->gpu = from->gpu;
    return member;
}

/* The result borrows text and ranks from `from`. */
static Expertd__V1__Group *describe_group(xpd_group_status_t *from)
{
    const xpd_shape_t *shape = &from->shape;
    Expertd__V1__Group *group = gpr_malloc(sizeof *group);
    expertd__v1__group__init(group);
    group->name = from->name;
    group->state = (char *)from->state;
    group->cause = from->cause;
    group->ranks = shape->ranks;
    group->experts = shape->experts;
    group->top_k = shape->top_k;
    group->hidden = shape->hidden;
    group->max_tokens = shape->max_tokens;
    group->dtype = (char *)xpd_dtype_names[shape->dtype];
    group->device = (char *)xpd_device_names[shape->device];
    group->executor = (char *)xpd_executor_names[shape->executor];
    group->windows = (char *)from->windows;
    group->windows_reason = from->windows_reason;
    group->window_bytes = from->window_bytes;
    group->epoch = from->epoch;
    group->n_waiting_for = from->waiting_count;
    group->waiting_for = from->waiting_for;
    group->n_members = from->member_count;
    group->members = gpr_malloc(group->n_members * sizeof(void *));
    for (size_t i = 0; i < group->n_members; i++)
        group->members[i] = describe_member(&from->members[i]);
    return group;
}

static void add_groups(Expertd__V1__StatusResponse *reply, xpd_group_status_t *list)
{
    size_t count = 0;
    for (const xpd_group_status_t *group = list; group; group = group->next)
        count++;
    reply->groups = gpr_malloc(count * sizeof(void *));
    for (xpd_group_status_t *group = list; group; group = group->next)
        reply->groups[reply->n_groups++] = describe_group(group);
}

static void free_groups(Expertd__V1__StatusResponse *reply)
{
    for (size_t g = 0; g < reply->n_groups; g++) {
        Expertd__V1__Group *group = reply->groups[g];
        for (size_t m = 0; m < group->n_members; m++)
            gpr_free(group->members[m]);
        gpr_free(group->members);
        gpr_free(group);
    }
    gpr_free(reply->groups);
}

static void handle(xpd_call_t *call, const ProtobufCMessage *request)
{
    (void)request;
    xpd_group_status_t *list;
    if (xpd_groups_status(&list) != XPD_OK) {
        xpd_call_end(call, GRPC_STATUS_RESOURCE_EXHAUSTED, "%s", xpd_last_error());
        return;
    }
    /* A path may be any bytes, but a protobuf string must be UTF-8. */
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s", daemon_identity->socket);
    xpd_make_printable(path);

    Expertd__V1__StatusResponse reply = EXPERTD__V1__STATUS_RESPONSE__INIT;
    reply.node = (char *)daemon_identity->node;
    reply.version = XPD_VERSION;
    reply.socket = path;
    reply.cpu_kernels = (char *)daemon_identity->cpu_kernels;
    reply.cuda_kernels = daemon_identity->cuda_kernels;
    add_groups(&reply, list);
    xpd_call_reply(call, &reply.base);
    free_groups(&reply);
    xpd_groups_status_free(list);
}

const xpd_method_t xpd_status_method = {XPD_STATUS_PATH, XPD_METHOD_UNARY,
                                        &expertd__v1__status_request__descriptor, handle};
