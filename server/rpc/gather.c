#include "server/rpc/handlers.h"

#include "base/wait.h"
#include "server/groups/groups.h"
#include "server/rpc/access.h"

#include <stdlib.h>
#include <string.h>

#define DEFAULT_TIMEOUT_MS 2000
#define MOST_TIMEOUT_MS 30000
#define MOST_PART_BYTES (256 << 20)
#define LOOK_UP_MS 50 /* How often it looks up from the wait. */

/* A question to one other node. It is settled once it has a part or a reason. */
typedef struct ask {
    xpd_rpc_exchange_t exchange; /* First, because it is the queue's tag. */
    struct ask *next;
    const Expertd__V1__Traffic *node;
    uint64_t daemon;
    char address[XPD_ADDRESS_TEXT]; /* Empty unless it is a peer still. */
    bool replaced;
    grpc_channel *channel;
    int64_t start_at;
    Expertd__V1__NodeReport *part;
    char reason[XPD_MESSAGE_BYTES];
} ask_t;

typedef struct {
    xpd_arena_t *arena;
    const Expertd__V1__NodeReport *own;
    Expertd__V1__ReportRequest request; /* For the others. */
    int64_t deadline;
    grpc_completion_queue *queue;
    ask_t *asks;
} gathering_t;

static void add_ask(gathering_t *gathering, const Expertd__V1__Traffic *node)
{
    uint64_t daemon = strtoull(node->daemon, NULL, 16);
    ask_t **link = &gathering->asks;
    while (*link && (*link)->daemon != daemon)
        link = &(*link)->next;
    if (*link)
        return;
    *link = xpd_arena_take(gathering->arena, sizeof **link);
    (*link)->node = node;
    (*link)->daemon = daemon;
}

static void note_address(const xpd_peer_t *peer, void *asks)
{
    for (ask_t *ask = asks; ask; ask = ask->next) {
        if (ask->daemon == peer->card->daemon) {
            memcpy(ask->address, peer->address, sizeof peer->address);
            ask->replaced = peer->replaced;
        }
    }
}

static void list_asks(gathering_t *gathering)
{
    const Expertd__V1__NodeReport *own = gathering->own;
    for (size_t g = 0; g < own->n_groups; g++)
        for (size_t n = 0; n < own->groups[g]->n_traffic; n++)
            add_ask(gathering, own->groups[g]->traffic[n]);
    xpd_membership_visit(note_address, gathering->asks);
    for (ask_t *ask = gathering->asks; ask; ask = ask->next) {
        if (!ask->address[0])
            strcpy(ask->reason, "its daemon has stopped, or was silent for the grace period");
        else if (ask->replaced)
            strcpy(ask->reason, "another daemon now answers at its address");
    }
}

static bool has_group(const Expertd__V1__NodeReport *node, const char *id)
{
    for (size_t g = 0; g < node->n_groups; g++)
        if (strcmp(node->groups[g]->id, id) == 0)
            return true;
    return false;
}

/* Leaves out the groups that have no rank here. NULL if that is all of them. */
static Expertd__V1__NodeReport *shared_part(const gathering_t *gathering,
                                            const Expertd__V1__NodeReport *whole)
{
    Expertd__V1__NodeReport *part = xpd_arena_take(gathering->arena, sizeof *part);
    *part = *whole;
    part->n_groups = 0;
    part->groups = (Expertd__V1__GroupReport **)xpd_arena_take(gathering->arena,
                                                               whole->n_groups * sizeof(void *));
    for (size_t g = 0; g < whole->n_groups; g++)
        if (has_group(gathering->own, whole->groups[g]->id))
            part->groups[part->n_groups++] = whole->groups[g];
    return part->n_groups ? part : NULL;
}

