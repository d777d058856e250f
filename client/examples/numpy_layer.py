"""One mixture-of-experts layer over two processes, in NumPy.

It uses the daemon at $EXPERTD_SOCKET, or else starts a private one.
"""

import os
import uuid
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import expertd

RANKS, EXPERTS, TOP_K, HIDDEN, TOKENS = 2, 8, 2, 64, 32


def run_rank(rank: int, socket: str, job: str) -> str:
    ffn = np.random.default_rng(0).standard_normal((EXPERTS, HIDDEN, HIDDEN), np.float32)
    random = np.random.default_rng(1 + rank)
    x = random.standard_normal((TOKENS, HIDDEN), np.float32)
    ids = random.random((TOKENS, EXPERTS)).argsort()[:, :TOP_K]
    weights = random.random((TOKENS, TOP_K), np.float32)

    with expertd.join(
        "numpy-layer",
        job=job,
        rank=rank,
        ranks=RANKS,
        experts=EXPERTS,
        top_k=TOP_K,
        hidden=HIDDEN,
        max_tokens=TOKENS,
        dtype="float32",
        socket=socket,
    ) as group:
        batch = group.dispatch(x, ids, weights)
        y = np.empty_like(batch.rows)
        for expert, start, n in zip(group.local_experts, batch.offsets, batch.counts, strict=True):
            y[start : start + n] = batch.rows[start : start + n] @ ffn[expert]
        out = group.combine(y, batch)

    np.testing.assert_allclose(out, np.einsum("th,tkhg,tk->tg", x, ffn[ids], weights), atol=1e-4)
    return f"rank {rank}: experts {group.local_experts} took {len(y)} rows; the result is right"


if __name__ == "__main__":
    socket = os.environ.get("EXPERTD_SOCKET") or expertd.local_daemon().socket
    job = uuid.uuid4().hex  # So that another run on the same daemon cannot mix with this one.
    with ProcessPoolExecutor(RANKS) as pool:
        print(*pool.map(run_rank, range(RANKS), [socket] * RANKS, [job] * RANKS), sep="\n")
