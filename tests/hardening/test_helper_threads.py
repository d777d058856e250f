"""Large CPU calls, whose rows several threads share. scripts/test-threads runs this under TSan."""

from dataclasses import replace
from functools import partial

import pytest

from harness.collectives import AllReduce, Exchange, ring
from harness.nodes import CPU
from harness.operations import Combine, Dispatch
from harness.pool import until
from harness.reference import Output, Shape

THREADS = "--cpu-threads", "3"
# Every step moves over 2 MiB, even in a chunk.
SHAPE = Shape(3, experts=12, top_k=3, hidden=4096, max_tokens=400, dtype="float32")


def helpers(daemon):
    return daemon.thread_names().count("cpu-helper")


def run_with_helpers(ranks, body):
    running = ranks.start(body)
    for daemon in ranks.daemon.daemons:
        until(partial(helpers, daemon), "it has helpers")
    running.result(120)


def test_helpers_come_for_large_calls_only_and_go_when_idle(pool):
    cluster = pool.daemon(*THREADS, nodes=1)
    ranks = pool.team(CPU, 1, cluster).join(replace(SHAPE, ranks=1))
    ranks.run(lambda me: bool(me.group.round(me.group.traffic(tokens=8))))
    assert helpers(cluster[0]) == 0
    run_with_helpers(ranks, lambda me: bool(me.group.round(me.group.traffic(tokens=400))))
    assert helpers(cluster[0]) <= 2
    until(lambda: helpers(cluster[0]) == 0, "they have ended")


@pytest.mark.parametrize(
    ("nodes", "options", "output", "format"),
    [
        (1, {}, Output("by_expert_padded", column_major=True), "fp8"),
        (1, {"in_place_bytes": 64 << 20}, Output("by_token"), "plain"),
        (2, {"unfolded": True}, Output("by_expert", alignment=8), "plain"),
        (2, {"node_folding": True}, Output("by_expert"), "plain"),
        (2, {"memory_budget": 1 << 40, "max_tokens": 350, "on_failure": 1}, Output(), "plain"),
    ],
    ids=["scales", "in place", "unfolded", "node folding", "chunks"],
)
def test_rows_are_right(pool, nodes, options, output, format):
    def body(me):
        fields = dict(options, hidden=SHAPE.hidden + 64)  # Room for side data.
        unfolded, shape = fields.pop("unfolded", False), SHAPE
        if fields.pop("node_folding", False):
            shape = replace(SHAPE, folded_only=1, folded_nodes=seats)
        group = me.join(shape, **fields)
        traffic = group.traffic(
            tokens=[400, 390, 380], outputs=(output,), format=format, weighted=not unfolded
        )
        dispatch = Dispatch(group, traffic.but(extra_bytes=12))
        dispatch.run().verify()
        Combine(dispatch, unfolded, 1, None, "in_place_bytes" in fields, 4).run().verify()

    ranks = pool.team(CPU, SHAPE.ranks, pool.daemon(*THREADS, nodes=nodes))
    seats = tuple(map(ranks.sockets.index, ranks.sockets))
    run_with_helpers(ranks, body)


def test_collectives_are_right(pool):
    def body(me):
        group = me.join(Shape(3), exchange_bytes=4 << 20)
        for op in "sum", "max":
            AllReduce(group, 3_000_001, op=op).run().verify()
        Exchange(group, ring(3, 3_000_001)).run().verify()

    run_with_helpers(pool.team(CPU, 3, pool.daemon(*THREADS, nodes=1)), body)
