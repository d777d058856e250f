"""Chosen shapes that reach each path of the kernels, and the arithmetic that they must share."""

import numpy as np
import pytest

from harness.arrays import assert_same_bits
from harness.formats import awkward_values
from harness.operations import Combine, Dispatch
from harness.rank import fails
from harness.reference import (
    DTYPES,
    FORMATS,
    LAYOUTS,
    QUANTISED,
    SCALE_ORDERS,
    Output,
    Shape,
    Traffic,
)
from harness.targets import cpu_only, gpu_only

DAEMON_AND_ORDINARY = ("daemon", "ordinary")


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("hidden", "unaligned"),
    [(2432, False), (333, False), (256, True)],
    ids=["wide", "odd", "offset"],
)
def test_every_format_and_layout(team, dtype, hidden, unaligned):
    def body(me):
        group = me.join(Shape(2, 6, 12, hidden, 9, dtype), sms=2 * me.on_gpu)
        memory = "unaligned_" * unaligned + DAEMON_AND_ORDINARY[me.rank]
        for i, format in enumerate(FORMATS):
            unfolded = i in (1, 3)
            layouts = LAYOUTS[:2] if unfolded else (LAYOUTS[i % 3], LAYOUTS[(i + 2) % 3])
            outputs = [
                Output(
                    layout, None, i % 2, 4 * (layout == "by_expert"), SCALE_ORDERS[(i + rank) % 3]
                )
                for rank, layout in enumerate(layouts)
            ]
            # Tokens get from 1 to 12 choices, since sums are specialised by their length.
            traffic = group.traffic(i, tokens=(9, 7), empty=0, weighted=not unfolded)
            for ids in traffic.ids:
                for token, choices in enumerate([12, 1, 2, 0, 4, 7]):
                    ids[token, choices:] = -1
            traffic.ids[0][0] %= 3
            traffic = traffic.but(format=format, given_words=5, outputs=outputs)
            operations = group.prepare(traffic, unfolded, i % 3, memory, strides=(1, 11))
            for operation in operations:
                if i < 3:
                    operation.run()
                else:
                    operation.publish().collect()
            for operation in operations:
                operation.verify()

    team(2).run(body)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "shape",
    [
        pytest.param(Shape(2, 4096, 32, 8, 150, placement=(1,) * 4096), id="one_rank_has_all"),
        pytest.param(Shape(2, 3000, 3, 24, 2500, "float16"), id="many_tokens"),
        pytest.param(Shape(1, 1, 1, 1, 1, "float32", depth=1), id="smallest"),
    ],
)
def test_counts_repeat_and_combine_at_the_extremes(team, shape):
    def body(me):
        group = me.join(shape, sms=3 * me.on_gpu)
        traffic = group.traffic(tokens=shape.max_tokens, empty=0, weighted=False)
        first = Dispatch(group, traffic, id_type="int64")
        first.publish().verify_counts().collect().verify()
        repeat = Dispatch(group, traffic.but(seed=1, format="fp8"), repeat=first)
        repeat.run().verify()
        Combine(repeat, unfolded=True).run().verify()

    team(shape.ranks).run(body)


@pytest.mark.parametrize(
    ("shape", "format", "output"),
    [
        (
            Shape(2, 64, 8, 7168, 16),
            "fp8",
            Output("by_expert_padded", 32, scale_order="column_major"),
        ),
        (Shape(2, 64, 8, 7168, 96), "fp8_ue8m0", Output("by_token")),
        (Shape(2, 8, 2, 1024, 3000), "plain", Output(alignment=128)),
        (Shape(2, 4, 2, 32768, 5, "float32"), "fp8_pow2", Output()),
        (Shape(2, 4, 1, 8, 65536), "plain", Output()),
    ],
    ids=["decode", "prefill", "long_batch", "widest_row", "most_tokens"],
)
def test_large_shapes(team, shape, format, output):
    def body(me):
        group = me.join(shape)
        traffic = group.traffic(tokens=shape.max_tokens, empty=0, format=format, outputs=[output])
        group.round(traffic, memory=DAEMON_AND_ORDINARY[me.rank])

    team(2).run(body)


@pytest.mark.sanitize
@pytest.mark.parametrize("layout", LAYOUTS)
def test_rows_past_the_capacity_are_dropped_and_their_tokens_are_nan(team, layout):
    def body(me):
        group = me.join(Shape(2, 6))
        for unfolded, capacity in [(False, 5), (layout != "by_token", 3), (False, 0)]:
            small = Output(layout, capacity, alignment=4 * (layout == "by_expert"))
            traffic = group.traffic(capacity, tokens=12, weighted=not unfolded, format="fp8")
            traffic = traffic.but(outputs=(small, Output()))
            dispatch, combine = group.prepare(traffic, unfolded)
            if me.rank == 0:
                with fails("capacity", traffic.arrivals(0).needed, capacity):
                    dispatch.run()
                    group.wait()
            else:
                dispatch.run()
            dispatch.verify()
            combine.run_and_hear_of_drops().verify()
        group.round()

    team(2).run(body)


