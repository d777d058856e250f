"""A rank that checks each result against whichever ranks it says that it lacks."""

import functools

import numpy as np

import expertd
from harness.pool import TIMEOUT

EXPERTS, TOP_K, HIDDEN, MAX_TOKENS = 12, 3, 1024, 48


@functools.lru_cache(64)
def inputs(step, rank):
    """Rows, ids and weights. All are small integers, so that every sum is exact."""
    rng = np.random.default_rng([step, rank])
    tokens = rng.choice([0, 2, 7, MAX_TOKENS])
    rows = rng.integers(-99, 99, (tokens, 1)) + np.arange(HIDDEN)
    ids = rng.integers(-1, EXPERTS, (tokens, TOP_K))
    return np.float32(rows), ids, np.float32(rng.integers(1, 5, ids.shape))


def placed(ranks, seed=0):
    return np.random.default_rng(seed).choice(ranks, EXPERTS)


class Survivor:
    """Its methods return the ranks that the result lacked."""

    def __init__(self, me, ranks, placement=None, socket=None, **options):
        self.placement = placed(ranks) if placement is None else placement
        shape = dict(experts=EXPERTS, top_k=TOP_K, hidden=HIDDEN, max_tokens=MAX_TOKENS)
        options = {"on_failure": "mask", "join_timeout": TIMEOUT, **shape, **options}
        self.group = expertd.join(
            me.name,
            rank=me.rank,
            ranks=ranks,
            dtype="float32",
            placement=self.placement,
            socket=socket or me.socket,
            **options,
        )
        self.lacking = np.zeros(ranks, np.int32) if options["on_failure"] == "mask" else None
        me.closing.append(self.group.close)

    def _lacked(self, lacking):
        return [] if lacking is None else np.flatnonzero(lacking).tolist()

    def _others(self, lacked):
        return [rank for rank in range(self.group.ranks) if rank not in lacked]

    def dispatch(self, step):
        self.step, self.batch = step, self.group.dispatch(*inputs(step, self.group.rank))
        lacked = self._lacked(self.batch.lacking)
        sent = [inputs(step, source) for source in self._others(lacked)]
        experts = np.flatnonzero(self.placement == self.group.rank)
        assert self.group.local_experts == tuple(experts)
        expected = [rows[np.nonzero(ids == e)[0]] for e in experts for rows, ids, _ in sent]
        assert np.array_equal(self.batch.rows, np.concatenate([np.zeros((0, HIDDEN)), *expected]))
        return lacked

    def combine(self):
        factors = np.repeat(np.float32(self.group.local_experts) + 1, self.batch.counts)
        got = self.group.combine(
            self.batch.rows * factors[:, None], self.batch, lacking=self.lacking
        )
        lacked = self._lacked(self.lacking)
        rows, ids, weights = inputs(self.step, self.group.rank)
        kept = (ids >= 0) & ~np.isin(self.placement[ids], lacked)
        assert np.array_equal(got, rows * (kept * weights * (ids + 1)).sum(axis=1, keepdims=True))
        return lacked

    def all_reduce(self, step, count=1000):
        def terms(rank):
            return np.float32(np.arange(count) % 7 * step + 2**rank)

        got = self.group.all_reduce(terms(self.group.rank), lacking=self.lacking)
        lacked = self._lacked(self.lacking)
        assert np.array_equal(got, sum(map(terms, self._others(lacked))))
        return lacked

    def round(self, step):
        return [self.dispatch(step), self.combine(), self.all_reduce(step)]

    def readmit(self, placement=None, **options):
        self.group.readmit(placement, **options)
        self.placement = self.placement if placement is None else placement
