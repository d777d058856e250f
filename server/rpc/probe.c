/* expertd.v1.Control/Probe */
#include "base/text.h"
#include "base/wait.h"
#include "proto/shape.h"
#include "proto/wire.h"
#include "server/groups/groups.h"
#include "server/rpc/access.h"
#include "server/rpc/handlers.h"
#include "server/settings.h"
#include "server/shippers/shippers.h"

#include <network.pb-c.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    xpd_peer_t *peer; /* Held. */
    char *address;
    char *fault; /* Why it is not tried. */
} target_t;

typedef struct {
    xpd_task_t *task;
    const Expertd__V1__ProbeRequest *request;
    Expertd__V1__ProbeResponse *reply;
    int64_t deadline;
    int64_t *round_trips;
    size_t count;
    target_t targets[XPD_MAX_PEERS];
} survey_t;

static bool wants(const Expertd__V1__ProbeRequest *request, const char *mode)
{
    return !*request->mode || strcmp(request->mode, mode) == 0;
}

static xpd_status_t check(const Expertd__V1__ProbeRequest *request)
{
    if (*request->peer)
        XPD_TRY(xpd_check_name("peer", request->peer));
    if (!wants(request, "paced") && !wants(request, "burst"))
        return xpd_fail(XPD_ERR_INVALID, "mode must be paced, burst or empty");
    XPD_TRY(xpd_check_range("bytes", request->bytes, 0, XPD_PIECE_BYTES));
    if (request->bytes % 8)
        return xpd_fail(XPD_ERR_INVALID, "bytes must be a multiple of 8, not %u", request->bytes);
    XPD_TRY(xpd_check_range("messages", request->messages, 0, XPD_PROBE_MOST_MESSAGES));
    XPD_TRY(xpd_check_range("interval_us", request->interval_us, 0, XPD_SECOND / XPD_US));
    return xpd_check_range("timeout_ms", request->timeout_ms, 0, XPD_PROBE_MOST_TIMEOUT_MS);
}

static void add_peer(const xpd_peer_t *peer, void *context)
{
    survey_t *survey = context;
    xpd_arena_t *arena = &survey->task->arena;
    const char *wanted = survey->request->peer;
    if (!peer->replaced && (!*wanted || strcmp(wanted, peer->card->node) == 0))
        survey->targets[survey->count++] =
            (target_t){xpd_peer_hold((xpd_peer_t *)peer), xpd_arena_text(arena, peer->address),
                       peer->refused ? xpd_arena_text(arena, peer->reason) : NULL};
}

static Expertd__V1__ProbeRun *add_run(survey_t *survey, const target_t *target)
{
    xpd_arena_t *arena = &survey->task->arena;
    Expertd__V1__ProbeRun *run = XPD_APPEND(arena, survey->reply, runs, probe_run);
    if (target->peer)
        run->peer = xpd_arena_text(arena, target->peer->card->node);
    run->address = target->address;
    run->outcome = target->fault ? "unreachable" : "ok";
    if (target->fault)
        run->reason = target->fault;
    return run;
}

/* A peer whose calls fail is still tried, since its rails may work. */
static void add_failed_contact(const char *address, const char *fault, void *context)
{
    survey_t *survey = context;
    xpd_arena_t *arena = &survey->task->arena;
    for (size_t i = 0; i < survey->count; i++)
        if (strcmp(survey->targets[i].address, address) == 0)
            return;
    add_run(survey,
            &(target_t){NULL, xpd_arena_text(arena, address), xpd_arena_text(arena, fault)});
}

static int by_node(const void *a, const void *b)
{
    return strverscmp(((const target_t *)a)->peer->card->node,
                      ((const target_t *)b)->peer->card->node);
}

static void summarise(const xpd_probe_result_t *result, bool burst, Expertd__V1__ProbeRun *run)
{
    uint32_t count = run->messages = result->answered;
    if (!count)
        return;
    int64_t *ns = result->round_trips, sum = 0;
    xpd_sort_times((uint64_t *)ns, count);
    for (uint32_t i = 0; i < count; i++)
        sum += ns[i];
    run->best_ns = (uint64_t)ns[0];
    run->median_ns = (uint64_t)ns[(count - 1) / 2];
    run->mean_ns = (uint64_t)sum / count;
    run->p99_ns = (uint64_t)ns[xpd_ceil_div(99 * count, 100) - 1];
    if (burst)
        run->bytes_per_second =
            (double)count * run->bytes * XPD_SECOND / (double)result->elapsed_ns;
}

static uint32_t or_else(uint32_t value, uint32_t otherwise)
{
    return value ? value : otherwise;
}

