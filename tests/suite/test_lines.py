"""Small GPU calls within a node. The random programs draw them with every option."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_uint64
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from expertd._native import CombineIn, CombineOut, DispatchIn, DispatchOut, check, lib
from harness.arrays import assert_same_bits
from harness.devices import Cuda
from harness.gpu import SHARING
from harness.operations import Combine, Dispatch
from harness.rank import Rank
from harness.reference import FORMATS, Shape
from harness.restarts import steps, until_it_advances
from harness.survivor import Survivor
from harness.targets import LONG

pytestmark = pytest.mark.gpu


def test_lines_and_chunks_give_the_same_bits(pool):
    def body(me):
        group, results = me.join(Shape(3, 48, 6, 1056, 12)), []
        for i, format in enumerate(FORMATS):
            traffic = group.traffic(i, tokens=(12, 1, 5), weighted=i % 2 == 0, format=format)
            results.append(
                group.round(traffic, unfolded=i % 2, biases=i // 2 % 3, memory="ordinary")
            )
        return results

    chunks, *others = (
        pool.team("cuda-inline", 3, pool.daemon("--line-bytes", size, nodes=1)).run(body)
        for size in ("0", "8KiB", "1GiB")
    )
    for other in others:
        for got, wanted in zip(sum(other, []), sum(chunks, []), strict=True):
            for name in wanted:
                assert_same_bits(name, got[name], wanted[name])


@pytest.mark.skipif(SHARING != "emulated", reason="only there does /proc show where boards lie")
def test_rows_just_past_the_boards_are_not_taken_for_lines(pool):
    """A driver may map any array there. The end of the last board, which is spare, stands in."""

    def end_of_boards():
        spans = [
            line.split()[0].split("-") for line in Path("/proc/self/maps").read_text().splitlines()
        ]
        ends = {int(end, 16) for start, end in spans if int(end, 16) - int(start, 16) == 32 << 20}
        (last,) = (end for end in ends if end - (96 << 20) in ends and end + (32 << 20) not in ends)
        return last

    def body(me):
        group = me.join(Shape(4))
        for _ in range(2):  # The last regions of lines serve the third operation.
            dispatch = Dispatch(group, group.traffic(), "ordinary").run()
        combine = Combine(dispatch, biases=1, memory="ordinary")
        if me.rank == 3:
            combine.output.bias[1] = end_of_boards() - combine.biases[0].bytes
            me.device.write(combine.output.bias[1], dispatch.traffic.biases(me.rank, 1)[0])
        combine.run().verify()

    pool.team("cuda-inline", 4, pool.daemon("--line-bytes", "1MiB", nodes=1)).run(body)


@pytest.mark.parametrize("formats", [("plain", "fp8"), ("fp8", "plain")])
def test_a_captured_combine_follows_a_repeat_of_another_size(pool, formats):
    """The crossover lies between the two formats' bytes."""

    def body(me):
        group = me.join(Shape(2, 8, 2, 512, 8))
        traffic = group.traffic(tokens=8, format=formats[0])
        dispatch, combine = group.prepare(traffic, memory="ordinary")
        dispatch.run().verify()
        with me.device.capture() as launch:
            combine.run()
        Dispatch(group, traffic.but(format=formats[1]), "ordinary", repeat=dispatch).run().verify()
        launch()
        combine.verify()

    pool.team("cuda-inline", 2, pool.daemon("--line-bytes", "12KiB", nodes=1)).run(body)


