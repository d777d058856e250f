#include "tests/fuzz/stage.h"

#include "base/wait.h"
#include "kernels/cpu/rows.h"
#include "proto/record.h"
#include "server/connections/client.h"
#include "server/groups/groups.h"
#include "server/rpc/handlers.h"
#include "server/settings.h"
#include "server/shippers/shipping.h"
#include "tests/fuzz/poison.h"

#include <stdlib.h>
#include <string.h>

#define MOST_TURNS 64

stage_t stage;

void begin_daemon(void)
{
    if (!xpd_self.daemon) {
        xpd_settings.node = "here";
        xpd_settings.peers = "there";
        xpd_self_begin("segments", NULL);
        xpd_self.daemon = (uint64_t)1 << 62; /* Above the echo's, so that they connect in turn. */
        Expertd__V1__RailCard *rail = xpd_self_add_rail();
        rail->device = "lo";
        rail->address = (ProtobufCBinaryData){8, (uint8_t *)"address"};
    }
    xpd_rails[0] = (xpd_rail_t){.worker = &mock_worker, .wake_fd = -1};
    stage.echo += 4;
    stage.group = NULL;
    mock_transfers_fail = false;
}

void end_daemon(void)
{
    /* Peers are given up, unless the clock jumps so far that the silence seems this daemon's. */
    for (int step = 0; step < 6; step++) {
        xpd_membership_tick();
        pass_time(xpd_settings.grace_ns / 3);
    }
    xpd_pipes_close(xpd_rails);
    xpd_links_close(xpd_rails);
    xpd_timing_clear();
    xpd_membership_clear();
    for (sent_t *sent; (sent = mock_take_sent(0));)
        free(sent);
}

xpd_status_t arrive(xpd_applicant_t *applicant, xpd_member_t **member)
{
    applicant->tenant = xpd_tenants;
    applicant->deadline = xpd_now_ns() + applicant->join.join_timeout_ms * XPD_MS;
    applicant->wake_fd = -1;
    memset(applicant->fds, -1, sizeof applicant->fds);
    return xpd_group_enter(applicant, member);
}

void attend(xpd_member_t *member)
{
    bool reached;
    if (xpd_member_must_build(member))
        xpd_group_built(member->group, xpd_group_build(member->group));
    if (xpd_member_reached(member, XPD_STAGE_MAPPING, &reached) == XPD_OK && reached &&
        !member->ready)
        xpd_member_ready(member);
}

void depart(xpd_member_t *member, xpd_status_t status)
{
    xpd_group_state_t *group = member->group;
    if (!xpd_member_lose(member, status, "a rank went") || !xpd_member_release(member))
        return;
    if (group->network
            .shipping) { /* The rail must let go first, since nothing can be waited for. */
        group->network.shipping->closing = true;
        turn_rail();
        xpd_rails->abandoned = true;
        turn_rail();
        xpd_rails->abandoned = false;
    }
    REQUIRE(xpd_shipping_close(group));
    xpd_group_destroy(group);
}

static void copy_state(const Expertd__V1__PeerState *state, void *copy)
{
    REQUIRE(xpd_peer_state_copy(state, copy) == XPD_OK);
}

void hear_echo(void)
{
    Expertd__V1__PeerState *state;
    REQUIRE(xpd_membership_tell(stage.echo, copy_state, (void *)&state) == XPD_OK);
    REQUIRE(state->n_shares == (stage.group ? 1 : 0)); /* A pool's groups are private. */
    state->daemon = stage.echo;
    state->addressee = xpd_self.daemon;
    state->heard = state->serial;
    state->since = 0;
    for (size_t s = 0; s < state->n_shares; s++) {
        Expertd__V1__Share *share = state->shares[s];
        share->id = ~share->id;
        for (size_t i = 0; i < share->n_ranks; i++)
            share->ranks[i] += stage.locals;
    }
    REQUIRE(xpd_membership_hear(state, "127.0.0.1:1", true) == XPD_OK);
    expertd__v1__peer_state__free_unpacked(state, NULL);
}

