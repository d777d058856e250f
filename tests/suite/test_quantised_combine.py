"""A combine whose rows travel as FP8."""

import ml_dtypes
import numpy as np
import pytest

from harness.arrays import assert_same_bits
from harness.cluster import Topology
from harness.formats import awkward_values, dequantise, quantise
from harness.operations import Combine, Dispatch
from harness.rank import fails, refused_by
from harness.reference import DTYPES, Output, Shape

NODES = 0, 1, 1, 0, 1, 2


def through_fp8(shape, rows):
    values = dequantise(*quantise(rows, "fp8_ue8m0"), "fp8_ue8m0", shape.hidden)
    most = float(ml_dtypes.finfo(DTYPES[shape.dtype]).max)
    return shape.cast(np.clip(values, -most, most))


def add(shape, rows):
    with np.errstate(all="ignore"):
        return shape.cast(sum((row.astype(np.float32) for row in rows), np.float32(0)))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("folds", [False, True], ids=["by_rank", "by_node"])
def test_every_source_gets_the_bits_of_the_definition(pool, target, dtype, folds):
    """Each rank has the same tokens for all ranks, in a batch of its own size."""

    def body(me):
        group, tokens = me.join(shape), [30 - 3 * rank for rank in range(6)]
        traffic = group.traffic(tokens=tokens, outputs=(Output("by_token"),))
        traffic = traffic.but(ids=[np.tile(np.arange(6), (count, 1)) for count in tokens])
        rngs = map(np.random.default_rng, range(6))
        answers = [shape.cast(awkward_values(rng, (30, 333))[::-1]) for rng in rngs]
        for rank, rows in enumerate(answers):  # Or nearly all would be NaN.
            rows[4:] = np.nan_to_num(rows[4:].astype(np.float32), posinf=rank, neginf=0)
        combine = Combine(Dispatch(group, traffic).run(), fp8=True)
        combine.rows.write(np.concatenate([answers[me.rank][:count] for count in tokens]))
        combine.publish().collect() if me.rank % 2 else combine.run()
        group.wait()

        terms = [through_fp8(shape, rows) for rows in answers]
        if folds:
            by_node = [[t for t, at in zip(terms, NODES, strict=True) if at == n] for n in range(3)]
            terms = [through_fp8(shape, add(shape, each)) for each in by_node]
        got, wanted = combine.result()["combined rows"], add(shape, terms)[: tokens[me.rank]]
        assert np.array_equal(got.astype(float), wanted.astype(float), equal_nan=True)
        assert np.isfinite(wanted.astype(float)).mean() > 0.2
        return got

    shape = Shape(6, 6, 6, 333, 30, dtype, folded_only=1, folded_nodes=NODES if folds else None)
    pool.topology = Topology(3)
    first, *others = pool.team(target, 6).place(*NODES).run(body)
    for other in others:
        assert_same_bits("the sums", other, first[: len(other)])


def test_side_data_keeps_its_precision(team):
    def body(me):
        group = me.join(Shape(3, hidden=128), hidden=512)
        for unfolded in (False, True):
            dispatch = group.prepare(unfolded=unfolded)[0].run()
            Combine(dispatch, unfolded, biases=me.rank, extra=8, fp8=True).run().verify()

    team(3).run(body)


@pytest.mark.parametrize("topology", ["1node"], indirect=True)
def test_ranks_must_agree_on_it_and_other_formats_are_refused(team):
    def body(me):
        group = me.join(Shape(2, hidden=128))
        combine = Combine(group.prepare()[0].run())
        combine.input.format = 6
        with refused_by(group, "format is 6, but a combine's is plain or fp8"):
            combine.run()
        combine.input.format = me.rank
        with fails("mismatch", "in FP8"):
            combine.run().verify()

    team(2).run(body)
