"""Seeded random shapes, routings and ways of calling, against the reference."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from harness.operations import Combine, Dispatch
from harness.reference import DTYPES, FORMATS, LAYOUTS, Output, Shape, Traffic, ceil_div

SEEDS = int(os.environ.get("EXPERTD_TEST_SEEDS", 48))
ELEMENTS = 1_500_000  # In all the rows of one dispatch, which bounds the reference's time.


def pick(rng, *values):
    return values[rng.integers(len(values))]


def random_shape(rng):
    ranks = pick(rng, 1, 2, 2, 2, 3, 3, 4, 5)
    experts = pick(rng, 1, 3, 16, 64, int(rng.integers(1, 300)), int(rng.integers(300, 4097)), 4096)
    top_k = pick(rng, 1, 2, 8, 32, int(rng.integers(1, 9)), int(rng.integers(1, 33)))
    step, most = pick(rng, (1, 40), (1, 1500), (8, 16), (8, 896), (128, 8), (128, 56), (512, 14))
    hidden = step * int(rng.integers(1, most + 1))
    tokens = min(pick(rng, 1, 9, 130, 700, 3000, 3000), ELEMENTS // (ranks * top_k * hidden) + 2)
    hosts = rng.choice(ranks, rng.integers(1, ranks + 1), replace=False)
    placement = pick(rng, None, tuple(rng.choice(hosts, experts).tolist()))
    dtype, depth, folded_only = pick(rng, *DTYPES), int(rng.integers(1, 9)), pick(rng, 0, 0, 0, 1)
    return Shape(ranks, experts, top_k, hidden, tokens, dtype, placement, depth, folded_only)


def with_random_rows_and_outputs(rng, traffic):
    shape = traffic.shape
    outputs = []
    for rank in range(shape.ranks):
        layout = pick(rng, *LAYOUTS[: 3 if traffic.weighted else 2])
        alignment = pick(rng, 0, 1, 3, 8, 128) if layout == "by_expert" else 0
        spare, column_major = pick(rng, 0, 0, 1, 5), pick(rng, False, True)
        output = Output(layout, None, spare, alignment, column_major, pick(rng, "int32", "int64"))
        if traffic.but(outputs=(output,)).arrivals(rank).rows * shape.hidden > 2 * ELEMENTS:
            output = Output()
        outputs.append(output)
    return traffic.but(
        seed=int(rng.integers(2**31)),
        format=pick(rng, "plain", *FORMATS),
        given_words=int(rng.integers(1, min(ceil_div(shape.hidden, 4), 100) + 1)),
        outputs=tuple(outputs),
    )


def random_traffic(rng, shape):
    most = shape.max_tokens
    traffic = Traffic.random(
        shape,
        int(rng.integers(2**31)),
        tokens=[
            pick(rng, 0, most, most, *rng.integers(most + 1, size=3)) for _ in range(shape.ranks)
        ],
        empty=pick(rng, 0, 0, 0.1, 0.7),
        pool=pick(rng, None, None, rng.choice(shape.experts, 3)),
        weighted=bool(shape.folded_only) or pick(rng, True, False),
    )
    return with_random_rows_and_outputs(rng, traffic)


def run_in_flight(me, rng, operations):
    """Each rank chooses for itself which operations to split, and how to collect those."""
    halves = []
    for operation in operations:
        if pick(rng, True, False):
            operation.run()
        else:
            halves.append(operation.publish())
    rng.shuffle(halves)
    with ThreadPoolExecutor(8) as threads:
        collects = []
        for operation in halves:
            if isinstance(operation, Dispatch) and pick(rng, True, False):
                operation.verify_counts()
            stream = pick(rng, None, None, me.device.other_stream)
            if pick(rng, True, False, False):
                collects.append(threads.submit(operation.collect, stream))
            else:
                operation.collect(stream)
        for collect in collects:
            collect.result()
    me.group.wait(me.device.other_stream)
    for operation in operations:
        operation.verify()


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_program(team, seed):
    def program(me):
        shared, own = np.random.default_rng(seed), np.random.default_rng([seed, 1 + me.rank])
        shape = random_shape(shared)
        group = me.join(shape, sms=pick(shared, 0, 0, 1, 2, 7) if me.on_gpu else 0)

        def dispatch(traffic, repeat=None):
            tokens, words = traffic.tokens(me.rank), traffic.scale_words
            strides = pick(own, None, (1, tokens + 3), (2 * words + 1, 2))
            id_type, optional = pick(own, "int32", "int64"), pick(own, True, True, True, False)
            return Dispatch(group, traffic, None, id_type, strides, repeat, optional)

        def combine(of):
            unfolded = not of.traffic.weighted and pick(shared, True, True, True, False)
            return Combine(of, unfolded, biases=pick(own, 0, 0, 1, 2))

        count = shape.depth if shape.max_tokens < 10 and shape.hidden < 1500 else 2
        dispatches = [
            dispatch(random_traffic(shared, shape)) for _ in range(min(count, shape.depth))
        ]
        run_in_flight(me, own, dispatches)
        shared.shuffle(dispatches)
        run_in_flight(me, own, [combine(each) for each in dispatches])

        first = dispatches[0]
        repeat = dispatch(with_random_rows_and_outputs(shared, first.traffic), repeat=first)
        run_in_flight(me, own, [repeat] + [combine(each) for each in dispatches[1:2]])
        assert repeat.handle.value == first.handle.value
        run_in_flight(me, own, [combine(repeat)])

    team(random_shape(np.random.default_rng(seed)).ranks).run(program)
