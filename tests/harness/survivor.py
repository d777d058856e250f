"""A rank that checks each result against whichever ranks it says that it lacks."""

import functools
import itertools
from unittest import mock

import numpy as np

import expertd
from harness.gpu import SHARING
from harness.pool import TIMEOUT

EXPERTS, TOP_K, HIDDEN, MAX_TOKENS = 12, 3, 1024, 48
TERMS = 1000


@functools.lru_cache(64)
def inputs(step, rank):
    """Rows, ids and weights. All are small integers, so that every sum is exact."""
    rng = np.random.default_rng([step, rank])
    tokens = rng.choice([0, 2, 7, MAX_TOKENS])
    rows = rng.integers(-99, 99, (tokens, 1)) + np.arange(HIDDEN)
    ids = rng.integers(-1, EXPERTS, (tokens, TOP_K))
    return np.float32(rows), ids, np.float32(rng.integers(1, 5, ids.shape))


def terms(step, rank, count):
    return np.float32(np.arange(count) % 7 * step + 2**rank)


def placed(ranks, seed=0):
    return np.random.default_rng(seed).choice(ranks, EXPERTS)


def join_emulated(name, **options):
    """NumPy arrays will do: its memory is the host's, and its default stream is synchronous."""
    with mock.patch.object(expertd._native, "DEVICE_CPU", expertd._native.DEVICE_CUDA):
        return expertd.join(name, **options | {"device": "cpu"})


class Survivor:
    """Its methods return the ranks that the result lacked."""

    def __init__(self, me, ranks, placement=None, socket=None, **options):
        self.on_gpu, self.emulated = me.on_gpu, me.on_gpu and SHARING == "emulated"
        self.placement = placed(ranks) if placement is None else placement
        shape = dict(experts=EXPERTS, top_k=TOP_K, hidden=HIDDEN, max_tokens=MAX_TOKENS)
        options = {"on_failure": "mask", "join_timeout": TIMEOUT, **shape, **options}
        self.streams, self.in_place = "memory_budget" in options, "in_place_bytes" in options
        options.setdefault("sms", me.sms(ranks))
        self.group = (join_emulated if self.emulated else expertd.join)(
            me.name,
            rank=me.rank,
            ranks=ranks,
            dtype="float32",
            device=me.device_name,
            executor=me.executor,
            placement=self.placement,
            socket=socket or me.socket,
            **options,
        )
        self.lacking = (
            self.put(np.zeros(ranks, np.int32)) if options["on_failure"] == "mask" else None
        )
        me.closing.append(self.group.close)

    def put(self, array):
        """A NumPy array, on the group's device."""
        if not self.on_gpu or self.emulated:
            return array
        import torch

        return torch.from_numpy(array).cuda()

    def get(self, array):
        """A result, as a NumPy array."""
        if not self.on_gpu:
            return array
        self.group.wait()
        return array if self.emulated else array.cpu().numpy()

    def send(self, rows, ids, weights=None, **options):
        given = (self.put(array) for array in (rows, ids, weights) if array is not None)
        return self.group.dispatch(*given, **options)

    def _lacked(self, lacking):
        return [] if lacking is None else np.flatnonzero(self.get(lacking)).tolist()

    def _others(self, lacked):
        return [rank for rank in range(self.group.ranks) if rank not in lacked]

    def _check_rows(self, got):
        lacked = self._lacked(self.batch.lacking)
        sent = [inputs(self.step, source) for source in self._others(lacked)]
        experts = np.flatnonzero(self.placement == self.group.rank)
        assert self.group.local_experts == tuple(experts)
        expected = [rows[np.nonzero(ids == e)[0]] for e in experts for rows, ids, _ in sent]
        if self.streams and lacked:
            got = self._without_promised(got, lacked)
        assert np.array_equal(got, np.concatenate([np.zeros((0, HIDDEN)), *expected]))
        return lacked

    def _without_promised(self, got, lacked):
        """Of a rank that was lost between chunks, each row has either come whole or is void."""
        sources, weights = self.get(self.batch.sources), self.get(self.batch.weights)
        ranks, tokens = np.divmod(sources, self.batch.max_tokens)
        assert not weights[sources == -1].any()
        for row in np.flatnonzero(np.isin(ranks, lacked)):
            assert np.array_equal(got[row], inputs(self.step, ranks[row])[0][tokens[row]])
        return got[~np.isin(ranks, [-1, *lacked])]

    def _check_sums(self, got, lacking):
        lacked = self._lacked(lacking)
        rows, ids, weights = inputs(self.step, self.group.rank)
        # A rank that is lost between chunks is missing from only some tokens.
        counts = range(len(lacked) + 1) if self.streams else [len(lacked)]
        right = np.zeros(len(rows), bool)
        for missing in (some for n in counts for some in itertools.combinations(lacked, n)):
            kept = (ids >= 0) & ~np.isin(self.placement[ids], missing)
            sums = rows * (kept * weights * (ids + 1)).sum(axis=1, keepdims=True)
            right |= (got == sums).all(axis=1)
        assert got.shape == rows.shape and right.all()
        return lacked

    def _check_total(self, got, step):
        lacked = self._lacked(self.lacking)
        assert np.array_equal(got, sum(terms(step, r, len(got)) for r in self._others(lacked)))
        return lacked

    def dispatch(self, step):
        self.step, self.batch = step, self.send(*inputs(step, self.group.rank))
        return self._check_rows(self.get(self.batch.rows))

    def start_dispatch(self, step):
        self.step, self.pending = step, self.send(*inputs(step, self.group.rank), wait=False)

    def end_dispatch(self):
        self.batch = self.pending.wait()
        return self._check_rows(self.get(self.batch.rows))

    def _answer(self, **options):
        factors = np.repeat(np.float32(self.group.local_experts) + 1, self.get(self.batch.counts))
        rows = self.batch.rows * self.put(factors[:, None])
        if not self.in_place or options:
            return self.group.combine(rows, self.batch, lacking=self.lacking, **options)
        lent = self.group.in_place(rows.shape)
        lent[:] = rows
        try:
            return self.group.combine(lent, self.batch, lacking=self.lacking, in_place=True)
        finally:
            lent[:] = -1  # Even after a failure, nobody may take this for a term.

    def combine(self):
        return self._check_sums(self.get(self._answer()), self.lacking)

    def start_combine(self):
        self.pending = self._answer(wait=False)

    def end_combine(self):
        return self._check_sums(self.get(self.pending.wait()), self.lacking)

    def all_reduce(self, step, count=TERMS):
        own = self.put(terms(step, self.group.rank, count))
        return self._check_total(self.get(self.group.all_reduce(own, lacking=self.lacking)), step)

    def round(self, step):
        return [self.dispatch(step), self.combine(), self.all_reduce(step)]

    def readmit(self, placement=None, **options):
        self.group.readmit(placement, **options)
        self.placement = self.placement if placement is None else placement


