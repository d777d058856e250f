#include "server/peers/peer.h"

#include "base/text.h"
#include "base/wait.h"
#include "proto/shape.h"
#include "server/events.h"

#include <arpa/inet.h>
#include <stdlib.h>
#include <string.h>

#define MOST_SHARES 65536

static bool rails_are_sound(const Expertd__V1__PeerState *state)
{
    for (size_t i = 0; i < state->n_rails; i++)
        if (!state->rails[i]->address.len || (!state->rails[i]->rdma && i + 1 < state->n_rails))
            return false;
    return state->n_rails > 0 && state->n_rails <= XPD_MAX_RAILS;
}

static xpd_status_t check_share(const Expertd__V1__Share *share, size_t rails)
{
    xpd_shape_t shape;
    XPD_TRY(xpd_check_name("a group's name", share->name));
    if (*share->job)
        XPD_TRY(xpd_check_name("a group's job", share->job));
    if (share->n_shape != sizeof shape / sizeof *share->shape ||
        share->n_joined_ns != share->n_ranks || share->n_rails != share->n_ranks ||
        share->n_partner_revisions != share->n_partners)
        return xpd_fail(XPD_ERR_INVALID, "group \"%s\" has lists of the wrong length", share->name);
    memcpy(&shape, share->shape, sizeof shape);
    /* The other fields need only equal this node's. */
    XPD_TRY(xpd_check_range("ranks", shape.ranks, 1, XPD_MAX_RANKS));
    if (share->n_placement)
        XPD_TRY(xpd_check_range("placement", (int64_t)share->n_placement, shape.experts,
                                shape.experts));
    for (size_t i = 0; i < share->n_ranks; i++) {
        XPD_TRY(xpd_check_range("a rank", share->ranks[i], i ? share->ranks[i - 1] + 1 : 0,
                                shape.ranks - 1));
        XPD_TRY(xpd_check_range("a rail", share->rails[i], 0, (int64_t)rails - 1));
    }
    return XPD_OK;
}

static xpd_status_t check_state(const Expertd__V1__PeerState *state)
{
    if (!state->daemon)
        return xpd_fail(XPD_ERR_INVALID, "the daemon's id is missing");
    XPD_TRY(xpd_check_name("the node's name", state->node));
    XPD_TRY(xpd_check_name("the version", state->version));
    XPD_TRY(xpd_check_name("tcp_transport", state->tcp_transport));
    XPD_TRY(xpd_check_range("its port", state->port, 0, UINT16_MAX));
    struct in6_addr numeric;
    if (*state->host && inet_pton(AF_INET, state->host, &numeric) != 1 &&
        inet_pton(AF_INET6, state->host, &numeric) != 1)
        return xpd_fail(XPD_ERR_INVALID, "its host is not a numeric address");
    if (!rails_are_sound(state))
        return xpd_fail(XPD_ERR_INVALID, "its rails are missing, too many or out of order");
    for (size_t i = 0; i < state->n_rails; i++) {
        XPD_TRY(xpd_check_name("a rail's device", state->rails[i]->device));
        if (*state->rails[i]->fabric)
            XPD_TRY(xpd_check_name("a rail's fabric", state->rails[i]->fabric));
    }
    for (size_t i = 0; i < state->n_shares; i++)
        XPD_TRY(check_share(state->shares[i], state->n_rails));
    return XPD_OK;
}

/* Its ending is passed on to clients. */
static void tidy_share(Expertd__V1__Share *share)
{
    if (*share->cause)
        xpd_make_printable(share->cause);
    if (share->status > XPD_ERR_SYSTEM)
        share->status = XPD_ERR_RANK_LOST;
}

static int by_id(const void *a, const void *b)
{
    uint64_t x = (*(Expertd__V1__Share *const *)a)->id, y = (*(Expertd__V1__Share *const *)b)->id;
    return (x > y) - (x < y);
}

const Expertd__V1__Share *xpd_share_in(const Expertd__V1__PeerState *state, uint64_t id)
{
    if (!state->n_shares)
        return NULL;
    const Expertd__V1__Share wanted = {.id = id}, *key = &wanted;
    Expertd__V1__Share **found = (Expertd__V1__Share **)bsearch(
        (const void *)&key, (const void *)state->shares, state->n_shares, sizeof(void *), by_id);
    return found ? *found : NULL;
}

xpd_status_t xpd_peer_state_complete(Expertd__V1__PeerState *state, Expertd__V1__PeerState *before)
{
    size_t most = state->n_shares + before->n_shares, count = 0, taken = 0, dropped = 0;
    XPD_TRY(xpd_check_range("the number of its groups", (int64_t)most, 0, MOST_SHARES));
    Expertd__V1__Share **all = (Expertd__V1__Share **)calloc(most + 1, sizeof(void *));
    if (!all)
        return xpd_fail(XPD_ERR_NO_MEMORY, "cannot keep a peer's %zu groups", most);
    for (size_t i = 0; i < before->n_shares; i++) {
        Expertd__V1__Share *old = before->shares[i];
        while (taken < state->n_shares && state->shares[taken]->id <= old->id)
            all[count++] = state->shares[taken++];
        /* Its daemon forgets a finished share once all have heard of that. */
        if ((count && all[count - 1]->id == old->id) || (old->finished && !old->n_told))
            before->shares[dropped++] = old;
        else
            all[count++] = old;
    }
    while (taken < state->n_shares)
        all[count++] = state->shares[taken++];
    before->n_shares = dropped;
    free((void *)state->shares);
    state->shares = all;
    state->n_shares = count;
    return XPD_OK;
}

