/* A rank's sticky failure, what its kernels skipped, and waiting for a stream. */
#include "client/lib/group.h"

#include <poll.h>
#include <stdio.h>

#define STREAM_SPIN_NS (2 * XPD_MS)
#define STREAM_NAP_NS (50 * XPD_US)
#define SILENCE_STEP_NS (3 * XPD_POLL_NS)

static xpd_status_t explain(const xpd_group_t *group, const xpd_fault_t *fault)
{
    const xpd_control_t *control = group->control;
    if (fault->kind == XPD_FAULT_ABORTED && (group->own_status == fault->status || group->warned))
        return xpd_fail(group->own_status, "%s", group->own_cause);
    if (fault->kind == XPD_FAULT_ABORTED && control->cause_status == fault->status)
        return xpd_fail(fault->status, "%.*s", (int)sizeof control->cause, control->cause);
    return xpd_fault_explain(fault, group->rank);
}

xpd_status_t xpd_explain_skipped(const xpd_group_t *group, const xpd_fault_t *fault)
{
    if (fault->kind != XPD_FAULT_DROPPED || xpd_pool_role(group) != XPD_POOL_CLIENT)
        return xpd_fault_explain(fault, group->rank);
    return xpd_fail(XPD_ERR_UNANSWERED,
                    "two servers of shard %d of pool \"%s\" crashed while they held a request "
                    "alone, so its tokens are NaN",
                    (int)fault->values[0] - 1, group->request.name);
}

xpd_status_t xpd_failure(xpd_group_t *group)
{
    XPD_TRY(XPD_NEED(group));
    if (group->socket < 0)
        return xpd_fail(XPD_ERR_INVALID, "the group belongs to the process that forked this one");
    if (!group->control) /* Still joining. */
        return group->own_status ? xpd_fail(group->own_status, "%s", group->own_cause) : XPD_OK;
    /* Pairs with the release by a kernel, the daemon or xpd_give_up(). */
    if (xpd_acquire(&group->control->failure.status) == XPD_OK)
        return XPD_OK;
    xpd_status_t status = explain(group, &group->control->failure);
    xpd_say_goodbye(group, status, xpd_last_error());
    return explain(group, &group->control->failure); /* The goodbye may have had its own error. */
}

xpd_status_t xpd_failure_ahead(xpd_group_t *group)
{
    XPD_TRY(xpd_failure(group));
    xpd_control_t *control = group->control;
    uint64_t from = xpd_acquire(&control->abort_from);
    if (!from) /* Reading the progress would miss the cache, since kernels write it. */
        return XPD_OK;
    uint64_t next = xpd_published(control) + 1;
    if (next >= from && control->cause_status)
        xpd_control_fail(control,
                         &(xpd_fault_t){control->cause_status, XPD_FAULT_ABORTED, next, {0}});
    return xpd_failure(group);
}

/* A failure lets the caller overwrite the rows that it has lent. First its readers must know. */
static void warn_readers(xpd_group_t *group)
{
    if (!group->extents.shape.in_place_bytes || xpd_acquire(&group->control->failure.status) ||
        group->own_status == XPD_ERR_TIMEOUT || group->own_status == XPD_ERR_DAEMON_LOST)
        return;
    group->warned = true;
    xpd_say_goodbye(group, group->own_status, group->own_cause);
    struct pollfd hang_up = {group->socket, POLLRDHUP, 0};
    for (int64_t deadline = xpd_now_ns() + XPD_SECOND;
         !xpd_acquire(&group->control->masks.from[group->rank]) && xpd_now_ns() < deadline;)
        if (poll(&hang_up, 1, 1) > 0)
            return;
}

xpd_status_t xpd_give_up(xpd_group_t *group, xpd_status_t status)
{
    if (!atomic_flag_test_and_set(&group->giving_up)) {
        snprintf(group->own_cause, sizeof group->own_cause, "%s", xpd_last_error());
        group->own_status = status;
        if (group->control) {
            warn_readers(group);
            xpd_control_fail(group->control, &(xpd_fault_t){status, XPD_FAULT_ABORTED, 0, {0}});
            xpd_control_abort(group->control, 1); /* Needs no CUDA call, which could block. */
            for (int i = 0; i < XPD_RING_CELLS; i++)
                xpd_wake(&group->control->cells[i].done);
        }
    }
    xpd_status_t failure = xpd_failure(group);
    return failure ? failure : status; /* Another thread may be halfway through the above. */
}

