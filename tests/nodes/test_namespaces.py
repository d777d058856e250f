"""Daemons on hosts of a private network: what they send, and what they do when it fails."""

import time

import numpy as np
import pytest

from harness.network import PORT, private_network
from harness.nodes import CPU, SHORT_GRACE, round_fails
from harness.pool import until
from harness.rank import fails
from harness.reference import Shape, Traffic
from harness.survivor import Survivor


@pytest.fixture
def network():
    with private_network(3) as made:
        yield made


def names_of_peers(daemon):
    return [peer["node"] for peer in daemon.peers()]


def assert_sends(network, ranks, call, needed):
    """The call makes each node send needed[node, other] bytes, and under 5% more."""

    def counted(node):
        peers = {peer["node"]: int(peer["bytes_sent"]) for peer in ranks.daemon[node].peers()}
        return np.array([peers.get(f"node-{other}", 0) for other in range(3)])

    before = [(host.bytes_sent(), counted(node)) for node, host in enumerate(network.hosts)]
    ranks.run(call)
    for node, host in enumerate(network.hosts):
        on_the_wire, sent = host.bytes_sent() - before[node][0], counted(node) - before[node][1]
        for other in {0, 1, 2} - {node}:
            assert 1 <= sent[other] / needed[node, other] < 1.05
        # On a busy machine TCP repeats a burst whose acknowledgement is only late.
        repeated = host.retransmissions() * 1514
        assert needed[node].sum() <= on_the_wire < 1.05 * needed[node].sum() + repeated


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
    assert_sends(network, ranks, dispatch, needed)


@pytest.mark.parametrize("folds", [False, True], ids=["by rank", "by node"])
def test_a_combine_sends_a_token_once_from_each_rank_or_node_that_has_it(network, pool, folds):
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

    ranks = pool.team(CPU, 7, pool.daemon(nodes=3, network=network)).place(*nodes).join(shape)
    ranks.run(dispatch)
    assert_sends(network, ranks, lambda me: me.combine.run().verify() and 0, needed)


def test_rounds_are_correct_while_packets_are_lost(network, pool):
    def body(me):
        for seed in range(4):
            me.group.round(me.group.traffic(seed, tokens=32))

    ranks = pool.team(CPU, 4, pool.daemon("--grace-period", 60, nodes=2, network=network))
    network.lose(1, 0.02)
    ranks.join(Shape(hidden=2048)).run(body, timeout=90)
    assert network.dropped(1) >= 10
    assert all(host.retransmissions() for host in network.hosts[:2])


def test_a_round_outlasts_a_partition_shorter_than_the_grace_period(network, pool):
    """Long enough that TCP's next try, at about 26 s, would come too late."""
    ranks = pool.team(CPU, 4, pool.daemon("--grace-period", 22, nodes=2, network=network)).join()
    ranks.round()
    network.cut(1)
    waiting = ranks.start(lambda me: me.group.round(1))
    time.sleep(14)
    assert network.dropped(1) and not waiting.done()
    network.heal(1)
    waiting.result()
    ranks.round(2)


def test_a_long_partition_ends_only_the_groups_that_cross_it(network, pool):
    cluster = pool.daemon(*SHORT_GRACE, nodes=3, network=network)
    crossing = pool.team(CPU, 4, cluster).place(0, 0, 2, 2).join()
    spared = pool.team(CPU, 2, cluster).place(0, 1).join(Shape(2))
    crossing.round()
    network.cut(2)
    near = crossing.only(0, 1).start(round_fails("ranks 2, 3", "node-2", network.address(2)))
    far = crossing.only(2, 3).start(round_fails("ranks 0, 1", "node-0", network.address(0)))
    spared.round()
    near.result()
    far.result()
    spared.round(1)
    until(lambda: names_of_peers(cluster[0]) == ["node-1"], "node 2 is given up")

    network.heal(2)
    crossing.until_linked().join().round()
    spared.round(2)


def test_a_node_that_was_given_up_on_stops_waiting_for_what_was_never_shipped(network, pool):
    """The other has published, so its own abort begins only at a later epoch."""
    cluster = pool.daemon(
        nodes=2,
        network=network,
        each={0: {"flags": SHORT_GRACE}, 1: {"flags": ("--grace-period", 600)}},
    )
    ranks = pool.team(CPU, 2, cluster).join(Shape(2))
    ranks.run(lambda me: setattr(me, "dispatch", me.group.prepare()[0]))
    ranks.round()
    ranks.only(1).run(lambda me: me.dispatch.publish() and None)
    until(lambda: cluster[0].status()["groups"][0]["epoch"] == 3, "rank 1's parcel has landed")
    network.cut_all_but_grpc(1)
    ranks.only(0).run(lambda me: me.dispatch.run().verify() and None)

    def collect(me):
        with fails("rank_lost", "node-1"):
            me.dispatch.collect()

    ranks.only(1).run(collect)


