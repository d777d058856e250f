#include "server/connections/client.h"

#include "base/wait.h"
#include "server/process.h"
#include "server/shippers/shippers.h"
#include "server/timing/timing.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

/* A rank that only replays a graph makes no call that could tell it. */
static void log_skipped(xpd_client_t *rank)
{
    const xpd_member_t *member = rank->member;
    const xpd_fault_t *skipped = &xpd_member_control(member)->skipped;
    uint32_t status = xpd_acquire(&skipped->status); /* Pairs with the kernel's fence. */
    xpd_fault_t fault = *skipped;
    if (!status || fault.epoch == rank->logged_epoch || xpd_now_ns() < rank->may_log_at)
        return;
    rank->logged_epoch = fault.epoch;
    rank->may_log_at = xpd_now_ns() + XPD_SECOND;
    char text[XPD_LOG_BYTES];
    xpd_fault_explain(&fault, member->rank);
    snprintf(text, sizeof text, "rank %u of group \"%s\" had bad input at epoch %" PRIu64 ": %s",
             member->rank, member->group->name, fault.epoch, xpd_last_error());
    xpd_log_event("", member->group->name, member->group->job, text);
}

static xpd_look_t look(xpd_client_t *rank)
{
    xpd_look_t seen;
    xpd_release(&xpd_member_control(rank->member)->looked, ++rank->looks);
    if (rank->member->gpu)
        log_skipped(rank);
    if (xpd_timing_look(rank->member, rank->applicant.join.timeout_ms, &seen) != XPD_OK) {
        xpd_member_end_group(rank->member, XPD_ERR_TIMEOUT, xpd_last_error(), 1);
        rank->applicant.join.timeout_ms = 0;
    }
    if (rank->applicant.join.mask_after_ms)
        xpd_member_mask_silent(rank->member, seen.waiting_since,
                               rank->applicant.join.mask_after_ms);
    xpd_member_look_for_exits(rank->member, false);
    return seen;
}

/* Returns whether a message has come. */
static bool watch(xpd_client_t *rank)
{
    const xpd_control_t *control = xpd_member_control(rank->member);
    uint64_t before = rank->signs;
    rank->signs = xpd_signs_of_life(control);
    xpd_look_t seen = look(rank);
    if (!seen.idle || rank->signs != before || rank->member->group->exits ||
        xpd_now_ns() < rank->may_log_at)
        return xpd_client_await(rank, seen.next_ms);
    xpd_dozer_t dozer = {.control = control,
                         .signs = rank->signs,
                         .next_mark = seen.next_mark,
                         .look_ms = seen.next_ms,
                         .wake_fd = rank->applicant.wake_fd};
    xpd_doze_begin(&dozer);
    bool has_message = xpd_client_await(rank, -1);
    xpd_doze_end(&dozer);
    return has_message;
}

static xpd_status_t send_timing(const xpd_client_t *rank)
{
    xpd_timing_t timing;
    xpd_timing_last(rank->member, &timing);
    return xpd_send(rank->socket, XPD_MESSAGE_TIMING, &timing, sizeof timing, -1);
}

static xpd_status_t reserve_area(const xpd_client_t *rank)
{
    if (rank->member->view.areas && rank->member->fds[XPD_ROLE_AREA] >= 0)
        return xpd_fail(XPD_ERR_INVALID, "it asks for a second in-place area");
    xpd_status_t status = xpd_member_reserve_area(rank->member, rank->message.region.bytes);
    return status == XPD_OK
               ? xpd_send_areas(rank->socket, rank->member)
               : xpd_send_report(rank->socket, XPD_MESSAGE_ERROR, status, xpd_last_error());
}

/* Whoever was waiting for a rank that is now masked may be asleep. */
static void follow_masks(xpd_client_t *rank)
{
    xpd_group_state_t *group = rank->member->group;
    uint32_t changes = group->mask_changes;
    if (changes == rank->mask_changes)
        return;
    rank->mask_changes = changes;
    if (group->network.shipping)
        xpd_shipping_review(group);
    xpd_control_ring(xpd_member_control(rank->member));
}

