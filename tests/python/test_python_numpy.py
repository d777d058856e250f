"""The package's operations, on NumPy arrays."""

import copy
import functools
import gc
import itertools

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from small_layer import (
    HIDDEN,
    RANKS,
    TOKENS,
    TOP_K,
    expected,
    identity,
    in_daemon_memory,
    inputs,
    join,
    on_each_rank,
    run_experts,
)

import expertd
from harness import formats
from harness.reference import LAYOUTS, QUANTISED, SCALE_ORDERS


@pytest.mark.parametrize("dtype", ["float32", np.float16, ml_dtypes.bfloat16])
def test_a_layer_gives_the_weighted_sums(daemon, dtype):
    def work(group):
        x, ids, weights = inputs(group.rank)
        batch = group.dispatch(x.astype(dtype), ids, weights)
        assert len(batch.rows) == batch.counts.sum()
        out = group.combine(run_experts(group, batch), batch)
        assert out.dtype == dtype
        assert_array_equal(out.astype(np.float32), expected(x, ids, weights))
        return group.local_experts

    assert on_each_rank(daemon.socket, work, dtype=dtype) == [(0, 1, 2), (3, 4, 5)]


def test_a_combine_in_place_takes_only_rows_in_the_area(daemon):
    def work(group):
        x, ids, weights = inputs(group.rank)
        batch = group.dispatch(x, ids, weights)
        y = group.in_place(batch.rows.shape)
        y[:] = run_experts(group, batch)
        for refused, words in [
            (lambda: group.combine(y.copy(), batch, in_place=True), "in-place area"),
            (lambda: group.combine(y, batch, in_place=True, wait=False), "whole"),
            (lambda: group.in_place(1, offset=8), "multiple of 16"),
            (lambda: group.in_place(5, offset=size - 16), f"20 bytes .* is {size}"),
        ]:
            with pytest.raises(expertd.InvalidError, match=words):
                refused()
            group.retry()
        assert_array_equal(group.combine(y, batch, in_place=True), expected(x, ids, weights))
        assert group.in_place((0, HIDDEN)).shape == (0, HIDDEN)

    size = RANKS * TOKENS * TOP_K * HIDDEN * 4
    on_each_rank(daemon.socket, work, in_place_bytes=size)
    with join(daemon.socket) as group, pytest.raises(expertd.InvalidError, match="in_place_bytes"):
        group.in_place(1)


def test_a_dispatch_in_place_fills_the_rows_that_it_is_given(daemon):
    def work(group):
        x, ids, weights = inputs(group.rank)
        usual = group.dispatch(x, ids, weights, layout="by_token")
        rows = group.in_place(usual.rows.shape, offset=64)
        dispatch = functools.partial(group.dispatch, x, ids, weights, layout="by_token")
        for options, words in [
            ({"in_place": rows.copy()}, "in-place area"),
            ({"in_place": rows, "wait": False}, "whole"),
            ({"in_place": rows, "layout": "by_expert"}, "needs layout by_token"),
            ({"in_place": rows, "capacity": 1}, "in_place"),
            ({"in_place": rows, "quantise": "fp8"}, "in_place"),
            ({"in_place": rows[::2]}, "contiguous"),
            ({"in_place": group.in_place(rows.shape, kind="torch")}, "same kind"),
        ]:
            with pytest.raises(expertd.InvalidError, match=words):
                dispatch(**options)
            group.retry()
        batch = dispatch(in_place=rows)
        assert batch.rows is rows
        assert_array_equal(rows, usual.rows)
        assert_array_equal(batch.ids, usual.ids)
        assert_array_equal(group.combine(rows, batch), group.combine(usual.rows, usual))

    on_each_rank(daemon.socket, work, in_place_bytes=1 << 20)


def test_a_rank_may_have_no_tokens_and_another_no_experts(daemon):
    def work(group):
        x, ids, weights = inputs(0, tokens=7 * group.rank)
        for at_dispatch, at_combine in ((weights, None), (None, weights)):
            batch = group.dispatch(x, ids.astype(np.int32), at_dispatch)
            out = group.combine(run_experts(group, batch), batch, at_combine)
            assert_array_equal(out, expected(x, ids, weights))
        return len(group.local_experts)

    assert on_each_rank(daemon.socket, work, placement=np.zeros(6, int)) == [6, 0]


