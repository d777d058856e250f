"""Barrier, all-reduce and exchange on NumPy arrays, and their timing."""

import json
import os

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from small_layer import identity, inputs, join, on_each_rank

import expertd


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("shape", [(), (0, 3), (5, 7), (300, 200)])
def test_all_reduce_keeps_the_shape_and_dtype(daemon, dtype, shape):
    terms = np.random.default_rng(0).integers(-60, 60, (2, *shape))

    def work(group):
        v = np.array(terms[group.rank], dtype)
        total, largest = group.all_reduce(v.T), group.all_reduce(v, "max")
        assert (total.dtype, total.shape) == (dtype, shape[::-1])
        assert_array_equal(total.astype(int), terms.sum(axis=0).T)
        assert_array_equal(largest.astype(int), terms.max(axis=0))
        assert group.all_reduce(v, out=v) is v
        assert_array_equal(v.astype(int), terms.sum(axis=0))

    on_each_rank(daemon.socket, work, exchange_bytes=50_000)


def test_exchange_moves_arrays_of_any_dtype(daemon):
    def messages(rank):
        return [np.arange(12).reshape(3, 4).T + rank, np.zeros(0), np.arange(3) == rank]

    def work(group):
        other = 1 - group.rank
        received = [np.zeros(array.shape, array.dtype) for array in messages(other)]
        own = group.empty(3, "int32")
        group.exchange(
            [(group.rank, np.int32([7, 8, 9])), *((other, a) for a in messages(group.rank))],
            [*((other, array) for array in received), (group.rank, own)],
        )
        group.exchange()
        for got, sent in zip(received, messages(other), strict=True):
            assert_array_equal(got, sent)
        assert_array_equal(own, [7, 8, 9])

    on_each_rank(daemon.socket, work)


def test_a_pending_dispatch_leaves_room_for_depth_minus_one_operations(daemon):
    def work(group):
        pending = group.dispatch(*inputs(group.rank), wait=False)
        with pytest.raises(expertd.BusyError, match="takes 2 operations"):
            group.all_reduce(np.ones(17, np.float32))
        group.barrier()
        batch = pending.wait()
        assert_array_equal(group.combine(batch.rows, batch), identity(*inputs(group.rank)))

    on_each_rank(daemon.socket, work, exchange_bytes=64)


def test_bad_arguments_are_refused(daemon):
    v, frozen = np.ones(8, np.float32), np.ones(8, np.float32)
    frozen.flags.writeable = False
    with pytest.raises(expertd.InvalidError, match="exchange_bytes is 0"):
        join(daemon.socket, exchange_bytes=0)
    with join(daemon.socket, exchange_bytes=64) as group:
        assert group.exchange_bytes == 64
        for message, call in {
            "v is a list": lambda: group.all_reduce([1.0]),
            "v has dtype float64": lambda: group.all_reduce(np.ones(2)),
            "op is 'min'": lambda: group.all_reduce(v, "min"),
            r"out has shape \[4\]": lambda: group.all_reduce(v, out=v[:4]),
            "out is read-only": lambda: group.all_reduce(v, out=frozen),
            "overlap, 4 bytes apart": lambda: group.all_reduce(v[1:], out=v[:-1]),
            "sends is None": lambda: group.exchange(None),
            "must be a pair": lambda: group.exchange((0, v)),
            r"the peer of sends\[0\] is 1": lambda: group.exchange([(1, v)]),
            "Python objects": lambda: group.exchange([(0, np.array([None]))]),
            "must be contiguous": lambda: group.exchange([], [(0, v[::2])]),
            r"receives\[0\] is read-only": lambda: group.exchange([], [(0, frozen)]),
            r"receives\[1\] overlaps": lambda: group.exchange([], [(0, v[3:]), (0, v[:4])]),
            "72 bytes .* is 64": lambda: group.exchange([(0, np.ones(9))]),
        }.items():
            with pytest.raises(expertd.InvalidError, match=message):
                call()
        assert_array_equal(group.all_reduce(v), v)
    for call in (group.barrier, group.exchange, lambda: group.all_reduce(v)):
        with pytest.raises(expertd.InvalidError, match="closed"):
            call()


def test_marks_and_the_last_timing(daemon):
    with join(daemon.socket, label="pod é") as group:
        assert group.last_timing() is None
        with group.mark("outer"):
            group.barrier()
        with pytest.raises(KeyError), group.mark("raises"):
            raise KeyError
        with pytest.raises(expertd.InvalidError, match="label"), group.mark(""):
            pass
        timing = group.last_timing()
        assert timing == expertd.Timing(1, 0, 0, timing.moving_ns, None) and timing.moving_ns > 0
        (node,) = json.loads(daemon.ctl("stats", "--json").stdout)["nodes"]
    (member,) = node["groups"][0]["members"]
    assert (member["label"], member["pid"]) == ("pod é", os.getpid())
    counts = {each["label"]: each["total"]["count"] for each in member["operations"]}
    assert counts == {"": 1, "outer": 1, "raises": 1}
