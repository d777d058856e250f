"""All-reduce: the same bits on every rank, device and executor, however the call is cut."""

import itertools

import numpy as np
import pytest

from harness.arrays import MEMORIES
from harness.collectives import OPS, AllReduce
from harness.rank import refused_by
from harness.reference import DTYPES, Shape
from harness.targets import cpu_only

# So small that a parcel holds little more than exchange_bytes.
TINY = {"experts": 1, "top_k": 1, "hidden": 1, "max_tokens": 1}


@pytest.mark.sanitize
def test_every_dtype_and_op_in_one_step_and_in_several(team):
    def body(me):
        group = me.join(Shape(3, **TINY), exchange_bytes=8192)
        cases = itertools.product((1031, 13001), DTYPES, OPS)
        for i, (count, dtype, op) in enumerate(cases):
            AllReduce(group, count, dtype, op, i % 3 == 0, MEMORIES[i // 3]).run().verify()

    team(3).run(body)


def test_a_long_vector_keeps_every_block_busy(team):
    def body(me):
        group = me.join()
        AllReduce(group, 1_200_001, memory="daemon").run().verify_against_float64()
        AllReduce(group, 200_000, "bfloat16", memory="ordinary").run().verify_against_float64()
        AllReduce(group, 0).run().verify()

    team().run(body)


@cpu_only
@pytest.mark.parametrize("ranks", [1, 2, 3, 5])
def test_lengths_around_every_cut(team, ranks):
    def body(me):
        group = me.join(Shape(ranks, depth=1 + ranks % 3, **TINY), exchange_bytes=130)
        edges = (2, 8, 32, 64, 32 * ranks, 64 * ranks, 192 * ranks)
        for count in sorted({edge + step for edge in edges for step in (-2, -1, 0, 1)}):
            for dtype in DTYPES:
                AllReduce(group, count, dtype, in_place=count % 2).run().verify_against_float64()
                AllReduce(group, count, dtype, "max").run().verify()

    team(ranks).run(body)


def test_nans_infinities_zeros_and_subnormals(team):
    def body(me):
        group = me.join(Shape(3))
        for dtype, infinity in zip(DTYPES, (0x7F80, 0x7C00, 0x7F800000), strict=True):
            width = np.dtype(DTYPES[dtype]).itemsize
            magnitudes = [0, 1, infinity // 2, infinity - 1, infinity, infinity + 1]
            values = magnitudes + [bits | 1 << 8 * width - 1 for bits in magnitudes]
            terms = np.array(list(itertools.product(values, repeat=3)), f"u{width}").T.copy()
            for op in OPS:
                operation = AllReduce(group, terms.shape[1], dtype, op)
                operation.load(terms.view(DTYPES[dtype])).run().verify()

    team(3).run(body)


@cpu_only
@pytest.mark.parametrize(
    "count, exchange_bytes, operations",
    [(0, 0, 1), (131072, 0, 1), (131073, 0, 2), (16, 79, 1), (17, 79, 2), (64, 79, 2), (65, 79, 4)],
)
def test_a_call_takes_the_operations_that_the_header_says(team, count, exchange_bytes, operations):
    ranks = team().join(exchange_bytes=exchange_bytes)
    ranks.run(lambda me: AllReduce(me.group, count).run().verify())
    assert ranks.status()["epoch"] == operations


@cpu_only
def test_bad_calls_send_nothing(team):
    def refuse(me):
        operation = AllReduce(me.group, 100, memory="ordinary")
        call, out = operation.call, operation.output.address
        for field, value, words in [
            ("dtype", 3, ["dtype is 3"]),
            ("op", -1, ["op is -1"]),
            ("count", 2**62, ["count", 2**62]),
            ("in", None, ["in is NULL", 100]),
            ("out", None, ["out is NULL", 100]),
            ("out", out + 2, ["out is not aligned", 4]),
            ("in", out + 396, ["overlap", 396]),
            ("in", out - 4, ["overlap", 4]),
            ("size", 0, ["size is 0"]),
        ]:
            good = getattr(call, field)
            setattr(call, field, value)
            with refused_by(me.group, *words):
                operation.run()
            setattr(call, field, good)

    ranks = team(2).join(Shape(2), exchange_bytes=64)
    ranks.only(1).run(refuse)
    ranks.run(lambda me: AllReduce(me.group, 100).run().verify())
