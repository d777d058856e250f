/* Before a group's memory is made: its members' GPUs, its executor, and where its windows go. */
#include "kernels/backend.h"
#include "server/groups/groups.h"
#include "server/settings.h"

#include <string.h>

/*
 * Two groups could otherwise each fill one GPU and wait for the other's. A kernel needs one SM to
 * finish, and an in-place combine can hold one more while its successor has the rest.
 */
#define SPARE_SMS 2

/* A vacant rank's regions go on the GPU of one that is present. */
static void lend_gpus(xpd_group_state_t *group)
{
    const xpd_member_t *lender = xpd_member_at(group, 0);
    for (uint32_t vrank = 1; lender->vacant && vrank < group->locals; vrank++)
        lender = xpd_member_at(group, vrank);
    for (uint32_t vrank = 0; vrank < group->locals; vrank++)
        if (xpd_member_at(group, vrank)->vacant)
            xpd_member_at(group, vrank)->uuid = lender->uuid;
}

/* Finds each member's GPU and its share of the SMs. */
static xpd_status_t survey_gpus(xpd_group_state_t *group)
{
    if (!xpd_has_cuda_kernels())
        return xpd_fail(XPD_ERR_UNSUPPORTED, "the daemon was built without nvcc, so for CPU only");
    lend_gpus(group);
    for (uint32_t vrank = 0; vrank < group->locals; vrank++) {
        xpd_member_t *member = xpd_member_at(group, vrank);
        uint32_t r = member->rank;
        xpd_status_t status = xpd_gpu_find(&member->uuid, &member->gpu);
        if (status == XPD_OK)
            status = xpd_cuda_check(member->gpu);
        if (status != XPD_OK)
            return xpd_fail(status, "the daemon cannot use rank %u's GPU: %s", r, xpd_last_error());
        if (member->vacant)
            continue;
        uint32_t sharers = 1;
        for (uint32_t other = 0; other < group->locals; other++) {
            const xpd_member_t *neighbour = xpd_member_at(group, other);
            sharers += other != vrank && !neighbour->vacant &&
                       xpd_uuid_equal(&member->uuid, &neighbour->uuid);
        }
        /* With more, waiting kernels could fill the GPU and shut out the one they wait for. */
        uint32_t share = (uint32_t)member->gpu->sms / sharers;
        if (share == 0)
            return xpd_fail(XPD_ERR_INVALID, "%u ranks share a GPU that has only %d SMs", sharers,
                            member->gpu->sms);
        uint32_t modest = (uint32_t)(member->gpu->sms - SPARE_SMS) / sharers;
        member->sms = member->sms ? xpd_min(member->sms, share) : (uint32_t)xpd_larger(modest, 1);
    }
    return XPD_OK;
}

xpd_status_t xpd_group_choose(xpd_group_state_t *group)
{
    if (group->executor == XPD_EXECUTOR_AUTO)
        group->executor = group->shape.executor;
    if (group->shape.device == XPD_DEVICE_CPU)
        return XPD_OK;
    if (xpd_settings.gpu_windows == XPD_WINDOWS_HOST)
        strcpy(group->memory.windows_reason, "the daemon runs with --gpu-windows host");
    XPD_TRY(survey_gpus(group));
    if (group->executor == XPD_EXECUTOR_AUTO)
        group->executor = XPD_EXECUTOR_INLINE;
    if (!group->resumed)
        return XPD_OK;
    group->executor = group->inherited.ticket.executor == XPD_EXECUTOR_INLINE ? XPD_EXECUTOR_INLINE
                                                                              : XPD_EXECUTOR_DAEMON;
    if (!group->inherited.ticket.host_windows)
        group->memory.windows_reason[0] = '\0';
    else if (!group->memory.windows_reason[0])
        strcpy(group->memory.windows_reason, "an earlier daemon put them there");
    return XPD_OK;
}