static void take_shape(xpd_join_t *join, bool spans)
{
    static const uint32_t hiddens[] = {1, 3, 8, 17, 64, 127, 128, 129, 200, 520};
    static const uint32_t top_ks[] = {1, 2, 3, 4, 7, 32};
    static const uint32_t exchanges[] = {0, 16, 100, 256, 5000, 40000, 300000};
    static const char *const levels[] = {"portable", "avx2", "avx512"};
#define ONE_OF(values) (values)[take_below(sizeof(values) / sizeof *(values))]
    if (xpd_cpu_rows_choose(ONE_OF(levels)) != XPD_OK)
        xpd_cpu_rows_choose("auto");
    stage.locals = 1 + take_below(MOST_LOCALS);
    uint32_t nodes = spans ? 2 : 1, experts = 1 + take_below(8);
    xpd_shape_t *shape = &join->shape;
    *shape = (xpd_shape_t){nodes * stage.locals, nodes * experts, .executor = XPD_EXECUTOR_DAEMON};
    shape->top_k = ONE_OF(top_ks);
    shape->hidden = ONE_OF(hiddens);
    shape->max_tokens = 1 + take_below(9);
    shape->dtype = take_below(XPD_FP32 + 1);
    shape->depth = 1 + take_below(3);
    shape->folded_only = take_below(4) == 3;
    shape->exchange_bytes = ONE_OF(exchanges);
#undef ONE_OF
    for (uint32_t e = 0; e < experts; e++) {
        join->placement[e] = (int32_t)take_below(stage.locals);
        join->placement[experts + e] = join->placement[e] + (int32_t)stage.locals;
    }
    shape->on_failure = take_below(3) == 2 ? XPD_ON_FAILURE_MASK : XPD_ON_FAILURE_FAIL;
    shape->node_folding = spans && take_bool();
    shape->folded_only |= shape->node_folding;
    shape->in_place_bytes = take_below(3) == 2 ? 1 << 20 : 0;
    shape->memory_budget = take_below(3) == 2 ? 1 << 30 : 0;
    if (shape->memory_budget &&
        !xpd_masks(shape)) { /* It cuts parcels down, if that saves anything. */
        xpd_shape_t cut = *shape;
        cut.round_rows = shape->top_k + take_below(3);
        shape->memory_budget = xpd_footprint(&cut, join->placement, stage.locals);
    }
    REQUIRE(xpd_shape_check(shape, join->placement) == XPD_OK);
}

xpd_status_t start_executor(player_t *player)
{
    player->executor = NULL;
    catch_next_thread(&player->thread);
    xpd_status_t status = xpd_executor_start(player->member, &player->buffers, &player->executor);
    catch_next_thread(NULL);
    return status;
}

void open_stage(bool spans)
{
    static xpd_applicant_t applicant = {.join.name = "fuzzed"};
    xpd_join_t *join = &applicant.join;
    begin_daemon();
    take_shape(join, spans);
    player_t *end = stage.players + stage.locals;
    for (join->rank = 0; join->rank < stage.locals; join->rank++)
        REQUIRE(arrive(&applicant, &stage.players[join->rank].member) == XPD_OK);
    stage.group = stage.players->member->group;
    if (spans)
        hear_echo();
    for (player_t *player = stage.players; player < end; player++)
        attend(player->member);
    if (spans)
        hear_echo();
    REQUIRE(stage.group->stage == XPD_STAGE_RUNNING);
    for (player_t *player = stage.players; player < end; player++) {
        player->sequence = 0;
        REQUIRE(start_executor(player) == XPD_OK);
    }
    for (int step = 0; spans && step < 2; step++) { /* The link opens after a pause. */
        settle();
        pass_time(200 * XPD_MS);
    }
    REQUIRE(!spans || xpd_link_can_send(xpd_rails->links));
}

void close_stage(void)
{
    for (player_t *player = stage.players; player < stage.players + stage.locals; player++) {
        xpd_executor_stop(player->executor);
        xpd_buffers_reap(&player->buffers, true);
        depart(player->member, XPD_OK);
    }
    end_daemon();
}

player_t *take_player(void)
{
    return &stage.players[take_below(stage.locals)];
}

size_t region_bytes(const xpd_mapping_t *mapping, uint32_t local)
{
    char *region = mapping->base + local * mapping->stride;
    const char *gap = __asan_region_is_poisoned(region, mapping->stride);
    return gap ? (size_t)(gap - region) : mapping->stride;
}

void scribble_on(const xpd_group_state_t *group, xpd_role_t role)
{
    const xpd_mapping_t *mapping = &group->memory.mappings[role];
    if (!mapping->base)
        return;
    uint32_t local = take_below(xpd_member_at(group, 0)->view.locals);
    scribble(mapping->base + local * mapping->stride, region_bytes(mapping, local));
}

