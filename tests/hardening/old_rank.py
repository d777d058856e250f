"""Usage: old_rank.py RANK SOCKET LIBRARY

One of three ranks, which checks every kind of call. It may use only what the oldest release has.
"""

import sys
from pathlib import Path

import numpy as np
from numpy.testing import assert_array_equal

import expertd

RANKS, EXPERTS, TOP_K, HIDDEN, TOKENS = 3, 8, 2, 256, 64


def traffic(seed, rank):
    """Small whole numbers, so that every sum is exact."""
    rng = np.random.default_rng([seed, rank])
    rows = rng.integers(-50, 50, (TOKENS, HIDDEN)).astype(np.float32)
    ids = rng.integers(-1, EXPERTS, (TOKENS, TOP_K), np.int32)
    return rows, ids, rng.integers(1, 5, ids.shape).astype(np.float32)


def layer(group, rank, seed, folded, halves):
    """Expert e multiplies by e + 1."""
    everyone = [traffic(seed, source) for source in range(RANKS)]
    rows, ids, weights = everyone[rank]
    batch = group.dispatch(rows, ids, weights if folded else None, wait=not halves)
    batch = batch.wait() if halves else batch
    answers = np.empty_like(batch.rows)
    for expert, start, count in zip(group.local_experts, batch.offsets, batch.counts, strict=True):
        expected = np.concatenate([x[np.nonzero(to == expert)[0]] for x, to, _ in everyone])
        assert_array_equal(batch.rows[start : start + count], expected)
        answers[start : start + count] = expected * (expert + 1)
    out = group.combine(answers, batch, weights=None if folded else weights, wait=not halves)
    out = out.wait() if halves else out
    assert_array_equal(out, rows * (weights * (ids + 1)).sum(axis=1, keepdims=True))


def collectives(group, rank):
    group.barrier()
    for count in (10, 1_000_000):
        terms = np.arange(count, dtype=np.float32)
        assert_array_equal(group.all_reduce(terms + rank), RANKS * terms + sum(range(RANKS)))
        assert_array_equal(group.all_reduce(terms + rank, "max"), terms + RANKS - 1)
    after, before = (rank + 1) % RANKS, (rank - 1) % RANKS
    blocks = [np.zeros(size, np.int32) for size in (5, 5000)]
    group.exchange(
        sends=[(after, block + 10 * rank + n) for n, block in enumerate(blocks)],
        receives=[(before, block) for block in blocks],
    )
    for n, block in enumerate(blocks):
        assert_array_equal(block, 10 * before + n)


def main(rank, socket, library):
    assert str(Path(library).resolve()) in Path("/proc/self/maps").read_text()
    shape = {"experts": EXPERTS, "top_k": TOP_K, "hidden": HIDDEN, "max_tokens": TOKENS}
    with expertd.join(
        "mixed", rank=rank, ranks=RANKS, dtype="float32", device="cpu", socket=socket, **shape
    ) as group:
        for seed in range(4):
            with group.mark("layer"):
                layer(group, rank, seed, folded=seed % 2, halves=seed // 2)
        collectives(group, rank)
        assert group.last_timing().epoch > 8
        group.barrier()


if __name__ == "__main__":
    main(int(sys.argv[1]), *sys.argv[2:])
