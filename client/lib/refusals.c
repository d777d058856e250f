/* Keeps a rank in step with the others after one of its calls is refused. */
#include "client/lib/group.h"

#include <stdio.h>
#include <string.h>

static const char advice[] = "; this rank publishes nothing until retry() (xpd_retry in C) says "
                             "that its next call repeats the refused one";

static bool leaves_nans(xpd_status_t status)
{
    return status == XPD_ERR_CAPACITY || status == XPD_ERR_UNANSWERED;
}

bool xpd_went(const xpd_group_t *group, xpd_status_t status)
{
    /* A GPU's call cannot know of its own overflow, so there that status is of an earlier one. */
    return status == XPD_OK || (leaves_nans(status) && !group->gpu);
}

/* Not BUSY, which says only "not yet". */
static bool is_refusal(const xpd_group_t *group, xpd_status_t status)
{
    return status == XPD_ERR_INVALID || status == XPD_ERR_NO_MEMORY ||
           status == XPD_ERR_UNSUPPORTED || status == XPD_ERR_SYSTEM ||
           (leaves_nans(status) && !xpd_went(group, status));
}

static bool has_company(const xpd_group_t *group)
{
    return group && group->socket >= 0 && group->extents.shape.ranks > 1 && !xpd_pool_role(group);
}

xpd_status_t xpd_end_call(xpd_group_t *group, xpd_status_t status)
{
    if (status == XPD_OK || !has_company(group) || !is_refusal(group, status))
        return status;
    if (!group->awaits_retry)
        snprintf(group->refusal, sizeof group->refusal, "%s", xpd_last_error());
    group->awaits_retry = true;
    if (strstr(xpd_last_error(), advice)) /* A binding passes the library's own refusals back. */
        return status;
    return xpd_fail(status, "%.*s%s", (int)(XPD_MESSAGE_BYTES - sizeof advice), xpd_last_error(),
                    advice);
}

xpd_status_t xpd_check_step(xpd_group_t *group)
{
    if (group->awaits_retry)
        return xpd_fail(XPD_ERR_INVALID, "an earlier call was refused (%s)", group->refusal);
    xpd_status_t status = group->gpu ? xpd_check(group) : XPD_OK;
    if (is_refusal(group, status))
        xpd_set_error("in an earlier operation: %s (this call has sent nothing)", xpd_last_error());
    return status;
}

xpd_status_t xpd_retry(xpd_group_t *group)
{
    XPD_TRY(xpd_failure(group));
    group->awaits_retry = false;
    return XPD_OK;
}

xpd_status_t xpd_abandon_call(xpd_group_t *group, xpd_status_t status, const char *cause)
{
    XPD_TRY(XPD_NEED(group));
    XPD_TRY(XPD_NEED(cause));
    xpd_set_error("%s", cause);
    if (status == XPD_ERR_INTERRUPTED && has_company(group))
        return xpd_give_up(group, status);
    return xpd_end_call(group, status);
}
