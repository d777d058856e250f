"""Daemons on hosts of a private network that loses packets or is cut."""

import signal
import time
from pathlib import Path

import pytest
from link_tools import collect, publish_everything

from harness.happenings import until_logged
from harness.nodes import CPU, SHORT_GRACE, round_fails
from harness.pool import until
from harness.rank import fails
from harness.reference import Shape
from harness.survivor import Survivor


def collect_fails(me):
    with fails("rank_lost", "node-1"):
        collect(me)
    me.close()


def names_of_peers(daemon):
    return [peer["node"] for peer in daemon.peers()]


@pytest.mark.usefixtures("each_transport")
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


@pytest.mark.usefixtures("each_transport")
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


@pytest.mark.parametrize("readmitting", [(), (2, 3), (0, 1, 2, 3)], ids=str)
def test_of_two_equal_sides_only_one_goes_on_once_they_meet_again(network, pool, readmitting):
    def readmit(me):
        me.survivor.readmit(absent=me.survivor.group.masked)

    def told(me):
        with fails("rank_lost", "masked"):
            until(me.survivor.group.check, "the rank has failed", timeout=15)

    ranks = pool.team(CPU, 4, pool.daemon("--grace-period", 2, nodes=2, network=network))
    ranks.run(lambda me: setattr(me, "survivor", Survivor(me, 4)))
    network.cut(0)
    assert ranks.run(lambda me: me.survivor.dispatch(0)) == [[2, 3]] * 2 + [[0, 1]] * 2
    ranks.only(*readmitting).run(readmit)
    network.heal(0)
    ranks.only(2, 3).run(told)
    ranks.until_linked()
    assert ranks.only(0, 1).run(lambda me: me.survivor.round(1)) == [[[2, 3]] * 3] * 2


@pytest.mark.parametrize("streams", [1, 3])
@pytest.mark.parametrize("ending", ["heals", "moves", "freezes"])
def test_a_chunk_that_was_cut_in_the_middle_holds_nothing_up(network, pool, ending, streams):
    flags = "--grace-period", 3 if ending == "freezes" else 15, "--tcp-streams", streams
    peers = ",".join(map(network.address, range(3)))
    cluster = pool.daemon(*flags, "--peers", peers, nodes=2, network=network)
    ranks = pool.team(CPU, 2, cluster).join(Shape(2, hidden=7168, max_tokens=512))
    ranks.run(lambda me: me.group.round(me.group.traffic(tokens=0)))
    sender = network.hosts[1]
    # Small socket buffers, so that the kernel cannot finish the chunk for a frozen daemon.
    sender.run("echo 4096 16384 16384 >/proc/sys/net/ipv4/tcp_wmem")
    sender.run("tc qdisc add dev eth0 root tbf rate 8mbit burst 64k limit 64k")
    before = sender.bytes_sent()
    ranks.run(publish_everything)
    until(lambda: sender.bytes_sent() > before + 300_000, "rows are on their way")
    if ending == "freezes":
        cluster[1].signal(signal.SIGSTOP)
        ranks.only(0).run(collect_fails)
        maps = Path(f"/proc/{cluster[0].pid}/maps")
        until(lambda: not cluster[0].status()["groups"], "the group is gone", 10)
        until(lambda: "mirrors" not in maps.read_text(), "its memory is freed", 10)
        cluster[1].signal(signal.SIGCONT)
        return
    (network.cut_all_but_grpc if ending == "heals" else network.cut)(1)
    sender.run("tc qdisc del dev eth0 root")
    if ending == "heals":
        until_logged(cluster[1], "lost its link")
        network.heal(1)
    else:
        cluster[1].move(network.hosts[2].inside, network.address(2))
    ranks.run(collect)
