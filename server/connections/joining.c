#include "server/connections/client.h"

#include "base/text.h"
#include "base/wait.h"
#include "server/pools/pools.h"
#include "server/settings.h"
#include "server/shippers/shippers.h"
#include "server/timing/timing.h"

#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#define TICK_MS 20
#define DOUBT_MS 2
/* A client that has not said who it is by then only holds a thread and a descriptor. */
#define INTRODUCTION_SECONDS 5

static xpd_status_t check_version(const xpd_message_t *message)
{
    if (message->version != XPD_PROTOCOL_VERSION)
        return xpd_fail(
            XPD_ERR_UNSUPPORTED,
            "the library speaks version %u of the protocol, but the daemon (" XPD_VERSION
            ") speaks %d; give both the same release",
            message->version, XPD_PROTOCOL_VERSION);
    return XPD_OK;
}

static xpd_status_t check_join(xpd_message_t *message)
{
    xpd_join_t *join = &message->join;
    XPD_TRY(check_version(message));
    join->name[XPD_MAX_NAME] = join->job[XPD_MAX_NAME] = join->label[XPD_MAX_NAME] = '\0';
    xpd_make_printable(join->label);
    XPD_TRY(xpd_check_name("the group's name", join->name));
    if (join->job[0])
        XPD_TRY(xpd_check_name("the job", join->job));
    if (join->pool.role) {
        join->job[0] = join->pool.shape.model[XPD_MAX_NAME] = '\0'; /* A pool serves many jobs. */
        join->rank = xpd_pool_rank(join->pool.role);
        XPD_TRY(xpd_pool_fit_group(&join->pool, &join->shape));
    }
    XPD_TRY(xpd_shape_check(&join->shape, join->placement));
    if (join->area_bytes)
        XPD_TRY(xpd_check_late_area(&join->shape, join->area_bytes));
    if (join->shape.device == XPD_DEVICE_CPU)
        join->shape.executor = XPD_EXECUTOR_DAEMON; /* So that auto and daemon agree. */
    return xpd_check_range("rank", join->rank, 0, join->shape.ranks - 1);
}

static xpd_status_t check_job(const xpd_join_t *join)
{
    if (join->job[0] || join->secret[0] || join->shape.ranks == 1 || join->pool.role ||
        xpd_settings.is_private)
        return XPD_OK;
    return xpd_fail(XPD_ERR_INVALID,
                    "group \"%s\" has no job, so it could mix with another program's ranks; start "
                    "all of its ranks with EXPERTD_JOB=TEXT, for any text that no other run has",
                    join->name);
}

xpd_status_t xpd_group_build(xpd_group_state_t *group)
{
    bool spans = group->node_count > 1;
    XPD_TRY(xpd_group_choose(group));
    if (spans || group->pool.role)
        XPD_TRY(xpd_shipping_choose_path(group));
    XPD_TRY(xpd_group_make_memory(group));
    XPD_TRY(xpd_timing_open(group));
    return spans ? xpd_shipping_open(group) : XPD_OK;
}

/* A waiting client has nothing to say but goodbye, or that another thread frees a buffer. */
static xpd_status_t hear_aside(xpd_client_t *rank)
{
    XPD_TRY(xpd_client_receive(rank, rank->applicant.readmits ? XPD_ONE(FREE) : 0));
    xpd_client_free_buffer(rank);
    return XPD_OK;
}

/* A rank can leave on one node and join on another sooner than the news travels. */
static xpd_status_t await_news(xpd_client_t *rank)
{
    uint64_t asked = 0;
    while (xpd_group_is_in_doubt(&rank->applicant, &asked) &&
           xpd_now_ns() < rank->applicant.deadline)
        if (poll(&(struct pollfd){rank->socket, POLLIN, 0}, 1, DOUBT_MS) > 0)
            XPD_TRY(hear_aside(rank));
    return XPD_OK;
}

static xpd_status_t await_stage(xpd_client_t *rank, xpd_member_t *member, xpd_stage_t stage)
{
    const xpd_applicant_t *applicant = &rank->applicant;
    for (;;) {
        bool reached;
        if (xpd_member_must_try(member))
            XPD_TRY(xpd_try_neighbours(rank, member));
        if (xpd_member_must_build(member))
            xpd_group_built(member->group, xpd_group_build(member->group));
        XPD_TRY(xpd_member_reached(member, stage, &reached));
        if (reached)
            return XPD_OK;
        if (applicant->readmits)
            XPD_TRY(xpd_member_may_stay(rank->member));
        int64_t left_ms = (applicant->deadline - xpd_now_ns()) / XPD_MS;
        if (left_ms <= 0)
            XPD_TRY(xpd_member_time_out(member, stage, applicant->join.join_timeout_ms,
                                        applicant->readmits));
        bool ticks = left_ms <= 0 || applicant->ticket.given;
        if (!xpd_client_await(rank, ticks ? TICK_MS : (int)xpd_smaller(left_ms, INT32_MAX)))
            continue;
        /* A rank that has handed its memory over can be masked only once its group runs again. */
        if (applicant->ticket.given && xpd_masks(&applicant->join.shape) && !*rank->stopping)
            xpd_sleep_ns(DOUBT_MS * XPD_MS);
        else
            XPD_TRY(hear_aside(rank));
    }
}

