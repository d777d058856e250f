"""A group of two ranks, as threads. As a program, it runs a round for each line read."""

import contextlib
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import expertd

SHAPE = {"experts": 2, "top_k": 1, "hidden": 2048, "max_tokens": 16, "dtype": "float32"}


def checked_round(group, seed):
    """Each token goes to the other rank, whose expert multiplies it by its own number plus 2."""
    other = 1 - group.rank
    tokens = np.random.default_rng([seed, other]).random((16, 2048), np.float32)
    batch = group.dispatch(tokens, np.full((16, 1), other, np.int32), np.ones((16, 1), np.float32))
    result = group.combine(batch.rows * (group.rank + 2), batch)
    np.testing.assert_array_equal(result, tokens * (other + 2))


@contextlib.contextmanager
def two_ranks(sockets, timeout):
    """Gives a function that starts a round. Listing its result waits for that."""

    def join(rank):
        where = {"socket": sockets[rank], "device": "cpu", "job": "two-ranks"}
        return expertd.join("moe", rank=rank, ranks=2, timeout=timeout, **where, **SHAPE)

    with ThreadPoolExecutor(2) as threads, contextlib.ExitStack() as stack:
        groups = [stack.enter_context(group) for group in threads.map(join, range(2))]
        yield lambda seed: threads.map(checked_round, groups, [seed, seed])


if __name__ == "__main__":
    with two_ranks(sys.argv[1:2] * 2, 400) as start_round:
        for number, _ in enumerate(sys.stdin):
            list(start_round(number))
            print(f"round {number} is correct", flush=True)