class Replayer(Survivor):
    """Its rounds replay one CUDA graph, which it captures as it joins."""

    def __init__(self, me, ranks, placement, **options):
        import torch

        super().__init__(me, ranks, placement, **options)
        group, self.graph = self.group, torch.cuda.CUDAGraph()
        self.inputs = [self.put(array) for array in self._padded(0)]
        self.factors = self.put(np.ones((len(group.local_experts), 1, 1), np.float32))
        self.terms, self.sums_lack = self.put(terms(0, 0, TERMS)), self.lacking.clone()
        with torch.cuda.graph(self.graph):
            capacity = ranks * MAX_TOKENS * TOP_K
            self.batch = group.dispatch(*self.inputs, layout="by_expert_padded", capacity=capacity)
            rows = self.batch.rows * self.factors
            self.sums = group.combine(rows, self.batch, lacking=self.sums_lack)
            self.total = group.all_reduce(self.terms, lacking=self.lacking)

    def _padded(self, step):
        return [
            np.pad(array, ((0, MAX_TOKENS - len(array)), (0, 0)), constant_values=-1)
            for array in inputs(step, self.group.rank)
        ]

    def round(self, step, replays=3):
        self.step, experts = step, np.float32(self.group.local_experts)
        values = [*self._padded(step), terms(step, self.group.rank, TERMS)]
        for static, array in zip([*self.inputs, self.terms], values, strict=True):
            static.copy_(self.put(array))
        factors = self.factors.view(-1)[: len(experts)]
        factors.copy_(self.put(experts[: len(factors)] + 1))
        for _ in range(replays):
            self.graph.replay()
        by_expert = zip(self.get(self.batch.rows), self.get(self.batch.counts), strict=True)
        tokens = len(inputs(step, self.group.rank)[0])
        return [
            self._check_rows(np.concatenate([rows[:count] for rows, count in by_expert])),
            self._check_sums(self.get(self.sums)[:tokens], self.sums_lack),
            self._check_total(self.get(self.total), step),
        ]
