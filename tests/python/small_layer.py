"""A two-rank layer whose values are small integers, so that every dtype gives exact results."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

import expertd

RANKS, EXPERTS, TOP_K, HIDDEN, TOKENS = 2, 6, 2, 640, 96


def join(socket, rank=0, ranks=1, name="layer", **options):
    defaults = dict(experts=EXPERTS, top_k=TOP_K, hidden=HIDDEN, max_tokens=TOKENS)
    defaults |= dict(dtype="float32", join_timeout=60, timeout=60)
    return expertd.join(name, rank=rank, ranks=ranks, socket=socket, **defaults | options)


def on_each_rank(socket, work, **options):
    """Runs work(group) with the ranks as threads, which works only if waits release the GIL."""

    def run(rank):
        with join(socket, rank, RANKS, **options) as group:
            return work(group)

    with ThreadPoolExecutor(RANKS) as threads:
        return results_of([threads.submit(run, rank) for rank in range(RANKS)])


def results_of(jobs):
    errors = [error for job in jobs if (error := job.exception())]
    if errors:
        raise min(errors, key=lambda error: isinstance(error, expertd.RankLostError))
    return [job.result() for job in jobs]


def inputs(seed, tokens=TOKENS):
    random = np.random.default_rng(seed)
    x = random.integers(-4, 5, (tokens, HIDDEN)).astype(np.float32)
    ids = random.random((tokens, EXPERTS)).argsort()[:, :TOP_K].copy()
    ids[random.random(ids.shape) < 0.1] = -1
    return x, ids, random.integers(1, 4, ids.shape).astype(np.float32)


def run_experts(group, batch):
    """Expert e multiplies its rows by e + 1. For the by_expert layout, in NumPy or torch."""
    y = batch.rows + 0
    for expert, start, n in zip(group.local_experts, batch.offsets, batch.counts, strict=True):
        y[start : start + n] *= expert + 1
    return y


def expected(x, ids, weights):
    return x * (weights * (ids + 1)).sum(axis=1, keepdims=True, dtype=np.float32)


def identity(x, ids, weights):
    """The result if every expert returns its rows unchanged."""
    return x * (weights * (ids >= 0)).sum(axis=1, keepdims=True)


def in_daemon_memory(address):
    with open("/proc/self/maps") as maps:
        for line in maps:
            low, high = (int(bound, 16) for bound in line.split()[0].split("-"))
            if low <= address < high:
                return "memfd:" in line
    return False