class Replays:
    """Graphs of pairs of random sizes. Experts answer with their rows, and weights add up to 1."""

    SHAPE, PAIRS, GRAPHS = Shape(4, 16, 4, 260, 70, "float32"), 32, 4

    def __init__(self, group):
        self.group, self.rng = group, np.random.default_rng(group.rank)
        shape, rng = self.SHAPE, self.rng
        sizes = rng.geometric(1 / 6, (self.GRAPHS, self.PAIRS)) - 1
        sizes[:, 0] = rng.integers(50, shape.max_tokens + 1, self.GRAPHS)  # Some go in chunks.
        self.tokens, most = sizes.sum(1), sizes.sum(1).max()
        self.values = rng.integers(1 << 20, size=(4 * most, shape.hidden)).astype(np.float32)
        self.choices = rng.integers(shape.experts, size=(4 * most, shape.top_k), dtype=np.int32)
        self.capacity = shape.ranks * shape.max_tokens * shape.top_k

        def array(rows, width, dtype=np.float32):
            return group.array((rows, width), dtype, "ordinary", guard=0)

        self.x, self.out = array(most, shape.hidden), array(most, shape.hidden)
        self.ids, self.weights = array(most, shape.top_k, np.int32), array(most, shape.top_k)
        self.rows = array(self.capacity, shape.hidden)
        self.weights.write(np.tile([0.5, 0.25, 0.125, 0.125], (most, 1)))
        self.launches = [self._capture(each) for each in sizes]

    def _capture(self, sizes):
        group, shape, handle, first = self.group, self.SHAPE, c_uint64(), 0
        stream = group.device.stream
        with group.device.capture() as launch:
            for number, tokens in enumerate(sizes.tolist()):
                row, unfolded = 4 * first * shape.hidden, number % 2
                given = DispatchIn(tokens=tokens, rows=self.x.address + row)
                given.ids = self.ids.address + 4 * first * shape.top_k
                given.weights = None if unfolded else self.weights.address
                out = DispatchOut(capacity=self.capacity, rows=self.rows.address)
                check(lib.xpd_dispatch(group.pointer, given, out, stream, byref(handle)))
                answers = CombineIn(handle=handle, rows=self.rows.address, unfolded=unfolded)
                sums = CombineOut(rows=self.out.address + row)
                sums.weights = self.weights.address if unfolded else None
                check(lib.xpd_combine(group.pointer, answers, sums, stream))
                check(lib.xpd_handle_release(group.pointer, handle))
                first += tokens
        return launch

    def replay(self):
        graph = self.rng.integers(self.GRAPHS)
        tokens = self.tokens[graph]
        rows, choices = self.rng.integers(len(self.values) - tokens, size=2)
        values = self.values[rows : rows + tokens]
        self.x.write(values)
        self.ids.write(self.choices[choices : choices + tokens])
        self.launches[graph]()
        (got,) = self.group.device.read([(self.out.address, values.nbytes)])
        assert_same_bits("the sums", got.view(np.float32).reshape(values.shape), values)


@pytest.mark.timeout(700 if LONG else 300)
@pytest.mark.parametrize("on_failure", [0, 1], ids=["fail", "mask"])
def test_many_pairs_of_random_sizes_and_contents_as_threads(pool, on_failure):
    """Even the short run goes past the first scrub."""
    pairs = 1_000_000 if LONG and not on_failure else 2200 if SHARING == "emulated" else 20_000

    def body(me):
        ranks, alone = Replays.SHAPE.ranks, threading.Lock()
        together = threading.Barrier(ranks)

        def rank(number):
            thread = Rank(number, me.target, me.socket, me.name)
            group = thread.join(Replays.SHAPE, on_failure=on_failure, self_contained_graphs=1)
            group.device = Cuda()  # For streams of its own.
            try:
                with alone:
                    replays = Replays(group)
                    group.device.read([(replays.out.address, replays.out.bytes)])
                together.wait(60)
                for _ in range(-(-pairs // Replays.PAIRS)):
                    replays.replay()
                group.wait()
            finally:
                group.leave()
                group.device.reset()

        with ThreadPoolExecutor(ranks) as threads:
            list(threads.map(rank, range(ranks)))

    pool.team("cuda-inline", 1, pool.daemon(nodes=1)).run(body, timeout=600)


@pytest.mark.timeout(1800 if LONG else 300)
@pytest.mark.usefixtures("may_kill")
def test_a_killed_rank_s_lines_count_whole_or_not_at_all(pool, tmp_path):
    def enter(me):
        me.survivor = Survivor(me, 3)

    def loop(me, folder):
        for step in steps(me, folder):
            me.survivor.dispatch(step % 32), me.survivor.combine(), me.survivor.combine()

    dice = random.Random(0)
    ranks = pool.team("cuda-inline", 3, pool.daemon("--line-bytes", "1GiB", nodes=1))
    ranks.run(enter)
    for kill in range(100 if LONG else 2):
        folder, victim = tmp_path / str(kill), dice.randint(1, 2)
        folder.mkdir()
        survivors = ranks.without(victim)
        looping = survivors.start(partial(loop, folder=folder))
        ranks.only(victim).start(partial(loop, folder=folder))
        until_it_advances(ranks)
        time.sleep(dice.uniform(0, 0.02))
        ranks.workers[victim].kill()
        (folder / "stop").touch()
        looping.result()
        assert survivors.run(lambda me: me.survivor.round(0)) == [[[victim]] * 3] * 2
        joining = pool.replace(ranks, victim).start(enter)
        survivors.run(lambda me: me.survivor.readmit())
        joining.result()
    assert ranks.run(lambda me: me.survivor.round(0)) == [[[]] * 3] * 3
