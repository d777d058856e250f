/* Marks, and the split of the last operation. */
#include "base/text.h"
#include "client/lib/group.h"

#include <string.h>

/* Its number, or 0. */
static uint32_t find_label(const xpd_group_t *group, const char *label)
{
    for (uint32_t i = 0, count = group->label_count; i < count; i++)
        if (strcmp(group->control->labels[i], label) == 0)
            return i + 1;
    return 0;
}

static xpd_status_t add_label(xpd_group_t *group, const char *label, uint32_t *number)
{
    XPD_TRY(xpd_check_name("a mark's label", label));
    XPD_HOLD(&group->request_lock);
    *number = find_label(group, label);
    if (!*number && group->label_count < XPD_MAX_LABELS) {
        memcpy(group->control->labels[group->label_count], label, strlen(label) + 1);
        *number = ++group->label_count;
    }
    if (*number)
        return XPD_OK;
    return xpd_fail(XPD_ERR_INVALID, "cannot mark \"%s\": a rank has at most %d different labels",
                    label, XPD_MAX_LABELS);
}

static void mark_on_host(xpd_group_t *group, uint32_t label)
{
    uint32_t sequence = ++group->marks;
    xpd_mark_t *mark = &group->control->marks[sequence % XPD_MARKS];
    mark->ns = (uint64_t)xpd_now_ns();
    mark->tag = xpd_mark_tag(label, ++group->spans[label]);
    xpd_release(&mark->sequence, sequence); /* Pairs with the daemon's acquire. */
}

xpd_status_t xpd_mark(xpd_group_t *group, void *stream, const char *label)
{
    XPD_TRY(xpd_failure(group));
    XPD_TRY(xpd_check_stream(group, stream));
    uint32_t number = label ? find_label(group, label) : 0;
    if (label && !number)
        XPD_TRY(add_label(group, label, &number));
    if (!group->gpu) {
        mark_on_host(group, number);
        return XPD_OK;
    }
    int entered = xpd_gpu_enter(group->gpu);
    return xpd_exit_gpu(group, entered, xpd_launcher_mark(&group->launcher, number, stream));
}

static xpd_status_t ask_timing(xpd_group_t *group, void *reply)
{
    xpd_tell(group, XPD_MESSAGE_TIMING, NULL, 0); /* The reply tells if it failed. */
    return xpd_hear(group, XPD_MESSAGE_TIMING, reply);
}

xpd_status_t xpd_last_timing(xpd_group_t *group, xpd_timing_t *timing)
{
    XPD_TRY(xpd_failure(group));
    xpd_message_t reply;
    XPD_TRY(xpd_request(group, ask_timing, &reply));
    return xpd_write_struct("timing", timing, &reply.timing, sizeof reply.timing);
}
