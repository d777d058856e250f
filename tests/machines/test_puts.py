"""Rows that are put into mirrors, on made-up RDMA ports whose messages overtake their puts."""

import signal

import pytest

from harness.build import preload
from harness.network import private_network
from harness.nodes import CPU
from harness.pool import until
from harness.rank import fails
from harness.reference import Shape
from harness.restarts import PATIENT, until_it_advances

HELD = "holding a put"


@pytest.fixture
def cluster(pool):
    env = preload("verbs", "pretend_rdma", "late_puts", MOCK_VERBS="ib0", PRETEND_ON="eth0")
    with private_network(2) as network:
        yield pool.daemon(*PATIENT, nodes=2, network=network, env=env)
        pool.end_test()


def rounds(me, count=4):
    for seed in range(count):
        me.group.round(me.group.traffic(seed, tokens=100))


@pytest.mark.parametrize(
    "shape, fields",
    [
        (Shape(hidden=2048), {}),
        (Shape(hidden=7168, depth=1), {"memory_budget": 5 << 20, "exchange_bytes": 16}),
        (Shape(hidden=2048, folded_only=1, folded_nodes=(0, 0, 1, 1)), {}),
    ],
    ids=["whole", "chunks", "folded"],
)
def test_rows_count_only_once_their_flag_has_landed(pool, cluster, shape, fields):
    pool.team(CPU, 4, cluster).join(shape, **fields).run(rounds)
    for daemon in cluster.daemons:
        assert daemon.log().count(HELD) >= 20
        assert daemon.peers()[0]["resets"] == 0


def test_a_group_that_masks_is_never_put_to(pool, cluster):
    pool.team(CPU, 4, cluster).join(Shape(hidden=2048), on_failure=1).run(rounds)
    assert cluster[0].peers()[0]["transport"] == "rdma" and HELD not in cluster.log()


def test_a_group_that_ends_in_mid_flight_goes_without_a_reset(pool, cluster):
    def body(me):
        with fails("rank_lost"):
            rounds(me, 10**6)

    ranks = pool.team(CPU, 4, cluster, fresh=True).join(Shape(hidden=2048))
    survivors, _ = ranks.without(3).start(body), ranks.only(3).start(body)
    until_it_advances(ranks, 6)
    ranks.workers[3].signal(signal.SIGKILL)
    survivors.result()
    ranks.without(3).run(lambda me: me.close())
    for daemon in cluster.daemons:
        until(lambda daemon=daemon: not daemon.status()["groups"], "the group is gone")
        assert daemon.peers()[0]["resets"] == 0


def test_a_daemon_s_successor_gives_and_gets_new_grants(pool, cluster):
    ranks = pool.team(CPU, 4, cluster).join(Shape(hidden=2048))
    ranks.run(rounds)
    cluster[1].replace(signal.SIGKILL)
    before = [daemon.log().count(HELD) for daemon in cluster.daemons]
    ranks.run(rounds)
    for daemon, count in zip(cluster.daemons, before, strict=True):
        assert daemon.log().count(HELD) >= count + 10