void turn_executors(void)
{
    for (uint32_t i = 0; i < stage.locals; i++)
        take_turn(&stage.players[i].thread);
}

static bool stop_rail(void)
{
    xpd_rails->stop = true;
    return false;
}

void turn_rail(void)
{
    mock_progress = stop_rail;
    xpd_rails->stop = false;
    xpd_rail_run(xpd_rails);
}

sent_t *next_echo(uint32_t skip)
{
    sent_t *sent = mock_take_sent(skip);
    if (sent) {
        sent->header.daemon = stage.echo;
        sent->header.source += stage.locals;
    }
    return sent;
}

void deliver(const sent_t *message, size_t header_bytes, size_t bytes, bool rendezvous)
{
    /* Copies, so that a read past either end shows. */
    void *header = calloc(1, header_bytes), *data = calloc(1, bytes);
    REQUIRE(header && data);
    memcpy(header, &message->header,
           header_bytes < sizeof message->header ? header_bytes : sizeof message->header);
    memcpy(data, message->data, bytes < message->bytes ? bytes : message->bytes);
    xpd_rail_receive(xpd_rails, &(xpd_arrival_t){header, header_bytes, data, bytes, rendezvous, 0});
    free(header);
    free(data);
}

enum { SOUND = 3, HEADER, DATA, LENGTHS, LOST, REPEATED, FAILED, HOWS };

void deliver_somehow(sent_t *echo)
{
    size_t header_bytes = sizeof echo->header, bytes = echo->bytes;
    uint32_t how = take_below(HOWS);
    bool rendezvous = take_bool();
    for (uint32_t left = how == HEADER ? 1 + take_below(3) : 0; left; left--)
        scribble(&echo->header, sizeof echo->header);
    if (how == DATA)
        scribble(echo->data, bytes < 256 || take_bool() ? bytes : 256);
    if (how == LENGTHS && take_bool()) {
        header_bytes = take_below(256);
    } else if (how == LENGTHS) {
        bytes = take_bool() ? take_below((uint32_t)bytes + 64) : XPD_PIECE_BYTES + take_below(2);
        echo->header.bytes = take_bool() ? (uint32_t)bytes : echo->header.bytes;
    }
    mock_transfers_fail = how == FAILED;
    for (int left = how == REPEATED ? 2 : how != LOST; left; left--)
        deliver(echo, header_bytes, bytes, rendezvous);
    mock_transfers_fail = false;
}

void settle(void)
{
    bool spans = stage.group->node_count > 1;
    for (uint32_t turn = 0, quiet = 0; turn < MOST_TURNS && quiet < 2; turn++, quiet++) {
        turn_executors();
        if (spans)
            turn_rail();
        for (sent_t *echo; (echo = next_echo(0)); quiet = 0) {
            deliver(echo, sizeof echo->header, echo->bytes, false);
            free(echo);
        }
    }
}

static void check_text(const ProtobufCMessage *message)
{
    for (unsigned f = 0; message && f < message->descriptor->n_fields; f++) {
        const ProtobufCFieldDescriptor *field = &message->descriptor->fields[f];
        const char *at = (const char *)message + field->offset;
        bool repeated = field->label == PROTOBUF_C_LABEL_REPEATED;
        size_t count =
            repeated ? *(const size_t *)((const char *)message + field->quantifier_offset) : 1;
        if (field->type != PROTOBUF_C_TYPE_STRING && field->type != PROTOBUF_C_TYPE_MESSAGE)
            continue;
        const void *const *values = repeated ? *(const void *const *const *)at : (const void *)at;
        for (size_t i = 0; i < count; i++) {
            if (field->type == PROTOBUF_C_TYPE_STRING)
                require_printable(values[i]);
            else
                check_text(values[i]);
        }
    }
}

void report(void)
{
    xpd_status_report_t status = {.reply = EXPERTD__V1__STATUS_RESPONSE__INIT};
    Expertd__V1__NodeReport records = EXPERTD__V1__NODE_REPORT__INIT;
    xpd_status_add_groups(&status);
    xpd_timing_report(&status.arena, "", 8, &records);
    check_text(&status.reply.base);
    check_text(&records.base);
    xpd_arena_free(&status.arena);
}