def test_each_layout_describes_its_rows(daemon):
    everyone = [inputs(rank) for rank in range(RANKS)]
    all_x, all_ids, all_weights = map(np.concatenate, zip(*everyone, strict=True))

    def work(group):
        x, ids, weights = everyone[group.rank]
        packed = group.dispatch(x, ids, weights, alignment=16)
        padded = group.dispatch(x, ids, weights, layout="by_expert_padded")
        assert padded.rows.shape == (3, padded.counts.max(), HIDDEN)
        assert not (packed.offsets % 16).any()
        for local, expert in enumerate(group.local_experts):
            tokens, choices = np.nonzero(all_ids == expert)
            start, n = packed.offsets[local], len(tokens)
            for batch, rows in ((packed, np.s_[start : start + n]), (padded, np.s_[local, :n])):
                assert batch.counts[local] == n
                assert_array_equal(batch.sources[rows], tokens)
                assert_array_equal(batch.rows[rows], all_x[tokens])
                assert_array_equal(batch.weights[rows], all_weights[tokens, choices])
        for batch in (packed, padded):
            assert_array_equal(group.combine(batch.rows, batch), identity(x, ids, weights))

        batch = group.dispatch(x, ids, weights, layout="by_token")
        mine = np.isin(all_ids, group.local_experts)
        here = mine.any(axis=1)
        assert_array_equal(batch.rows, all_x[here])
        assert_array_equal(batch.ids, np.where(mine, all_ids - group.local_experts[0], -1)[here])
        assert_array_equal(batch.source_counts, here.reshape(RANKS, -1).sum(axis=1))
        y = batch.rows * batch.weights.sum(axis=1, keepdims=True)
        assert_array_equal(group.combine(y, batch), identity(x, ids, weights))

    on_each_rank(daemon.socket, work)


@pytest.mark.parametrize("order", ["row_major", "column_major"])
@pytest.mark.parametrize("quantise", ["fp8", "fp8_pow2", "fp8_ue8m0"])
def test_quantised_rows_times_their_scales_are_the_input(daemon, quantise, order):
    x, ids, _ = inputs(0)
    x *= np.random.default_rng(0).uniform(0.1, 50, (TOKENS, 5)).repeat(128, axis=1)
    with join(daemon.socket) as group:
        batch = group.dispatch(x, ids, quantise=quantise, scale_order=order)
    assert batch.rows.dtype == ml_dtypes.float8_e4m3fn
    assert batch.scales.flags["C" if order == "row_major" else "F"]
    scales = batch.scales
    if quantise == "fp8_ue8m0":
        scales = 2.0 ** (np.ascontiguousarray(scales).view(np.uint8)[:, :5].astype(int) - 127)
    restored = batch.rows.astype(np.float32) * scales.repeat(128, axis=1)
    assert_allclose(restored, x[batch.sources], rtol=1 / 16)


@pytest.mark.parametrize("quantise", QUANTISED)
def test_each_format_has_its_arrays_in_every_order(daemon, quantise):
    hidden, scale = 77, {"global_scale": 3.5} if quantise == "nvfp4" else {}
    x, ids, _ = inputs(0)
    x = x[:, :hidden] / 3
    rows, words = formats.quantise(x, quantise, 3.5)
    count, dtype = {
        "fp8_ue8m0": (1, np.int32),
        "mxfp8": (3, np.uint8),
        "mxfp4": (3, np.uint8),
        "nvfp4": (5, ml_dtypes.float8_e4m3fn),
    }.get(quantise, (1, np.float32))
    with join(daemon.socket) as group:
        for layout, order in itertools.product(LAYOUTS, SCALE_ORDERS):
            options = dict(layout=layout, scale_order=order, shape={"hidden": hidden}, **scale)
            batch = group.dispatch(x, ids, quantise=quantise, **options)
            padded, scales = layout == "by_expert_padded", batch.scales
            used = np.arange(batch.capacity) < batch.counts[:, None] if padded else slice(None)
            assert batch.rows.dtype == (np.uint8 if "fp4" in quantise else ml_dtypes.float8_e4m3fn)
            assert_array_equal(batch.rows[used].view(np.uint8), rows[batch.sources[used]])
            wanted = words[batch.sources[used]]
            if order == "row_major":
                assert (scales.dtype, scales.shape) == (dtype, (*batch.sources.shape, count))
                assert scales[used].tobytes() == wanted.view(dtype)[:, :count].tobytes()
            else:
                stored = scales.swapaxes(-1, -2) if order == "column_major" else scales
                parts = len(batch.rows) if padded else 1
                found = formats.by_row(stored.ravel().view(np.uint32), order, parts, batch.capacity)
                assert_array_equal(found.reshape(*batch.sources.shape, -1)[used], wanted)
            y = np.ones((*batch.sources.shape, hidden), np.float32)
            assert group.combine(y, batch).shape == x.shape


