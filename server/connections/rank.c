#include "server/connections/rank.h"

#include "base/text.h"
#include "base/wait.h"
#include "server/connections/welcome.h"
#include "server/executors/executor.h"
#include "server/groups/admin.h"
#include "server/groups/memory.h"
#include "server/groups/registry.h"
#include "server/log.h"
#include "server/shippers/shippers.h"
#include "server/timing/timing.h"

#include <linux/sockios.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#define TICK_MS 20
#define DOUBT_MS 2
#define UNREAD_BYTES 8192 /* As the kernel counts them: a few replies. */
/* A client that has not said who it is by then only holds a thread and a descriptor. */
#define INTRODUCTION_SECONDS 5

typedef struct {
    int socket;
    xpd_member_t *member;
    xpd_rank_executor_t *executor;
    xpd_applicant_t applicant;
    int64_t join_deadline;
    bool gone;            /* The socket closed, or the client said goodbye. */
    xpd_status_t verdict; /* From its goodbye. */
    xpd_message_t message;
    xpd_buffers_t buffers;
} rank_t;

#define ONE(type) (1U << XPD_MESSAGE_##type)

/* Fails if the next message is of none of the types; a goodbye or a closed socket sets `gone`. Only
 * a REGION's descriptor is left open. */
static xpd_status_t receive(rank_t *rank, uint32_t types)
{
    xpd_message_t *message = &rank->message;
    xpd_status_t status = xpd_receive(rank->socket, message);
    if (message->fd >= 0 &&
        !(status == XPD_OK && message->type == XPD_MESSAGE_REGION && types == ONE(REGION)))
        close(message->fd);
    rank->gone = status == XPD_ERR_SYSTEM || message->type == XPD_MESSAGE_GOODBYE;
    if (status == XPD_ERR_SYSTEM)
        return xpd_fail(status, "died: its connection closed");
    if (status != XPD_OK || (message->type < 32 && types >> message->type & 1))
        return status;
    if (!rank->gone)
        return xpd_fail(XPD_ERR_INVALID, "unexpected message of type %d", message->type);
    if (message->report.status == XPD_OK || message->report.status == XPD_ERR_MISMATCH)
        rank->verdict = message->report.status;
    if (rank->verdict == XPD_OK)
        return xpd_fail(XPD_ERR_RANK_LOST, "left");
    return xpd_fail(XPD_ERR_RANK_LOST, "failed: %s", message->report.text);
}

static xpd_status_t check_join(xpd_message_t *message)
{
    xpd_join_t *join = &message->join;
    if (message->version > XPD_PROTOCOL_VERSION)
        return xpd_fail(
            XPD_ERR_UNSUPPORTED,
            "the library speaks version %u of the protocol, but the daemon (" XPD_VERSION
            ") only %d",
            message->version, XPD_PROTOCOL_VERSION);
    join->name[XPD_MAX_NAME] = join->label[XPD_MAX_NAME] = '\0';
    xpd_make_printable(join->label);
    XPD_TRY(xpd_check_name("the group's name", join->name));
    XPD_TRY(xpd_shape_check(&join->shape, join->placement));
    if (join->shape.device == XPD_DEVICE_CPU)
        join->shape.executor = XPD_EXECUTOR_DAEMON; /* So that auto and daemon agree. */
    return xpd_check_range("rank", join->rank, 0, join->shape.ranks - 1);
}

static xpd_status_t build(xpd_group_state_t *group)
{
    bool spans = group->node_count > 1;
    XPD_TRY(xpd_group_choose(group));
    if (spans)
        XPD_TRY(xpd_span_choose_path(group));
    XPD_TRY(xpd_group_make_memory(group));
    XPD_TRY(xpd_timing_open(group));
    return spans ? xpd_span_open(group) : XPD_OK;
}

/* For a client that speaks while it should be waiting: it has nothing to say but goodbye. */
static xpd_status_t hear_goodbye(rank_t *rank)
{
    XPD_TRY(receive(rank, ONE(READY)));
    return xpd_fail(XPD_ERR_INVALID, "unexpected READY message");
}

/* A rank can leave on one node and join on another sooner than the news travels. */
static xpd_status_t await_news(rank_t *rank)
{
    uint64_t asked = 0;
    while (xpd_group_is_in_doubt(&rank->applicant.join, &asked) &&
           xpd_now_ns() < rank->join_deadline)
        if (poll(&(struct pollfd){rank->socket, POLLIN, 0}, 1, DOUBT_MS) > 0)
            return hear_goodbye(rank);
    return XPD_OK;
}

/* Returns whether one has come, rather than news of the group or nothing. */
static bool await_message(const rank_t *rank, int most_ms)
{
    struct pollfd events[] = {{rank->socket, POLLIN, 0}, {rank->applicant.wake_fd, POLLIN, 0}};
    poll(events, 2, most_ms);
    eventfd_t unused;
    if (events[1].revents)
        eventfd_read(rank->applicant.wake_fd, &unused);
    return events[0].revents;
}

