"""How many bytes a call puts on the wire, between hosts of a private network."""

import json
import signal
from collections import Counter

import numpy as np
import pytest

from harness.daemon import PATIENTLY
from harness.nodes import CPU
from harness.pool import until
from harness.reference import Shape, Traffic
from harness.restarts import PATIENT


def sent_by_kind(ranks, node):
    report = json.loads(ranks.daemon[node].ctl("stats", "--json", *PATIENTLY).stdout)
    (group,) = report["nodes"][0]["groups"]
    sent = Counter()
    for member in group["members"]:
        sent += {stats["kind"]: stats["sent_bytes"] for stats in member["operations"]}
    return sent


def assert_sends(network, ranks, kind, call, needed):
    """The call makes each node send needed[node, other] bytes, and under 5% more."""

    def counted(node):
        peers = {peer["node"]: int(peer["bytes_sent"]) for peer in ranks.daemon[node].peers()}
        return np.array([peers.get(f"node-{other}", 0) for other in range(3)])

    kinds_before = [sent_by_kind(ranks, node) for node in range(3)]
    before = [(host.bytes_sent(), counted(node)) for node, host in enumerate(network.hosts)]
    ranks.run(call)
    totals = []
    for node, host in enumerate(network.hosts):
        on_the_wire, sent = host.bytes_sent() - before[node][0], counted(node) - before[node][1]
        for other in {0, 1, 2} - {node}:
            assert 1 <= sent[other] / needed[node, other] < 1.05
        # On a busy machine TCP repeats a burst whose acknowledgement is only late.
        repeated = host.retransmissions() * 1514
        assert needed[node].sum() <= on_the_wire < 1.05 * needed[node].sum() + repeated
        totals.append(sent.sum())
    for node, total in enumerate(totals):  # Afterwards, since asking uses the network too.
        by_kind = sent_by_kind(ranks, node) - kinds_before[node]
        assert list(by_kind) == [kind] and needed[node].sum() < by_kind[kind] <= total


@pytest.mark.parametrize(("format", "row_bytes"), [("plain", 2 * 7168), ("fp8", 7168 + 56 * 4)])
def test_a_row_crosses_the_network_once_for_each_node_that_needs_it(
    network, pool, format, row_bytes
):
    shape, nodes = Shape(7, 56, 8, 7168, 128, folded_only=1), np.array([0, 1, 2, 0, 1, 2, 0])
    traffic = Traffic.random(shape, tokens=128, empty=0, format=format)
    needed = np.zeros((3, 3), int)
    for rank, ids in enumerate(traffic.ids):
        for node in {0, 1, 2} - {nodes[rank]}:
            tokens = (nodes[shape.homes[ids]] == node).any(axis=1).sum()
            needed[nodes[rank], node] += tokens * row_bytes

    def dispatch(me):
        me.group.prepare(traffic, memory="ordinary")[0].run().verify()

    ranks = pool.team(CPU, 7, pool.daemon(nodes=3, network=network)).place(*nodes).join(shape)
    assert_sends(network, ranks, "dispatch", dispatch, needed)


@pytest.mark.parametrize(
    "options", [{}, {"memory_budget": 1 << 40, "max_tokens": 24}], ids=["whole", "chunks"]
)
@pytest.mark.parametrize("folds", [False, True], ids=["by rank", "by node"])
def test_a_combine_sends_a_token_once_from_each_rank_or_node_that_has_it(
    network, pool, folds, options
):
    nodes = np.array([0, 1, 2, 0, 1, 2, 0])
    shape = Shape(7, 56, 8, 7168, 64, folded_only=1, folded_nodes=tuple(nodes) if folds else None)
    traffic = Traffic.random(shape, tokens=64, empty=0)
    needed = np.zeros((3, 3), int)
    for rank, ids in enumerate(traffic.ids):
        for homes in shape.homes[ids]:
            for node in set(nodes[homes]) if folds else nodes[list(set(homes))]:
                needed[node, nodes[rank]] += 14336 * (node != nodes[rank])

    def dispatch(me):
        dispatch, me.combine = me.group.prepare(traffic, memory="ordinary")
        dispatch.run().verify()

    ranks = (
        pool.team(CPU, 7, pool.daemon(nodes=3, network=network))
        .place(*nodes)
        .join(shape, **options)
    )
    ranks.run(dispatch)
    assert_sends(network, ranks, "combine", lambda me: me.combine.run().verify() and 0, needed)


def test_a_successor_cuts_parcels_for_the_lanes_of_the_first_daemon(pool):
    """Or a parcel that it ships again would not fit the pieces that have landed."""
    shape = Shape(2, 2, 2, 7168, 16)
    traffic = Traffic.random(shape, tokens=16, empty=0)

    def round(me):
        me.group.round(traffic)

    def combine_bytes(ranks):
        """Each piece has a header, so this tells how many there are."""
        before = sent_by_kind(ranks, 0)["combine"]
        ranks.run(round)
        return sent_by_kind(ranks, 0)["combine"] - before

    sent = {}
    for first, then in ("1", "4"), ("4", "1"):
        cluster = pool.daemon(*PATIENT, nodes=2, env={"EXPERTD_TCP_STREAMS": first})
        ranks = pool.team(CPU, 2, cluster).join(shape)
        sent[first] = combine_bytes(ranks)
        cluster[0].replace(signal.SIGKILL, env={"EXPERTD_TCP_STREAMS": then})
        ranks.run(round)
        until(lambda r=ranks, n=sent[first]: combine_bytes(r) == n, "one combine sends as much")
    assert sent["1"] < sent["4"]