def test_prequantised_scales_may_have_any_strides(daemon):
    x, ids, _ = inputs(0)
    rows = x.astype(ml_dtypes.float8_e4m3fn)
    wide = np.arange(TOKENS * 10, dtype=np.float32).reshape(TOKENS, 10)
    broadcast = np.broadcast_to(np.int32(7), (TOKENS, 5))
    with join(daemon.socket) as group:
        for scales in (wide, np.asfortranarray(wide), wide[:, ::2], wide[::-1], broadcast):
            batch = group.dispatch(rows, ids, scales=scales)
            assert_array_equal(batch.scales, scales[batch.sources], strict=True)
            assert_array_equal(batch.rows.astype(np.float32), x[batch.sources])


def test_repeats_biases_out_and_strided_inputs(daemon):
    x, ids, weights = inputs(0)
    other = inputs(1)[0]
    with join(daemon.socket) as group:
        first = group.dispatch(*map(np.asfortranarray, (x, ids, weights)), alignment=8)
        again = group.dispatch(other, repeat=first)
        assert_array_equal(again.offsets, first.offsets)
        out = group.combine(run_experts(group, first), first, bias=other)
        assert_array_equal(out, expected(x, ids, weights) + other)
        first.release()
        assert group.combine(run_experts(group, again), again, bias=(x, x[::-1]), out=out) is out
        assert_array_equal(out, expected(other, ids, weights) + x + x[::-1])


def test_halves_may_be_collected_in_any_order(daemon):
    def work(group):
        data = [inputs(group.rank), inputs(group.rank + 2)]
        first, second = (group.dispatch(*one, wait=False) for one in data)
        with pytest.raises(expertd.BusyError):
            group.dispatch(*data[0])
        batches = [second.wait(), first.wait()][::-1]
        assert first.wait() is batches[0]
        combines = [group.combine(run_experts(group, b), b, wait=False) for b in batches]
        for index in (1, 0):
            assert_array_equal(combines[index].wait(), expected(*data[index]))

    on_each_rank(daemon.socket, work)


def test_a_dropped_half_is_collected_with_a_warning(daemon):
    data = inputs(0)
    with join(daemon.socket, depth=1) as group:
        group.dispatch(*data, wait=False)
        with pytest.warns(RuntimeWarning, match="dispatch was dropped"):
            batch = group.dispatch(*data)
        out = np.zeros_like(data[0])
        group.combine(batch.rows, batch, out=out, wait=False)
        with pytest.warns(RuntimeWarning, match="combine was dropped"):
            assert_array_equal(group.combine(batch.rows, batch), identity(*data))
        assert not out.any()


def test_a_batch_that_overflows_can_still_be_combined(daemon):
    x = inputs(0, tokens=4)[0]
    ids = np.array([[0, -1]] * 4)
    with join(daemon.socket) as group:
        with pytest.raises(expertd.CapacityError) as caught:
            group.dispatch(x, ids, capacity=3)
        batch = caught.value.batch
        with pytest.raises(expertd.CapacityError, match="dropped rows") as caught:
            group.combine(batch.rows, batch)
        assert_array_equal(caught.value.out, x * [[1], [1], [1], [np.nan]])


def test_empty_arrays_are_daemon_owned_and_recycled_only_when_dropped(daemon):
    with join(daemon.socket) as group:
        rows = group.empty((TOKENS, HIDDEN))
        address, view = rows.ctypes.data, rows[5:]
        assert in_daemon_memory(address)
        del rows
        other = group.empty((TOKENS, HIDDEN))
        assert not np.shares_memory(other, view)
        del view
        assert group.empty((TOKENS, HIDDEN)).ctypes.data == address