static xpd_status_t await_stage(rank_t *rank, xpd_stage_t stage)
{
    for (;;) {
        bool reached;
        if (xpd_member_must_build(rank->member))
            xpd_group_built(rank->member->group, build(rank->member->group));
        XPD_TRY(xpd_member_reached(rank->member, stage, &reached));
        if (reached)
            return XPD_OK;
        int64_t left_ms = (rank->join_deadline - xpd_now_ns()) / XPD_MS;
        if (left_ms <= 0)
            xpd_member_time_out(rank->member, stage, rank->applicant.join.join_timeout_ms);
        if (await_message(rank, left_ms <= 0 ? TICK_MS
                                             : (int)(left_ms < INT32_MAX ? left_ms : INT32_MAX)))
            return hear_goodbye(rank);
    }
}

/* A buffer that cannot be made is the client's trouble, and the connection goes on. */
static xpd_status_t allocate(rank_t *rank)
{
    int unread =
        0; /* Descriptors on their way count against the daemon's limit, for all tenants. */
    if (ioctl(rank->socket, SIOCOUTQ, &unread) == 0 && unread > UNREAD_BYTES)
        return xpd_fail(XPD_ERR_INVALID, "it asks for buffers without reading the replies");
    xpd_region_t region;
    int fd;
    xpd_status_t status = xpd_buffers_add(&rank->buffers, rank->message.region.bytes, &region, &fd);
    if (status != XPD_OK)
        return xpd_send_report(rank->socket, XPD_MESSAGE_ERROR, status, xpd_last_error());
    status = xpd_send(rank->socket, XPD_MESSAGE_REGION, &region, sizeof region, fd);
    close(fd);
    return status;
}

/* With 0, a rank may be as slow as it likes. */
static void limit_silence(const rank_t *rank, int seconds)
{
    setsockopt(rank->socket, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){seconds, 0},
               sizeof(struct timeval));
}

static xpd_status_t enter(rank_t *rank)
{
    limit_silence(rank, 0);
    XPD_TRY(xpd_group_enter(&rank->applicant, &rank->member));
    return await_stage(rank, XPD_STAGE_MAPPING);
}

static xpd_status_t start_executor(rank_t *rank)
{
    if (rank->member->view.shape.executor != XPD_EXECUTOR_DAEMON)
        return XPD_OK;
    return xpd_executor_start(rank->member, &rank->buffers, &rank->executor);
}

static xpd_status_t await_start(rank_t *rank)
{
    xpd_member_ready(rank->member);
    return await_stage(rank, XPD_STAGE_RUNNING);
}

static xpd_status_t join(rank_t *rank)
{
    xpd_quotas_settle(rank->applicant.tenant);
    XPD_TRY(await_news(rank));
    XPD_TRY(enter(rank));
    rank->buffers.gpu = rank->member->gpu;
    XPD_TRY(start_executor(rank));
    XPD_TRY(xpd_send_welcome(rank->socket, rank->member, rank->applicant.join.keeps_regions));
    for (;;) {
        XPD_TRY(receive(rank, ONE(READY) | ONE(ALLOC)));
        if (rank->message.type == XPD_MESSAGE_READY)
            return await_start(rank);
        XPD_TRY(allocate(rank));
    }
}

static xpd_status_t take_region(rank_t *rank)
{
    XPD_TRY(receive(rank, ONE(REGION)));
    const xpd_region_t *region = &rank->message.region;
    int fd = rank->message.fd;
    if (fd < 0)
        return xpd_fail(XPD_ERR_INVALID, "a region came without its descriptor");
    if (region->role < XPD_MEMBER_REGIONS && rank->applicant.fds[region->role] < 0) {
        rank->applicant.fds[region->role] = fd;
        return XPD_OK;
    }
    xpd_status_t status =
        region->role == XPD_ROLE_BUFFER
            ? xpd_buffers_inherit(&rank->buffers, region, fd)
            : xpd_fail(XPD_ERR_INVALID, "a region of role %u is one too many", region->role);
    close(fd);
    return status;
}

static xpd_status_t resume(rank_t *rank)
{
    if (rank->applicant.ticket.layout != XPD_LAYOUT_VERSION)
        return xpd_fail(XPD_ERR_UNSUPPORTED,
                        "its memory has layout %u, but expertd " XPD_VERSION
                        " knows only %d; drain a node before such an upgrade",
                        rank->applicant.ticket.layout, XPD_LAYOUT_VERSION);
    if (rank->applicant.join.shape.device == XPD_DEVICE_CUDA)
        XPD_TRY(xpd_gpu_find(&rank->applicant.join.gpu, &rank->buffers.gpu));
    for (uint32_t left = rank->applicant.join.regions; left; left--)
        XPD_TRY(take_region(rank));
    XPD_TRY(enter(rank));
    XPD_TRY(await_start(rank));
    return start_executor(rank); /* Only now, because it has jobs to run at once. */
}

