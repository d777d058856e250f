"""Collects that overlap the wire."""

import threading

import pytest

from harness.arrays import POISON, read
from harness.devices import Cuda
from harness.nodes import CPU
from harness.operations import Combine, Dispatch
from harness.pool import until
from harness.rank import fails
from harness.reference import Output, Shape

pytestmark = pytest.mark.parametrize(
    "target", [CPU, pytest.param("cuda-inline", marks=pytest.mark.gpu)]
)

WIDE = {"hidden": 2048, "max_tokens": 512}


def limit(host, rate, burst):
    host.run(f"tc qdisc replace dev eth0 root tbf rate {rate} burst {burst} limit 16m")


def begin_collect(me):
    def collect():
        if isinstance(me.call, Dispatch):
            me.call.verify_counts()
        me.call.collect()
        me.group.wait()

    me.call.publish()
    me.collector = threading.Thread(target=collect)
    me.collector.start()


def share_written(me):
    """Of the rows that need rank 1's."""
    (rows,) = read(me.onlooker, {"rows": next(iter(me.call.outputs.values()))}).values()
    return (
        (rows[len(rows) // 2 * isinstance(me.call, Dispatch) :].view("uint8") != POISON)
        .any(1)
        .mean()
    )


@pytest.fixture
def stalled(network, pool, target):
    """Gives two ranks whose next call brings rank 0 only the first of its rows from rank 1."""

    def prepare(me, combines):
        traffic = me.group.traffic(tokens=512, empty=0, outputs=(Output("by_token"),))
        dispatch, combine = me.group.prepare(traffic, memory="daemon")
        me.call = combine if combines else dispatch
        combines and dispatch.run()
        me.group.wait()
        me.onlooker = me.device if target == CPU else Cuda()  # It has a stream of its own.
        share_written(me)  # Its first read allocates, which would wait for a kernel.

    def stall(combines, grace=60):
        cluster = pool.daemon("--grace-period", grace, "--tcp-streams", 1, nodes=2, network=network)
        ranks = pool.team(target, 2, cluster).join(
            Shape(2, **WIDE), **({} if target == CPU else {"sms": 1})
        )
        ranks.round()
        ranks.run(lambda me: prepare(me, combines))
        limit(network.hosts[1], "80kbit", "1m")
        return ranks

    return stall


@pytest.mark.parametrize("combines", [False, True], ids=["dispatch", "combine"])
def test_counts_and_rows_are_taken_before_the_last_has_landed(network, stalled, combines):
    ranks = stalled(combines)
    ranks.run(begin_collect)
    until(lambda: ranks.only(0).run(share_written)[0] > 0.2, "rows are collected")
    assert ranks.only(0).run(lambda me: share_written(me) < 0.9 and me.collector.is_alive())[0]
    limit(network.hosts[1], "10gbit", "1m")
    ranks.run(lambda me: (me.collector.join(), me.call.verify()) and 0)


def test_a_collect_that_has_begun_fails_if_the_rest_never_comes(stalled, target):
    def collect(me):
        with fails("rank_lost", "node-1"):
            me.call.collect()
            me.group.wait()

    ranks = stalled(True, grace=4)
    ranks.run(lambda me: me.call.publish() and 0)
    ranks.only(0).run(collect)
    if target == CPU:
        assert 0.2 < ranks.only(0).run(share_written)[0] < 0.9
    else:
        (rows,) = ranks.only(0).run(lambda me: me.call.result()["combined rows"])
        assert (rows.view("uint8") == 0xFF).all()


@pytest.mark.usefixtures("each_transport")
def test_every_kind_of_call_is_right_when_its_rows_land_bit_by_bit(network, pool, target):
    def body(me):
        for seed, (nodes, fields, way) in enumerate(
            [
                (None, {}, {}),
                (None, {}, {"unfolded": True, "biases": 1, "extra": 5}),
                (None, {"in_place_bytes": 16 << 20}, {"in_place": True}),
                (None, {"memory_budget": (16 if target == CPU else 20) << 20}, {}),
                ((0, 0, 1, 1), {}, {"unfolded": True, "fp8": True}),
            ]
        ):
            shape = Shape(**WIDE, folded_only=int(bool(nodes)), folded_nodes=nodes)
            group = me.join(shape, name=f"{me.name}-{seed}", **fields)
            traffic = group.traffic(
                seed,
                tokens=[300, 0, 200, 480],
                outputs=(Output(),) if "unfolded" in way else (Output(), Output("by_token")),
                weighted=not way.get("unfolded"),
            )
            dispatch = Dispatch(group, traffic)
            combine = Combine(dispatch, **way)
            dispatch.publish().verify_counts().collect() if seed % 2 else dispatch.run()
            combine.run()
            dispatch.verify(), combine.verify()
            me.close()

    ranks = pool.team(target, 4, pool.daemon(nodes=2, network=network)).place(0, 0, 1, 1)
    for host in network.hosts[:2]:
        limit(host, "500mbit", "128k")
    ranks.run(body)