static void finish(const gathering_t *gathering, ask_t *ask)
{
    ProtobufCMessage *reply;
    xpd_rpc_exchange_finish(&ask->exchange, &expertd__v1__report__descriptor, &reply);
    grpc_status_code code = ask->exchange.code;
    const Expertd__V1__Report *report = (const Expertd__V1__Report *)reply;
    if (reply)
        xpd_arena_adopt(gathering->arena, reply);
    if (reply && report->n_nodes && (ask->part = shared_part(gathering, report->nodes[0])))
        return;
    /* When a group fails, all of its nodes ask at once, so a busy one is asked again. */
    ask->start_at = xpd_now_ns() + LOOK_UP_MS * XPD_MS;
    if (code == GRPC_STATUS_RESOURCE_EXHAUSTED && ask->start_at < gathering->deadline)
        return;
    if (reply || code == GRPC_STATUS_NOT_FOUND)
        strcpy(ask->reason, "its daemon has no record of the group");
    else if (code == GRPC_STATUS_DEADLINE_EXCEEDED)
        snprintf(ask->reason, sizeof ask->reason, "no reply within %u ms",
                 gathering->request.timeout_ms);
    else
        snprintf(ask->reason, sizeof ask->reason, "%s",
                 *xpd_last_error() ? xpd_last_error() : "its daemon refused, and gave no reason");
}

/* Returns whether it is yet to be settled. */
static bool pursue(const gathering_t *gathering, ask_t *ask, bool abandoned)
{
    int64_t now = xpd_now_ns();
    if (ask->part || ask->reason[0])
        return false;
    if (ask->exchange.call && abandoned) {
        grpc_call_cancel_with_status(ask->exchange.call, GRPC_STATUS_CANCELLED,
                                     "the daemon that asked was stopping", NULL);
    } else if (!ask->exchange.call && now >= ask->start_at) {
        if (!ask->channel)
            ask->channel =
                xpd_caller_dial(ask->address, MOST_PART_BYTES, gathering->deadline - now);
        xpd_rpc_exchange_start(&ask->exchange, ask->channel, gathering->queue,
                               gathering->request.records ? XPD_RECORDS_PATH : XPD_STATS_PATH,
                               &gathering->request.base, gathering->deadline - now);
    }
    return true;
}

static void ask_all(gathering_t *gathering, const atomic_bool *abandoned)
{
    gathering->deadline = xpd_now_ns() + gathering->request.timeout_ms * XPD_MS;
    gathering->queue = grpc_completion_queue_create_for_next(NULL);
    for (;;) {
        bool unsettled = false;
        for (ask_t *ask = gathering->asks; ask; ask = ask->next)
            unsettled |= pursue(gathering, ask, *abandoned);
        if (!unsettled)
            break;
        grpc_event event =
            grpc_completion_queue_next(gathering->queue, xpd_rpc_after(LOOK_UP_MS * XPD_MS), NULL);
        if (event.type == GRPC_OP_COMPLETE)
            finish(gathering, event.tag);
    }
    for (const ask_t *ask = gathering->asks; ask; ask = ask->next)
        if (ask->channel)
            grpc_channel_destroy(ask->channel);
    grpc_completion_queue_shutdown(gathering->queue);
    grpc_completion_queue_destroy(gathering->queue);
}

static Expertd__V1__Report *put_together(const gathering_t *gathering)
{
    xpd_arena_t *arena = gathering->arena;
    Expertd__V1__Report *report = XPD_NEW(arena, report);
    *(Expertd__V1__NodeReport *)XPD_APPEND(arena, report, nodes, node_report) = *gathering->own;
    for (const ask_t *ask = gathering->asks; ask; ask = ask->next) {
        if (ask->part) {
            *(Expertd__V1__NodeReport *)XPD_APPEND(arena, report, nodes, node_report) = *ask->part;
            continue;
        }
        Expertd__V1__MissingNode *missing = XPD_APPEND(arena, report, missing, missing_node);
        missing->node = ask->node->node;
        missing->address = xpd_arena_text(arena, *ask->address ? ask->address : ask->node->address);
        missing->reason = xpd_arena_text(arena, ask->reason);
    }
    return report;
}

Expertd__V1__Report *xpd_gather(xpd_arena_t *arena, const Expertd__V1__NodeReport *own,
                                const Expertd__V1__ReportRequest *request,
                                const atomic_bool *abandoned)
{
    gathering_t gathering = {.arena = arena, .own = own, .request = *request};
    uint32_t timeout_ms = request->timeout_ms ? request->timeout_ms : DEFAULT_TIMEOUT_MS;
    gathering.request.timeout_ms = timeout_ms < MOST_TIMEOUT_MS ? timeout_ms : MOST_TIMEOUT_MS;
    gathering.request.local_only = true;
    if (!request->local_only)
        list_asks(&gathering);
    if (gathering.asks)
        ask_all(&gathering, abandoned);
    return put_together(&gathering);
}