static xpd_status_t answer(xpd_client_t *rank)
{
    XPD_TRY(xpd_client_receive(rank, XPD_ONE(ALLOC) | XPD_ONE(FREE) | XPD_ONE(TIMING) |
                                         XPD_ONE(MASK) | XPD_ONE(JOIN) | XPD_ONE(AREA)));
    switch (rank->message.type) {
    case XPD_MESSAGE_ALLOC:
        return xpd_client_allocate(rank);
    case XPD_MESSAGE_AREA:
        return reserve_area(rank);
    case XPD_MESSAGE_TIMING:
        return send_timing(rank);
    case XPD_MESSAGE_MASK:
        XPD_TRY(xpd_member_ask_mask(rank->member, rank->message.region.index));
        return xpd_send(rank->socket, XPD_MESSAGE_MASK, NULL, 0, -1);
    case XPD_MESSAGE_JOIN:
        if (!xpd_masks(&rank->member->view.shape))
            return xpd_fail(XPD_ERR_INVALID, "unexpected message of type %d", XPD_MESSAGE_JOIN);
        xpd_member_look_for_exits(rank->member, true);
        return xpd_client_readmit(rank);
    default:
        xpd_client_free_buffer(rank);
        return XPD_OK;
    }
}

static xpd_status_t serve(xpd_client_t *rank)
{
    for (;;) {
        XPD_TRY(xpd_member_may_stay(rank->member));
        follow_masks(rank);
        if (watch(rank))
            XPD_TRY(answer(rank));
    }
}

/* The thread's error says why. Returns whether the member still holds its place. */
static bool tell_group(const xpd_client_t *rank)
{
    xpd_member_t *member = rank->member;
    bool stopping = *rank->stopping;
    if (member->group->pool.role)
        xpd_set_error("%s %s (pid %u) of pool \"%s\" %s%s",
                      member->group->pool.role == XPD_POOL_SERVER ? "server" : "client",
                      member->label, member->pid, member->group->name,
                      stopping || rank->gone ? "" : "was dropped: ",
                      stopping ? "lost its daemon, which was stopped" : xpd_last_error());
    else if (stopping)
        xpd_set_error("group \"%s\" lost its daemon, which was stopped", member->group->name);
    else
        xpd_set_error("rank %u of group \"%s\" %s%s", member->rank, member->group->name,
                      rank->gone ? "" : "was dropped: ", xpd_last_error());
    return xpd_member_lose(member, stopping ? XPD_ERR_DAEMON_LOST : rank->verdict,
                           xpd_last_error());
}

/* A masked rank that lives may join again, so its survivors are told when it no longer can. */
static void await_departure(int socket, struct xpd_share *share, uint32_t rank)
{
    char ignored[256];
    for (ssize_t got; (got = read(socket, ignored, sizeof ignored)) > 0 || (got && errno == EINTR);)
        continue;
    xpd_rank_departed(share, rank);
}

void xpd_serve_rank(int socket, xpd_tenant_t *tenant, const atomic_bool *stopping)
{
    xpd_client_t *rank = calloc(1, sizeof *rank);
    int wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (!rank || wake_fd < 0) {
        xpd_set_error("the daemon cannot take a connection: %m");
        xpd_send_report(socket, XPD_MESSAGE_ERROR, XPD_ERR_SYSTEM, xpd_last_error());
        goto free_rank;
    }
    rank->socket = socket;
    rank->stopping = stopping;
    rank->applicant.wake_fd = wake_fd;
    rank->applicant.tenant = rank->buffers.tenant = tenant;
    rank->verdict = XPD_ERR_RANK_LOST;
    memset(rank->applicant.fds, -1, sizeof rank->applicant.fds);
    memset(rank->applicant.mirrors, -1, sizeof rank->applicant.mirrors);
    xpd_status_t status = xpd_client_admit(rank);
    if (status == XPD_OK)
        status = serve(rank);

    /* The group hears first, so that the client finds its name free when it hears. */
    xpd_report_t report = {.status = status};
    snprintf(report.text, sizeof report.text, "%s", xpd_last_error());
    bool is_member = rank->member && tell_group(rank);
    if (!rank->member && !rank->gone)
        xpd_log("refused a client: %s", report.text);
    if (!rank->gone)
        xpd_send(socket, XPD_MESSAGE_ERROR, &report, sizeof report, -1);
    struct xpd_share *share = is_member ? xpd_member_hold_share(rank->member) : NULL;
    tenant->leaving++;
    shutdown(socket, share ? SHUT_WR : SHUT_RDWR);

    xpd_executor_stop(rank->executor);
    xpd_client_close_spares(rank);
    xpd_buffers_reap(&rank->buffers, true);
    if (is_member)
        xpd_vacate(rank->member);
    tenant->leaving--;
    if (share)
        await_departure(socket, share, rank->applicant.join.rank);
free_rank:
    if (wake_fd >= 0)
        close(wake_fd);
    free(rank);
}