/* With 0, a rank may be as slow as it likes. */
static void limit_silence(const xpd_client_t *rank, int seconds)
{
    setsockopt(rank->socket, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){seconds, 0},
               sizeof(struct timeval));
}

static xpd_status_t enter(xpd_client_t *rank, xpd_member_t **member)
{
    limit_silence(rank, 0);
    XPD_TRY(xpd_group_enter(&rank->applicant, member));
    return await_stage(rank, *member, XPD_STAGE_MAPPING);
}

static xpd_status_t start_executor(xpd_client_t *rank)
{
    if (rank->member->view.shape.executor != XPD_EXECUTOR_DAEMON && !rank->member->group->pool.role)
        return XPD_OK;
    return xpd_executor_start(rank->member, &rank->buffers, &rank->executor);
}

static xpd_status_t await_start(xpd_client_t *rank, xpd_member_t *member)
{
    xpd_member_ready(member);
    return await_stage(rank, member, XPD_STAGE_RUNNING);
}

/* Sends the member's regions, and returns when its group runs. */
static xpd_status_t welcome(xpd_client_t *rank, xpd_member_t *member)
{
    XPD_TRY(xpd_send_welcome(rank->socket, member));
    uint32_t others = rank->applicant.readmits ? XPD_ONE(FREE) | XPD_ONE(ERROR) : XPD_ONE(ALLOC);
    for (;;) {
        XPD_TRY(xpd_client_receive(rank, XPD_ONE(READY) | others));
        if (rank->message.type == XPD_MESSAGE_READY)
            return await_start(rank, member);
        if (rank->message.type == XPD_MESSAGE_ERROR)
            return xpd_fail(XPD_ERR_SYSTEM, "%s", rank->message.report.text);
        if (rank->message.type == XPD_MESSAGE_FREE)
            xpd_client_free_buffer(rank);
        else
            XPD_TRY(xpd_client_allocate(rank));
    }
}

static xpd_status_t join(xpd_client_t *rank)
{
    xpd_quotas_settle(rank->applicant.tenant);
    XPD_TRY(await_news(rank));
    XPD_TRY(enter(rank, &rank->member));
    rank->buffers.gpu = rank->member->gpu;
    XPD_TRY(start_executor(rank));
    return welcome(rank, rank->member);
}

/* NULL if a rank like this one keeps no such region. */
static int *place_for(xpd_applicant_t *applicant, const xpd_region_t *region)
{
    const xpd_shape_t *shape = &applicant->join.shape;
    if (region->role != XPD_ROLE_MIRRORS || !region->index)
        return region->role < XPD_MEMBER_REGIONS ? &applicant->fds[region->role] : NULL;
    bool pools = shape->device == XPD_DEVICE_CUDA && xpd_masks(shape);
    if (!pools || region->index > shape->ranks || ++applicant->mirror_count > XPD_MOST_KEPT_MIRRORS)
        return NULL;
    return &applicant->mirrors[region->index - 1];
}

static xpd_status_t take_region(xpd_client_t *rank)
{
    XPD_TRY(xpd_client_receive(rank, XPD_ONE(REGION)));
    const xpd_region_t *region = &rank->message.region;
    int fd = rank->message.fd;
    if (fd < 0)
        return xpd_fail(XPD_ERR_INVALID, "a region came without its descriptor");
    int *place = place_for(&rank->applicant, region);
    if (place && *place < 0) {
        *place = fd;
        return XPD_OK;
    }
    xpd_status_t status =
        region->role == XPD_ROLE_BUFFER
            ? xpd_buffers_inherit(&rank->buffers, region, fd)
            : xpd_fail(XPD_ERR_INVALID, "a region of role %u is one too many", region->role);
    close(fd);
    return status;
}

static xpd_status_t read_masks(xpd_applicant_t *applicant)
{
    int fd = applicant->fds[XPD_ROLE_CONTROL];
    size_t bytes = xpd_region_size(XPD_MEMORY_HOST, sizeof(xpd_control_t));
    XPD_TRY(xpd_region_check(XPD_MEMORY_HOST, bytes, "control page", fd));
    if (pread(fd, &applicant->masks, sizeof applicant->masks, offsetof(xpd_control_t, masks)) < 0)
        return xpd_fail(XPD_ERR_INVALID, "cannot read its control page: %m");
    return XPD_OK;
}