xpd_status_t xpd_poll_interrupt(xpd_group_t *group)
{
    if (group->control)
        xpd_release(&group->control->waited, (uint32_t)xpd_now_ns());
    if (!group->interrupted || !group->interrupted(group->context))
        return XPD_OK;
    return xpd_give_up(group, xpd_fail(XPD_ERR_INTERRUPTED, "interrupted while waiting"));
}

void xpd_check_silence(xpd_group_t *group)
{
    const xpd_silence_t before = group->silence;
    xpd_silence_t now = {xpd_published(group->control), xpd_acquire(&group->control->waited),
                         xpd_acquire(&group->control->looked), xpd_now_ns(), before.ns};
    int64_t step = now.checked_at - before.checked_at;
    if (!group->timeout_ms || step < SILENCE_STEP_NS)
        return;
    /* A readmit has its own deadline. A long step was this process's own pause. */
    if (now.published != before.published || now.looked != before.looked || group->join_deadline)
        now.ns = 0;
    else if (now.waited != before.waited)
        now.ns += step < XPD_SECOND ? step : XPD_SECOND;
    group->silence = now;
    if (now.ns > group->timeout_ms * XPD_MS + XPD_DAEMON_MARGIN_NS)
        xpd_give_up(group, xpd_fail(XPD_ERR_TIMEOUT,
                                    "rank %u timed out: it waited %u ms, and the daemon at %s is "
                                    "frozen or away",
                                    group->rank, group->timeout_ms, group->socket_path));
}

xpd_status_t xpd_check(xpd_group_t *group)
{
    XPD_TRY(xpd_failure(group));
    xpd_fault_t *skipped = &group->control->skipped;
    if (xpd_acquire(&skipped->status) == XPD_OK) /* Pairs with the kernel's fence. */
        return XPD_OK;
    xpd_fault_t fault = *skipped;
    fault.status = __atomic_exchange_n(&skipped->status, XPD_OK, __ATOMIC_ACQ_REL);
    return fault.status ? xpd_explain_skipped(group, &fault) : XPD_OK;
}

xpd_status_t xpd_await_failure(const volatile uint32_t *failure, int32_t timeout_ms)
{
    XPD_TRY(XPD_NEED(failure));
    /* A kernel that sets it cannot wake anybody. */
    for (int64_t end = xpd_now_ns() + timeout_ms * XPD_MS; !*failure && xpd_now_ns() < end;)
        xpd_sleep_ns(XPD_MS);
    return (xpd_status_t)*failure;
}

xpd_status_t xpd_await_stream(xpd_group_t *group, void *stream)
{
    int64_t start = xpd_now_ns(), polled = start;
    int result;
    while ((result = xpd_cuda.StreamQuery(stream)) == XPD_CUDA_ERROR_NOT_READY) {
        int64_t now = xpd_now_ns();
        if (now - start > STREAM_SPIN_NS)
            xpd_sleep_ns(STREAM_NAP_NS);
        if (now - polled > XPD_POLL_NS) {
            XPD_TRY(xpd_poll_interrupt(group));
            polled = now;
        }
    }
    if (xpd_cuda_status(result, "cuStreamQuery") != XPD_OK)
        return xpd_give_up(group, XPD_ERR_DEVICE);
    return xpd_failure(group);
}

xpd_status_t xpd_wait(xpd_group_t *group, void *stream)
{
    XPD_TRY(XPD_NEED(group));
    if (!group->gpu || group->socket < 0)
        return xpd_check(group);
    uint64_t capture = 0;
    int entered = xpd_gpu_enter(group->gpu);
    xpd_gpu_capture(stream, &capture); /* The wait reports a bad stream. */
    xpd_status_t status = capture
                              ? xpd_fail(XPD_ERR_INVALID, "cannot wait for a stream being captured")
                              : xpd_await_stream(group, stream);
    xpd_gpu_exit(group->gpu, entered);
    return status == XPD_OK ? xpd_check(group) : status;
}
