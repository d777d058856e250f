"""Groups that form across daemons, with no coordinator to settle their races."""

import pytest

import expertd
from harness.build import preload
from harness.nodes import CPU
from harness.peer import Visitor
from harness.pool import until
from harness.rank import fails, rounds_as_threads
from harness.reference import Shape
from harness.targets import takes_the_cores


@pytest.fixture
def placed(pool):
    """Makes a team over three daemons, given each rank's node."""
    cluster = pool.daemon(nodes=3)
    return lambda *nodes: pool.team(CPU, len(nodes), cluster).place(*nodes).until_linked()


def mismatched(me):
    with fails("mismatch", "hidden", 64, 128):
        me.join(Shape(hidden=128 if me.rank == 3 else 64), join_timeout_ms=20_000)


@takes_the_cores
def test_64_ranks_on_16_daemons(pool):
    cluster = pool.daemon("--grace-period", 60, nodes=16)
    sockets = [cluster.socket_for(rank, 64) for rank in range(64)]
    pool.team(CPU, 1, cluster).run(lambda me: rounds_as_threads(me, sockets, 60_000), timeout=120)
    for daemon in cluster.daemons:
        assert [int(peer["bytes_received"]) > 0 for peer in daemon.peers()] == [True] * 15
    until(lambda: not any(cluster.groups()), "the group is gone")


@pytest.mark.parametrize("nodes", [(0, 1, 1, 1, 1, 1), (2, 0, 2, 1, 2, 0, 2)], ids=str)
def test_nodes_may_have_different_numbers_of_ranks(placed, nodes):
    def body(me):
        group = me.join(Shape(len(nodes), 23, hidden=1024))
        for seed in range(4):
            unfolded = seed % 2 == 1
            group.round(group.traffic(seed, tokens=40, weighted=not unfolded), unfolded=unfolded)

    ranks = placed(*nodes)
    ranks.run(body)
    shown = {node["name"]: node["ranks"] for s in ranks.statuses() for node in s["nodes"]}
    assert shown == {f"node-{n}": [r for r, at in enumerate(nodes) if at == n] for n in nodes}


def test_a_rank_that_is_taken_on_another_node_is_refused(placed):
    def impostor(me):
        with fails("busy", "rank 0", "another node"):
            me.join(Shape(2), rank=0)

    ranks = placed(0, 1, 2)
    first = ranks.only(0).start(lambda me: me.join(Shape(2)).round())
    ranks.until_waiting_for(1)
    ranks.only(2).run(impostor)
    ranks.only(1).join(Shape(2)).round()
    first.result()


def test_of_two_processes_that_race_for_a_rank_exactly_one_gets_it(placed):
    def claim(me):
        try:
            me.join(Shape(2), rank=0).round()
        except expertd.Error as error:
            return error.status
        return "ok"

    ranks = placed(0, 1, 2)
    racing = ranks.only(0, 2).start(claim)
    until(racing.done, "one is refused")
    ranks.only(1).join(Shape(2)).round()
    assert sorted(racing.result()) == ["busy", "ok"]


def test_a_name_that_is_in_use_on_other_nodes_is_refused_until_it_is_free(placed):
    def stranger(me):
        with fails("busy", "rank 1", "another node"):
            me.join(Shape(2), rank=1)
        with fails("busy", "rank 2", "full"):
            me.join(Shape(3))

    ranks = placed(0, 1, 2)
    ranks.only(0, 1).join(Shape(2))
    ranks.only(2).run(stranger)
    ranks.only(0, 1).round()
    ranks.run(lambda me: me.close())
    ranks.join(Shape(3)).round()


def test_a_mismatch_across_nodes_reaches_a_latecomer_on_a_third(placed):
    ranks = placed(0, 0, 2, 1)
    ranks.without(2).run(mismatched)
    ranks.only(2).run(mismatched)
    ranks.join().round()


def test_a_mismatch_that_is_repeated_is_reported_each_time(placed):
    ranks = placed(0, 0, 2, 1)
    for attempt in range(4):
        early = ranks.only(0, 2).start(mismatched)
        ranks.until_waiting_for(1, 3)
        ranks.only(3).run(mismatched)
        early.result()
        until(lambda: not any(ranks.daemon.groups()), f"attempt {attempt} is over")


def test_a_rank_that_dies_while_others_are_missing_is_replaced_from_another_node(placed):
    ranks = placed(0, 1, 0, 2)
    first = ranks.only(0).start(lambda me: me.join(Shape(3)).round())
    ranks.only(1).start(lambda me: me.join(Shape(3)))
    ranks.until_waiting_for(2)
    ranks.workers[1].kill()
    ranks.until_waiting_for(1, 2)
    replacement = ranks.only(3).start(lambda me: me.join(Shape(3), rank=1).round())
    ranks.only(2).join(Shape(3)).round()
    first.result()
    replacement.result()


@pytest.mark.parametrize("moving", [False, True], ids=["in_place", "moving"])
def test_many_quick_joins_under_one_name(placed, moving):
    ranks = placed(0, 1, 2, 0)
    sockets = [daemon.socket for daemon in ranks.daemon.daemons]

    def body(me):
        for i in range(60):
            socket = sockets[(me.rank + i * moving * (1 + me.rank % 2)) % 3]
            group = me.join(Shape(hidden=8 + 8 * (i % 5)), socket=socket, join_timeout_ms=20_000)
            if i % 3 == 0:
                group.round(i, memory="ordinary")
            group.leave()

    ranks.run(body, timeout=90)
    until(lambda: not any(ranks.daemon.groups()), "the groups are gone")


def test_nodes_that_work_out_different_rounds_refuse_the_join(pool):
    def body(me):
        with fails("mismatch", "round_rows", "node-0", "node-1", "pages"):
            me.join(Shape(2, 2, 1, 256, 8192), memory_budget=12 << 20, exchange_bytes=1024)

    ranks = pool.team(CPU, 2, pool.daemon(nodes=2, each={1: {"env": preload("large_pages")}}))
    ranks.run(body)
    ranks.join(Shape(2)).round()


def test_a_peer_is_sent_only_the_groups_that_have_changed(pool):
    def names(reply):
        return [share.name for share in reply.shares]

    cluster = pool.daemon("--peers", "127.0.0.1:1", nodes=1)
    old, new = (pool.team(CPU, 1, cluster) for _ in range(2))
    old.join(Shape(1))
    with Visitor(cluster[0]) as visitor:
        first = visitor.sync()
        heard = {"addressee": first.daemon, "heard": first.serial}
        assert names(first) == [old.name]
        assert names(visitor.sync(**heard)) == []
        new.join(Shape(1))
        assert names(visitor.sync(**heard)) == [new.name]
        # A peer that has forgotten this daemon is sent all again.
        assert sorted(names(visitor.sync())) == sorted([old.name, new.name])