static xpd_status_t resume(xpd_client_t *rank)
{
    if (rank->applicant.join.shape.device == XPD_DEVICE_CUDA)
        XPD_TRY(xpd_gpu_find(&rank->applicant.join.gpu, &rank->buffers.gpu));
    for (uint32_t left = rank->applicant.join.regions; left; left--)
        XPD_TRY(take_region(rank));
    if (xpd_masks(&rank->applicant.join.shape))
        XPD_TRY(read_masks(&rank->applicant));
    XPD_TRY(enter(rank, &rank->member));
    xpd_client_close_spares(rank);
    XPD_TRY(await_start(rank, rank->member));
    return start_executor(rank); /* Only now, because it has jobs to run at once. */
}

static xpd_status_t read_request(xpd_client_t *rank)
{
    xpd_applicant_t *applicant = &rank->applicant;
    const xpd_join_t *join = &rank->message.join;
    XPD_TRY(check_join(&rank->message));
    XPD_TRY(check_job(join));
    applicant->secret_is_job = !join->job[0] && join->secret[0];
    XPD_TRY(xpd_tenant_admit(applicant->tenant, &rank->message.join, applicant->digest));
    if (applicant->readmits &&
        (!xpd_masks(&join->shape) || join->rank != applicant->join.rank ||
         strcmp(join->name, applicant->join.name) != 0 ||
         strcmp(join->job, applicant->join.job) != 0 ||
         memcmp(&join->shape, &applicant->join.shape, sizeof join->shape) != 0))
        return xpd_fail(XPD_ERR_INVALID,
                        "a readmit needs on_failure mask, and the same name, job, rank and shape");
    applicant->join = *join;
    /* If this daemon was frozen meanwhile, it must still answer before the library gives it up. */
    int32_t late_ms = join->sent_ms ? (int32_t)(xpd_unix_ns() / XPD_MS - join->sent_ms) : 0;
    int64_t left_ms = (int64_t)join->join_timeout_ms - (late_ms > 0 ? late_ms : 0);
    applicant->deadline = xpd_now_ns() + left_ms * XPD_MS;
    memcpy(&applicant->ticket, join->ticket, sizeof applicant->ticket);
    if (!applicant->ticket.given || applicant->readmits)
        applicant->ticket = (xpd_ticket_t){0};
    return XPD_OK;
}

static xpd_status_t tell_shards(xpd_client_t *rank)
{
    char *name = rank->message.join.name;
    name[XPD_MAX_NAME] = '\0';
    XPD_TRY(check_version(&rank->message));
    XPD_TRY(xpd_tenant_qualify(rank->applicant.tenant, name));
    const xpd_region_t reply = {.count = xpd_pool_shards(name)};
    return xpd_send(rank->socket, XPD_MESSAGE_SHARDS, &reply, sizeof reply, -1);
}

xpd_status_t xpd_client_admit(xpd_client_t *rank)
{
    limit_silence(rank, INTRODUCTION_SECONDS);
    for (;;) {
        XPD_TRY(xpd_client_receive(rank, XPD_ONE(JOIN) | XPD_ONE(SHARDS)));
        if (rank->message.type == XPD_MESSAGE_JOIN)
            break;
        XPD_TRY(tell_shards(rank));
    }
    XPD_TRY(read_request(rank));
    XPD_TRY(rank->applicant.ticket.given ? resume(rank) : join(rank));
    return xpd_send_ready(rank->socket, rank->member->group);
}

static xpd_status_t join_next_generation(xpd_client_t *rank)
{
    XPD_TRY(read_request(rank));
    XPD_TRY(await_news(rank));
    XPD_TRY(enter(rank, &rank->next));
    return welcome(rank, rank->next);
}

/* The rank leaves one generation only once the next runs, so a readmit that fails costs nothing. */
xpd_status_t xpd_client_readmit(xpd_client_t *rank)
{
    rank->applicant.readmits = true;
    rank->applicant.executor = rank->member->group->executor;
    xpd_status_t status = join_next_generation(rank);
    bool switches = status == XPD_OK;
    xpd_member_t *left = switches ? rank->member : rank->next;
    if (switches) {
        xpd_executor_stop(rank->executor);
        rank->executor = NULL;
        rank->member = rank->next;
        rank->mask_changes = 0;
        status = start_executor(rank);
    }
    rank->next = NULL;
    xpd_report_t report = {.status = status};
    snprintf(report.text, sizeof report.text, "%s", xpd_last_error());
    xpd_set_error("rank %u of group \"%s\" %s%s", rank->member->rank, rank->member->group->name,
                  switches ? "went on to its next generation" : "could not readmit: ",
                  switches ? "" : report.text);
    bool is_member =
        left && xpd_member_lose(left, switches ? XPD_OK : XPD_ERR_RANK_LOST, xpd_last_error());

    xpd_set_error("%s", report.text);
    if (status == XPD_OK)
        status = xpd_send_ready(rank->socket, rank->member->group);
    else if (!switches && !rank->gone)
        status = xpd_send(rank->socket, XPD_MESSAGE_ERROR, &report, sizeof report, -1);
    if (is_member)
        xpd_vacate(left);
    return status;
}
