"""Memory budgets: calls that stream in chunks."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from budget_tools import LARGE, SMALL_EXCHANGE, budget_between, compare_with_no_budget
from random_cases import random_shape
from test_graph_replay import CapturedRound

import expertd
from harness.collectives import barrier
from harness.rank import fails
from harness.reference import Output, Shape
from harness.restarts import PATIENT, loop_through_kills, steps
from harness.targets import cpu_only, gpu_only, long

# GPU memory comes in 2 MiB, so only long rows or many tokens leave a parcel too small there.
GPU_SHAPES = [
    Shape(2, 16, 2, 7168, 120),
    Shape(3, 5, 3, 4099, 90, "float32", depth=3),
    Shape(2, 300, 8, 3072, 70, "float16", depth=8),
    Shape(4, 3, 1, 8192, 100, "float32", depth=1),
    Shape(2, 64, 2, 256, 3000, depth=4, folded_only=1),
]


def joined_with_chunks(ranks, hidden=4096):
    sockets, on_gpu = ranks.sockets, ranks.target.startswith("cuda")
    shape, share = (
        Shape(3, hidden=8192 if on_gpu else hidden, max_tokens=200),
        0 if on_gpu else 0.02,
    )

    def join(me):
        budget = budget_between(me, sockets, shape, share)
        group = me.join(shape, memory_budget=budget, **SMALL_EXCHANGE)
        assert 0 < group.info().round_rows < shape.max_tokens // 4

    ranks.run(join)
    return ranks


@cpu_only
@pytest.mark.parametrize("seed", range(12))
def test_chunks_give_the_same_bits(team, seed):
    rng = np.random.default_rng([seed, 99])
    shape = random_shape(rng)
    while not 50 < shape.max_tokens < 400 or shape.hidden < 200:  # So that windows are most of it.
        shape = random_shape(rng)
    share = [0, 0.01, 0.1, 0.5][seed % 4]
    assert compare_with_no_budget(team(shape.ranks), shape, seed, share) > 0


@gpu_only
@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.sanitize), 2, 3, 4])
def test_chunks_give_the_same_bits_on_a_gpu(team, seed):
    shape = GPU_SHAPES[seed]
    assert 0 < compare_with_no_budget(team(shape.ranks), shape, seed, 0) < shape.max_tokens


@gpu_only
def test_a_graph_takes_as_many_chunks_as_each_replay_needs(team):
    """Rank 0 replays whole calls and rank 1 halves, while rank 2's tokens decide."""

    def body(me):
        def traffic(seed, last):
            outputs = (Output("by_token", 300),)
            return me.group.traffic(seed, tokens=[2, 70, last], outputs=outputs, format="fp8")

        graph = me.rank < 2 and CapturedRound(me, traffic(0, 0), halves=me.rank == 1)
        for seed, last in enumerate([0, 200, 100]):
            graph.replay(traffic(seed, last)) if graph else me.group.round(traffic(seed, last))

    joined_with_chunks(team(3)).run(body, timeout=120)


@gpu_only
def test_the_next_publish_follows_a_collect_on_another_stream(team):
    def body(me):
        group = me.group
        first, second = (group.prepare(group.traffic(seed, tokens=100))[0] for seed in (1, 2))
        first.publish().collect(me.device.other_stream)
        second.run()
        first.verify(), second.verify()

    joined_with_chunks(team(3)).run(body, timeout=120)


def test_a_call_is_one_operation_however_many_chunks_it_takes(team):
    def body(me):
        group = me.group
        rows = group.info().round_rows
        group.round(group.traffic(tokens=[0, 2 * rows, 1]))
        group.round(group.traffic(tokens=[0, 1, 2 * rows + 1]))

    ranks = joined_with_chunks(team(3))
    ranks.run(body)
    assert ranks.status()["epoch"] == 2 + 2


def test_a_small_output_is_reported_after_the_last_chunk(team):
    def body(me):
        traffic = me.group.traffic(tokens=200, outputs=(Output(capacity=300),))
        dispatch, combine = me.group.prepare(traffic)
        with fails("capacity", 300):
            dispatch.run()
            me.group.wait()
        dispatch.verify(), combine.run_and_hear_of_drops().verify()

    joined_with_chunks(team(3)).run(body)


