"""How daemons find each other, whom they refuse, and what they make of a bad Sync."""

import time

import grpc
import pytest

from harness.cluster import UCX, reserved_ports
from harness.daemon import Daemon, cpu_seconds, memory_kib
from harness.messages import VERSION
from harness.nodes import CPU, SHORT_GRACE
from harness.peer import Visitor, shape_words, share
from harness.pool import until
from harness.rank import fails
from harness.reference import Shape


def refusal(daemon, state="refused"):
    (peer,) = until(lambda: daemon.peers(state), f"a peer is {state}")
    return peer["reason"]


def join_alone(me):
    with fails("timeout", f"rank {1 - me.rank}", "expertctl status"):
        me.join(Shape(2), join_timeout_ms=300)


@pytest.fixture
def visited(pool):
    """Two daemons, and a visitor of the first."""
    cluster = pool.daemon(nodes=2)
    with Visitor(cluster[0]) as visitor:
        yield cluster, visitor


@pytest.mark.parametrize("late", [0, 1])
def test_a_daemon_is_healthy_and_takes_ranks_before_its_peer_starts(pool, late):
    cluster = pool.daemon(nodes=2)
    early = 1 - late
    cluster[late].stop()
    cluster.restart(early)
    assert "refused" in refusal(cluster[early], "unreachable")
    assert cluster[early].ctl("health").stdout == "SERVING\n"
    pool.team(CPU, 2, cluster).place(early, early).join(Shape(2)).round()

    ranks = pool.team(CPU, 2, cluster)
    waiting = ranks.only(early).start(lambda me: me.join(Shape(2)).round())
    ranks.until_waiting_for(late)
    cluster.restart(late)
    ranks.place(0, 1).only(late).join(Shape(2)).round()
    waiting.result()
    until(lambda: not cluster[early].peers("unreachable"), "the fault is forgotten")


def test_a_daemon_that_finds_itself_is_not_its_own_peer(pool):
    cluster = pool.daemon(nodes=2)
    ports = [address.rpartition(":")[2] for address in cluster.addresses]
    aliases = [f"[::ffff:127.0.0.1]:{port}" for port in ports]
    cluster.restart(0, flags=("--peers", ",".join(cluster.addresses + aliases)))
    pool.team(CPU, 2, cluster).join(Shape(2)).round()
    assert [peer["node"] for peer in cluster[0].peers()] == ["node-1"]
    assert "peer node-0" not in cluster[0].log()


def test_it_is_enough_that_one_of_two_daemons_lists_the_other(pool):
    cluster = pool.daemon(*SHORT_GRACE, nodes=2)
    cluster.restart(1, flags=("--peers", cluster.addresses[1]))
    ranks = pool.team(CPU, 4, cluster).join()
    ranks.round()
    assert [len(daemon.peers()) for daemon in cluster.daemons] == [1, 1]


def test_a_peer_that_runs_without_peers_is_shown_as_that(daemon):
    with Daemon("--peers", daemon.address) as caller:
        assert refusal(caller, "unreachable") == "it runs without --peers"
    assert daemon.status()["peers"] == []


@pytest.mark.parametrize(("flags", "first"), [((), "is stream"), (UCX, "of 262144 and 262144")])
def test_a_peer_with_another_tcp_transport_is_refused_by_both_sides(pool, flags, first):
    sizes = {"UCX_TCP_TX_SEG_SIZE": "64K", "UCX_TCP_RX_SEG_SIZE": "64k"}
    cluster = pool.daemon(nodes=2, each={0: {"flags": flags}, 1: {"flags": UCX, "env": sizes}})
    for daemon in cluster.daemons:
        assert first in refusal(daemon) and "UCX with segments of 65536" in refusal(daemon)
    pool.team(CPU, 2, cluster).run(join_alone)
    assert cluster[0].log().count("is refused") == 1


@pytest.mark.parametrize("shares", [[], [share(shape=[1])]], ids=["idle", "other_shares"])
def test_a_peer_of_another_protocol_version_is_refused_with_both_versions(visited, shares):
    cluster, visitor = visited
    reply = visitor.sync(version="9.0.0", protocol=VERSION + 1, shares=shares)
    reason = refusal(cluster[0])
    words = "9.0.0", f"version {VERSION + 1}", f"with {VERSION}", reply.version
    assert all(word in reason for word in words)


