/*
 * Peers' states into the membership, while ranks of a group of four come and go here. A step is a
 * byte; that for a state is followed by a byte of HINTs, a 16-bit length and a PeerState.
 */
#include "base/wait.h"
#include "server/groups/groups.h"
#include "server/groups/table.h"
#include "tests/fuzz/stage.h"

#define RANKS 4

enum { HEAR, ENTER, ATTEND, DEPART, TICK, TIME_OUT, REPORT, ASK_MASK };
enum { MASKS = 32, READMITS = 64, RESUMES = 128 }; /* With ENTER. */

/* What only a peer that has heard from this daemon could know. */
enum { HINT_FRESH = 1, HINT_KEY = 2, HINT_PARTNER = 4, HINT_CALLED = 8 };

static xpd_member_t *members[RANKS];

static void give_hints(Expertd__V1__PeerState *state, uint32_t hints)
{
    if (state->daemon) /* Ids are not used twice, since those that have stopped are remembered. */
        state->daemon =
            state->daemon == UINT64_MAX ? xpd_self.daemon : stage.echo + state->daemon % 4;
    if (hints & HINT_FRESH) {
        state->addressee = xpd_self.daemon;
        state->heard = xpd_self_serial();
    }
    const xpd_group_state_t *group = xpd_table.groups;
    for (size_t i = 0; group && i < state->n_shares; i++) {
        Expertd__V1__Share *share = state->shares[i];
        if (hints & HINT_KEY)
            share->key = group->key;
        if ((hints & HINT_KEY) && share->n_sizes == XPD_SHARED_SIZES &&
            group->stage >= XPD_STAGE_MAPPING)
            xpd_group_sizes(group, share->sizes);
        if ((hints & HINT_PARTNER) && share->n_partners && share->n_partner_revisions) {
            share->partners[0] = group->share->message.id;
            share->partner_revisions[0] = group->share->message.revision;
        }
    }
}

/* Whatever it has heard, what this daemon says must pass its peers' checks. */
static void check_own_state(const Expertd__V1__PeerState *state, void *unused)
{
    (void)unused;
    Expertd__V1__PeerState *copy;
    REQUIRE(xpd_peer_state_copy(state, &copy) == XPD_OK);
    expertd__v1__peer_state__free_unpacked(copy, NULL);
}

static void hear(void)
{
    uint32_t hints = take_below(256);
    size_t bytes = take_below(1 << 16);
    const uint8_t *packed = take_span(&bytes);
    Expertd__V1__PeerState *state = expertd__v1__peer_state__unpack(NULL, bytes, packed);
    if (!state)
        return;
    give_hints(state, hints);
    forget_error();
    xpd_status_t status = xpd_membership_hear(state, "127.0.0.1:1", hints & HINT_CALLED);
    REQUIRE(status == XPD_OK || (status == XPD_ERR_INVALID && *xpd_last_error()));
    REQUIRE(xpd_membership_tell(state->daemon, check_own_state, NULL) == XPD_OK);
    xpd_membership_depends_on(state->daemon);
    expertd__v1__peer_state__free_unpacked(state, NULL);
}

/* Its key is that of a group whose only other node is number 1. */
static void remember(xpd_applicant_t *applicant)
{
    xpd_masks_t *masks = &applicant->masks;
    applicant->ticket.key = 0x2379863239e4e22dU;
    for (uint32_t rank = 0; rank < RANKS; rank++) {
        uint32_t byte = take_below(256);
        masks->roster.node_of[rank] = byte % 4;
        masks->roster.nodes[rank].share = masks->roster.nodes[rank].revision = rank;
        masks->roster.nodes[rank].rdma = byte >> 2 & 1;
        masks->from[rank] = byte >> 3;
    }
}

static void enter(uint32_t rank, uint32_t how)
{
    static xpd_applicant_t applicant;
    xpd_join_t *join = &applicant.join;
    applicant =
        (xpd_applicant_t){{"fuzzed",
                           {RANKS, 4, 2, 8, 2, .executor = XPD_EXECUTOR_DAEMON, .depth = 2},
                           rank,
                           .placement = {0, 1, 2, 3}},
                          .readmits = (how & (MASKS | READMITS | RESUMES)) == (MASKS | READMITS)};
    join->shape.on_failure = how & MASKS ? XPD_ON_FAILURE_MASK : XPD_ON_FAILURE_FAIL;
    memset(applicant.mirrors, -1, sizeof applicant.mirrors);
    if (applicant.readmits)
        join->absent[take_below(RANKS)] = true;
    if (how & RESUMES)
        applicant.ticket =
            (xpd_ticket_t){true, XPD_EXECUTOR_DAEMON, .share = 5, .revision = 1, .key = 7};
    if ((how & RESUMES) && (how & MASKS))
        remember(&applicant);
    uint64_t asked = 0;
    xpd_group_is_in_doubt(&applicant, &asked);
    if (!members[rank])
        arrive(&applicant, &members[rank]);
}

static void leave(uint32_t rank, xpd_status_t status)
{
    if (members[rank])
        depart(members[rank], status);
    members[rank] = NULL;
}

static void find_address(const xpd_peer_t *peer, void *unused)
{
    (void)unused;
    require_printable(peer->address);
}

void fuzz(void)
{
    begin_daemon();
    for (int steps = 0; steps < 64 && input_left(); steps++) {
        uint32_t byte = take_below(256), step = byte % 8, rank = byte / 8 % RANKS;
        if (step == ENTER) {
            enter(rank, byte);
        } else if (step == ATTEND) {
            for (rank = 0; rank < RANKS; rank++)
                if (members[rank])
                    attend(members[rank]);
            turn_rail();
        } else if (step == DEPART) {
            leave(rank, byte < 128 ? XPD_OK : XPD_ERR_RANK_LOST);
        } else if (step == TICK) {
            pass_time((1 + rank) * XPD_SECOND);
            xpd_membership_tick();
        } else if (step == TIME_OUT && members[rank]) {
            xpd_member_time_out(members[rank], XPD_STAGE_RUNNING, 1, byte & READMITS);
        } else if (step == ASK_MASK && members[rank] &&
                   members[rank]->group->stage == XPD_STAGE_RUNNING) {
            xpd_member_ask_mask(members[rank], byte >> 5);
        } else if (step == REPORT) {
            xpd_membership_visit(find_address, NULL);
            report();
        } else if (step == HEAR) {
            hear();
        }
    }
    for (uint32_t rank = 0; rank < RANKS; rank++)
        leave(rank, XPD_OK);
    end_daemon();
}