static xpd_status_t admit(rank_t *rank)
{
    limit_silence(rank, INTRODUCTION_SECONDS);
    XPD_TRY(receive(rank, ONE(JOIN)));
    XPD_TRY(check_join(&rank->message));
    XPD_TRY(xpd_tenant_admit(rank->applicant.tenant, &rank->message.join, rank->applicant.digest));
    rank->applicant.join = rank->message.join;
    rank->join_deadline = xpd_now_ns() + rank->applicant.join.join_timeout_ms * XPD_MS;
    memcpy(&rank->applicant.ticket, rank->applicant.join.ticket, sizeof rank->applicant.ticket);
    if (!rank->applicant.ticket.layout)
        rank->applicant.ticket = (xpd_ticket_t){0};
    XPD_TRY(rank->applicant.ticket.layout ? resume(rank) : join(rank));
    return xpd_send_ready(rank->socket, rank->member->group);
}

/* Returns how long until the next. */
static int look(rank_t *rank)
{
    int next_ms;
    if (xpd_timing_look(rank->member, rank->applicant.join.timeout_ms, &next_ms) != XPD_OK) {
        xpd_member_end_group(rank->member, XPD_ERR_TIMEOUT, xpd_last_error(), 1);
        rank->applicant.join.timeout_ms = 0;
    }
    return next_ms;
}

static void free_buffer(rank_t *rank)
{
    xpd_buffers_retire(&rank->buffers, rank->message.region.index);
    if (rank->executor)
        xpd_control_ring(xpd_member_control(rank->member));
    else
        xpd_buffers_reap(&rank->buffers, false);
}

static xpd_status_t send_timing(const rank_t *rank)
{
    xpd_timing_t timing;
    xpd_timing_last(rank->member, &timing);
    return xpd_send(rank->socket, XPD_MESSAGE_TIMING, &timing, sizeof timing, -1);
}

static xpd_status_t serve(rank_t *rank)
{
    for (;;) {
        XPD_TRY(xpd_member_may_stay(rank->member));
        if (!await_message(rank, look(rank)))
            continue;
        XPD_TRY(receive(rank, ONE(ALLOC) | ONE(FREE) | ONE(TIMING)));
        if (rank->message.type == XPD_MESSAGE_ALLOC)
            XPD_TRY(allocate(rank));
        else if (rank->message.type == XPD_MESSAGE_TIMING)
            XPD_TRY(send_timing(rank));
        else
            free_buffer(rank);
    }
}

/* The thread's error says why. Returns whether the member still holds its seat. */
static bool tell_group(const rank_t *rank, bool stopping)
{
    xpd_member_t *member = rank->member;
    if (stopping)
        xpd_set_error("group \"%s\" lost its daemon, which was stopped", member->group->name);
    else
        xpd_set_error("rank %u of group \"%s\" %s%s", member->rank, member->group->name,
                      rank->gone ? "" : "was dropped: ", xpd_last_error());
    return xpd_member_lose(member, stopping ? XPD_ERR_DAEMON_LOST : rank->verdict,
                           xpd_last_error());
}

void xpd_serve_rank(int socket, xpd_tenant_t *tenant, const atomic_bool *stopping)
{
    rank_t *rank = calloc(1, sizeof *rank);
    int wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (!rank || wake_fd < 0) {
        xpd_set_error("the daemon cannot take a connection: %m");
        xpd_send_report(socket, XPD_MESSAGE_ERROR, XPD_ERR_SYSTEM, xpd_last_error());
        goto free_rank;
    }
    rank->socket = socket;
    rank->applicant.wake_fd = wake_fd;
    rank->applicant.tenant = rank->buffers.tenant = tenant;
    rank->verdict = XPD_ERR_RANK_LOST;
    memset(rank->applicant.fds, -1, sizeof rank->applicant.fds);
    xpd_status_t status = admit(rank);
    if (status == XPD_OK)
        status = serve(rank);

    /* The group hears first, so that the client finds its name free when it hears. */
    xpd_report_t report = {.status = status};
    snprintf(report.text, sizeof report.text, "%s", xpd_last_error());
    bool seated = rank->member && tell_group(rank, *stopping);
    if (!rank->member && !rank->gone)
        xpd_log("refused a client: %s", report.text);
    if (!rank->gone)
        xpd_send(socket, XPD_MESSAGE_ERROR, &report, sizeof report, -1);
    tenant->leaving++;
    shutdown(socket, SHUT_RDWR);

    xpd_executor_stop(rank->executor);
    for (int role = 0; role < XPD_MEMBER_REGIONS; role++)
        if (rank->applicant.fds[role] >= 0)
            close(rank->applicant.fds[role]);
    xpd_buffers_reap(&rank->buffers, true);
    xpd_group_state_t *group = seated ? rank->member->group : NULL;
    if (group && xpd_member_release(rank->member) && xpd_span_close(group))
        xpd_group_destroy(group);
    tenant->leaving--;
free_rank:
    if (wake_fd >= 0)
        close(wake_fd);
    free(rank);
}