def test_a_peer_may_have_groups_that_this_daemon_cannot_read(pool, visited):
    def body(me):
        with fails("mismatch", "dtype", 99, "bfloat16"):
            me.join(Shape(2), name="visiting")

    cluster, visitor = visited
    shares = [share(shape=shape_words(dtype=99))]
    daemon = visitor.sync(shares=shares).daemon
    waiting = pool.team(CPU, 1, cluster).start(body)

    def answer():
        visitor.sync(shares=shares, addressee=daemon, heard=visitor.sync().serial)
        return waiting.done()

    until(answer, "the rank hears of it")
    waiting.result()
    assert "visitor" in [peer["node"] for peer in cluster[0].peers()]


def test_an_ending_that_this_daemon_has_no_name_for_is_a_lost_rank(pool, visited):
    def body(me):
        with fails("rank_lost", "a new?cause"):
            me.join(Shape(2), name="visiting")

    cluster, visitor = visited
    waiting = pool.team(CPU, 1, cluster).start(body)
    (ours,) = until(lambda: visitor.sync().shares, "the rank has come")
    ended = share(status=4000, cause="a new\x1bcause", partners=[ours.id], partner_revisions=[0])
    visitor.sync(shares=[ended])
    waiting.result()


def test_a_late_message_does_not_revive_a_peer_that_has_stopped(visited):
    cluster, visitor = visited
    visitor.sync(serial=1)
    visitor.sync(serial=3, stopping=True)
    visitor.sync(serial=2)
    assert "visitor" not in [peer["node"] for peer in cluster[0].peers()]


def test_a_peer_that_was_given_up_is_asked_to_ship_again_when_it_returns(pool):
    cluster = pool.daemon("--grace-period", "200ms", "--peers", "127.0.0.1", listen="127.0.0.1:0")
    with Visitor(cluster[0]) as visitor:
        before = visitor.sync().resets
        until(lambda: not cluster[0].peers(), "it is given up")
        assert visitor.sync().resets > before


BAD_STATES = [
    ({"daemon": 0}, "id is missing"),
    ({"node": ""}, "node's name"),
    ({"node": "a\nb"}, "0x0a"),
    ({"version": "v" * 5000}, "5000 bytes"),
    ({"rails": []}, "rails"),
    ({"rails": [{"device": "lo"}]}, "rails"),
    ({"rails": [{"device": "a\x1b", "address": b"x"}]}, "device"),
    ({"rails": [{"device": "lo", "address": b"x"}] * 2}, "rails"),
    ({"rails": [{"device": "a", "rdma": True, "address": b"x"}] * 500}, "rails"),
    ({"shares": [share(name="")]}, "group's name"),
    ({"shares": [share(shape=[2])]}, "wrong length"),
    ({"shares": [share(joined_ns=[])]}, "wrong length"),
    ({"shares": [share(partners=[1])]}, "wrong length"),
    ({"shares": [share(shape=shape_words(ranks=0))]}, "ranks is 0"),
    ({"shares": [share(shape=shape_words(ranks=2**31))]}, "ranks is 2147483648"),
    ({"shares": [share(ranks=[2])]}, "rank is 2"),
    ({"shares": [share(ranks=[0, 0], joined_ns=[1, 1], rails=[0, 0])]}, "rank is 0"),
    ({"shares": [share(rails=[1])]}, "rail is 1"),
    ({"shares": [share(placement=[0])]}, "placement is 1"),
]


def test_a_malformed_sync_is_explained_and_harms_nothing(pool, visited):
    cluster, visitor = visited
    ranks = pool.team(CPU, 4, cluster).join()
    for changes, cause in [*BAD_STATES, (b"\xff" * 20, "not a valid"), (b"", "id is missing")]:
        with pytest.raises(grpc.RpcError) as error:
            visitor.send(changes) if isinstance(changes, bytes) else visitor.sync(**changes)
        assert error.value.code() == grpc.StatusCode.INVALID_ARGUMENT, cause
        assert cause in error.value.details()
    assert [peer["node"] for peer in cluster[0].status()["peers"]] == ["node-1"]
    ranks.round()


def test_an_idle_daemon_with_peers_is_cheap(pool):
    def usage():
        return cpu_seconds(cluster[0].pid), memory_kib(cluster[0].pid)["VmRSS"] << 10

    with reserved_ports(1) as absent:
        cluster = pool.daemon(nodes=4)
        cluster.restart(0, flags=("--peers", ",".join(cluster.addresses + absent)))
        until(lambda: len(cluster[0].peers()) == 3, "peers have met")
        seconds, resident = usage()
        began = time.monotonic()
        time.sleep(3)
        spent, grown = (now - then for now, then in zip(usage(), (seconds, resident), strict=True))
    print(f"{spent:.2f} s of CPU in 3 s, with {resident >> 10} KiB resident")
    assert spent < 0.1 * (time.monotonic() - began)
    assert grown < 8 << 20