def test_a_small_collect_after_counts_is_refused_and_drops_nothing(team):
    def body(me):
        dispatch, combine = me.join(Shape(2)).prepare()
        dispatch.publish().verify_counts()
        needed = dispatch.output.capacity
        dispatch.output.capacity -= 1
        with fails(("invalid", "capacity"), needed, needed - 1):
            dispatch.collect()
        dispatch.output.capacity += 1
        dispatch.collect().verify()
        combine.run().verify()

    team(2).run(body)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("unfolded", [False, True], ids=["folded", "unfolded"])
def test_sums_run_in_the_documented_order(team, dtype, unfolded):
    """Weights that are powers of two make each fused multiply-add a plain float32 addition."""

    def body(me):
        shape = Shape(3, 12, 7, 264, dtype=dtype)
        group = me.join(shape)
        traffic = group.traffic(tokens=20, weighted=not unfolded)
        rng = np.random.default_rng(0)
        for weights in traffic.weights:
            weights[:] = rng.choice([-1, 1], weights.shape) * 2.0 ** rng.integers(
                -9, 3, weights.shape
            )
        ids, weights = traffic.ids[me.rank], traffic.weights[me.rank]

        def add_choices(total, chosen):
            for k in range(shape.top_k):
                rows = traffic.expert(ids[:, k], traffic.rows(me.rank)).astype(np.float32)
                total += np.where(chosen[:, k, None], rows * weights[:, k, None], np.float32(0))
            return total

        total = np.zeros((20, shape.hidden), np.float32)
        for bias in traffic.biases(me.rank, 2):
            total += bias.astype(np.float32)
        if unfolded:
            add_choices(total, ids >= 0)
        else:
            for rank in range(shape.ranks):
                partial = add_choices(np.zeros_like(total), np.isin(ids, shape.local_experts(rank)))
                total += shape.cast(partial).astype(np.float32)
        got = group.round(traffic, unfolded=unfolded, biases=2)["combined rows"]
        assert_same_bits("the sums", got, shape.cast(total))

    team(3).run(body)


def awkward_results(me, dtype, hidden):
    group, results = me.join(Shape(2, 6, 5, hidden, 48, dtype)), {}
    for i, format in enumerate(("plain", *QUANTISED)):
        unfolded = i % 2 == 1
        traffic = Traffic.random(
            group.shape, i, 48, weighted=not unfolded, format=format, values=awkward_values
        )
        for weights in traffic.weights:
            weights[2:8, 0] = np.nan, np.inf, -0.0, 0.0, 1e-42, -1e30
        traffic = traffic.but(outputs=(Output(), Output(LAYOUTS[2 - unfolded])))
        memory = DAEMON_AND_ORDINARY[me.rank]
        for operation in group.prepare(traffic, unfolded, i % 3, memory):
            operation.run()
            group.wait()
            results |= {f"{name} ({format})": got for name, got in operation.result().items()}
    return results


def assert_teams_give_the_same_bits(teams, dtype, hidden):
    first, second = (each.run(lambda me: awkward_results(me, dtype, hidden)) for each in teams)
    for ours, theirs in zip(first, second, strict=True):
        assert ours.keys() == theirs.keys()
        for name in ours:
            assert_same_bits(name, ours[name], theirs[name])


@gpu_only
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("hidden", [640, 201])
def test_gpu_and_cpu_give_the_same_bits(pool, team, dtype, hidden):
    assert_teams_give_the_same_bits([team(2), pool.team("cpu-daemon", 2)], dtype, hidden)


@cpu_only
@pytest.mark.parametrize("dtype", DTYPES)
def test_simd_and_portable_kernels_give_the_same_bits(pool, team, dtype):
    portable = pool.daemon("--cpu-kernels", "portable")
    assert_teams_give_the_same_bits([team(2), team(2, portable)], dtype, 713)


@gpu_only
def test_windows_in_pinned_host_memory(pool, team):
    def body(me):
        group = me.join(Shape(2, hidden=1024))
        for i, format in enumerate(FORMATS):
            traffic = group.traffic(i, tokens=40, format=format, weighted=i % 2 == 0)
            group.round(traffic, unfolded=i % 2 == 1)

    ranks = team(2, pool.daemon("--gpu-windows", "host", "--gpu-path", "auto"))
    ranks.run(body)
    assert ranks.status()["windows"] == "pinned_host"
