"""Large CPU calls, whose rows several threads share. scripts/test-threads runs this under TSan."""

import os
from dataclasses import replace
from functools import partial

import pytest

from harness.collectives import AllReduce, Exchange, ring
from harness.daemon import thread_names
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
        (1, {}, Output("by_expert_padded", scale_order="column_major"), "fp8"),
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


def copy_in_a_child(me, body):
    """Whether the child, which starts with no helper, then has one."""
    if not (child := os.fork()):
        status = 2
        try:
            me.name += f"-{os.getpid()}"
            body(me)
            status = int("expertd-copy" in thread_names(os.getpid()))
        finally:
            os._exit(status)
    return {0: False, 1: True}[os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])]


def large_round(me, output=None):
    group = me.join(replace(SHAPE, ranks=1, max_tokens=1001), hidden=SHAPE.hidden + 1024)
    # Its scales too are over 2 MiB, and expert 0 has no rows.
    fields = dict(format="prequantised", given_words=200, pool=list(range(1, 12)))
    traffic = group.traffic(tokens=1001, outputs=(output or Output(),), **fields)
    group.round(traffic, memory="unaligned_ordinary")


two_cores = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="it needs two cores")


@two_cores
@pytest.mark.parametrize(
    "output",
    [
        Output("by_expert", alignment=8, scale_order="column_major"),
        Output("by_expert_padded", spare=3, scale_order="column_major"),
        Output("by_token", spare=3),
    ],
    ids=lambda output: output.layout,
)
def test_the_library_shares_its_copies_of_ordinary_memory(pool, output):
    ranks = pool.team(CPU, 1, pool.daemon(*THREADS, nodes=1))
    assert ranks.run(lambda me: copy_in_a_child(me, partial(large_round, output=output))) == [True]


@two_cores
def test_a_forked_child_starts_helpers_of_its_own(pool):
    def body(me):
        large_round(me)
        return copy_in_a_child(me, large_round)

    assert pool.team(CPU, 1, pool.daemon(*THREADS, nodes=1)).run(body) == [True]


@pytest.mark.parametrize(("cores", "threads"), [(1, 3), (None, 1)])
def test_copies_keep_within_the_rank_s_cores_and_the_daemon_s_limit(pool, cores, threads):
    def body(me):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
        large_round(me)

    ranks = pool.team(CPU, 1, pool.daemon("--cpu-threads", str(threads), nodes=1))
    assert ranks.run(lambda me: copy_in_a_child(me, body)) == [False]