/* Returns whether the link is worth another run. */
static bool probe_link(survey_t *survey, const target_t *target, uint32_t rail, uint32_t far_rail,
                       bool burst)
{
    const Expertd__V1__ProbeRequest *request = survey->request;
    xpd_arena_t *arena = &survey->task->arena;
    const xpd_probe_plan_t plan = {target->peer,
                                   rail,
                                   far_rail,
                                   or_else(request->bytes, burst ? XPD_PIECE_BYTES : 64),
                                   or_else(request->messages, burst ? 500 : 200),
                                   burst ? 0 : or_else(request->interval_us, 1000) * XPD_US,
                                   or_else(request->timeout_ms, 2000) * XPD_MS,
                                   &survey->task->abandoned,
                                   request->gpu_memory};
    Expertd__V1__ProbeRun *run = add_run(survey, target);
    run->transport = xpd_transport_name(target->peer->rdma);
    run->from_device = xpd_arena_text(arena, xpd_self.rails[rail]->device);
    run->to_device = xpd_arena_text(arena, target->peer->card->rails[far_rail]->device);
    run->link_mbps =
        xpd_min(xpd_self.rails[rail]->rate_mbps, target->peer->card->rails[far_rail]->rate_mbps);
    run->mode = burst ? "burst" : "paced";
    run->bytes = plan.bytes;
    if (xpd_now_ns() > survey->deadline) {
        run->outcome = "skipped";
        run->reason = "the probe's time was up; probe one peer at a time";
        return false;
    }
    xpd_probe_result_t result = {.round_trips = survey->round_trips};
    xpd_status_t status = xpd_probe_run(&plan, &result);
    if (status != XPD_OK) {
        run->outcome = status == XPD_ERR_MISMATCH      ? "wrong_data"
                       : status == XPD_ERR_UNSUPPORTED ? "skipped"
                                                       : "unreachable";
        run->reason = xpd_arena_text(arena, xpd_last_error());
    }
    summarise(&result, burst, run);
    return status == XPD_OK;
}

/* The rails that groups between the two would use, which are the first or the last of a card. */
static uint32_t count_rails(const Expertd__V1__PeerState *card, bool rdma, uint32_t *first)
{
    *first = rdma ? 0 : (uint32_t)xpd_tcp_rail(card);
    return rdma ? (uint32_t)card->n_rails - (xpd_tcp_rail(card) >= 0) : 1;
}

static void probe_peer(survey_t *survey, const target_t *target)
{
    uint32_t first, far_first;
    uint32_t ours = count_rails(&xpd_self, target->peer->rdma, &first);
    uint32_t theirs = count_rails(target->peer->card, target->peer->rdma, &far_first);
    uint32_t larger = ours > theirs ? ours : theirs;
    bool all = survey->request->all_pairs;
    uint32_t pairs = all ? ours * theirs : larger;
    for (uint32_t i = 0; i < pairs && !survey->task->abandoned; i++) {
        uint32_t rail = first + (all ? i / theirs : i % ours), far_rail = far_first + i % theirs;
        bool go_on =
            !wants(survey->request, "paced") || probe_link(survey, target, rail, far_rail, false);
        if (go_on && wants(survey->request, "burst"))
            probe_link(survey, target, rail, far_rail, true);
    }
}

static grpc_status_code run(xpd_task_t *task)
{
    const Expertd__V1__ProbeRequest *request = (const Expertd__V1__ProbeRequest *)task->request;
    if (check(request) != XPD_OK)
        return GRPC_STATUS_INVALID_ARGUMENT;
    if (!xpd_settings.peers)
        return xpd_call_fail(GRPC_STATUS_FAILED_PRECONDITION,
                             "the daemon runs without --peers, so it has no link to probe");
    survey_t survey = {task, request, XPD_NEW(&task->arena, probe_response),
                       xpd_now_ns() + XPD_PROBE_SECONDS * XPD_SECOND,
                       .round_trips =
                           xpd_arena_take(&task->arena, XPD_PROBE_MOST_MESSAGES * sizeof(int64_t))};
    survey.reply->node = (char *)xpd_settings.node;
    xpd_membership_visit(add_peer, &survey);
    if (!*request->peer)
        xpd_caller_visit_failures(add_failed_contact, &survey);
    else if (!survey.count)
        return xpd_call_fail(GRPC_STATUS_NOT_FOUND,
                             "no peer is named \"%s\"; expertctl status lists them", request->peer);
    qsort(survey.targets, survey.count, sizeof *survey.targets, by_node);
    for (target_t *target = survey.targets; target < survey.targets + survey.count; target++) {
        if (target->fault)
            add_run(&survey, target);
        else
            probe_peer(&survey, target);
        xpd_peer_release(target->peer);
    }
    if (!xpd_rpc_is_serving()) /* That has cut the runs short, through no fault of the links. */
        return xpd_call_fail(GRPC_STATUS_UNAVAILABLE, "the daemon is stopping");
    task->reply = &survey.reply->base;
    return GRPC_STATUS_OK;
}

const xpd_work_t xpd_probes = {"probes", 1, run};