def test_results_outlive_the_group_and_the_daemon(daemon):
    data = inputs(0)
    with join(daemon.socket) as group:
        batch = group.dispatch(*data)
        out = group.combine(batch.rows, batch, out=group.empty(data[0].shape))
    del group
    daemon.stop()
    gc.collect()
    assert_array_equal(batch.rows, data[0][batch.sources])
    assert_array_equal(out, identity(*data))
    address = out.ctypes.data
    assert in_daemon_memory(address)
    del out
    assert not in_daemon_memory(address)


SMALL_OUTPUTS = ("counts", "offsets", "source_counts", "sources", "weights", "ids", "lacking")


@pytest.mark.parametrize("layout", ["by_expert", "by_expert_padded", "by_token"])
@pytest.mark.parametrize("id_dtype", [np.int32, np.int64])
def test_outputs_lie_apart_and_may_first_be_read_late(daemon, layout, id_dtype):
    def dispatch(tokens, capacity):
        x, ids, weights = inputs(tokens, tokens)
        return group.dispatch(x, ids.astype(id_dtype), weights, layout=layout, capacity=capacity)

    # The last is large enough for even the small outputs to come from the pool.
    sizes = [(0, 0), (1, None), (32, 64), (32, 65), (TOKENS, None), (TOKENS, 9000)]
    with join(daemon.socket, on_failure="mask") as group:
        batches = [dispatch(*size) for size in sizes]
        for size in sizes:
            dispatch(size[0] // 2, size[1])
    for (tokens, _), batch in zip(sizes, batches, strict=True):
        _, ids, weights = inputs(tokens, tokens)
        arrays = {n: a for n in SMALL_OUTPUTS if (a := getattr(batch, n)) is not None}
        assert set(SMALL_OUTPUTS) - set(arrays) == {"offsets" if layout == "by_token" else "ids"}
        assert not any(np.shares_memory(*two) for two in itertools.combinations(arrays.values(), 2))
        assert batch.counts.tolist() == [(ids == expert).sum() for expert in range(6)]
        assert batch.lacking.tolist() == [0]
        sent = np.flatnonzero((ids >= 0).any(axis=1))
        assert batch.source_counts.tolist() == [len(sent)]
        if layout == "by_token":
            assert_array_equal(batch.sources[: len(sent)], sent)
            assert_array_equal(batch.ids[: len(sent)], ids[sent].astype(id_dtype), strict=True)
            assert_array_equal(batch.weights[: len(sent)], (weights * (ids >= 0))[sent])
        else:
            last = np.s_[batch.offsets[5] : batch.offsets[5] + batch.counts[5]]
            assert_array_equal(batch.sources.ravel()[last], np.nonzero(ids == 5)[0])
            assert_array_equal(batch.weights.ravel()[last], weights[ids == 5])


def test_a_batch_may_be_copied_and_assigned_to(daemon):
    data = inputs(0)
    with join(daemon.socket) as group:
        batch = group.dispatch(*data)
        assert batch.counts is batch.counts
        twin = copy.copy(batch)
        twin.rows = twin.counts = twin.weights = None
        assert (twin.counts, twin.weights) == (None, None)
        assert_array_equal(twin.sources, batch.sources)
        assert len(batch.weights) == batch.counts.sum()
        batch.release()
        assert_array_equal(group.combine(batch.rows, twin), identity(*data))


def test_a_batch_keeps_its_shapes_when_a_readmit_moves_experts(daemon):
    def work(group):
        options = dict(layout="by_expert_padded", capacity=RANKS * TOKENS)
        before = group.dispatch(*inputs(0), **options)
        group.readmit([0, 1, 1, 1, 1, 1])
        after = group.dispatch(*inputs(0), **options)
        assert_array_equal(group.combine(after.rows, after), identity(*inputs(0)))
        return [(len(batch.counts), len(batch.sources)) for batch in (before, after)]

    found = on_each_rank(daemon.socket, work, on_failure="mask")
    assert found == [[(3, 3), (1, 1)], [(3, 3), (5, 5)]]


def test_dropped_batches_give_their_handles_back(daemon):
    data = inputs(0, tokens=1)
    with join(daemon.socket) as group:
        for _ in range(50):
            group.dispatch(*data)
        assert len(group._context.handles) == 1