xpd_status_t xpd_peer_state_copy(const Expertd__V1__PeerState *state, Expertd__V1__PeerState **copy)
{
    Expertd__V1__PeerState kept = *state;
    if (state->protocol !=
        XPD_PROTOCOL_VERSION) /* It is refused for that, not for the form of its shares. */
        kept.n_shares = kept.n_pools = 0;
    XPD_TRY(check_state(&kept));
    size_t bytes = expertd__v1__peer_state__get_packed_size(&kept);
    uint8_t *packed = malloc(bytes);
    if (!packed)
        return xpd_fail(XPD_ERR_NO_MEMORY, "cannot keep a peer's state of %zu bytes", bytes);
    expertd__v1__peer_state__pack(&kept, packed);
    *copy = expertd__v1__peer_state__unpack(NULL, bytes, packed);
    free(packed);
    if (!*copy) /* A field numbered 0 gets this far if its tag came padded. */
        return xpd_fail(XPD_ERR_INVALID, "its state of %zu bytes is malformed", bytes);
    for (size_t i = 0; i < (*copy)->n_shares; i++)
        tidy_share((*copy)->shares[i]);
    if ((*copy)->n_shares)
        qsort((void *)(*copy)->shares, (*copy)->n_shares, sizeof(void *), by_id);
    return XPD_OK;
}

/* Succeeds with the reason for TCP as the thread's error, if that is what the two will use. */
static xpd_status_t shake_hands(const Expertd__V1__PeerState *other, bool *rdma)
{
    if (other->protocol != XPD_PROTOCOL_VERSION)
        return xpd_fail(
            XPD_ERR_UNSUPPORTED,
            "it is expertd %s, with version %u of the protocol, but this is " XPD_VERSION
            ", with %d",
            other->version, other->protocol, XPD_PROTOCOL_VERSION);
    const Expertd__V1__RailCard *ours = xpd_self.rails[0], *theirs = other->rails[0];
    *rdma = ours->rdma && theirs->rdma && strcmp(ours->fabric, theirs->fabric) == 0;
    if (*rdma)
        return XPD_OK;
    if (ours->rdma && theirs->rdma)
        xpd_set_error("its RDMA ports are on %s, but this node's on %s", theirs->fabric,
                      ours->fabric);
    else if (xpd_idle_rdma)
        xpd_set_error("this node uses no RDMA port (%s)", xpd_idle_rdma);
    else
        xpd_set_error("%s uses no RDMA port", ours->rdma ? "it" : "this node");
    if (xpd_tcp_rail(&xpd_self) < 0 || xpd_tcp_rail(other) < 0)
        return xpd_fail(XPD_ERR_UNSUPPORTED, "%s, and %s runs with --require-rdma",
                        xpd_last_error(), xpd_tcp_rail(other) < 0 ? "it" : "this node");
    if (strcmp(other->tcp_transport, xpd_self.tcp_transport) != 0)
        return xpd_fail(XPD_ERR_MISMATCH, "its TCP transport is %s, but this node's is %s",
                        other->tcp_transport, xpd_self.tcp_transport);
    return XPD_OK;
}

/* `from` may be where it calls from. Until it has answered a call, its own word is better. */
static void note_address(xpd_peer_t *peer, const char *from)
{
    xpd_address_t address;
    snprintf(peer->address, sizeof peer->address, "%s", from);
    if (!peer->card->port || xpd_address_parse("a peer's address", from, &address) != XPD_OK)
        return;
    if (*peer->card->host)
        snprintf(address.host, sizeof address.host, "%s", peer->card->host);
    address.port = (int32_t)peer->card->port;
    xpd_address_text(&address, peer->address);
}

xpd_status_t xpd_peer_create(const Expertd__V1__PeerState *state, const char *address,
                             xpd_peer_t **created)
{
    xpd_peer_t *peer = calloc(1, sizeof *peer);
    if (!peer)
        return xpd_fail(XPD_ERR_NO_MEMORY, "cannot allocate a peer");
    Expertd__V1__PeerState card = *state;
    card.n_shares = card.n_pools = 0;
    xpd_status_t status = xpd_peer_state_copy(&card, &peer->card);
    if (status != XPD_OK) {
        free(peer);
        return status;
    }
    peer->references = 1;
    peer->found_at = xpd_now_ns();
    note_address(peer, address);
    peer->refused = shake_hands(state, &peer->rdma) != XPD_OK;
    if (!peer->rdma)
        snprintf(peer->reason, sizeof peer->reason, "%s", xpd_last_error());
    xpd_event(XPD_EVENT_PEER_FOUND, "", "", "peer %s at %s %s%s", state->node, peer->address,
              peer->refused ? "is refused: "
              : peer->rdma  ? "is reached by RDMA"
                            : "is reached by TCP: ",
              peer->reason);
    *created = peer;
    return XPD_OK;
}

xpd_peer_t *xpd_peer_hold(xpd_peer_t *peer)
{
    peer->references++;
    return peer;
}

void xpd_peer_release(xpd_peer_t *peer)
{
    if (!peer || --peer->references > 0)
        return;
    expertd__v1__peer_state__free_unpacked(peer->card, NULL);
    expertd__v1__peer_state__free_unpacked(peer->state, NULL);
    free(peer);
}

void xpd_peer_reset(xpd_peer_t *peer)
{
    peer->own_resets++; /* The next heartbeat tells it, which also paces a fault that recurs. */
}