def test_the_larger_side_of_a_partition_goes_on_and_readmits_the_other(network, pool):
    def join(me):
        me.survivor = Survivor(me, 3)

    def told(me):
        with fails("rank_lost", "masked"):
            until(me.survivor.group.check, "the rank has failed")

    ranks = pool.team(CPU, 3, pool.daemon(*SHORT_GRACE, nodes=3, network=network))
    ranks.run(join)
    ranks.run(lambda me: me.survivor.round(0))
    network.cut(0)
    lacked = ranks.run(lambda me: me.survivor.round(1))
    assert lacked == [[[1, 2]] * 3, [[0]] * 3, [[0]] * 3]
    network.heal(0)
    ranks.only(0).run(told)
    ranks.run(lambda me: me.survivor.readmit() if me.rank else join(me))
    assert ranks.run(lambda me: me.survivor.round(2)) == [[[]] * 3] * 3


def test_a_cut_of_the_data_path_alone_is_named_as_that(network, pool):
    cluster = pool.daemon(*SHORT_GRACE, nodes=2, network=network)
    ranks = pool.team(CPU, 4, cluster).join()
    ranks.round()
    network.cut_all_but_grpc(1)
    ranks.run(round_fails("answers gRPC", "TCP", "eth0"))
    assert names_of_peers(cluster[0]) == ["node-1"]

    network.heal(1)
    ranks.run(lambda me: me.close())
    ranks.join().round()


def test_every_port_is_on_the_device_of_the_listen_address(network, pool):
    host = network.hosts[0]
    host.run(
        "ip link add name a0 type veth peer name z0; ip address add 10.78.0.1/24 dev a0;"
        "ip address add 10.79.0.1/24 dev z0; ip link set dev a0 up; ip link set dev z0 up"
    )
    pool.team(CPU, 2, pool.daemon(nodes=2, network=network)).join(Shape(2)).round()
    listening = {line.split()[4] for line in host.run("ss -Hlntu").splitlines()}
    hosts = {address.rpartition(":")[0] for address in listening}
    assert len(listening) == 3, "one for gRPC and two for UCX"
    assert hosts <= {network.ip(0), f"[::ffff:{network.ip(0)}]"}


class Names:
    """A host's own /etc/hosts, which is all that it consults."""

    def __init__(self, host, folder):
        self._file = folder / "hosts"
        self.point_to()
        (folder / "nsswitch.conf").write_text("hosts: files\n")
        (folder / "host.conf").write_text("multi on\n")
        for name in ("hosts", "nsswitch.conf", "host.conf"):
            host.run(f"[ ! -e /etc/{name} ] || mount --bind {folder / name} /etc/{name}")
        host.run("[ ! -d /run/nscd ] || mount -t tmpfs none /run/nscd")

    def point_to(self, *nodes):
        self._file.write_text("".join(f"127.0.0.{node + 1} experts\n" for node in nodes))


@pytest.fixture
def by_name(network, pool, tmp_path):
    """Three daemons of one host and port, whose --peers is a name with no address yet."""
    host = network.hosts[0]
    names = Names(host, tmp_path)
    each = {n: {"listen": f"127.0.0.{n + 1}:{PORT}"} for n in range(3)}
    flags = "--peers", "experts", *SHORT_GRACE
    return names, pool.daemon(*flags, nodes=3, each=each, inside=host.inside)


def test_peers_follow_a_name_whose_addresses_change(pool, by_name):
    names, cluster = by_name
    (unknown,) = until(lambda: cluster[0].peers("unreachable"), "the name has no address")
    assert unknown["address"] == f"experts:{PORT}" and unknown["reason"]

    names.point_to(0, 1)
    pool.team(CPU, 2, cluster).place(0, 1).join(Shape(2)).round()
    cluster[1].stop()
    names.point_to(0, 2)
    pool.team(CPU, 2, cluster).place(0, 2).join(Shape(2)).round()
    wanted = [(f"127.0.0.3:{PORT}", "live")]
    until(
        lambda: [(p["address"], p["state"]) for p in cluster[0].status()["peers"]] == wanted,
        "only the new address is left",
    )


def test_links_use_the_named_interface_though_a_route_prefers_another(network, pool):
    for node, host in enumerate(network.hosts[:2]):
        host.run(
            "ip link add name other type veth peer name far; ip link set dev far up;"
            f"ip address add 10.77.0.{node + 101}/32 dev other; ip link set dev other up;"
            f"ip route replace 10.77.0.0/24 dev eth0 src 10.77.0.{node + 101}"
        )
    cluster = pool.daemon("--net-devices", "eth0", nodes=2, network=network)
    pool.team(CPU, 2, cluster).place(0, 1).join(Shape(2)).round()


def test_a_group_outlasts_the_name_that_its_daemons_met_by(pool, by_name):
    names, cluster = by_name
    names.point_to(0, 1, 2)
    ranks = pool.team(CPU, 2, cluster).place(0, 1).until_linked().join(Shape(2))
    names.point_to()
    until(lambda: not cluster[2].peers(), "a daemon with no group is given up")
    time.sleep(1)
    ranks.round()
    assert names_of_peers(cluster[0]).count("node-1") == 1
