#include "server/connections/client.h"

#include "base/text.h"
#include "base/trial.h"
#include "base/wait.h"
#include "server/settings.h"

#include <stdio.h>

#define LOOK_MS 100
/* The join's own time may have gone in waiting for the others. */
#define ANSWER_SECONDS 30

/* Fails if the connection does. The trial's own outcome is in the message's report. */
static xpd_status_t ask_client(xpd_client_t *rank, const xpd_trial_t *trial)
{
    const xpd_region_t region = {.index = trial->seed, .bytes = trial->mapping.stride};
    xpd_send(rank->socket, XPD_MESSAGE_TRIAL, &region, sizeof region, trial->fd);
    for (int64_t deadline = xpd_now_ns() + ANSWER_SECONDS * XPD_SECOND; xpd_now_ns() < deadline;) {
        if (!xpd_client_await(rank, LOOK_MS))
            continue;
        XPD_TRY(xpd_client_receive(rank, XPD_ONE(TRIAL) |
                                             (rank->applicant.readmits ? XPD_ONE(FREE) : 0)));
        if (rank->message.type == XPD_MESSAGE_TRIAL)
            return XPD_OK;
        xpd_client_free_buffer(rank);
    }
    return xpd_fail(XPD_ERR_TIMEOUT, "did not finish a copy from a neighbour's GPU within %d s",
                    ANSWER_SECONDS);
}

static xpd_status_t try_one(xpd_client_t *rank, const xpd_gpu_t *own, const xpd_gpu_t *other,
                            xpd_status_t *outcome)
{
    *outcome = xpd_fail(XPD_ERR_UNSUPPORTED, "the two GPUs have no peer access");
    if (!xpd_gpu_reaches(own, other))
        return XPD_OK;
    xpd_trial_t trial;
    xpd_status_t status = XPD_OK;
    *outcome = xpd_trial_open(&trial, other, 1);
    if (*outcome == XPD_OK && rank->applicant.join.shape.executor == XPD_EXECUTOR_DAEMON) {
        *outcome = xpd_trial_answer(own, trial.fd, trial.mapping.stride, trial.seed, NULL);
    } else if (*outcome == XPD_OK && (status = ask_client(rank, &trial)) == XPD_OK) {
        const xpd_report_t *report = &rank->message.report;
        *outcome = xpd_fail(report->status, "%.*s", XPD_MESSAGE_BYTES - 1, report->text);
    }
    if (status == XPD_OK && *outcome == XPD_OK)
        *outcome = xpd_trial_check(&trial);
    xpd_trial_close(&trial);
    return status;
}

/* Whether it is the first of the node's ranks on a GPU that is not the member's. */
static bool is_worth_trying(const xpd_member_t *member, uint32_t vrank)
{
    const xpd_member_t *neighbour = xpd_member_at(member->group, vrank);
    bool worth = !neighbour->vacant && !xpd_uuid_equal(&neighbour->uuid, &member->uuid);
    while (worth && vrank--)
        worth = xpd_member_at(member->group, vrank)->vacant ||
                !xpd_uuid_equal(&xpd_member_at(member->group, vrank)->uuid, &neighbour->uuid);
    return worth;
}

xpd_status_t xpd_try_neighbours(xpd_client_t *rank, xpd_member_t *member)
{
    const xpd_group_state_t *group = member->group;
    bool chooses = group->shape.device == XPD_DEVICE_CUDA && !group->resumed &&
                   xpd_settings.gpu_windows == XPD_WINDOWS_AUTO;
    char fault[XPD_MESSAGE_BYTES] = "";
    for (uint32_t vrank = 0; chooses && !*fault && vrank < group->locals; vrank++) {
        const xpd_member_t *neighbour = xpd_member_at(group, vrank);
        const xpd_gpu_t *own, *other;
        xpd_status_t outcome;
        /* A GPU that the daemon cannot use fails the build, which says so. */
        if (!is_worth_trying(member, vrank) || xpd_gpu_find(&member->uuid, &own) != XPD_OK ||
            xpd_gpu_find(&neighbour->uuid, &other) != XPD_OK)
            continue;
        XPD_TRY(try_one(rank, own, other, &outcome));
        if (outcome != XPD_OK)
            snprintf(fault, sizeof fault, "rank %u cannot use rank %u's GPU: %.400s", member->rank,
                     neighbour->rank, xpd_last_error());
    }
    xpd_make_printable(fault);
    xpd_member_tried(member, fault);
    return XPD_OK;
}