def test_calls_in_flight_are_collected_in_order(team):
    def body(me):
        group = me.group
        first, second = (group.prepare(group.traffic(seed, tokens=200))[0] for seed in (1, 2))
        if me.rank == 0:
            first.run(), second.run()
        else:
            first.publish()
            with fails("busy", "memory_budget"):
                second.run()
            second.publish()
            for early in (second.collect, second.verify_counts):
                with fails("busy", "in order"):
                    early()
            first.collect()
            with fails("busy", "in order"):
                barrier(group)
            second.verify_counts().collect()
        first.verify(), second.verify()

    joined_with_chunks(team(3)).run(body)


def test_a_rank_that_is_lost_between_chunks_is_named(team, may_kill):
    def lost(me):
        with fails("rank_lost", "rank 2"):
            me.group.round(me.group.traffic(tokens=200))

    ranks = joined_with_chunks(team(3))
    ranks.only(2).run(lambda me: me.group.prepare(me.group.traffic(tokens=200))[0].publish() and 0)
    waiting = ranks.without(2).start(lost)
    ranks.until_waiting_for(2)
    ranks.workers[2].kill()
    waiting.result()


def test_chunks_go_on_through_restarts(pool, team, may_kill, tmp_path):
    def body(me):
        group, outputs = me.group, (Output(capacity=1000),)
        tokens = 50 if me.on_gpu else 200  # Without MPS, each chunk takes several time slices.
        assert tokens > 2 * group.info().round_rows
        dispatch, combine = group.prepare(
            group.traffic(tokens=tokens, outputs=outputs), memory="daemon"
        )
        for step in steps(me, tmp_path):
            dispatch.load(group.traffic(step, tokens=tokens, outputs=outputs))
            combine.load()
            for halves in [False, True] * (1 if me.on_gpu else 4):
                for operation in (dispatch, combine):
                    operation.publish().collect() if halves else operation.run()
                dispatch.release()
            dispatch.verify(), combine.verify()

    cluster = pool.daemon(*PATIENT)
    ranks = joined_with_chunks(team(3, cluster), hidden=512)
    loop_through_kills(ranks, body, tmp_path, 2 if ranks.target.startswith("cuda") else 4)


@cpu_only
def test_budgets_that_differ_or_are_too_small_are_refused(team):
    def body(me):
        with fails("mismatch", "memory_budget", 5 << 30):
            me.join(Shape(2), memory_budget=(5 << 30) + me.rank)
        with fails("no_memory", "memory_budget", "at least"):
            me.join(Shape(2), name=f"{me.name}-small", memory_budget=4096)

    team(2).run(body)


@pytest.mark.parametrize("senders", [1, pytest.param(32, marks=long)])
def test_32_ranks_of_8192_tokens_work_in_512_mib(pool, senders):
    """Each rank's tokens all go to one other, which is the worst routing for a parcel."""

    def rows(rank):
        tokens = 8192 if rank < senders else 3
        return np.random.default_rng(rank).integers(1, 0x7C00, (tokens, 7168), np.uint16)

    def rank(number):
        socket = cluster[number // 8].socket
        with expertd.join("large", rank=number, socket=socket, dtype="float16", **LARGE) as group:
            tokens, source = len(rows(number)), (number - 9) % 32
            x = group.empty((tokens, 7168))
            x.view(np.uint16)[:] = rows(number)
            ids = np.tile(np.arange(8) + (number + 9) % 32 * 8, (tokens, 1))
            batch = group.dispatch(x, ids, layout="by_token")
            assert np.array_equal(batch.rows.view(np.uint16), rows(source))
            assert np.array_equal(
                group.combine(batch.rows, batch).view(np.uint16), x.view(np.uint16)
            )
            return group.round_rows

    cluster = pool.daemon("--grace-period", "120s", nodes=4)
    with ThreadPoolExecutor(32) as threads:
        (round_rows,) = set(threads.map(rank, range(32)))
    assert round_rows < 8192 // 16
